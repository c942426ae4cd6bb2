"""The phantom's bones as implicit shapes.

Each shape is defined in its vertebra's local frame: mm from the centre of the body, with x left, y posterior and z
superior. Every `xyz` argument is a (3, ...) array of such coordinates.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from SpineSynthLib.imaging.volume import Array

Point = tuple[float, float, float]

# Rounded adult dimensions at C3, C7, T1, T6, T12, L3 and L5, in mm and degrees.
_REFERENCE_LEVELS = (3, 7, 8, 13, 19, 22, 24)
_DIMENSIONS = {
    "width": (20, 25, 28, 29, 40, 45, 48),
    "depth": (15, 17, 18, 25, 31, 34, 34),
    "height": (12, 14, 16, 19, 24, 27, 26),
    "disc_height": (4.5, 4.5, 4.5, 5, 7.5, 10, 10),
    "canal_width": (23, 24, 21, 17, 21, 23, 26),
    "canal_depth": (15, 15, 15, 16, 17, 17, 17),
    "pedicle_width": (5.5, 6.5, 7.5, 5.5, 8, 10, 14),
    "spinous_length": (13, 28, 30, 26, 24, 30, 23),
    "spinous_caudal_offset": (3, 7, 10, 24, 6, 5, 3),
    "transverse_tip_x": (25, 32, 36, 31, 23, 42, 42),
    "transverse_posterior_offset": (-8, -4, 2, 12, 8, 2, 0),
    "slope": (8, 18, 22, 3, -14, -2, 18),
}


@dataclass(frozen=True)
class VertebraDimensions:
    """The dimensions of one vertebra in mm, and its sagittal `slope` in degrees (positive: anterior side lower)."""

    width: float
    depth: float
    height: float
    disc_height: float
    canal_width: float
    canal_depth: float
    pedicle_width: float
    spinous_length: float
    spinous_caudal_offset: float
    transverse_tip_x: float
    transverse_posterior_offset: float
    slope: float

    @classmethod
    def for_level(cls, level: int) -> "VertebraDimensions":
        """Return the dimensions at `level`, interpolated between the reference levels."""
        return cls(**{name: float(np.interp(level, _REFERENCE_LEVELS, values)) for name, values in _DIMENSIONS.items()})

    @property
    def canal_y(self) -> float:
        return (self.depth + self.canal_depth) / 2

    @property
    def lamina_y(self) -> float:
        return self.depth / 2 + self.canal_depth + 3

    @property
    def pedicle_point(self) -> Point:
        return (self.canal_width + self.pedicle_width) / 2, self.canal_y - 2, 0.15 * self.height

    @property
    def transverse_point(self) -> Point:
        return self.transverse_tip_x, self.canal_y + 3 + self.transverse_posterior_offset, 0.15 * self.height

    @property
    def spinous_point(self) -> Point:
        return 0, self.lamina_y + self.spinous_length, -0.25 * self.height - self.spinous_caudal_offset

    def get_landmarks(self) -> dict[str, Point]:
        """Return the landmarks by name: end-plate centres and edges (on the surface), pedicles and process tips."""
        points: dict[str, Point] = {"spinous": self.spinous_point}
        for side, sign in (("left", 1), ("right", -1)):
            for name, (x, y, z) in (("pedicle", self.pedicle_point), ("transverse", self.transverse_point)):
                points[f"{name}_{side}"] = (sign * x, y, z)
            for plate, height in (("upper", self.height / 2), ("lower", -self.height / 2)):
                points[f"{plate}_{side}"] = (sign * self.width / 2, 0, height)
                points[f"{plate}_centre"] = (0, 0, height)
        return points


def make_rod_mask(xyz: Array, start: Point, end: Point, radii: Point) -> Array:
    """Return the mask of the volume swept by an ellipsoid with `radii` from `start` to `end`."""
    direction = np.subtract(end, start) / radii
    offsets = (np.moveaxis(xyz, 0, -1) - start) / radii
    offsets -= (offsets @ direction / (direction @ direction)).clip(0, 1)[..., None] * direction
    return np.einsum("...i,...i", offsets, offsets) < 1


def compute_outline_distance(xyz: Array, dimensions: VertebraDimensions) -> Array:
    """Return the superelliptic axial distance from the body's axis, which is 1 on the end plate's outline."""
    return np.abs(2 * xyz[0] / dimensions.width) ** 2.5 + np.abs(2 * xyz[1] / dimensions.depth) ** 2.5


def make_body_mask(xyz: Array, dimensions: VertebraDimensions) -> Array:
    """Return the mask of a vertebral body with flat end plates and concave walls."""
    relative_z = 2 * xyz[2] / dimensions.height
    return (np.abs(relative_z) <= 1) & (compute_outline_distance(xyz, dimensions) < 0.76 + 0.24 * relative_z**2)


def make_arch_mask(xyz: Array, dimensions: VertebraDimensions) -> Array:
    """Return the mask of the pedicles, the laminae, and the articular, transverse and spinous processes."""
    mirrored_xyz = np.stack([np.abs(xyz[0]), xyz[1], xyz[2]])
    x, y, z = dimensions.pedicle_point
    height, radius = dimensions.height, dimensions.pedicle_width / 2
    corner = (x, y + 7, z)
    midline = (0, dimensions.lamina_y, -0.25 * height)
    rods = (
        ((0.75 * x, 0.25 * dimensions.depth, z), corner, (radius, radius, 0.27 * height)),
        (corner, midline, (3, 3, 0.36 * height)),
        (corner, dimensions.transverse_point, (4, 3.5, 0.2 * height)),
        (corner, (x + 1, y + 6, 0.62 * height), (4, 3, 3)),
        ((0.7 * x, dimensions.lamina_y - 3, -0.3 * height), (0.85 * x, y + 14, -0.72 * height), (4, 2.6, 3)),
        (midline, dimensions.spinous_point, (3.2, 4, 0.3 * height)),
    )
    return np.any([make_rod_mask(mirrored_xyz, *rod) for rod in rods], axis=0)


def make_rib_mask(xyz: Array, dimensions: VertebraDimensions) -> Array:
    """Return the mask of the posterior part of a pair of ribs."""
    mirrored_xyz = np.stack([np.abs(xyz[0]), xyz[1], xyz[2]])
    x, y, z = dimensions.transverse_point
    path = [(dimensions.width / 2 + 6, 5.0, z + 2), (x + 7, y - 7, z), (x + 26, y + 3, z - 6), (x + 52, y - 10, z - 15)]
    return np.any([make_rod_mask(mirrored_xyz, start, end, (3.5, 3.5, 5.5)) for start, end in pairwise(path)], axis=0)


def make_sacrum_masks(xyz: Array) -> tuple[Array, Array]:
    """Return the masks of the sacrum, a curved wedge with its upper plate at z = 0, and of its canal."""
    x, caudal_mm = np.abs(xyz[0]), -xyz[2]
    y = xyz[1] - 0.75 * caudal_mm + 0.0045 * caudal_mm**2
    taper = (1 - caudal_mm / 125).clip(0.05, 1)
    core = (x / (25 * taper)) ** 2 + (y / (17 * taper)) ** 2 < 1
    alae = ((x / (56 * taper)) ** 4 + ((y - 14 * taper) / (19 * taper)) ** 2 < 1) & (caudal_mm > 6)
    canal = ((x / (12 * taper)) ** 2 + ((y - 23 * taper) / (6.5 * taper)) ** 2 < 1) & (caudal_mm > 0) & (caudal_mm < 55)
    foramina = np.hypot(x - 27 * taper, (caudal_mm - 14) % 24 - 12) < 4.5
    return (core | (alae & ~foramina)) & ~canal & (caudal_mm > 0) & (caudal_mm < 100), canal
