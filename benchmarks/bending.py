"""A known smooth coronal warp, to give a real label map a curve."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

STEP_MM = 0.1


@dataclass(frozen=True)
class Bend:
    """A warp that rotates each axial slice about the anteroposterior axis, around a centreline at x = `x_mm`.

    The rotation varies from `angle_deg` / 2 at z = `top_mm` to its negative at `bottom_mm`, and is constant beyond.
    """

    angle_deg: float
    x_mm: float
    top_mm: float
    bottom_mm: float

    def compute_centreline(self) -> tuple[Array, Array, Array]:
        """Return unwarped z positions, and for each the warped centreline point and slice direction as (x, z)."""
        heights = np.arange(self.bottom_mm - 150, self.top_mm + 150, STEP_MM)
        phase = np.interp(heights, (self.bottom_mm, self.top_mm), (-np.pi / 2, np.pi / 2))
        rotation = np.radians(self.angle_deg / 2) * np.sin(phase)
        centreline = np.cumsum(np.stack([np.sin(rotation), np.cos(rotation)], axis=1), axis=0) * STEP_MM
        return heights, centreline, np.stack([np.cos(rotation), -np.sin(rotation)], axis=1)

    def transform_points(self, points_lps: Array) -> Array:
        """Return the warped (n, 3) `points_lps`."""
        heights, centreline, left_axes = self.compute_centreline()
        indices = np.searchsorted(heights, points_lps[:, 2])
        warped = points_lps.copy()
        warped[:, ::2] = centreline[indices] + left_axes[indices] * (points_lps[:, :1] - self.x_mm)
        return warped

    def transform_labels(self, labels: Volume) -> Volume:
        """Return the warped `labels`, which must be on a 1 mm working grid."""
        labels = labels.crop(compute_bounding_box(labels.array > 0, 4))
        warped_points = self.transform_points(labels.grid.to_lps(np.argwhere(labels.array)[::20]))
        low, high = np.floor(warped_points.min(axis=0)) - 8, warped_points.max(axis=0) + 8
        output_points = np.stack(np.meshgrid(np.arange(low[0], high[0]), np.arange(low[2], high[2])), axis=-1)
        heights, centreline, left_axes = self.compute_centreline()
        indices = KDTree(centreline).query(output_points)[1]
        x, z = self.x_mm + np.sum((output_points - centreline[indices]) * left_axes[indices], axis=-1), heights[indices]
        origin = labels.ijk_to_lps[:3, 3]
        source_indices = np.stack([z - origin[2], x - origin[0]])
        slices = [ndimage.map_coordinates(plane, source_indices, order=0) for plane in labels.array.swapaxes(0, 1)]
        ijk_to_lps = np.eye(4)
        ijk_to_lps[:3, 3] = low[0], origin[1], low[2]
        return Volume(np.stack(slices, axis=1), ijk_to_lps)
