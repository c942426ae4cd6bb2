"""Uncertainty intervals of end-plate angles, from the Monte Carlo samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from SpineSynthLib.anatomy.morphometry.end_plates import EndPlate
from SpineSynthLib.anatomy.morphometry.spinal_curves import AngleSpan
from SpineSynthLib.imaging.volume import Array, Volume

COVERAGE = 0.95
SHARED_ERROR_DEG = 1.5
"""The standard deviation of the error common to all samples, such as discretisation error."""
RAY_OFFSETS_MM = np.arange(-3, 3.5)


@dataclass(frozen=True)
class SampleVotes:
    """A uint32 volume `bits` with bit s set where sample s predicts vertebra, for s below `sample_count`."""

    bits: Volume
    sample_count: int


def compute_sample_normals(plate: EndPlate, votes: SampleVotes) -> Array:
    """Return the (sample_count, 3) unnormalised normals of `plate`, linearised in each sample's displacement."""
    outward_normal = plate.outward_sign * plate.normal
    indices = votes.bits.grid.to_index(plate.points_lps + RAY_OFFSETS_MM[:, None, None] * outward_normal)
    bits = ndimage.map_coordinates(votes.bits.array, np.moveaxis(indices, -1, 0), order=0, mode="nearest")
    bone_mm = ((bits >> np.arange(votes.sample_count, dtype=np.uint32)[:, None, None]) & 1).sum(axis=1)
    return plate.normal + plate.outward_sign * (bone_mm - bone_mm.mean(axis=0)) @ plate.normal_jacobian.T


def compute_interval_half_width_deg(
    span: AngleSpan, compute_angle_deg: Callable[[Array], Array], votes: SampleVotes | None
) -> float | None:
    """Return the half-width of the `COVERAGE` interval of the angle between the plates of `span`.

    `compute_angle_deg` maps (n, 3) normals to angles. The result is None if `votes` has fewer than two samples.
    """
    if votes is None or votes.sample_count < 2:
        return None
    upper_angles_deg = compute_angle_deg(compute_sample_normals(span.upper_plate, votes))
    lower_angles_deg = compute_angle_deg(compute_sample_normals(span.lower_plate, votes))
    angles_deg = upper_angles_deg - lower_angles_deg
    quantile = (1 + COVERAGE) / 2
    sampling_half_width = special.stdtrit(votes.sample_count - 1, quantile) * angles_deg.std(ddof=1)
    return float(np.hypot(sampling_half_width, special.ndtri(quantile) * SHARED_ERROR_DEG))
