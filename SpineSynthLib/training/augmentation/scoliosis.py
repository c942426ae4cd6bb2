"""A synthetic scoliotic curve with axial rotation, as a spatial warp."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from SpineSynthLib.imaging.volume import Array

CENTRELINE_HALF_LENGTH_MM = 240
FRAME_STEP_MM = 8


@dataclass(frozen=True)
class Scoliosis:
    """A sinusoidal centreline through the origin, whose vertebrae rotate towards the convex side, most at the apex.

    `length_mm` is the arc length between the end vertebrae. At `phase` 0 the origin is the apex. `kyphosis_deg` bends
    the centreline in the sagittal plane, at `sagittal_phase` and over 1.3 times that length.
    """

    cobb_deg: float
    rotation_deg: float
    length_mm: float
    phase: float = 0.0
    kyphosis_deg: float = 0.0
    sagittal_phase: float = 0.0

    @cached_property
    def _frames(self) -> tuple[Array, Array]:
        """The (n, 3) centreline, and per point the flattened (n, 12) rigid transform to the straight spine."""
        arc_mm = np.arange(-CENTRELINE_HALF_LENGTH_MM, CENTRELINE_HALF_LENGTH_MM + 1, FRAME_STEP_MM)
        angle = np.pi * arc_mm / self.length_mm
        coronal_tilt = np.radians(self.cobb_deg / 2) * np.sin(self.phase + angle)
        axial_rotation = np.radians(self.rotation_deg) * np.cos(self.phase + angle)[:, None]
        sagittal_tilt = np.radians(self.kyphosis_deg / 2) * np.sin(self.sagittal_phase + angle / 1.3)
        superior = np.stack(
            [
                np.cos(coronal_tilt) * np.cos(sagittal_tilt),
                np.sin(sagittal_tilt),
                np.sin(coronal_tilt) * np.cos(sagittal_tilt),
            ],
            axis=1,
        )
        left = np.stack([-np.sin(coronal_tilt), np.zeros_like(coronal_tilt), np.cos(coronal_tilt)], axis=1)
        posterior = np.cross(left, superior)
        cos, sin = np.cos(axial_rotation), np.sin(axial_rotation)
        rotations = np.stack([superior, cos * posterior + sin * left, cos * left - sin * posterior], axis=1)
        centreline = FRAME_STEP_MM * (superior.cumsum(axis=0) - superior / 2)
        centreline -= centreline[len(arc_mm) // 2]
        shifts = np.outer(arc_mm, (1, 0, 0)) - np.einsum("nij,nj->ni", rotations, centreline)
        return centreline, np.concatenate([rotations, shifts[..., None]], axis=2).reshape(-1, 12)

    def straighten(self, points: Array) -> Array:
        """Map (..., 3) zyx points of the curved spine to the straight one, by blending the nearest rigid frames."""
        centreline, affines = self._frames
        flat = points.reshape(-1, 3)
        squared_mm = cdist(flat, centreline, "sqeuclidean")
        nearest = squared_mm.min(axis=1, keepdims=True)
        # The blend widens with distance from the centreline, so that the concave side does not tear.
        weights = np.exp((nearest - squared_mm) / (2 * FRAME_STEP_MM**2 + nearest / 4))
        blended = (weights @ affines / weights.sum(axis=1, keepdims=True)).reshape(-1, 3, 4)
        return (np.einsum("nij,nj->ni", blended[..., :3], flat) + blended[..., 3]).reshape(points.shape)
