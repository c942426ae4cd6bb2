"""Plausibility checks on the size, pitch and order of numbered vertebrae."""

from collections.abc import Mapping

import numpy as np

from SpineSynthLib.anatomy.label_maps import VERSE_NUMBERING_MESSAGE
from SpineSynthLib.anatomy.levels import get_typical_pitch_mm
from SpineSynthLib.anatomy.local_frames import BodyCore, LocalFrame
from SpineSynthLib.errors import InputError

MAX_RADIUS_MM = 24
MAX_PITCH_MM = 70
MAX_SIZE_RATIO = 1.45


def check_spine_plausibility(cores: Mapping[int, BodyCore], frames: Mapping[int, LocalFrame]) -> None:
    """Raise `InputError` if the vertebrae are too thick, too far apart or numbered in caudal-to-cranial order.

    `cores` must be ordered by level, from C1 downwards.
    """
    radius_mm = np.median([core.radius_mm for core in cores.values()])
    pitch_mm = np.median([frame.size_mm for frame in frames.values()])
    if radius_mm > MAX_RADIUS_MM or pitch_mm > MAX_PITCH_MM:
        raise InputError(
            f"The labels are too large or too far apart to be vertebrae: median radius {radius_mm:.0f} mm "
            f"(limit {MAX_RADIUS_MM}), median pitch {pitch_mm:.0f} mm (limit {MAX_PITCH_MM}). "
            "Check the label map and its spacing."
        )
    is_ascending = np.diff([core.centre_lps[2] for core in cores.values()]) > 0
    if len(is_ascending) > 1 and is_ascending.mean() > 0.4:
        raise InputError(f"The label values do not increase from head to foot. {VERSE_NUMBERING_MESSAGE}")


def is_too_large_for_levels(frames: Mapping[int, LocalFrame]) -> bool:
    """Return whether the pitch exceeds the typical one by `MAX_SIZE_RATIO`, as for L1-L3 labelled 1-3 (C1-C3)."""
    ratios = np.array([frame.size_mm for frame in frames.values()]) / get_typical_pitch_mm(np.array(list(frames)))
    return len(frames) > 1 and bool(np.median(ratios) > MAX_SIZE_RATIO)
