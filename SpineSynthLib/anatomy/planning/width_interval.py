"""The uncertainty interval of a pedicle's width."""

import numpy as np
from scipy import special

from SpineSynthLib.anatomy.mask_sampling import make_rays, sample_nearest
from SpineSynthLib.anatomy.planning.isthmus import Isthmus
from SpineSynthLib.anatomy.planning.label_source import LabelSource
from SpineSynthLib.imaging.volume import Array

COVERAGE = 0.95
SHARED_ERROR_MM = 0.5
"""The standard deviation of the network's error that all samples share. benchmarks/pedicles.py checks the coverage."""
VOTE_RAY_STEP_MM = 0.5


def compute_width_interval_mm(isthmus: Isthmus, source: LabelSource) -> tuple[float, float]:
    """Return the `COVERAGE` interval of the width of `isthmus`.

    Each of the two walls is uniformly uncertain within one voxel of the scan, measured across the pedicle. Labels from
    the network add `SHARED_ERROR_MM` and the variance of the width between the Monte Carlo samples.
    """
    variance = 2 * source.compute_resolution_mm(isthmus.frame.axes[:, 0]) ** 2 / 12
    if source.metadata.votes is not None and source.metadata.sample_count > 1:
        variance += SHARED_ERROR_MM**2 + _compute_sample_widths_mm(isthmus, source).var(ddof=1)
    half_width_mm = float(special.ndtri((1 + COVERAGE) / 2) * np.sqrt(variance))
    return max(isthmus.width_mm - half_width_mm, 0), isthmus.width_mm + half_width_mm


def _compute_sample_widths_mm(isthmus: Isthmus, source: LabelSource) -> Array:
    """Return the length of bone that each sample predicts along the isthmus's chords, extended by half each way."""
    assert source.metadata.votes is not None
    left = isthmus.frame.axes[:, 0]
    starts_lps = isthmus.walls_lps.mean(axis=0) - isthmus.width_mm * left
    points_lps = make_rays(starts_lps, left, 2 * isthmus.width_mm, VOTE_RAY_STEP_MM)
    bits = sample_nearest(source.metadata.votes, points_lps)
    is_bone = (bits >> np.arange(source.metadata.sample_count, dtype=np.uint32)[:, None, None]) & 1
    return VOTE_RAY_STEP_MM * is_bone.sum(axis=2).mean(axis=1)
