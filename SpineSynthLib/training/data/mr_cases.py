"""Cases from real MR with partial labels.

Arrays are zyx at 1 mm: z increases superiorly, y posteriorly and x to the left.
"""

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import CANAL_LABEL, DISC_LABEL, L5, UNKNOWN_LEVEL
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.air_labels import label_air
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.partial_labels import (
    convert_body_labels,
    convert_spine_labels,
    convert_vertebra_labels,
)
from SpineSynthLib.training.data.tissues import (
    ALL_CLASSES,
    Tissue,
    compute_partial_volume_fraction,
    encode_class_set,
    simulate_ct,
)


def make_mr_case(
    mr: Array, labels: Array | None, *, bodies_only: bool, fat_is_dark: bool, loose_outlines: bool
) -> Case:
    """Return a case from normalised `mr` and its optional `labels`.

    `loose_outlines` marks bodies that were outlined inside the cortex and too far laterally.
    """
    tissue = np.full(mr.shape, Tissue.SOFT, np.uint8)
    smooth = ndimage.gaussian_filter(mr, 0.6)
    if labels is None:
        allowed = np.full(mr.shape, ALL_CLASSES & ~encode_class_set(Anatomy.GAS))
        fat = _estimate_fat_fraction(smooth, marrow_signal=0.25)
        vertebrae = np.zeros_like(tissue)
    else:
        if bodies_only:
            allowed = convert_body_labels(labels, tissue, loose_outlines)
        elif {DISC_LABEL, CANAL_LABEL} <= set(np.unique(labels)):
            allowed = convert_spine_labels(labels, tissue)
        else:
            allowed = convert_vertebra_labels(labels, tissue)
        vertebrae = (
            _number_lumbar_bodies(tissue) if UNKNOWN_LEVEL in labels else np.where(labels < UNKNOWN_LEVEL, labels, 0)
        )
        marrow_signal = np.median(smooth[tissue == Tissue.BODY])
        if fat_is_dark:
            fat = ((0.9 - smooth / marrow_signal) / 0.6).clip(0, 1)
        else:
            fat = _estimate_fat_fraction(smooth, marrow_signal)
    label_air(mr, tissue, allowed, fat_is_dark)
    fraction = compute_partial_volume_fraction(tissue, fat)
    fraction[tissue == Tissue.SACRUM] = 0  # only its core is labelled, and the core's boundary is not cortex
    return Case(mr, tissue, allowed, simulate_ct(tissue, fraction), vertebrae)


def _estimate_fat_fraction(smooth_mr: Array, marrow_signal: float) -> Array:
    """Return the fat fraction (0-1) from the signal relative to the local maximum, which compensates coil shading."""
    cell_mm = 4
    coarse = ndimage.gaussian_filter(smooth_mr, 1.2, truncate=2)[::cell_mm, ::cell_mm, ::cell_mm]
    local_maximum = ndimage.gaussian_filter(ndimage.maximum_filter(coarse, (15, 9, 15)), (4, 3, 4))
    local_maximum = local_maximum.clip(0.9 * marrow_signal)
    for axis, size in enumerate(smooth_mr.shape):
        local_maximum = local_maximum.take(np.arange(size) // cell_mm, axis)
    return ((smooth_mr / local_maximum - 0.3) / 0.42).clip(0, 1).astype(np.float32)


def _number_lumbar_bodies(tissue: Array) -> Array:
    """Return VerSe numbers for the bodies of a lumbar scan, from L5 upwards until a gap or a fused body."""
    components, _ = ndimage.label(ndimage.binary_opening(tissue == Tissue.BODY, iterations=2))
    large = np.flatnonzero(np.bincount(components.ravel())[1:] > 1500) + 1
    levels = np.zeros_like(tissue)
    previous_z = None
    bodies = sorted((np.argwhere(components == component) for component in large), key=_compute_mean_z)
    for level, body in zip(range(L5, 0, -1), bodies, strict=False):
        if np.ptp(body[:, 0]) > 50 or (previous_z is not None and _compute_mean_z(body) - previous_z > 48):
            break
        levels[tuple(body.T)], previous_z = level, _compute_mean_z(body)
    return levels


def _compute_mean_z(indices: Array) -> float:
    return float(indices[:, 0].mean())
