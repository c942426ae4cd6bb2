"""Initial poses for ICP, from a grid search over rotations and positions on a distance map.

Aligning centroids is insufficient: landmarks may cluster on the body or on the processes, so their centroid can lie
20 mm from the surface's.
"""

from functools import cache
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.validation.surface_index import SurfaceIndex

CENTROID_OFFSETS = 0.42 * np.array([step for step in product(range(-3, 4), repeat=3) if np.dot(step, step) <= 11])
"""Candidate offsets of the landmarks' centroid from the surface's, in SDs along the surface's principal axes."""
TOLERANCE_MM, MAX_COST, COST_STEPS = 6, 2.5, 100


def select_initial_poses(
    centred_points: Array, surface_index: SurfaceIndex, rotations: Array, count: int
) -> tuple[Array, Array]:
    """Return the (count, 3, 3) rotations and (count, 3) centroid positions with the lowest cost.

    At most two positions are selected per rotation.
    """
    variances, axes = np.linalg.eigh(np.cov(surface_index.points.T))
    positions = surface_index.points.mean(axis=0) + CENTROID_OFFSETS * np.sqrt(variances.clip(0)) @ axes.T
    shape = np.array(surface_index.nearest_map.shape)
    offsets = (
        np.rint(centred_points @ rotations.transpose(0, 2, 1) / surface_index.map_voxel_mm)
        .clip(-shape, shape)
        .astype(np.intp)
    )
    margins = np.abs(offsets).max(axis=(0, 1))
    costs = COST_STEPS * np.log1p((surface_index.distance_map_mm / TOLERANCE_MM) ** 2).clip(max=MAX_COST)
    padded_costs = np.pad(costs.astype(np.uint8), np.c_[margins, margins], constant_values=COST_STEPS * MAX_COST)

    # The array is uint8, so its byte strides are voxel strides and a translation is a sum of flat indices.
    centroid_indices = (surface_index.to_voxel_indices(positions).clip(0, shape - 1) + margins) @ padded_costs.strides
    total_costs = np.zeros((len(rotations), len(positions)), np.int32)
    for offset in (offsets @ padded_costs.strides).T:
        total_costs += padded_costs.take(offset[:, None] + centroid_indices)
    best_two_positions = total_costs.argpartition(2, axis=1)[:, :2]
    best_pairs = np.take_along_axis(total_costs, best_two_positions, axis=1).ravel().argsort(kind="stable")[:count]
    return rotations[best_pairs // 2], positions[best_two_positions.ravel()[best_pairs]]


@cache
def sample_uniform_rotations(count: int, max_angle_deg: float = 180) -> Array:
    """Return about `count` evenly spaced rotation matrices of at most `max_angle_deg` (super-Fibonacci spiral)."""
    max_angle_rad = np.radians(max_angle_deg)
    spiral_length = round(count * np.pi / (max_angle_rad - np.sin(max_angle_rad)))
    steps = np.arange(spiral_length) + 0.5
    inner, outer = np.sqrt(steps / spiral_length), np.sqrt(1 - steps / spiral_length)
    inner_angles, outer_angles = 2 * np.pi * steps / np.sqrt(2), 2 * np.pi * steps / 1.533751168755204
    components = [
        inner * np.sin(inner_angles),
        inner * np.cos(inner_angles),
        outer * np.sin(outer_angles),
        outer * np.cos(outer_angles),
    ]
    rotations = Rotation.from_quat(np.column_stack(components))
    return rotations[rotations.magnitude() <= max_angle_rad].as_matrix()
