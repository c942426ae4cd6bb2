"""Weighted random choice from a mapping."""

from collections.abc import Mapping

import numpy as np


def sample_weighted[Choice](weights: Mapping[Choice, float], rng: np.random.Generator) -> Choice:
    """Return a key of `weights` with a probability proportional to its value."""
    values = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(values), p=values / values.sum())]
