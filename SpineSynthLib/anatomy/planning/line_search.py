"""Distances from surface points to a family of lines, shared by the searches for pedicle axes and screws."""

from dataclasses import dataclass

import numpy as np

from SpineSynthLib.anatomy.local_frames import LocalFrame, compute_cross_product, normalise_vectors
from SpineSynthLib.imaging.volume import Array


def make_line_frame(point_lps: Array, direction: Array, up: Array, size_mm: float) -> LocalFrame:
    """Return the frame at `point_lps` with x to the left, y against the anterior `direction` and z nearest `up`."""
    back = -normalise_vectors(direction)
    up = normalise_vectors(up - (up @ back) * back)
    left = compute_cross_product(back, up)
    return LocalFrame(point_lps, np.array([left, back, up]).T, size_mm)


@dataclass(frozen=True)
class LineFamily:
    """The lines near the y axis of `frame`: every combination of a row of `x_lines` with a row of `z_lines`.

    A row is an offset in mm and a slope: the line's coordinate is `offset + slope * y`.
    """

    frame: LocalFrame
    x_lines: Array
    z_lines: Array

    @classmethod
    def from_ranges(
        cls, frame: LocalFrame, x_offsets_mm: Array, x_slopes: Array, z_offsets_mm: Array, z_slopes: Array
    ) -> "LineFamily":
        """Return the family of all combinations of the offsets and slopes."""
        x_lines, z_lines = (
            np.array([np.repeat(offsets, len(slopes)), np.tile(slopes, len(offsets))], np.float32).T
            for offsets, slopes in ((x_offsets_mm, x_slopes), (z_offsets_mm, z_slopes))
        )
        return cls(frame, x_lines, z_lines)

    def compute_squared_distances(self, points_xyz: Array, z_weight: float = 1) -> Array:
        """Return the (lines, n) squared distances to (n, 3) points of `frame`, within planes of constant y."""
        x, y, z = np.ascontiguousarray(points_xyz.T, np.float32)
        x_distances = x - self.x_lines[:, :1] - self.x_lines[:, 1:] * y
        z_distances = (z - self.z_lines[:, :1] - self.z_lines[:, 1:] * y) * np.float32(z_weight)
        return (x_distances[:, None] ** 2 + z_distances[None] ** 2).reshape(-1, len(x))

    def get_lines_lps(self) -> tuple[Array, Array]:
        """Return each line's point at y = 0 and its anterior unit vector, both with shape (lines, 3)."""
        x = np.repeat(self.x_lines, len(self.z_lines), axis=0)
        z = np.tile(self.z_lines, (len(self.x_lines), 1))
        points = np.array([x[:, 0], np.zeros(len(x)), z[:, 0]]).T
        directions = -normalise_vectors(np.array([x[:, 1], np.ones(len(x)), z[:, 1]]).T)
        return self.frame.to_lps(points), directions @ self.frame.axes.T
