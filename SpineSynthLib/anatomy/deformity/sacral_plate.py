"""The upper end plate of S1."""

from dataclasses import dataclass

import numpy as np

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes
from SpineSynthLib.anatomy.morphometry.end_plates import MIN_RAYS, EndPlate, fit_plate
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import MAX_TRUNCATED_FRACTION

MIN_DEPTH_FRACTION = 0.6
MAX_WEDGE_DEG = 35


@dataclass(frozen=True)
class SacralPlate:
    """The part of the plate that faces the body above. Its centre is valid only if `has_full_width`."""

    plate: EndPlate
    has_full_width: bool


def fit_sacral_plate(spine_model: SpineModel) -> SacralPlate | None:
    """Fit the surface of the sacrum below the lowest disc space.

    The result is None if there is no such surface, or it is rough or lies under too little of the body above.
    """
    spaces = spine_model.disc_spaces
    label = next((label for label, space in spaces.items() if space.lower_label == SACRUM), 0)
    if label not in spine_model.vertebrae:
        return None
    space, lowest = spaces[label], spine_model.vertebrae[label]
    points_lps, frame = space.get_surface_points_lps(space.bottom, space.find_central_rays()), lowest.body.frame
    if not lowest.is_sagittal_valid or len(points_lps) < MIN_RAYS:
        return None
    if np.ptp(frame.to_local(points_lps)[:, 1]) < MIN_DEPTH_FRACTION * lowest.body.depth_mm:
        return None
    plate, _ = fit_plate(points_lps, frame, 1)
    frame = LocalFrame(plate.centre_lps, make_axes(plate.normal, frame.axes[:, 1]), frame.size_mm)
    plate, is_flat = fit_plate(points_lps, frame, 1)
    if not is_flat or plate.normal @ lowest.body.frame.up < np.cos(np.radians(MAX_WEDGE_DEG)):
        return None
    has_full_width = lowest.is_coronal_valid and lowest.truncated_fraction < MAX_TRUNCATED_FRACTION
    return SacralPlate(plate, has_full_width)
