"""Volumes that store only one box, so that their memory does not grow with the field of view."""

from collections.abc import Callable
from typing import Any

import numpy as np

from SpineSynthLib.imaging.volume import (
    EMPTY_BOX,
    WHOLE_BOX,
    Array,
    Box,
    Grid,
    Volume,
    VoxelUpdate,
    localise_box,
    merge_boxes,
)


class LazyVolume(Volume):
    """Stores the voxels of `stored_box` of `grid`, and computes others when they are read.

    `compute_voxels` returns a new array for a box with explicit bounds. A crop inside `stored_box` is a view, and any
    other crop is a copy. The first use of `array` computes and stores all voxels.
    """

    def __init__(self, grid: Grid, stored_box: Box, compute_voxels: Callable[[Box], Array]) -> None:
        object.__setattr__(self, "ijk_to_lps", grid.ijk_to_lps)
        object.__setattr__(self, "sform", grid.sform)
        self._grid, self._compute_voxels, self._updates = grid, compute_voxels, list[VoxelUpdate]()
        stored_box = grid.clip_box(stored_box)
        self._stored = stored_box, compute_voxels(stored_box)

    def __reduce__(self) -> tuple[Any, ...]:
        return Volume, (self.array, self.ijk_to_lps, self.sform)

    @property
    def array(self) -> Array:  # type: ignore[override]
        if self._stored[1].shape != self._grid.shape_zyx:
            self.crop_for_writing(WHOLE_BOX)
        return self._stored[1]

    @property
    def grid(self) -> Grid:
        return self._grid

    def crop(self, box: Box) -> Volume:
        box, (stored_box, stored) = self._grid.clip_box(box), self._stored
        overlap = stored[localise_box(box, stored_box)]
        grid = self._grid.crop(box)
        if overlap.shape == grid.shape_zyx:
            return Volume(overlap, grid.ijk_to_lps)
        array = np.ascontiguousarray(self._compute_voxels(box))
        for update in self._updates:
            update(array, box)
        array[localise_box(stored_box, box)] = overlap
        return Volume(array, grid.ijk_to_lps)

    def crop_for_writing(self, box: Box) -> Volume:
        stored_box = merge_boxes(self._stored[0], self._grid.clip_box(box))
        self._stored = stored_box, self.crop(stored_box).array
        return self.crop(box)

    def update_voxels(self, update: VoxelUpdate) -> None:
        stored_box, stored = self._stored
        update(stored, stored_box)
        self._updates.append(update)


class SparseVolume(LazyVolume):
    """`values` in `box` of `grid`, and zeros elsewhere. `values` is shared until a voxel outside `box` is stored."""

    def __init__(self, values: Array, box: Box, grid: Grid) -> None:
        dtype = values.dtype
        super().__init__(grid, EMPTY_BOX, lambda region: np.zeros(grid.crop(region).shape_zyx, dtype))
        self._stored = grid.clip_box(box), values

    @property
    def support_box(self) -> Box:
        return super().support_box if self._updates else self._stored[0]


def map_voxels(function: Callable[[Array], Array], volume: Volume, stored_box: Box = EMPTY_BOX) -> Volume:
    """Return `function` of each voxel of `volume`, computed when it is read. `function` must return a new array."""
    return LazyVolume(volume.grid, stored_box, lambda box: function(volume.crop(box).array))
