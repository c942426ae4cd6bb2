"""Point queries and ray casting on masks."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.imaging.mask_operations import find_mask_indices
from SpineSynthLib.imaging.volume import Array, Grid, Volume


def compute_voxel_size_mm(grid: Grid, direction: Array) -> float:
    """Return the effective voxel size of `grid` along the unit vector `direction`: the root sum of squares."""
    return float(np.linalg.norm(direction @ grid.ijk_to_lps[:3, :3]))


def sample_nearest(volume: Volume, points_lps: Array) -> Array:
    """Return the voxels of `volume` that contain (..., 3) `points_lps`, and 0 outside its extent."""
    indices = np.moveaxis(volume.grid.to_index(points_lps), -1, 0)
    return ndimage.map_coordinates(volume.array, indices, order=0, mode="grid-constant")


def sample_occupancy(mask: Volume, points_lps: Array) -> Array:
    """Interpolate `mask`, bool or from 0 to 1, linearly at (..., 3) `points_lps`. The surface is at 0.5."""
    indices = np.moveaxis(mask.grid.to_index(points_lps), -1, 0)
    return ndimage.map_coordinates(mask.array, indices, np.float32, order=1, mode="grid-constant")


def find_first_crossing(occupancy: Array) -> Array:
    """Return the interpolated index along axis 0 at which `occupancy` first exceeds 0.5."""
    rays = occupancy.reshape(len(occupancy), -1)
    first_indices, ray_indices = (rays > 0.5).argmax(axis=0), np.arange(rays.shape[1])
    after, before = rays[first_indices, ray_indices], rays[first_indices - 1, ray_indices]
    return (first_indices - (after - 0.5) / np.maximum(after - before, 1e-6)).reshape(occupancy.shape[1:])


def find_crossing_mm(occupancy: Array, step_mm: float) -> Array:
    """Return where rays, sampled every `step_mm` along the last axis, first fall below 0.5.

    The result is 0 for a ray that starts below 0.5, and the ray's length for one that never does.
    """
    is_outside = occupancy < 0.5
    crossing = np.where(is_outside[..., 0], 0, find_first_crossing(np.moveaxis(1 - occupancy, -1, 0)))
    return step_mm * np.where(is_outside.any(axis=-1), crossing, occupancy.shape[-1] - 1)


def make_rays(starts_lps: Array, directions: Array, length_mm: float, step_mm: float) -> Array:
    """Return (..., samples, 3) points along the rays from (..., 3) `starts_lps` in (..., 3) unit `directions`."""
    distances_mm = np.arange(0, length_mm + step_mm, step_mm)[:, None]
    return starts_lps[..., None, :] + directions[..., None, :] * distances_mm


def cast_rays(mask: Volume, starts_lps: Array, directions: Array, length_mm: float, step_mm: float) -> Array:
    """Return the distance at which each ray of `make_rays` leaves `mask`; see `find_crossing_mm`."""
    return find_crossing_mm(sample_occupancy(mask, make_rays(starts_lps, directions, length_mm, step_mm)), step_mm)


def find_surface_corners_lps(mask: Volume) -> Array:
    """Return the (n, 3) voxel corners on the surface of the bool `mask`."""
    counts = np.pad(mask.array, 1).view(np.uint8)
    counts = counts[1:] + counts[:-1]
    counts = counts[:, 1:] + counts[:, :-1]
    counts = counts[:, :, 1:] + counts[:, :, :-1]
    return mask.grid.to_lps(find_mask_indices(counts & 7 != 0) - 0.5)
