"""The geometry of one vertebra, and the validity of its angles given the field of view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.label_maps import find_boundary_voxels
from SpineSynthLib.anatomy.levels import C2
from SpineSynthLib.anatomy.local_frames import (
    BACK,
    LocalFrame,
    compute_running_median,
    get_mask_points_lps,
    make_axes,
    make_axial_rotation,
)
from SpineSynthLib.anatomy.morphometry.end_plates import EndPlate, VertebralBody, fit_body
from SpineSynthLib.imaging.volume import Array, Volume

MAX_TRUNCATED_FRACTION = 0.3
MIN_WIDTH_PER_DEPTH = 0.7
MIN_TRUNCATED_WIDTH_PER_DEPTH = 1.05
MAX_MISALIGNMENT_DEG = 40
MAX_HEIGHT_LEVELS = 1.25
MIN_SIZE_FRACTION = 0.65
MIN_ARCH_FRACTION = 0.12
MAX_ROTATION_DEG = 60
MIN_SYMMETRY = 0.5


@dataclass(frozen=True)
class VertebraGeometry:
    """A fitted vertebra.

    Attributes:
        label: The VerSe number.
        body: The fitted vertebral body.
        is_sagittal_valid: Whether the sagittal slopes of the plates are reliable.
        is_coronal_valid: Whether their coronal tilts are reliable as well.
        rotation_deg: The axial rotation, positive where the body is rotated to the right; None if unknown.
        is_too_tall: Whether the body exceeds `MAX_HEIGHT_LEVELS`, and so may be several merged bodies.
        truncated_fraction: The body's area at the edge of the field of view, per area of its sagittal section.
    """

    label: int
    body: VertebralBody
    is_sagittal_valid: bool
    is_coronal_valid: bool
    rotation_deg: float | None
    is_too_tall: bool = False
    truncated_fraction: float = 0.0

    @property
    def plates(self) -> list[EndPlate]:
        """The fitted end plates, upper first."""
        return [plate for plate in (self.body.upper, self.body.lower) if plate]

    @property
    def axes(self) -> Array:
        """The left, posterior and superior axes as columns in LPS, including the axial rotation if it is known."""
        return make_axes(self.body.frame.up) @ make_axial_rotation(self.rotation_deg or 0)

    def compute_plate_line_lps(self, plate: EndPlate, back: Array = BACK) -> Array:
        """Return the (2, 3) right and left end points of the section through `plate` that is normal to `back`."""
        left = make_axes(plate.normal, back)[:, 0]
        return plate.centre_lps + np.outer([-0.5, 0.5], left) * self.body.width_mm

    def compute_wall_heights_mm(self) -> tuple[float, float] | None:
        """Return the anterior and posterior distances between the plates' planes, or None without two valid plates."""
        upper, lower, frame = self.body.upper, self.body.lower, self.body.frame
        if not (upper and lower and self.is_sagittal_valid):
            return None
        wall_points = frame.centre_lps + np.outer([-0.5, 0.5], self.axes[:, 1]) * self.body.depth_mm
        wall_vectors = upper.intersect_lines(wall_points, frame.up) - lower.intersect_lines(wall_points, frame.up)
        anterior_mm, posterior_mm = wall_vectors @ frame.up
        return float(anterior_mm), float(posterior_mm)


def compute_coronal_tilt_deg(normals: Array) -> Array:
    """Return the coronal tilt of planes with (..., 3) LPS `normals`; positive where the left side is lower."""
    return np.degrees(np.arctan2(normals[..., 0], normals[..., 2]))


def compute_sagittal_slope_deg(normals: Array) -> Array:
    """Return the sagittal slope of planes with (..., 3) LPS `normals`; positive where the anterior side is lower."""
    return np.degrees(np.arctan2(-normals[..., 1], normals[..., 2]))


