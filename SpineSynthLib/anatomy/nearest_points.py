"""Brute-force nearest-neighbour search, which is faster than a k-d tree for few queries or few targets."""

import numpy as np

from SpineSynthLib.imaging.volume import Array

CHUNK_PAIRS = 2**17


def find_nearest_points(points: Array, targets: Array) -> tuple[Array, Array]:
    """Return the distance from each of (n, 3) `points` to the nearest of (m, 3) `targets`, and that target's index."""
    indices = np.empty(len(points), np.intp)
    half_squared_norms = np.square(targets).sum(axis=1) / 2
    chunk_size = CHUNK_PAIRS // len(targets) + 1
    for start in range(0, len(points), chunk_size):
        scores = points[start : start + chunk_size] @ targets.T
        scores -= half_squared_norms
        indices[start : start + chunk_size] = scores.argmax(axis=1)
    offsets = targets.T.take(indices, axis=1) - points.T
    return np.sqrt(np.einsum("ij,ij->j", offsets, offsets)), indices
