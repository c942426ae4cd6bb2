"""The clearances between a screw, modelled as a cylinder, and the walls of its vertebra. Does not import torch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes, normalise_vectors
from SpineSynthLib.anatomy.mask_sampling import (
    find_crossing_mm,
    find_surface_corners_lps,
    make_rays,
    sample_nearest,
    sample_occupancy,
)
from SpineSynthLib.anatomy.nearest_points import find_nearest_points
from SpineSynthLib.imaging.volume import Array, Volume

STEP_MM = 0.5
MAX_AXIS_SAMPLES = 200
CANAL_RAY_LEVELS = 0.8
CANAL_WALL_LEVELS = 0.06
"""Surface points up to this far outside the canal's axial outline count as its wall."""
MAX_CHORD_LEVELS = 3.0
_CANAL_ANGLES = np.linspace(-np.pi, np.pi, 48, endpoint=False)


@dataclass(frozen=True)
class Clearance:
    """Signed distances in mm from a screw's surface. A negative value is the depth of a breach.

    Attributes:
        overall_mm: To the nearest wall, which is at most the other two.
        canal_mm: To the wall of the canal, which includes the pedicle's medial wall.
        front_mm: From the tip to the wall ahead of it, along the screw.
    """

    overall_mm: float
    canal_mm: float
    front_mm: float


def make_rim_points_lps(centre_lps: Array, direction: Array, radius_mm: float, count: int) -> Array:
    """Return (count, 3) points of the circle about `centre_lps` that is normal to the unit vector `direction`."""
    axes = make_axes(direction, np.eye(3)[np.abs(direction).argmin()])
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return centre_lps + radius_mm * np.array([np.cos(angles), np.sin(angles)]).T @ axes[:, :2].T


