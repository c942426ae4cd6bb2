"""The two pedicles of one vertebra, each with its screw or the reason why there is none."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from typing import cast

import numpy as np

from SpineSynthLib.anatomy.levels import LEVELS, T1
from SpineSynthLib.anatomy.local_frames import LocalFrame, get_mask_points_lps, make_axes
from SpineSynthLib.anatomy.mask_sampling import (
    cast_rays,
    find_crossing_mm,
    find_surface_corners_lps,
    make_rays,
    sample_nearest,
    sample_occupancy,
)
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel
from SpineSynthLib.anatomy.planning.clearance import MAX_CHORD_LEVELS, VertebraWalls
from SpineSynthLib.anatomy.planning.isthmus import (
    Isthmus,
    find_junction_points_lps,
    find_root_lps,
    fit_isthmus,
    make_initial_axis,
)
from SpineSynthLib.anatomy.planning.label_source import LabelSource
from SpineSynthLib.anatomy.planning.screw_search import Screw, find_screw
from SpineSynthLib.anatomy.planning.stock import MAX_DIAMETER_FRACTION
from SpineSynthLib.anatomy.planning.width_interval import compute_width_interval_mm
from SpineSynthLib.imaging.volume import Array, Volume

SIDE_SIGNS = (1, -1)
FIELD_OF_VIEW_MARGIN_MM = 1.5
MAX_VOXEL_LEVELS = 0.2
MAX_WIDTH_LEVELS = 0.9
CANAL_CENTRE_LEVELS = 0.2
"""The distance from the body's posterior wall to the origin of the canal's frame."""
PEDICLE_HEIGHT_LEVELS = 0.12
"""The typical height of the pedicles above the body's centre."""
PEDICLE_LATERAL_LEVELS = 0.55
"""The typical distance of the pedicles' lateral walls from the midline."""


class Omission(StrEnum):
    """The reason why a pedicle is not measured, as a sentence for the user."""

    NOT_THORACOLUMBAR = "Only thoracic and lumbar pedicles are measured."
    NO_BODY = "The vertebral body is too incomplete or irregular to orient the pedicle."
    CUT_OFF = "The pedicle is cut off by the field of view."
    NOT_CONNECTED = "The labels show no continuous pedicle between the body and the arch."
    NO_ISTHMUS = "The labels show no narrowing between the body and the arch."
    SLICES_TOO_THICK = "The slices are too thick to show this pedicle."


@dataclass(frozen=True)
class Pedicle:
    """A measured pedicle. The angles are those of `Isthmus.compute_angles_deg`."""

    isthmus: Isthmus
    width_interval_mm: tuple[float, float]
    transverse_angle_deg: float
    sagittal_angle_deg: float
    chord_length_mm: float
    screw: Screw | None


@dataclass(frozen=True)
class VertebraPlan:
    """The left and the right pedicle. `walls` is None if the vertebra has no frame."""

    pedicles: tuple[Pedicle | Omission, ...]
    walls: VertebraWalls | None = None


def plan_vertebra(label: int, spine_model: SpineModel, source: LabelSource) -> VertebraPlan:
    """Measure the pedicles of `label` and propose their screws. Only that vertebra's part of `spine_model` is read."""
    if label not in LEVELS or label < T1:
        return VertebraPlan((Omission.NOT_THORACOLUMBAR,) * 2)
    frame = _select_frame(label, spine_model)
    if frame is None:
        return VertebraPlan((Omission.CUT_OFF if label in spine_model.truncated else Omission.NO_BODY,) * 2)
    mask = spine_model.masks[label]
    surface_lps = find_surface_corners_lps(mask)
    junction_lps = find_junction_points_lps(mask, spine_model.body_masks[label])
    wall_mm = _find_posterior_wall_mm(spine_model.body_masks[label], frame)
    isthmuses = []
    for sign in SIDE_SIGNS:
        isthmus = None
        if (root_lps := find_root_lps(junction_lps, surface_lps, frame, sign)) is not None:
            initial = make_initial_axis(label, mask, root_lps, frame, sign, wall_mm)
            region_lps = initial.centre_lps + 0.8 * frame.size_mm * np.array(list(product((-1, 1), repeat=3)))
            isthmus = fit_isthmus(source.extract_native_mask(label, mask, region_lps), surface_lps, initial, frame.up)
        isthmuses.append(_validate_isthmus(isthmus, frame, sign, source))
    found = [isthmus for isthmus in isthmuses if isinstance(isthmus, Isthmus)]
    walls = VertebraWalls(mask, surface_lps, _make_canal_frame(frame, wall_mm, found))
    if not found:
        return VertebraPlan(tuple(cast("list[Omission]", isthmuses)), walls)
    is_inside = source.make_inside_test(label, mask)
    obstacles_lps = _find_obstacles_lps(walls, is_inside, source)
    pedicles = [
        _complete_pedicle(isthmus, walls, obstacles_lps, is_inside, source) if isinstance(isthmus, Isthmus) else isthmus
        for isthmus in isthmuses
    ]
    return VertebraPlan(tuple(pedicles), walls)


