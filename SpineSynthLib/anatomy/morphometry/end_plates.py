"""Robust fit of a vertebral body's two end plates to the surface points of rays cast along its axis."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes, normalise_vectors
from SpineSynthLib.anatomy.mask_sampling import find_first_crossing, sample_nearest
from SpineSynthLib.imaging.mask_operations import sum_neighbourhoods
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Array, Grid, Volume, compute_bounding_box

RAYS_SHAPE_ZYX = (49, 33, 37)
RAY_STEP_XYZ_LEVELS = np.array([1 / 16, 1 / 16, 1 / 30])
MAX_ITERATIONS = 4
CONVERGENCE_DEG = 2.0
MIN_RAYS = 12
MIN_VISIBLE_FRACTION = 0.75
OUTLIER_LEVELS = 0.025
MAX_ROUGHNESS_LEVELS = 0.05
MAX_BULGE = 0.27
RIM_PERCENTILE = 80


@dataclass(frozen=True)
class EndPlate:
    """The plane through the rim of an end plate.

    Attributes:
        centre_lps: The centre of the plate on the plane, in LPS mm.
        normal: The cranial unit normal in LPS.
        points_lps: The (n, 3) fitted surface points.
        normal_jacobian: The (3, n) derivative of `normal` with respect to the points' displacements along the body's
            axis, in mm.
        outward_sign: 1 for the upper plate, -1 for the lower.
        roughness_mm: The root-mean-square distance of the points from the fitted surface.
    """

    centre_lps: Array
    normal: Array
    points_lps: Array
    normal_jacobian: Array
    outward_sign: int
    roughness_mm: float = 0.0

    def intersect_lines(self, start_lps: Array, direction: Array) -> Array:
        """Return the intersections of the plane with the lines through (..., 3) `start_lps` along `direction`."""
        distances = (self.centre_lps - start_lps) @ self.normal / (direction @ self.normal)
        return start_lps + distances[..., None] * direction


@dataclass(frozen=True)
class VertebralBody:
    """A fitted body. `frame` is centred between the plates and normal to them; a truncated or uneven plate is None."""

    frame: LocalFrame
    upper: EndPlate | None
    lower: EndPlate | None
    width_mm: float
    depth_mm: float
    height_mm: float


def fit_body(body: Volume, scanned: Volume, frame: LocalFrame, with_upper: bool = True) -> VertebralBody | None:
    """Fit the end plates and dimensions of the mask `body`. Return None if too few rays intersect it.

    Args:
        body: The mask of the vertebral body, on the 1 mm working grid.
        scanned: The field of view, on the same grid.
        frame: The initial frame, with an orientation error of up to 25 degrees.
        with_upper: Whether to fit the upper plate. C2 has none.
    """
    if not body.array.any():
        return None
    body = body.crop(compute_bounding_box(body.array, 2))
    counts = sum_neighbourhoods(np.pad(body.array.view(np.uint8), 1, "edge"), (1, 1, 1))[1:-1, 1:-1, 1:-1]
    soft_mask = body.with_array(counts / np.float32(27) + body.array)
    for _ in range(MAX_ITERATIONS):
        fitted = _run_fit_iteration(soft_mask, scanned, frame, with_upper)
        if fitted is None or fitted.frame.up @ frame.up > np.cos(np.radians(CONVERGENCE_DEG)):
            break
        frame = fitted.frame
    return fitted


def _run_fit_iteration(soft_mask: Volume, scanned: Volume, frame: LocalFrame, with_upper: bool) -> VertebralBody | None:
    """Cast rays along `frame.up` through `soft_mask` and fit both plates; return None if too few rays intersect it."""
    spacing_mm = RAY_STEP_XYZ_LEVELS * frame.size_mm
    origin_xyz_mm = -spacing_mm * (np.array(RAYS_SHAPE_ZYX[::-1]) - 1) / 2
    ray_grid = Grid(RAYS_SHAPE_ZYX, frame.make_ijk_to_lps(origin_xyz_mm, spacing_mm))
    occupancy = resample_volume(soft_mask, ray_grid, outside=0).array / 2
    occupancy[[0, -1]] = 0
    is_hit = occupancy.max(axis=0) > 0.5
    if is_hit.sum() < MIN_RAYS:
        return None
    bottom, top = find_first_crossing(occupancy), len(occupancy) - 1 - find_first_crossing(occupancy[::-1])
    ray_lengths = np.where(is_hit, top - bottom, 0)
    footprint = ray_lengths > 0.55 * np.percentile(ray_lengths[is_hit], 65)
    y, x = np.nonzero(ndimage.binary_erosion(footprint))
    if len(y) < MIN_RAYS:
        return None

    surface_points, normals, plates = [], [], []
    for heights, outward_sign in ((top[y, x], 1), (bottom[y, x], -1)):
        # A surface point is visible if the field of view extends 1.2 mm beyond it.
        outside_indices = np.rint(heights + outward_sign * 1.2 / spacing_mm[2]).astype(int).clip(0, len(occupancy) - 1)
        is_visible = sample_nearest(scanned, ray_grid.to_lps(np.stack([outside_indices, y, x], axis=1)))
        is_usable = (
            is_visible.mean() >= MIN_VISIBLE_FRACTION
            and is_visible.sum() >= MIN_RAYS
            and (with_upper or outward_sign < 0)
        )
        surface_points.append(ray_grid.to_lps(np.stack([heights, y, x], axis=1)))
        plate, is_flat = fit_plate(surface_points[-1][is_visible], frame, outward_sign) if is_usable else (None, False)
        if plate:
            normals.append(plate.normal)
        plates.append(plate if is_flat else None)
    up = normalise_vectors(np.sum(normals, axis=0)) if normals else frame.up
    return VertebralBody(
        LocalFrame(np.mean(surface_points, axis=(0, 1)), make_axes(up, frame.axes[:, 1]), frame.size_mm),
        plates[0],
        plates[1],
        width_mm=float(np.sort(footprint.sum(axis=1))[-3:].mean() * spacing_mm[0]),
        depth_mm=float(footprint[:, round(x.mean()) - 1 : round(x.mean()) + 2].sum(axis=0).mean() * spacing_mm[1]),
        height_mm=float(np.median(ray_lengths[y, x]) * spacing_mm[2]),
    )


def fit_plate(points_lps: Array, frame: LocalFrame, outward_sign: int) -> tuple[EndPlate, bool]:
    """Fit a plane plus a paraboloid to (n, 3) `points_lps` by iteratively reweighted least squares (Cauchy weights).

    The quadratic terms keep the points of a concave plate from being treated as outliers.

    Returns:
        The plate, and whether it is within `MAX_ROUGHNESS_LEVELS` and `MAX_BULGE`.
    """
    local_points = frame.to_local(points_lps)
    centroid = local_points.mean(axis=0)
    x, y, z = (local_points - centroid).T
    design_matrix = np.stack([x, y, np.ones_like(x), x**2, y**2], axis=1)
    residuals = z - np.median(z)
    for scale in OUTLIER_LEVELS * frame.size_mm * np.array([8, 4, 2, 1, 1, 1]):
        weighted_transpose = design_matrix.T / (1 + (residuals / scale) ** 2)
        pseudo_inverse = np.linalg.solve(weighted_transpose @ design_matrix + 1e-6 * np.eye(5), weighted_transpose)
        coefficients = pseudo_inverse @ z
        residuals = z - design_matrix @ coefficients
    heights_above_plane = z - design_matrix[:, :2] @ coefficients[:2]
    rim_height = outward_sign * np.percentile(outward_sign * heights_above_plane, RIM_PERCENTILE)
    normal = frame.axes @ np.array([-coefficients[0], -coefficients[1], 1])
    normal_jacobian = -frame.axes[:, :2] @ pseudo_inverse[:2] / np.linalg.norm(normal)
    bulge = -outward_sign * (design_matrix[:, 3:] @ coefficients[3:]).mean() / np.sqrt(np.mean(x**2 + y**2))
    is_flat = np.median(np.abs(residuals)) < MAX_ROUGHNESS_LEVELS * frame.size_mm and bulge < MAX_BULGE
    centre = frame.to_lps(centroid + np.array([0, 0, rim_height]))
    roughness_mm = float(np.sqrt(np.mean(residuals**2)))
    plate = EndPlate(centre, normalise_vectors(normal), points_lps, normal_jacobian, outward_sign, roughness_mm)
    return plate, bool(is_flat)
