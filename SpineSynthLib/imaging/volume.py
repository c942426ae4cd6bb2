"""Voxel arrays with their geometry in patient coordinates (LPS, mm)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Box = tuple[slice, ...]
type VoxelUpdate = Callable[[Array, Box], None]
"""Modifies in place an array that holds the given box of a volume."""

WHOLE_BOX, EMPTY_BOX = np.s_[:, :, :], np.s_[0:0, 0:0, 0:0]
AIR_HU = -1000
PROBABILITY_STEPS = 255
"""Results store the bone probability in this many steps. Rounding to them makes a reopened result resample equally."""
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
SLAB_VOXELS = 2**20


@dataclass(frozen=True, eq=False)
class NiftiSform:
    """A NIfTI sform that ITK ignores in favour of the qform, but nibabel uses. It is copied to files on its grid."""

    code: int
    ijk_to_ras: Array


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel lattice. The 4x4 matrix `ijk_to_lps` maps (x, y, z) indices to LPS mm and may contain shear."""

    shape_zyx: tuple[int, ...]
    ijk_to_lps: Array
    sform: NiftiSform | None = None

    @property
    def spacing_zyx_mm(self) -> Array:
        return np.linalg.norm(self.ijk_to_lps[:3, 2::-1], axis=0)

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.ijk_to_lps[:3, :3])))

    def to_lps(self, indices_zyx: Array) -> Array:
        """Convert continuous voxel indices, of shape (..., 3), to positions in LPS mm."""
        return transform_points(indices_zyx, self.ijk_to_lps[:3, 2::-1], self.ijk_to_lps[:3, 3])

    def to_index(self, points_lps: Array) -> Array:
        """Convert positions in LPS mm, of shape (..., 3), to continuous zyx indices."""
        inverse = np.linalg.inv(self.ijk_to_lps)
        return transform_points(points_lps, inverse[2::-1, :3], inverse[2::-1, 3])

    def get_corners_lps(self) -> Array:
        """Return the corners of the grid's extent, at the outer voxel faces, with shape (8, 3)."""
        return self.to_lps(np.array(list(product(*[(-0.5, size - 0.5) for size in self.shape_zyx]))))

    def get_covering_box(self, points_lps: Array) -> Box:
        """Return the box of voxels that covers `points_lps`, of shape (n, 3), clipped to the grid."""
        indices = self.to_index(points_lps)
        starts, stops = (bound.astype(int).clip(0, self.shape_zyx) for bound in (indices.min(0), indices.max(0) + 2))
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def clip_box(self, box: Box) -> Box:
        """Return `box` with explicit bounds inside the grid."""
        return tuple(slice(*axis.indices(size)[:2]) for size, axis in zip(self.shape_zyx, box, strict=True))

    def crop(self, box: Box) -> "Grid":
        """Return the subgrid in `box`. The steps of the slices must be 1."""
        ranges = [range(size)[axis] for size, axis in zip(self.shape_zyx, box, strict=True)]
        matrix = self.ijk_to_lps.copy()
        matrix[:3, 3] = self.to_lps(np.array([axis.start for axis in ranges]))
        return Grid(tuple(map(len, ranges)), matrix)

    def split_into_slabs(self, max_voxels: int | None = None, multiple: int = 1) -> list[Box]:
        """Partition the grid along z into boxes of at most `max_voxels` or `SLAB_VOXELS`, or of `multiple` slices.

        Each box starts at a multiple of `multiple`.
        """
        slice_count = (max_voxels or SLAB_VOXELS) // (self.shape_zyx[1] * self.shape_zyx[2])
        slice_count = multiple * max(slice_count // multiple, 1)
        return [np.s_[start : start + slice_count, :, :] for start in range(0, self.shape_zyx[0], slice_count)]


@dataclass(frozen=True, eq=False)
class Volume:
    """A voxel array in zyx order, with the 4x4 matrix that maps (x, y, z) indices to LPS mm."""

    array: Array
    ijk_to_lps: Array
    sform: NiftiSform | None = None

    @property
    def grid(self) -> Grid:
        return Grid(self.array.shape, self.ijk_to_lps, self.sform)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.crop(EMPTY_BOX).array.dtype

    @property
    def support_box(self) -> Box:
        """A box with explicit bounds, outside which all voxels are zero."""
        return self.grid.clip_box(WHOLE_BOX)

    def with_array(self, array: Array) -> "Volume":
        """Return a volume with the same matrix and the voxels `array`."""
        return Volume(array, self.ijk_to_lps, self.sform)

    def crop(self, box: Box) -> "Volume":
        """Return a view of the voxels in `box`, with their LPS positions unchanged."""
        return Volume(self.array[box], self.grid.crop(box).ijk_to_lps)

    def crop_for_writing(self, box: Box) -> "Volume":
        """Return `crop(box)` as a view, also where a subclass would return a copy."""
        return self.crop(box)

    def find_nonzero_box(self, margin: int = 0) -> Box | None:
        """Return the bounding box of the nonzero voxels, if any, expanded by `margin` and clipped to the grid."""
        support_box = self.support_box
        if not (is_nonzero := self.crop(support_box).array != 0).any():
            return None
        box = offset_box(compute_bounding_box(is_nonzero), support_box)
        return self.grid.clip_box(expand_box(box, margin))

    def update_voxels(self, update: VoxelUpdate) -> None:
        """Apply `update` to all voxels. It must treat each voxel independently of the others."""
        update(self.array, WHOLE_BOX)


def transform_points(points: Array, matrix: Array, offset: Array) -> Array:
    """Return `points @ matrix.T + offset` for (..., 3) `points`.

    Each coordinate of the result is contiguous, because NumPy's loops are slow over an innermost axis of length 3.
    """
    coordinates = np.ascontiguousarray(matrix, float) @ points.reshape(-1, 3).T.astype(float, copy=False)
    coordinates += offset[:, None]
    return coordinates.T.reshape(points.shape)


def expand_box(box: Box, margin: int = 1) -> Box:
    """Expand `box` by `margin` voxels on each side. The stops may exceed the array's shape; slicing clips them."""
    return tuple(slice(max(axis.start - margin, 0), axis.stop + margin) for axis in box)


def offset_box(box: Box, frame: Box) -> Box:
    """Convert `box` from the indices of the crop `frame` to those of the whole array."""
    return tuple(
        slice(outer.start + axis.start, outer.start + axis.stop) for axis, outer in zip(box, frame, strict=True)
    )


def localise_box(box: Box, frame: Box) -> Box:
    """Return `box` in the indices of an array that covers `frame`. Slicing that array clips the stops."""
    return tuple(
        slice(max(axis.start - origin.start, 0), max(axis.stop - origin.start, 0))
        for axis, origin in zip(box, frame, strict=True)
    )


def merge_boxes(*boxes: Box | None) -> Box:
    """Return the smallest box around `boxes`, which have explicit bounds. Empty boxes and None are ignored."""
    non_empty = [box for box in boxes if box and all(axis.start < axis.stop for axis in box)]
    return tuple(
        slice(min(axis.start for axis in axes), max(axis.stop for axis in axes))
        for axes in zip(*non_empty or [EMPTY_BOX], strict=True)
    )


def compute_bounding_box(mask: Array, margin: int = 0) -> Box:
    """Return the bounding box of a non-empty `mask`, expanded by `margin` voxels and clipped to the array."""
    box = []
    for size in mask.shape:
        indices = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        mask = np.asarray(mask[indices[0] : indices[-1] + 1].any(axis=0))
        box.append(slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size)))
    return tuple(box)
