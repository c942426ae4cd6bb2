"""Global search for the rigid pose of a small point set on a surface.

ICP converges to the nearest local minimum, and a vertebra has many: reversed, inverted or on its side. Point-to-
plane ICP therefore runs on a batch of several hundred poses against a voxel map of the nearest surface point, and
high-cost poses are pruned between stages.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.validation.initial_poses import sample_uniform_rotations, select_initial_poses
from SpineSynthLib.validation.surface_index import SurfaceIndex

COARSE_POINTS = 20
ROTATION_PRIOR_DEG = 60
NOISE_FLOOR_MM = 0.1
LARGE_ROTATION_PENALTY = 1.0
OUTLIER_MM = 4.0
"""The scale of the Cauchy loss. A more distant point may be misplaced, or on a process outside the field of view."""


@dataclass(frozen=True)
class Poses:
    """A batch of n rigid poses of one point set.

    Attributes:
        rotations: (n, 3, 3) rotations about the points' centroid.
        positions: (n, 3) positions of the centroid, in mm.
        residual_mm: (n,) RMS distances to the surface, under a Cauchy loss with scale `OUTLIER_MM`.
    """

    rotations: Array
    positions: Array
    residual_mm: Array

    def __getitem__(self, selection: Array | slice) -> "Poses":
        return Poses(self.rotations[selection], self.positions[selection], self.residual_mm[selection])

    def __add__(self, other: "Poses") -> "Poses":
        return Poses(
            np.concatenate([self.rotations, other.rotations]),
            np.concatenate([self.positions, other.positions]),
            np.concatenate([self.residual_mm, other.residual_mm]),
        )

    def transform_points(self, centred_points: Array) -> Array:
        """Apply every pose to (m, 3) `centred_points`, and return (n, m, 3) positions."""
        return centred_points @ self.rotations.transpose(0, 2, 1) + self.positions[:, None]

    def compute_costs(self, prior_rotation: Array | None) -> Array:
        """Return the residuals, penalised beyond `ROTATION_PRIOR_DEG` from `prior_rotation` if it is given."""
        costs = np.hypot(self.residual_mm, NOISE_FLOOR_MM)
        if prior_rotation is None:
            return costs
        excess = compute_rotation_angle_deg(self.rotations, prior_rotation) / ROTATION_PRIOR_DEG - 1
        return costs * (1 + LARGE_ROTATION_PENALTY * excess.clip(0, 1))


def compute_rotation_angle_deg(rotations: Array, other: Array) -> Array:
    """Return the angles between (..., 3, 3) rotation matrices."""
    return np.degrees(np.arccos(((np.einsum("...ij,...ij", rotations, other) - 1) / 2).clip(-1, 1)))


def find_poses(points: Array, surface_index: SurfaceIndex, prior_rotation: Array | None) -> Poses:
    """Return up to 8 distinct poses of (n, 3) `points`, by increasing cost. `prior_rotation` is 3x3, or None."""
    centred_points = points - points.mean(axis=0)
    rng = np.random.default_rng(0)
    coarse_points = centred_points[_sample_farthest_points(centred_points, COARSE_POINTS)]
    refine_coarse = partial(
        _refine_poses,
        surface_index=surface_index,
        find_nearest=surface_index.find_nearest_approximate,
        tangential_tolerance_mm=surface_index.map_voxel_mm,
    )
    refine_fine = partial(
        _refine_poses,
        centred_points=centred_points,
        surface_index=surface_index,
        find_nearest=surface_index.find_nearest,
        tangential_tolerance_mm=1.5 * surface_index.spacing_mm,
    )
    select_best = partial(_select_distinct_poses, centred_points=coarse_points, prior_rotation=prior_rotation)

    poses = _make_initial_poses(points.mean(axis=0), coarse_points, surface_index, prior_rotation)
    poses = refine_coarse(poses, coarse_points, step_count=6)
    poses = refine_coarse(poses[poses.compute_costs(prior_rotation).argsort()[:80]], coarse_points, step_count=8)
    poses = select_best(refine_coarse(select_best(poses, 12), centred_points, step_count=2), 12)
    radius_mm = np.linalg.norm(coarse_points, axis=1).mean()
    for _ in range(2):
        poses += _perturb_poses(poses[:4], 15, radius_mm, rng)
        poses = refine_coarse(poses, coarse_points, step_count=8)
        poses = select_best(refine_coarse(select_best(poses, 12), centred_points, step_count=3), 8)
    return select_best(refine_fine(poses, step_count=6), 8)


def _make_initial_poses(
    centroid: Array, coarse_points: Array, surface_index: SurfaceIndex, prior_rotation: Array | None
) -> Poses:
    """Return the identity pose and the best grid-search poses, sampled more densely near `prior_rotation`."""
    candidates = [(np.eye(3)[None], centroid[None])]
    if prior_rotation is None:
        candidates.append(select_initial_poses(coarse_points, surface_index, sample_uniform_rotations(3000), 600))
    else:
        nearby_rotations = sample_uniform_rotations(400, ROTATION_PRIOR_DEG + 10) @ prior_rotation
        candidates.append(select_initial_poses(coarse_points, surface_index, nearby_rotations, 200))
        candidates.append(select_initial_poses(coarse_points, surface_index, sample_uniform_rotations(1000), 150))
    rotations, positions = map(np.concatenate, zip(*candidates, strict=True))
    return Poses(rotations, positions, np.zeros(len(positions)))


def _perturb_poses(poses: Poses, copy_count: int, radius_mm: float, rng: np.random.Generator) -> Poses:
    """Return `copy_count` random perturbations of each pose, to escape local minima at thin processes."""
    poses = poses[np.arange(len(poses.positions)).repeat(copy_count)]
    rotation_noise, position_noise = rng.normal(size=(2, len(poses.positions), 3))
    rotations = Rotation.from_rotvec(0.2 * rotation_noise).as_matrix() @ poses.rotations
    return Poses(rotations, poses.positions + 0.12 * radius_mm * position_noise, poses.residual_mm)


def _refine_poses(
    poses: Poses,
    centred_points: Array,
    surface_index: SurfaceIndex,
    find_nearest: Callable[[Array], Array],
    tangential_tolerance_mm: float,
    step_count: int,
) -> Poses:
    """Run damped, reweighted Gauss-Newton steps on the distances to the tangent planes at the nearest samples."""
    rotations, positions = poses.rotations, poses.positions
    damping = 0.01 * len(centred_points) * np.diag([*[np.mean(centred_points**2) + 1e-6] * 3, 1, 1, 1])
    for step in range(step_count + 1):
        rotated = centred_points @ rotations.transpose(0, 2, 1)
        transformed = rotated + positions[:, None]
        nearest_indices = find_nearest(transformed)
        offsets, normals = (
            transformed - surface_index.points.take(nearest_indices, axis=0),
            surface_index.normals.take(nearest_indices, axis=0),
        )
        normal_distances = np.einsum("spi,spi->sp", offsets, normals)
        # A point beyond an edge can lie close to the tangent plane, so its tangential offset also counts.
        scaled_squared_distances = (
            np.maximum(normal_distances**2, np.einsum("spi,spi->sp", offsets, offsets) - tangential_tolerance_mm**2)
            / OUTLIER_MM**2
        )
        if step == step_count:
            break
        jacobian = np.concatenate([np.cross(rotated, normals), normals], axis=2)
        weighted_transpose = jacobian.transpose(0, 2, 1) / (1 + scaled_squared_distances[:, None])
        update = np.linalg.solve(
            weighted_transpose @ jacobian + damping, -weighted_transpose @ normal_distances[..., None]
        )[..., 0]
        rotations, positions = Rotation.from_rotvec(update[:, :3]).as_matrix() @ rotations, positions + update[:, 3:]
    return Poses(rotations, positions, OUTLIER_MM * np.sqrt(np.log1p(scaled_squared_distances).mean(axis=1)))


def _select_distinct_poses(poses: Poses, count: int, centred_points: Array, prior_rotation: Array | None) -> Poses:
    """Return up to `count` poses by increasing cost, suppressing those within 1.5 mm RMS of a better pose."""
    poses = poses[poses.compute_costs(prior_rotation).argsort(kind="stable")]
    transformed, remaining = poses.transform_points(centred_points), np.arange(len(poses.positions))
    selected_indices: list[int] = []
    while len(remaining) and len(selected_indices) < count:
        selected_indices.append(remaining[0])
        remaining = remaining[compute_rms_distance_mm(transformed[remaining], transformed[remaining[0]]) > 1.5]
    return poses[np.array(selected_indices)]


def compute_rms_distance_mm(points: Array, others: Array) -> Array:
    """Return the root-mean-square distance between corresponding (..., n, 3) points."""
    return np.sqrt(((points - others) ** 2).sum(axis=-1).mean(axis=-1))


def _sample_farthest_points(centred_points: Array, count: int) -> list[int]:
    """Return the indices of up to `count` points, by farthest-point sampling."""
    selected_indices, distances_mm = [], np.linalg.norm(centred_points, axis=1)
    for _ in range(min(count, len(centred_points))):
        selected_indices.append(int(distances_mm.argmax()))
        distances_mm = np.minimum(
            distances_mm, np.linalg.norm(centred_points - centred_points[selected_indices[-1]], axis=1)
        )
    return selected_indices