def fit_vertebra(
    label: int, mask: Volume, body_mask: Volume, scanned: Volume, frame: LocalFrame
) -> VertebraGeometry | None:
    """Fit one vertebra from the initial `frame`. Return None if it has no measurable body.

    `mask`, `body_mask` and the field of view `scanned` share one crop of the 1 mm working grid.
    """
    body = fit_body(body_mask, scanned, frame, with_upper=label != C2)
    if body is None:
        return None
    bottom_mm, top_mm = np.percentile(get_mask_points_lps(body_mask) @ body.frame.up, (2, 98))
    if label != C2 and top_mm - bottom_mm > MAX_HEIGHT_LEVELS * frame.size_mm:
        return VertebraGeometry(
            label, body, is_sagittal_valid=False, is_coronal_valid=False, rotation_deg=None, is_too_tall=True
        )
    is_aligned = body.frame.up @ frame.up > np.cos(np.radians(MAX_MISALIGNMENT_DEG))
    is_sagittal_valid = bool(is_aligned and body.lower and (body.upper or label == C2))
    boundary_voxel_count = np.count_nonzero(find_boundary_voxels(body_mask, scanned))
    truncated_fraction = boundary_voxel_count / (body.depth_mm * body.height_mm + 1)
    if truncated_fraction < MAX_TRUNCATED_FRACTION:
        min_width_mm = MIN_WIDTH_PER_DEPTH * body.depth_mm
    else:
        min_width_mm = MIN_TRUNCATED_WIDTH_PER_DEPTH * max(body.depth_mm, 0.85 * frame.size_mm)
    is_coronal_valid = is_sagittal_valid and body.width_mm > min_width_mm
    has_arch = 1 - np.count_nonzero(body_mask.array) / np.count_nonzero(mask.array) > MIN_ARCH_FRACTION
    rotation_deg = None
    if is_coronal_valid and has_arch:
        rotation_deg = _estimate_rotation_deg(mask.with_array(mask.array & ~body_mask.array), body)
    return VertebraGeometry(
        label, body, is_sagittal_valid, bool(is_coronal_valid), rotation_deg, truncated_fraction=truncated_fraction
    )


def invalidate_undersized_bodies(vertebrae: Sequence[VertebraGeometry]) -> list[VertebraGeometry]:
    """Return `vertebrae` with the angles invalidated for bodies under `MIN_SIZE_FRACTION` of their neighbours' size.

    Such labels are incomplete. Height is checked only for the first and last body, because a low body between others is
    a real collapse.
    """
    if len(vertebrae) < 3:
        return list(vertebrae)
    sizes = np.array(
        [(vertebra.body.width_mm, vertebra.body.depth_mm, vertebra.body.height_mm) for vertebra in vertebrae]
    )
    is_undersized = sizes < MIN_SIZE_FRACTION * np.stack([compute_running_median(column) for column in sizes.T], axis=1)
    is_undersized[1:-1, 2] = False
    return [
        replace(vertebra, is_sagittal_valid=False, is_coronal_valid=False, rotation_deg=None) if is_small else vertebra
        for vertebra, is_small in zip(vertebrae, is_undersized.any(axis=1), strict=True)
    ]


def _estimate_rotation_deg(arch: Volume, body: VertebralBody) -> float | None:
    """Return the angle of the plane through the axis of `body` about which `arch` is most symmetric, or None.

    In polar coordinates a reflection reverses the angle, so one convolution scores all planes.
    """
    x, y, _ = LocalFrame(body.frame.centre_lps, make_axes(body.frame.up), 1).to_local(get_mask_points_lps(arch)).T
    radius = np.hypot(x, y) / body.frame.size_mm
    polar, _, _ = np.histogram2d(radius, np.degrees(np.arctan2(x, y)), (24, 360), ((0, 3), (-180, 180)))
    polar = np.sqrt(ndimage.gaussian_filter(polar, (0.7, 2)))
    symmetry = np.fft.irfft((np.fft.rfft(polar, 720) ** 2).sum(axis=0)) / (np.sum(polar**2) + 1e-9)
    angles = (np.arange(720) + 1) / 2 - 180
    best_index = np.where(np.abs(angles) <= MAX_ROTATION_DEG, symmetry, 0).argmax()
    return float(angles[best_index]) if symmetry[best_index] > MIN_SYMMETRY else None
