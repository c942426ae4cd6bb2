"""The mask of the spinal canal and its cross-sections."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import CANAL_LABEL
from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes, normalise_vectors
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import VertebraGeometry
from SpineSynthLib.imaging.volume import Array, Grid, Volume, compute_bounding_box

CENTRE_OFFSET_MM = 7
"""The approximate distance from the posterior wall of a body to the centre of the canal."""
MAX_CENTRE_ERROR_MM = 12
PIXEL_MM, SECTION_SIZE_PX = 0.5, 88
TANGENT_OFFSET_LEVELS = 0.25
EDGE_MARGIN_PX = 3
MIN_AREA_MM2 = 15
MAX_TANGENT_DEG = 40


@dataclass(frozen=True)
class CanalSection:
    """A cross-section normal to the canal's centreline. A size that the field of view truncates is None."""

    centre_lps: Array
    area_mm2: float | None
    depth_mm: float | None
    width_mm: float | None


def extract_canal(labels: Volume, soft_tissue: Array, spine_model: SpineModel) -> Volume | None:
    """Return 1 for the `CANAL_LABEL` components of `soft_tissue` that pass behind a body, or None if there are none.

    `soft_tissue` is on the grid of `labels`, whose bone takes precedence.
    """
    is_canal = soft_tissue == CANAL_LABEL
    if not is_canal.any():
        return None
    box = compute_bounding_box(is_canal)
    mask = is_canal[box] & (labels.array[box] == 0)
    components, count = ndimage.label(mask)
    grid, is_kept = labels.grid.crop(box), np.zeros(count + 1, np.uint8)
    for vertebra in spine_model.vertebrae.values():
        reach = np.outer([-1, 1], np.full(3, MAX_CENTRE_ERROR_MM / 2))
        is_kept[components[grid.get_covering_box(_estimate_canal_frame(vertebra).centre_lps + reach)]] = 1
    is_kept[0] = 0
    canal = np.zeros(labels.array.shape, np.uint8)
    canal[box][mask] = is_kept[components[mask]]
    return labels.with_array(canal) if is_kept.any() else None


def measure_canal_section(canal: Volume, scanned: Volume, vertebra: VertebraGeometry) -> CanalSection | None:
    """Measure `canal` at the mid-height of the body of `vertebra`; return None if it does not pass that level.

    `scanned` is the field of view, on the grid of `canal`.
    """
    frame = _estimate_canal_frame(vertebra)
    offsets = np.outer([-1, 1], frame.up) * TANGENT_OFFSET_LEVELS * frame.size_mm
    centres = []
    for offset in offsets:
        grid = _make_section_grid(LocalFrame(frame.centre_lps + offset, frame.axes, frame.size_mm))
        if (weights := _sample_section(canal, grid)) is None:
            return None
        centres.append(_compute_centroid_lps(weights, grid))
    tangent = normalise_vectors(centres[1] - centres[0])
    if tangent @ frame.up < np.cos(np.radians(MAX_TANGENT_DEG)):
        return None
    grid = _make_section_grid(LocalFrame(np.mean(centres, axis=0), make_axes(tangent, frame.axes[:, 1]), frame.size_mm))
    if (weights := _sample_section(canal, grid)) is None:
        return None

    centre_lps = _compute_centroid_lps(weights, grid)
    is_at_edge = ndimage.maximum_filter(weights > 0.5, 2 * EDGE_MARGIN_PX + 1) & (_reslice_section(scanned, grid) < 0.5)
    depths_mm, widths_mm = (
        ndimage.uniform_filter1d(weights.sum(axis=axis) * PIXEL_MM, 5, mode="constant") for axis in (0, 1)
    )
    if not is_at_edge.any():
        return CanalSection(centre_lps, float(weights.sum()) * PIXEL_MM**2, depths_mm.max(), widths_mm.max())
    is_depth_visible = not ndimage.binary_dilation(is_at_edge.any(axis=0), iterations=EDGE_MARGIN_PX)[
        depths_mm.argmax()
    ]
    return CanalSection(centre_lps, None, depths_mm.max() if is_depth_visible else None, None)


def _estimate_canal_frame(vertebra: VertebraGeometry) -> LocalFrame:
    body, axes = vertebra.body, vertebra.axes
    centre_lps = body.frame.centre_lps + axes[:, 1] * (body.depth_mm / 2 + CENTRE_OFFSET_MM)
    return LocalFrame(centre_lps, axes, body.frame.size_mm)


def _compute_centroid_lps(weights: Array, grid: Grid) -> Array:
    return grid.to_lps(np.array([0, *ndimage.center_of_mass(weights)]))


def _make_section_grid(frame: LocalFrame) -> Grid:
    """Return one slice through the origin of `frame`, normal to its superior axis."""
    origin_xyz_mm = -PIXEL_MM * (SECTION_SIZE_PX - 1) / 2 * np.array([1, 1, 0])
    return Grid((1, SECTION_SIZE_PX, SECTION_SIZE_PX), frame.make_ijk_to_lps(origin_xyz_mm, PIXEL_MM))


def _reslice_section(mask: Volume, grid: Grid) -> Array:
    """Interpolate `mask` in the slice `grid`. Unlike `reslice_volume`, this reads only the voxels that it needs."""
    to_source = np.linalg.solve(mask.ijk_to_lps, grid.ijk_to_lps)
    return ndimage.affine_transform(
        mask.array.view(np.uint8), to_source[2::-1, 2::-1], to_source[2::-1, 3], grid.shape_zyx, np.float32, order=1
    )[0]


def _sample_section(canal: Volume, grid: Grid) -> Array | None:
    """Return the 0-1 occupancy of the largest component of `canal` in the slice `grid`, if it is near the centre."""
    occupancy = _reslice_section(canal, grid)
    components, _ = ndimage.label(occupancy > 0)
    areas_mm2 = np.bincount(components.ravel(), occupancy.ravel()) * PIXEL_MM**2
    if areas_mm2.max() < MIN_AREA_MM2:
        return None
    weights = occupancy * (components == areas_mm2.argmax())
    offset_px = np.subtract(ndimage.center_of_mass(weights), (SECTION_SIZE_PX - 1) / 2)
    return weights if np.linalg.norm(offset_px) * PIXEL_MM < MAX_CENTRE_ERROR_MM else None
