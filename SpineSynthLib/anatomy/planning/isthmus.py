"""The axis and the narrowest cross-section of one pedicle.

Constants named `*_LEVELS` are fractions of the local pitch, so that they scale with the patient.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import L5, T1, T12, T13
from SpineSynthLib.anatomy.local_frames import LocalFrame, get_mask_points_lps
from SpineSynthLib.anatomy.mask_sampling import cast_rays, compute_voxel_size_mm, sample_nearest
from SpineSynthLib.anatomy.nearest_points import find_nearest_points
from SpineSynthLib.anatomy.planning.line_search import LineFamily, make_line_frame
from SpineSynthLib.imaging.mask_operations import select_rows
from SpineSynthLib.imaging.volume import Array, Volume

MIN_ROOT_OFFSET_LEVELS = 0.15
NEIGHBOURHOOD_LEVELS = 0.75
TYPICAL_ISTHMUS_LEVELS = 0.15
"""The typical distance of the isthmus behind the middle of the body's posterior wall."""
MAX_SHIFT_BEHIND_ROOT_LEVELS = 0.03
SEARCH_HALF_LENGTH_LEVELS = 0.2
FLARE_LEVELS = 0.12
"""The widening behind the isthmus that marks the lamina or the transverse process."""
AXIS_HALF_LENGTH_LEVELS = 0.2
ISTHMUS_HALF_LENGTH_LEVELS = 0.15
SECTION_STEP_LEVELS = 0.025
RAY_LENGTH_LEVELS = 0.55
RAY_STEP_LEVELS = 0.025
CHORD_OFFSETS = np.array([-0.1, 0, 0.1])
"""The offsets of the parallel chords that are averaged, as fractions of the section's other dimension."""
MAX_TYPICAL_DEVIATION_DEG = 28
"""Deviations from the typical direction cost steeply from here. This decides the axis of a very short pedicle."""
MAX_STAIRCASE_MM = 1.0
WAIST_RISE_VOXELS = (0.8, 1.8)
_STEPS = np.arange(-2.0, 3)


@dataclass(frozen=True)
class Isthmus:
    """A pedicle's narrowest part.

    Attributes:
        frame: Centred on the isthmus, with y posterior along the pedicle's axis and x along its width.
        width_mm: The least transverse chord. It is 0 if the pedicle is interrupted.
        height_mm: The least vertical chord.
        walls_lps: The (2, n, 3) left and right end points of the chords that give `width_mm`.
    """

    frame: LocalFrame
    width_mm: float
    height_mm: float
    walls_lps: Array

    @property
    def direction(self) -> Array:
        """The unit vector along the axis, into the body."""
        return -self.frame.axes[:, 1]

    def compute_angles_deg(self, vertebra: LocalFrame) -> tuple[float, float]:
        """Return the transverse and the sagittal angle of the axis, which are positive medially and caudally."""
        left, back, up = self.direction @ vertebra.axes
        medial = -np.sign(vertebra.to_local(self.frame.centre_lps)[0]) * left
        return float(np.degrees(np.arctan2(medial, -back))), float(np.degrees(np.arcsin(-up)))


