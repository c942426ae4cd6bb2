"""The patient's own coronal plane: the roll about the long axis, from the vertebrae's axial rotation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import L5, L6
from SpineSynthLib.anatomy.local_frames import make_axes, make_axial_rotation
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import VertebraGeometry, compute_coronal_tilt_deg
from SpineSynthLib.imaging.volume import Array

CANDIDATE_ROLLS_DEG = np.arange(-50.0, 50.5)
CANDIDATE_COUPLINGS = np.linspace(0, 3, 7)
"""Axial rotation per coronal curvature (degrees per level). In scoliosis, the apex rotates to the convex side."""
MEAN_COUPLING = 1.5
MIN_VERTEBRA_COUNT = 2
MIN_PLATE_ELONGATION = 1.25
MAX_TRUNCATED_FRACTION = 0.1
ROTATION_SD_DEG = 2.0
ROTATION_SD_PER_CURVATURE = 0.5
COMMON_ROTATION_SD_DEG = 3.0
"""The rotation that all vertebrae in view can share without any roll."""
COMMON_PLATE_ROTATION_SD_DEG = 5.0
"""The same for rotations from end plates alone, whose outlines have a common skew."""
ROLLED_PROBABILITY = 0.2
ROLLED_SD_DEG = 15.0


@dataclass(frozen=True)
class PatientFrame:
    """The patient's rotation about the long axis, positive to the right, and its standard deviation."""

    roll_deg: float = 0.0
    roll_sd_deg: float = 0.0

    @property
    def axes(self) -> Array:
        """The patient's left, posterior and superior unit vectors in LPS, as columns."""
        return make_patient_axes(self.roll_deg)


def make_patient_axes(roll_deg: float | Array) -> Array:
    """Return the left, posterior and superior axes as columns in LPS, for a patient rolled to the right."""
    return make_axial_rotation(roll_deg)


def compute_rotation_deg(vertebra_axes: Array) -> Array:
    """Return the axial rotation of (..., 3, 3) `vertebra_axes` in their coordinate system, positive to the right."""
    return np.degrees(np.arctan2(-vertebra_axes[..., 1, 0], vertebra_axes[..., 1, 1]))


def estimate_patient_frame(vertebrae: Sequence[VertebraGeometry]) -> PatientFrame:
    """Return the posterior mean of the roll, or 0 if fewer than `MIN_VERTEBRA_COUNT` rotations are known.

    A vertebra's rotation is modelled as the roll plus a non-negative multiple of the coronal curvature at its level,
    with a scatter that grows with the curvature. The neutral vertebrae therefore decide, and an apex does not.
    The last lumbar vertebra follows the pelvis, so it always counts as neutral.
    """
    known = [(vertebra, axes) for vertebra in vertebrae if (axes := _estimate_axes(vertebra)) is not None]
    if len(known) < MIN_VERTEBRA_COUNT:
        return PatientFrame()
    axes = np.einsum("rij,vik->rvjk", make_patient_axes(CANDIDATE_ROLLS_DEG), [axes for _, axes in known])
    steps = [
        np.linalg.norm(lower.body.frame.centre_lps - upper.body.frame.centre_lps) / upper.body.frame.size_mm
        for (upper, _), (lower, _) in pairwise(known)
    ]
    positions, tilts_deg = np.cumsum([0, *np.maximum(steps, 0.5)]), compute_coronal_tilt_deg(axes[..., 2])
    curvatures = -np.gradient(tilts_deg, positions, axis=1, edge_order=2 if len(known) > 2 else 1)
    nearby_curvatures = ndimage.maximum_filter1d(np.abs(curvatures), 3, axis=1, mode="nearest")
    if known[-1][0].label in (L5, L6):
        curvatures[:, -1] = nearby_curvatures[:, -1] = 0
    scales = np.hypot(ROTATION_SD_DEG, ROTATION_SD_PER_CURVATURE * nearby_curvatures)
    residuals = compute_rotation_deg(axes) - np.multiply.outer(CANDIDATE_COUPLINGS, curvatures)
    log_likelihoods = -(2.5 * np.log1p((residuals / scales) ** 2 / 4) + np.log(scales)).sum(axis=2)  # Student's t, 4.
    likelihood = np.exp(-CANDIDATE_COUPLINGS / MEAN_COUPLING) @ np.exp(log_likelihoods - log_likelihoods.max())

    has_arches = any(vertebra.rotation_deg is not None for vertebra, _ in known)
    common_sd_deg = COMMON_ROTATION_SD_DEG if has_arches else COMMON_PLATE_ROTATION_SD_DEG
    rolled, level = (
        probability * likelihood * np.exp(-0.5 * (CANDIDATE_ROLLS_DEG / sd_deg) ** 2) / sd_deg
        for probability, sd_deg in (
            (ROLLED_PROBABILITY, ROLLED_SD_DEG),
            (1 - ROLLED_PROBABILITY, common_sd_deg),
        )
    )
    weights = rolled / (rolled + level).sum()
    roll_deg = float(weights @ CANDIDATE_ROLLS_DEG)
    return PatientFrame(round(roll_deg, 1) + 0.0, float(np.sqrt(weights @ CANDIDATE_ROLLS_DEG**2 - roll_deg**2)))


def _estimate_axes(vertebra: VertebraGeometry) -> Array | None:
    """Return the axes of `vertebra` from its arch, else from the long axis of oval end plates, else None."""
    if vertebra.rotation_deg is not None:
        return vertebra.axes
    if not vertebra.is_coronal_valid or vertebra.truncated_fraction > MAX_TRUNCATED_FRACTION:
        return None
    axes = make_axes(vertebra.body.frame.up)
    points_lps = np.concatenate([plate.points_lps - plate.points_lps.mean(axis=0) for plate in vertebra.plates])
    variances, directions = np.linalg.eigh(np.cov((points_lps @ axes[:, :2]).T))
    lateral, posterior = directions[:, 0]
    if variances[1] < MIN_PLATE_ELONGATION**2 * variances[0] or abs(lateral) > abs(posterior):
        return None
    return make_axes(axes[:, 2], np.sign(posterior) * axes[:, :2] @ directions[:, 0])
