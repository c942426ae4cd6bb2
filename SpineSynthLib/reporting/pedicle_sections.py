"""Oblique axial sections through a vertebra's pedicles, seen from below: anterior is up and the right side is left."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage

from SpineSynthLib.anatomy.local_frames import normalise_vectors
from SpineSynthLib.imaging.volume import Array, Box, Grid, Volume
from SpineSynthLib.reporting.pedicle_plans import PedicleSide
from SpineSynthLib.reporting.pedicle_schema import PedicleEntry, PedicleFrameEntry, ScrewEntry

SIZE_PX, SAMPLE_COUNT = 320, 112
"""The side length of a section, in pixels and in interpolated samples."""
BASE_EXTENT_MM, EXTENT_PER_PITCH = 45, 1.4
MR_WHITE_FACTOR = 1.3
"""The value of white relative to the brightest sample, so that an outline is visible on bright marrow."""
FIT_RANGE_MM = (-8, 12)
"""The part of each axis that the plane is fitted to, measured forwards from the pedicle."""
CANAL_OFFSET_FRACTION = 0.12
"""The distance from the centre of the image down to the canal, as a fraction of the side length."""


@dataclass(frozen=True)
class PedicleSection:
    """A square in the plane of a vertebra's screws.

    Attributes:
        centre_lps: The position of the image's centre.
        axes: The LPS unit vectors of the image's x and y axes, as rows.
        extent_mm: The side length.
    """

    centre_lps: Array
    axes: Array
    extent_mm: float

    @classmethod
    def from_sides(cls, frame: PedicleFrameEntry, sides: list[PedicleSide]) -> Self:
        """Fit the plane to the axis of each side's screw or else pedicle. Without any, it is the plane of `frame`."""
        origin_lps, axes = np.array(frame["origin_lps"]), np.array([frame["left_lps"], frame["posterior_lps"]])
        if lines := [line for side in sides if (line := _get_axis(side, origin_lps))]:
            points_lps, directions = np.transpose(lines, (1, 0, 2))
            # Least squares for the height above the frame's plane, as a linear function of the position in it.
            points_lps = np.concatenate([points_lps + step_mm * directions for step_mm in FIT_RANGE_MM])
            superior = np.array(frame["superior_lps"])
            design = np.column_stack([(points_lps - origin_lps) @ axes.T, np.ones(len(points_lps))])
            design[:, 0] *= len(lines) == 2  # One line does not determine the coronal tilt.
            *slopes, height_mm = np.linalg.lstsq(design, (points_lps - origin_lps) @ superior, rcond=None)[0]
            left, posterior = normalise_vectors(axes + np.outer(slopes, superior))
            axes = np.array([left, normalise_vectors(posterior - (posterior @ left) * left)])
            origin_lps = origin_lps + height_mm * superior
        extent_mm = BASE_EXTENT_MM + EXTENT_PER_PITCH * frame["size_mm"]
        return cls(origin_lps - CANAL_OFFSET_FRACTION * extent_mm * axes[1], axes, extent_mm)

    @property
    def px_per_mm(self) -> float:
        return SIZE_PX / self.extent_mm

    def to_pixels(self, points_lps: Array) -> Array:
        """Project (..., 3) points onto the plane, as (..., 2) pixel coordinates from the top left corner."""
        return (points_lps - self.centre_lps) @ self.axes.T * self.px_per_mm + SIZE_PX / 2

    def get_sample_points_lps(self) -> Array:
        """Return the positions of the samples, with shape (`SAMPLE_COUNT`, `SAMPLE_COUNT`, 3)."""
        offsets_mm = ((np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT - 0.5) * self.extent_mm
        return self.centre_lps + offsets_mm[:, None] * self.axes[0] + offsets_mm[:, None, None] * self.axes[1]

    def draw_volume(self, volume: Volume, window: tuple[float, float] | None, scanned: Volume | None) -> Image.Image:
        """Return a greyscale section of `volume`, black outside the mask `scanned`.

        `window` has the values of black and white. None scales an MR to the section's own maximum.
        """
        points_lps = self.get_sample_points_lps()
        box = _find_covering_box(volume.grid, points_lps)
        region = volume.crop(box)
        indices = np.moveaxis(region.grid.to_index(points_lps), -1, 0)
        values = ndimage.map_coordinates(region.array, indices, np.float32, order=1, mode="nearest")
        low, high = window or (0, MR_WHITE_FACTOR * values.max())
        fractions = (values - low) / max(high - low, 1e-6)
        if scanned:
            fractions *= ndimage.map_coordinates(scanned.crop(box).array, indices, order=0, mode="grid-constant")
        return _enlarge_samples(fractions)

    def draw_label(self, labels: Volume, label: int) -> Array:
        """Return a uint8 map of the image's pixels that is `label` inside that vertebra and zero elsewhere."""
        points_lps = self.get_sample_points_lps()
        region = labels.crop(_find_covering_box(labels.grid, points_lps))
        indices = np.moveaxis(region.grid.to_index(points_lps), -1, 0)
        fractions = ndimage.map_coordinates((region.array == label).view(np.uint8), indices, np.float32, order=1)
        return (np.asarray(_enlarge_samples(fractions)) > 127) * np.uint8(label)

    def compute_screw_outline(self, screw: ScrewEntry) -> Array:
        """Return the four corners of the projection of `screw`, in pixels."""
        entry_px, tip_px = self.to_pixels(np.array([screw["entry_lps"], screw["tip_lps"]]))
        radius_px = self._compute_radius_px(tip_px - entry_px, screw["diameter_mm"])
        return np.array([entry_px - radius_px, entry_px + radius_px, tip_px + radius_px, tip_px - radius_px])

    def compute_isthmus_line(self, pedicle: PedicleEntry) -> Array:
        """Return the two ends of a line across the isthmus of `pedicle` with the length of its width, in pixels."""
        radius_px = self._compute_radius_px(self.axes @ pedicle["direction_lps"], pedicle["width_mm"])
        return self.to_pixels(np.array(pedicle["centre_lps"])) + np.array([-radius_px, radius_px])

    def _compute_radius_px(self, direction_px: Array, diameter_mm: float) -> Array:
        """Return the vector of length `diameter_mm` / 2 that is perpendicular to `direction_px`."""
        step_x, step_y = normalise_vectors(direction_px) * diameter_mm / 2 * self.px_per_mm
        return np.array([-step_y, step_x])


def _find_covering_box(grid: Grid, points_lps: Array) -> Box:
    """Return the box of `grid` that covers the square lattice `points_lps`."""
    return grid.get_covering_box(points_lps[:: SAMPLE_COUNT - 1, :: SAMPLE_COUNT - 1].reshape(-1, 3))


def _get_axis(side: PedicleSide, canal_lps: Array) -> tuple[Array, Array] | None:
    """Return a point beside `canal_lps` and the unit direction of the screw, or else of the pedicle."""
    if side.screw:
        entry_lps = np.array(side.screw["entry_lps"])
        direction = normalise_vectors(side.screw["tip_lps"] - entry_lps)
        return entry_lps + (canal_lps - entry_lps) @ direction * direction, direction
    return (np.array(side.pedicle["centre_lps"]), np.array(side.pedicle["direction_lps"])) if side.pedicle else None


def _enlarge_samples(fractions: Array) -> Image.Image:
    """Convert brightness values from 0 to 1 to a greyscale image of `SIZE_PX`."""
    image = Image.fromarray(np.rint(255 * fractions.clip(0, 1)).astype(np.uint8))
    return image.resize((SIZE_PX, SIZE_PX), Image.Resampling.BICUBIC)