def find_junction_points_lps(mask: Volume, body_mask: Volume) -> Array:
    """Return the (n, 3) voxels of the posterior elements that share a face with the body."""
    body, dilated = body_mask.array, body_mask.array.copy()
    for axis in range(3):
        source, target = np.moveaxis(body, axis, 0), np.moveaxis(dilated, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return get_mask_points_lps(mask.with_array(dilated & mask.array & ~body))


def find_root_lps(junction_lps: Array, surface_lps: Array, frame: LocalFrame, side_sign: int) -> Array | None:
    """Return the deepest junction point on the left (`side_sign` 1) or right (-1) of `frame`, or None."""
    x, y, _ = frame.to_local(junction_lps).T
    candidates = junction_lps[(side_sign * x > MIN_ROOT_OFFSET_LEVELS * frame.size_mm) & (y > 0)]
    if not len(candidates):
        return None
    is_near = ((surface_lps > candidates.min(axis=0) - 2) & (surface_lps < candidates.max(axis=0) + 2)).all(axis=1)
    if not is_near.any():
        return None
    depths_mm = find_nearest_points(candidates, select_rows(surface_lps, is_near))[0]
    return np.average(candidates, axis=0, weights=depths_mm**8)


def make_initial_axis(
    label: int, mask: Volume, root_lps: Array, frame: LocalFrame, side_sign: int, posterior_wall_mm: float
) -> LocalFrame:
    """Return the typical axis of a pedicle of `label` through `root_lps`.

    The origin moves through `mask` towards the typical isthmus. `posterior_wall_mm` is the body's extent in `frame`.
    """
    level = T12 if label == T13 else label
    transverse = np.radians(np.interp(level, (T1, 11, T12, 22, L5), (27, 12, 5, 14, 28)))
    sagittal = np.radians(np.interp(level, (T1, 17, 20, L5), (14, 14, 3, 0)))
    direction = frame.axes @ (-side_sign * np.tan(transverse), -1, -np.tan(sagittal))
    advance_mm = frame.to_local(root_lps)[1] - posterior_wall_mm - TYPICAL_ISTHMUS_LEVELS * frame.size_mm
    path_lps = root_lps + np.outer(
        np.linspace(0, max(advance_mm, -MAX_SHIFT_BEHIND_ROOT_LEVELS * frame.size_mm), 12), direction
    )
    inside_count = np.cumprod(sample_nearest(mask, path_lps)).sum()
    return make_line_frame(path_lps[max(inside_count - 1, 0)], direction, frame.up, frame.size_mm)


def fit_isthmus(mask: Volume, surface_lps: Array, initial: LocalFrame, up: Array) -> Isthmus:
    """Fit the pedicle of `mask` near the origin of `initial`. `surface_lps` is the surface of `mask`.

    The axis is that of the widest elliptical cylinder through the isthmus.
    """
    size_mm = initial.size_mm
    offsets = surface_lps - initial.centre_lps
    surface_lps = select_rows(surface_lps, np.square(offsets).sum(axis=1) < (NEIGHBOURHOOD_LEVELS * size_mm) ** 2)
    axis = _refine_axis(initial, initial, surface_lps, up, ISTHMUS_HALF_LENGTH_LEVELS, 0.7, 1)
    axis, aspect = _centre_on_narrowest_section(mask, axis)
    for step in (0.6, 0.3, 0.12):
        axis = _refine_axis(axis, initial, surface_lps, up, AXIS_HALF_LENGTH_LEVELS, aspect, step)
    return _measure_isthmus(mask, axis, aspect)


def _refine_axis(
    axis: LocalFrame,
    initial: LocalFrame,
    surface_lps: Array,
    up: Array,
    half_length_levels: float,
    aspect: float,
    step: float,
) -> LocalFrame:
    """Return the line near `axis` that is farthest from the surface, with heights multiplied by `aspect`."""
    points = axis.to_local(surface_lps)
    points = select_rows(points, np.abs(points[:, 1]) < half_length_levels * axis.size_mm)
    if not len(points):
        return axis
    squared_radii = points[:, 0] ** 2 + (aspect * points[:, 2]) ** 2
    points = points[squared_radii <= (np.sqrt(squared_radii.min()) + (0.1 + 0.15 * step) * axis.size_mm) ** 2]
    offsets_mm, slopes = 0.04 * axis.size_mm * step * _STEPS[1:-1], 0.16 * step * _STEPS
    family = LineFamily.from_ranges(axis, offsets_mm, slopes, offsets_mm / aspect, slopes)
    # The sum of distance**-8 is a smooth minimum, which averages the voxel staircase.
    proximity = np.square(np.square(1 / (family.compute_squared_distances(points, aspect) + np.float32(0.1))))
    centres, directions = family.get_lines_lps()
    deviations_deg = np.degrees(np.arccos(np.minimum(-directions @ initial.axes[:, 1], 1)))
    costs = np.log(proximity.sum(axis=1)) + (deviations_deg / MAX_TYPICAL_DEVIATION_DEG) ** 6
    best_index = costs.argmin()
    return make_line_frame(centres[best_index], directions[best_index], up, axis.size_mm)


def _cast_chords(mask: Volume, axis: LocalFrame, starts_lps: Array, column: int) -> Array:
    """Return the (2, ...) distances from `starts_lps` to the surface, along and against that `column` of `axis`."""
    directions = np.multiply.outer([1, -1], axis.axes[:, column]).reshape(2, *[1] * (starts_lps.ndim - 1), 3)
    return cast_rays(mask, starts_lps, directions, RAY_LENGTH_LEVELS * axis.size_mm, RAY_STEP_LEVELS * axis.size_mm)


def _make_section_centres(mask: Volume, axis: LocalFrame, half_length_levels: float) -> Array:
    """Return points of `axis` within `half_length_levels`, from anterior to where the pedicle flares into the arch."""
    count = round(half_length_levels / SECTION_STEP_LEVELS)
    y_mm = np.arange(-count, count + 1) * SECTION_STEP_LEVELS * axis.size_mm
    centres = axis.centre_lps + np.outer(y_mm, axis.axes[:, 1])
    widths_mm = _cast_chords(mask, axis, centres, 0).sum(axis=0)
    is_flared = widths_mm > np.minimum.accumulate(widths_mm) + FLARE_LEVELS * axis.size_mm
    return centres[~np.logical_or.accumulate(is_flared)]


def _centre_on_narrowest_section(mask: Volume, axis: LocalFrame) -> tuple[LocalFrame, float]:
    """Return `axis` moved to the centre of its smallest cross-section, and that section's width per height."""
    centres = _make_section_centres(mask, axis, SEARCH_HALF_LENGTH_LEVELS)
    across_mm, vertical_mm = _cast_chords(mask, axis, centres, 0), _cast_chords(mask, axis, centres, 2)
    widths_mm, heights_mm = across_mm.sum(axis=0), vertical_mm.sum(axis=0)
    areas = ndimage.uniform_filter1d(widths_mm * heights_mm, 3) + 1e-3
    weights = (areas.min() / areas) ** 16
    shifts = np.array([across_mm[0] - across_mm[1], np.zeros(len(centres)), vertical_mm[0] - vertical_mm[1]]).T / 2
    centre = np.average(centres + shifts @ axis.axes.T, axis=0, weights=weights)
    aspect = np.clip(weights @ widths_mm / (weights @ heights_mm + 1e-3), 0.35, 1.2)
    return LocalFrame(centre, axis.axes, axis.size_mm), float(aspect)


def _measure_isthmus(mask: Volume, axis: LocalFrame, aspect: float) -> Isthmus:
    """Return the least width and height of the sections near the origin of `axis`, each a mean of adjacent chords."""
    centres = _make_section_centres(mask, axis, ISTHMUS_HALF_LENGTH_LEVELS)
    left, _, up = axis.axes.T
    typical_width_mm = _cast_chords(mask, axis, axis.centre_lps[None], 0).sum()
    row_starts = centres[:, None] + np.outer(CHORD_OFFSETS * typical_width_mm / aspect, up)
    across_mm = _cast_chords(mask, axis, row_starts, 0)
    vertical_mm = _cast_chords(mask, axis, centres[:, None] + np.outer(CHORD_OFFSETS * typical_width_mm, left), 2)
    widths_mm, heights_mm = (chords_mm.sum(axis=0).mean(axis=1) for chords_mm in (across_mm, vertical_mm))
    width_mm, narrowest = _estimate_minimum_mm(widths_mm, compute_voxel_size_mm(mask.grid, left))
    height_mm, _ = _estimate_minimum_mm(heights_mm, compute_voxel_size_mm(mask.grid, up))
    walls_lps = row_starts[narrowest] + (across_mm[:, narrowest] * np.array([1, -1])[:, None, None])[..., None] * left
    return Isthmus(axis, width_mm if widths_mm.all() else 0, height_mm, walls_lps.reshape(2, -1, 3))


def _estimate_minimum_mm(sizes_mm: Array, voxel_mm: float) -> tuple[float, Array]:
    """Return the minimum of the profile `sizes_mm` without its voxel staircase, and the mask of the sections used.

    The sections within one voxel of the smallest are averaged, which is unbiased for a straight tube. That mean is too
    large at a waist, so it moves up to halfway to the smallest where the profile rises at both ends.
    """
    smallest_mm, staircase_mm = sizes_mm.min(), min(voxel_mm, MAX_STAIRCASE_MM)
    is_used = sizes_mm <= smallest_mm + staircase_mm
    rise_voxels = (sizes_mm[[0, -1]].min() - smallest_mm) / staircase_mm
    weight = np.interp(rise_voxels, WAIST_RISE_VOXELS, (0, 0.5))
    return float(weight * smallest_mm + (1 - weight) * sizes_mm[is_used].mean()), is_used