def _select_frame(label: int, spine_model: SpineModel) -> LocalFrame | None:
    """Return the frame of the body's end plates and the arch's symmetry, with the initial frame's axes as defaults."""
    vertebra = spine_model.vertebrae.get(label)
    if vertebra is None or vertebra.is_too_tall:
        return None
    initial, body = spine_model.cuts[label].frame, vertebra.body.frame
    if vertebra.rotation_deg is not None:
        return LocalFrame(body.centre_lps, vertebra.axes, initial.size_mm)
    up = body.up if vertebra.is_coronal_valid else initial.up
    return LocalFrame(body.centre_lps, make_axes(up, initial.axes[:, 1]), initial.size_mm)


def _find_posterior_wall_mm(body_mask: Volume, frame: LocalFrame) -> float:
    """Return the y of the body's posterior wall in the midline. The median ignores a vein or a concave end plate."""
    heights_mm = np.linspace(-0.2, 0.2, 5) * frame.size_mm
    starts_lps = frame.centre_lps + np.outer(heights_mm, frame.up) + frame.size_mm * frame.axes[:, 1]
    gaps_mm = find_crossing_mm(
        1 - sample_occupancy(body_mask, make_rays(starts_lps, -frame.axes[:, 1], frame.size_mm, 0.5)), 0.5
    )
    return frame.size_mm - float(np.median(gaps_mm))


def _validate_isthmus(
    isthmus: Isthmus | None, frame: LocalFrame, side_sign: int, source: LabelSource
) -> Isthmus | Omission:
    """Return `isthmus` if the scan can show it, else the reason why not."""
    size_mm = frame.size_mm
    is_too_coarse = max(map(source.compute_resolution_mm, frame.axes.T[::2])) > MAX_VOXEL_LEVELS * size_mm
    if isthmus is None or isthmus.width_mm == 0:
        expected_xyz = np.array([side_sign * PEDICLE_LATERAL_LEVELS, 0.6, PEDICLE_HEIGHT_LEVELS]) * size_mm
        if not sample_nearest(source.scanned, frame.to_lps(expected_xyz[None])).all():
            return Omission.CUT_OFF
        return Omission.SLICES_TOO_THICK if is_too_coarse else Omission.NOT_CONNECTED

    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    semi_axes_mm = np.array([isthmus.width_mm, 0, isthmus.height_mm]) / 2 + FIELD_OF_VIEW_MARGIN_MM
    outline_xyz = np.array([np.cos(angles), np.zeros(len(angles)), np.sin(angles)]).T * semi_axes_mm
    margins_lps = FIELD_OF_VIEW_MARGIN_MM * np.outer([1, -1], isthmus.frame.axes[:, 0])[:, None]
    probes_lps = np.vstack([isthmus.frame.to_lps(outline_xyz), *(isthmus.walls_lps + margins_lps)])
    if not sample_nearest(source.scanned, probes_lps).all():
        return Omission.CUT_OFF
    across_mm, vertical_mm = map(source.compute_resolution_mm, isthmus.frame.axes.T[::2])
    if is_too_coarse or across_mm > isthmus.width_mm or vertical_mm > isthmus.height_mm:
        return Omission.SLICES_TOO_THICK
    return isthmus if isthmus.width_mm < MAX_WIDTH_LEVELS * size_mm else Omission.NO_ISTHMUS


def _make_canal_frame(frame: LocalFrame, posterior_wall_mm: float, isthmuses: list[Isthmus]) -> LocalFrame:
    """Return `frame` with its origin moved behind the body's posterior wall, at the height of `isthmuses`."""
    x, z = 0, PEDICLE_HEIGHT_LEVELS * frame.size_mm
    if isthmuses:
        mean_x, _, z = np.mean([frame.to_local(isthmus.frame.centre_lps) for isthmus in isthmuses], axis=0)
        x = mean_x if len(isthmuses) == 2 else 0
    origin_xyz = np.array([x, posterior_wall_mm + CANAL_CENTRE_LEVELS * frame.size_mm, z])
    return LocalFrame(frame.to_lps(origin_xyz), frame.axes, frame.size_mm)


def _find_obstacles_lps(walls: VertebraWalls, is_inside: Callable[[Array], Array], source: LabelSource) -> Array:
    """Return the surface of the working voxels that keep their label on the scan's grid, if that is coarser."""
    if source.scan_grid.spacing_zyx_mm.max() < 1.2:
        return walls.surface_lps
    mask = walls.mask
    kept = np.zeros_like(mask.array)
    kept[mask.array] = is_inside(get_mask_points_lps(mask))
    return find_surface_corners_lps(mask.with_array(kept))


def _complete_pedicle(
    isthmus: Isthmus,
    walls: VertebraWalls,
    obstacles_lps: Array,
    is_inside: Callable[[Array], Array],
    source: LabelSource,
) -> Pedicle:
    """Return the pedicle of `isthmus` with its interval, angles, chord and screw."""
    low_mm, high_mm = compute_width_interval_mm(isthmus, source)
    interval_mm = float(np.floor(10 * low_mm) / 10), float(np.ceil(10 * high_mm) / 10)
    directions = np.outer([1, -1], isthmus.direction)
    chord_mm = cast_rays(walls.mask, isthmus.frame.centre_lps, directions, MAX_CHORD_LEVELS * walls.frame.size_mm, 0.5)
    return Pedicle(
        isthmus,
        interval_mm,
        *isthmus.compute_angles_deg(walls.frame),
        chord_length_mm=float(chord_mm.sum()),
        screw=find_screw(isthmus, walls.frame, obstacles_lps, is_inside, MAX_DIAMETER_FRACTION * interval_mm[0]),
    )
