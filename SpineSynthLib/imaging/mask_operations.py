"""Operations on 3D masks. They equal their NumPy and SciPy counterparts, and are several times faster for masks."""

import numpy as np

from SpineSynthLib.imaging.volume import Array


def find_mask_indices(mask: Array) -> Array:
    """Return `np.argwhere(mask)` for a 3D bool `mask`, with each of the three columns contiguous."""
    flat_indices = np.flatnonzero(mask)
    indices = np.empty((3, len(flat_indices)), np.intp)
    np.floor_divide(flat_indices, mask.shape[2], out=indices[1])
    np.floor_divide(indices[1], mask.shape[1], out=indices[0])
    np.subtract(flat_indices, indices[1] * mask.shape[2], out=indices[2])
    indices[1] -= indices[0] * mask.shape[1]
    return indices.T


def select_rows(rows: Array, is_selected: Array) -> Array:
    """Return `rows[is_selected]` for (n, 3) `rows`, with each column contiguous."""
    return rows.T.compress(is_selected, axis=1).T


def sum_neighbourhoods(values: Array, radii: tuple[int, ...]) -> Array:
    """Return the sums of `values`, in their dtype, over boxes of `radii` voxels per axis. The padding is zero."""
    for axis, radius in enumerate(radii):
        sums = values.copy()
        source, target = values.swapaxes(0, axis), sums.swapaxes(0, axis)
        for shift in range(1, radius + 1):
            target[shift:] += source[:-shift]
            target[:-shift] += source[shift:]
        values = sums
    return values


def compute_squared_depths(mask: Array) -> Array:
    """Return the squared distance in voxels to the nearest voxel outside `mask`, which is padded with background.

    Erosion by a parabola equals successive erosions with the costs 1, 3, 5, ... (Huang and Mitchell 1994). The time
    grows with the largest depth, so this suits single vertebrae.
    """
    padded = np.pad(mask, 1)
    max_depth = min(padded.shape) // 2
    depths = padded.ravel().astype(np.min_scalar_type((max_depth + 1) ** 2)) * max_depth**2
    for stride in (1, padded.shape[2], padded.shape[1] * padded.shape[2]):
        for step in range(max_depth):
            if step**2 >= depths.max():
                break
            neighbours = np.minimum(depths[: -2 * stride], depths[2 * stride :]) + (2 * step + 1)
            np.minimum(depths[stride:-stride], neighbours, out=depths[stride:-stride])
    return depths.reshape(padded.shape)[1:-1, 1:-1, 1:-1]


def dilate_mask(mask: Array, radius: int) -> Array:
    """Return the bool `mask` dilated by `radius` voxels per axis."""
    return sum_neighbourhoods(mask, (radius,) * mask.ndim)  # The sum of bool values is their disjunction.
