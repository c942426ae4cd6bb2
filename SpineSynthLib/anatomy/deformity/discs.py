"""The label map and the wedging of the intervertebral discs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.label_maps import MIN_COMPONENT_MM3, TRUNCATION_MARGIN_VOXELS
from SpineSynthLib.anatomy.levels import DISC_LABEL
from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes
from SpineSynthLib.anatomy.morphometry.end_plates import EndPlate
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import (
    VertebraGeometry,
    compute_coronal_tilt_deg,
    compute_sagittal_slope_deg,
)
from SpineSynthLib.imaging.mask_operations import find_mask_indices, select_rows
from SpineSynthLib.imaging.volume import Array, Grid, Volume
from SpineSynthLib.threads import map_in_threads

SEARCH_RADIUS_LEVELS = 1.15
CORE_RADIUS_LEVELS = 0.6
SEARCH_DEPTH_LEVELS = (0.1, 0.95)
MIN_SEGMENTED_FRACTION = 0.25
"""The fraction of the space between the end plates that a segmented disc must fill to be used."""


@dataclass(frozen=True)
class Disc:
    """One disc: its (n, 3) voxel indices, and whether they are segmented or the space between the end plates."""

    indices_zyx: Array
    is_segmented: bool

    def is_truncated(self, scanned: Volume) -> bool:
        """Return whether the disc reaches the edge of the field of view `scanned`, the grid of `indices_zyx`."""
        indices, shape, margin = self.indices_zyx, scanned.array.shape, TRUNCATION_MARGIN_VOXELS
        if indices.min() < margin or (indices + margin >= shape).any():
            return True
        strides = margin * np.array([shape[1] * shape[2], shape[2], 1])
        neighbours = np.add.outer(np.r_[strides, -strides], np.ravel_multi_index(tuple(indices.T), shape))
        return not scanned.array.take(neighbours).all()


@dataclass(frozen=True)
class DiscWedge:
    """The wedge between two plates, in the disc's own frame. The angles are positive if open to the right or front."""

    anterior_height_mm: float
    posterior_height_mm: float
    coronal_deg: float
    sagittal_deg: float


def measure_disc_wedge(upper: VertebraGeometry, top: EndPlate, bottom: EndPlate) -> DiscWedge:
    """Measure the wedge between `top`, the lower plate of the vertebra `upper`, and `bottom`, the plate below it."""
    axes = make_axes(top.normal + bottom.normal, upper.axes[:, 1])
    _, back, up = axes.T
    wall_points = (top.centre_lps + bottom.centre_lps) / 2 + np.outer([-0.5, 0.5], back) * upper.body.depth_mm
    heights_mm = (top.intersect_lines(wall_points, up) - bottom.intersect_lines(wall_points, up)) @ up
    normals = np.array([top.normal, bottom.normal]) @ axes
    tilts_deg, slopes_deg = compute_coronal_tilt_deg(normals), compute_sagittal_slope_deg(normals)
    anterior_mm, posterior_mm = heights_mm.clip(0)
    return DiscWedge(anterior_mm, posterior_mm, tilts_deg[0] - tilts_deg[1], slopes_deg[1] - slopes_deg[0])


def find_discs(labels: Volume, soft_tissue: Array | None, spine_model: SpineModel) -> dict[int, Disc]:
    """Return the disc below each vertebra. No disc overlaps `labels` or another disc.

    Args:
        labels: The vertebrae on the working grid.
        soft_tissue: A map with `DISC_LABEL` on the same grid. Discs that it lacks are the disc spaces.
        spine_model: The fit of `labels`.
    """
    discs, frames, spaces = {}, spine_model.body_frames, spine_model.disc_spaces
    is_occupied = labels.array > 0

    def find_candidates(label: int) -> tuple[Array, Array]:
        space, empty = spaces.get(label), np.zeros((0, 3), int)
        derived = space.find_voxels(labels.grid) if space else empty
        if soft_tissue is None:
            return empty, derived
        lower_frame = frames.get(space.lower_label) if space else None
        return _find_voxels_between(labels.with_array(soft_tissue), frames[label], lower_frame), derived

    for label, candidates in map_in_threads(find_candidates, frames).items():
        segmented, derived = (select_rows(indices, ~is_occupied[*indices.T]) for indices in candidates)
        segmented = _select_core_components(segmented, labels.grid, frames[label])
        is_segmented = len(segmented) > MIN_SEGMENTED_FRACTION * len(derived)
        if len(indices := segmented if is_segmented else derived):
            is_occupied[tuple(indices.T)] = True
            discs[label] = Disc(indices, is_segmented)
    return discs


def make_disc_volume(labels: Volume, discs: Mapping[int, Disc]) -> Volume | None:
    """Return the label map of `discs` on the grid of `labels`, or None if there is no disc."""
    array = np.zeros(labels.array.shape, np.uint8)
    for label, disc in discs.items():
        array[tuple(disc.indices_zyx.T)] = label
    return labels.with_array(array) if discs else None


def _find_voxels_between(soft_tissue: Volume, upper: LocalFrame, lower: LocalFrame | None) -> Array:
    """Return the indices of the `DISC_LABEL` voxels that lie between `upper` and `lower`."""
    radius_mm = SEARCH_RADIUS_LEVELS * upper.size_mm
    min_depth_mm, max_depth_mm = np.multiply(SEARCH_DEPTH_LEVELS, upper.size_mm)
    corners = np.array(list(product((-radius_mm, radius_mm), (-radius_mm, radius_mm), (0, -1.2 * upper.size_mm))))
    box = soft_tissue.grid.get_covering_box(upper.to_lps(corners))
    indices = find_mask_indices(soft_tissue.array[box] == DISC_LABEL) + [axis.start for axis in box]
    points_lps = soft_tissue.grid.to_lps(indices)
    x, y, z = upper.to_local(points_lps).T
    is_above_lower = lower.to_local(points_lps)[:, 2] > 0 if lower else -z < max_depth_mm
    return select_rows(indices, (-z > min_depth_mm) & is_above_lower & (x**2 + y**2 < radius_mm**2))


def _select_core_components(indices: Array, grid: Grid, frame: LocalFrame) -> Array:
    """Return those `indices` of `grid` whose connected component lies on the column, near the axis of `frame`."""
    if not len(indices):
        return indices
    x, y, _ = frame.to_local(grid.to_lps(indices)).T
    is_core = x**2 + y**2 < (CORE_RADIUS_LEVELS * frame.size_mm) ** 2
    tight_indices = tuple((indices - indices.min(axis=0)).T)
    tight_mask = np.zeros(np.ptp(indices, axis=0) + 1, bool)
    tight_mask[tight_indices] = True
    components = ndimage.label(tight_mask)[0][tight_indices]
    is_kept = np.bincount(components, is_core) >= MIN_COMPONENT_MM3
    return select_rows(indices, is_kept[components])
