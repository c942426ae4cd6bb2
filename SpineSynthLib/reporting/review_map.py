"""The review map: the probability that a voxel is wrongly labelled as bone or as background."""

import numpy as np

from SpineSynthLib.imaging.volume import Array

NEUTRAL_EPISTEMIC_HU, EPISTEMIC_OFFSET_HU, TEMPERATURE_EXPONENT = 64, 3, 0.7
"""Chosen on six `train` scans, by the fraction of their errors that the map ranks first."""
MIN_SCALED_ERROR = 0.001
"""Most voxels are below this, the precision of review.nii.gz, and scaling them would only cost time."""


def compute_error_probability(labels: Array, bone_probability: Array) -> Array:
    """Return the probability, per voxel, that the foreground/background decision in `labels` is wrong."""
    return np.abs((labels > 0) - bone_probability.clip(0, 1))


def compute_review_values(labels: Array, bone_probability: Array, epistemic_hu: Array) -> Array:
    """Return the error probability of `labels`, sharpened by a temperature below 1 where `epistemic_hu` is low.

    At an equal mean probability, the generator is wrong more often where its samples disagree. The values 0, 0.5 and 1
    are unchanged.
    """
    review = compute_error_probability(labels, bone_probability)
    indices = np.flatnonzero((review > MIN_SCALED_ERROR) & (review < 1 - MIN_SCALED_ERROR))
    error, epistemic_hu = review.take(indices), epistemic_hu.take(indices)
    temperature = ((epistemic_hu + EPISTEMIC_OFFSET_HU) / NEUTRAL_EPISTEMIC_HU).clip(max=1) ** TEMPERATURE_EXPONENT
    review.put(indices, 1 / (1 + np.exp(np.log(1 / error - 1) / temperature)))
    return review