@dataclass(frozen=True)
class VertebraWalls:
    """The walls of one vertebra.

    Attributes:
        mask: The vertebra, on the 1 mm working grid.
        surface_lps: The (n, 3) voxel corners on the surface of `mask`.
        frame: The vertebra's axes, with the origin in the canal at the height of the pedicles.
    """

    mask: Volume
    surface_lps: Array
    frame: LocalFrame

    @classmethod
    def from_mask(cls, mask: Volume, frame: LocalFrame) -> "VertebraWalls":
        """Return the walls of the non-empty bool `mask`."""
        return cls(mask, find_surface_corners_lps(mask), frame)

    def compute_clearance(self, entry_lps: ArrayLike, tip_lps: ArrayLike, diameter_mm: float) -> Clearance:
        """Return the clearances of the cylinder from `entry_lps` to `tip_lps`, which may lie anywhere.

        The first `diameter_mm` of its path in bone crosses the posterior cortex, and is exempt from `overall_mm`.
        """
        entry, tip, radius_mm = np.asarray(entry_lps, float), np.asarray(tip_lps, float), diameter_mm / 2
        length_mm = float(np.linalg.norm(tip - entry))
        direction = normalise_vectors(tip - entry) if length_mm > 1e-6 else -self.frame.axes[:, 1]
        distances_mm = np.linspace(0, length_mm, min(int(length_mm / STEP_MM) + 2, MAX_AXIS_SAMPLES))
        axis_lps = entry + np.outer(distances_mm, direction)
        is_in_bone = sample_nearest(self.mask, axis_lps)
        start_mm = distances_mm[is_in_bone.argmax()] + diameter_mm if is_in_bone.any() else length_mm
        is_beside_canal = self.frame.to_local(axis_lps)[:, 1] <= 0
        if is_beside_canal.any() and not is_beside_canal[0]:
            start_mm = min(start_mm, distances_mm[is_beside_canal.argmax()])
        start_mm = min(start_mm, length_mm)

        offsets = self.surface_lps - entry
        along_mm = offsets @ direction
        radial_mm = np.sqrt(np.maximum(np.einsum("ij,ij->i", offsets, offsets) - along_mm**2, 0)) - radius_mm
        beyond_mm = along_mm - length_mm
        gaps_mm = np.where(
            beyond_mm > 0, np.hypot(beyond_mm, np.maximum(radial_mm, 0)), np.maximum(radial_mm, beyond_mm)
        )
        overall_mm = gaps_mm[along_mm >= start_mm].min(initial=np.inf)
        canal_gaps_mm = np.where(along_mm < 0, np.hypot(along_mm, np.maximum(radial_mm, 0)), gaps_mm)
        canal_mm = canal_gaps_mm[self._is_canal_wall].min(initial=np.inf)

        if not is_in_bone.all():
            outside_lps = axis_lps[~is_in_bone]
            breaches_mm = -find_nearest_points(outside_lps, self.surface_lps)[0] - radius_mm
            is_in_canal = self._compute_canal_offset_mm(outside_lps) < 0
            canal_mm = breaches_mm[is_in_canal].min(initial=canal_mm)
            has_left_bone = distances_mm[~is_in_bone] > distances_mm[::-1][is_in_bone[::-1].argmax()]
            # Beyond the last wall, the breach is the tip's protrusion, to which the radius does not add.
            breaches_mm[has_left_bone] += radius_mm
            overall_mm = breaches_mm[distances_mm[~is_in_bone] >= start_mm].min(initial=overall_mm)
        front_mm = self._compute_front_clearance_mm(tip, direction, radius_mm, length_mm)
        overall_mm = min(overall_mm, canal_mm, np.inf if front_mm is None else front_mm)
        canal_mm = canal_mm if np.isfinite(canal_mm) else overall_mm
        return Clearance(float(overall_mm), float(canal_mm), float(overall_mm if front_mm is None else front_mm))

    def _compute_front_clearance_mm(
        self, tip_lps: Array, direction: Array, radius_mm: float, length_mm: float
    ) -> float | None:
        """Return how far the tip's face can advance before it leaves the bone, or None if the line misses the bone."""
        starts_lps = np.vstack([tip_lps, make_rim_points_lps(tip_lps, direction, radius_mm, 12)])
        reach_mm = MAX_CHORD_LEVELS * self.frame.size_mm
        is_inside = sample_nearest(self.mask, starts_lps)
        directions = np.where(is_inside[:, None], direction, -direction)
        rays = sample_nearest(self.mask, make_rays(starts_lps, directions, reach_mm, STEP_MM))
        distances_mm = find_crossing_mm((rays == is_inside[:, None]).astype(np.float32), STEP_MM)
        is_valid = is_inside | (distances_mm < min(length_mm, reach_mm))
        return float(np.where(is_inside, distances_mm, -distances_mm)[is_valid].min()) if is_valid.any() else None

    @cached_property
    def _canal_radii_mm(self) -> Array:
        """The canal's axial outline at `_CANAL_ANGLES`. It is interpolated where the ring of bone is open."""
        directions = np.array([np.cos(_CANAL_ANGLES), np.sin(_CANAL_ANGLES)]).T @ self.frame.axes[:, :2].T
        reach_mm = CANAL_RAY_LEVELS * self.frame.size_mm
        occupancy = sample_occupancy(self.mask, make_rays(self.frame.centre_lps, directions, reach_mm, STEP_MM))
        radii_mm = find_crossing_mm(1 - occupancy, STEP_MM)
        is_closed = radii_mm < reach_mm
        if not is_closed.any():
            return np.zeros_like(radii_mm)
        return np.interp(_CANAL_ANGLES, _CANAL_ANGLES[is_closed], radii_mm[is_closed], period=2 * np.pi)

    @cached_property
    def _is_canal_wall(self) -> Array:
        return self._compute_canal_offset_mm(self.surface_lps) < CANAL_WALL_LEVELS * self.frame.size_mm

    def _compute_canal_offset_mm(self, points_lps: Array) -> Array:
        """Return the radial distance of (n, 3) points outside the canal's outline, which is extruded vertically."""
        x, y, _ = self.frame.to_local(points_lps).T
        return np.hypot(x, y) - np.interp(np.arctan2(y, x), _CANAL_ANGLES, self._canal_radii_mm, period=2 * np.pi)
