"""Partition of vertebrae into body and posterior elements by a thin-plate spline (Lessmann et al. 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.local_frames import LocalFrame, get_mask_points_lps
from SpineSynthLib.anatomy.partition.input_grid import (
    CELLS_PER_LEVEL,
    CENTRE_XYZ,
    SHAPE_ZYX,
    compute_occupancy,
    make_input_grid,
)
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box
from SpineSynthLib.threads import map_in_threads

POSTERIOR_OFFSET_CELLS = 0.3
"""Body outlines drawn on MR include slightly more of the pedicle roots than the training labels do."""
MAX_BODY_EXTENT_LEVELS = 2.0
SLIVER_THICKNESS_CELLS = 1.5
MIN_COMPONENT_FRACTION = 0.15
DISPLAYED_REGION_ZX = np.s_[3:-3, 1:-1]


@dataclass(frozen=True)
class CutSurface:
    """A height field on the input grid of `frame`: `heights[z, x]` is the surface's y index, in cells."""

    frame: LocalFrame
    heights: Array

    def compute_posterior_distance_cells(self, points_lps: Array) -> Array:
        """Return the signed distance of (n, 3) points posterior to the surface; infinite beyond a body's extent."""
        z, y, x = make_input_grid(self.frame).to_index(points_lps).T
        distances = y - ndimage.map_coordinates(self.heights, [z, x], order=1, mode="nearest")
        is_outside_x = np.abs(x - CENTRE_XYZ[0]) > SHAPE_ZYX[2] / 2
        is_outside_z = np.abs(z - CENTRE_XYZ[2]) > MAX_BODY_EXTENT_LEVELS * CELLS_PER_LEVEL
        return np.where(is_outside_x | is_outside_z, np.inf, distances)

    def get_points_lps(self) -> Array:
        """Return the (rows, columns, 3) LPS points of the displayed region of the surface."""
        z, x = np.indices(self.heights.shape)
        return make_input_grid(self.frame).to_lps(np.stack([z, self.heights, x], axis=-1)[DISPLAYED_REGION_ZX])


def predict_cut_surfaces(
    masks: Mapping[int, Volume], frames: Mapping[int, LocalFrame], weights: Path | None = None
) -> dict[int, CutSurface]:
    """Predict a cut surface for each of `masks` (1 mm working grid). `weights` defaults to the shipped network."""
    from SpineSynthLib.anatomy.partition.network import predict_heights  # torch is slow to import

    occupancies = map_in_threads(lambda label: compute_occupancy(masks[label], frames[label]).array, masks)
    heights = predict_heights(np.stack(list(occupancies.values())), weights) + POSTERIOR_OFFSET_CELLS
    return {label: CutSurface(frames[label], surface) for label, surface in zip(masks, heights, strict=True)}


def extract_body_mask(mask: Volume, cut: CutSurface) -> Volume:
    """Return the large components of `mask` anterior to `cut`, including adjacent slivers posterior to it."""
    distances = cut.compute_posterior_distance_cells(get_mask_points_lps(mask))
    shallow, deep = np.zeros((2, *mask.array.shape), bool)
    shallow[mask.array], deep[mask.array] = distances < SLIVER_THICKNESS_CELLS + 1, distances > SLIVER_THICKNESS_CELLS
    body = np.zeros_like(shallow)
    body[mask.array] = distances < 0
    if body.any():
        box = compute_bounding_box(shallow)
        remainders, remainder_count = ndimage.label(shallow[box] & ~body[box])
        is_sliver = np.bincount(remainders[deep[box]], minlength=remainder_count + 1) == 0
        components, component_count = ndimage.label(body[box] | (is_sliver[remainders] & shallow[box]))
        sizes = np.bincount(components[body[box]], minlength=component_count + 1)
        body[box] = (sizes >= MIN_COMPONENT_FRACTION * sizes.max())[components]
    return mask.with_array(body)
