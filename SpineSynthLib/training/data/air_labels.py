"""Labels for the air around the patient in real MR. Arrays are zyx at 1 mm, and y increases posteriorly."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.label_morphology import compute_centreline
from SpineSynthLib.training.data.skin_labels import measure_anterior_air_mm
from SpineSynthLib.training.data.tissues import (
    Tissue,
    encode_class_set,
    is_bone,
)

MAX_LUNG_SIGNAL = 0.09


def label_air(mr: Array, tissue: Array, allowed: Array, fat_is_dark: bool) -> None:
    """Label as air, in place, the voxels outside the first and last signal of each anteroposterior line.

    Low signal just anterior to the spine stays tissue: it is a saturation band or far from the coil.
    """
    smooth = ndimage.gaussian_filter(mr, (2, 0.8, 1.5))
    noise_floor = np.percentile(smooth[:, -4:], 30)
    signal = smooth > noise_floor + 0.045
    size_y = mr.shape[1]
    y = np.arange(size_y)[:, None]
    anterior_y, posterior_y = (
        ndimage.median_filter(np.where(lines.any(axis=1), lines.argmax(axis=1), size_y), (21, 3))[:, None]
        for lines in (smooth > noise_floor + 0.085, signal[:, ::-1])
    )
    posterior_y = np.where(posterior_y < size_y, size_y - 1 - posterior_y, size_y)
    air = y > posterior_y
    ambiguous = (np.abs(y - posterior_y) < 2) & (y < size_y - 2)
    if is_bone(tissue).any():
        anterior_mm = compute_centreline(tissue == Tissue.BODY, 1) - y
        edge_signal = np.take_along_axis(smooth, np.minimum(anterior_y + 4, size_y - 1), axis=1) - noise_floor
        has_anterior_skin = (
            not fat_is_dark and np.median(edge_signal) > 0.17 and np.median(anterior_mm[:, :1] - anterior_y) > 60
        )
        air = (air & (anterior_mm < -35)) | (has_anterior_skin & (y < anterior_y - 1) & (anterior_mm > 50))
        ambiguous |= (y < anterior_y + 2) & (anterior_mm > (50 if has_anterior_skin else 120)) & ~air
        ambiguous |= (smooth < noise_floor + 0.015) & (anterior_mm > 70) & ~air
        if (air_mm := measure_anterior_air_mm(mr, tissue == Tissue.BODY)) is not None:
            air |= y < air_mm
            ambiguous &= ~air & ((air_mm == 0) | (y < air_mm + 5))
            ambiguous |= ~air & (y < air_mm + 4) & (air_mm > 0)
        may_be_lung = np.arange(len(mr))[:, None, None] > np.argwhere(tissue == Tissue.BODY)[:, 0].min() + 200
        ambiguous |= (
            may_be_lung
            & ~air
            & (smooth < noise_floor + 0.04)
            & ~dilate_mask(tissue != Tissue.SOFT, 6)
            & (anterior_mm > -40)
        )
    else:
        # Without a bright skin edge, low signal may be muscle.
        air &= np.take_along_axis(smooth, (posterior_y - 3).clip(0, size_y - 1), axis=1) > noise_floor + MAX_LUNG_SIGNAL
        ambiguous |= (smooth < noise_floor + MAX_LUNG_SIGNAL) & ~air
    unlabelled = tissue == Tissue.SOFT
    tissue[air & unlabelled] = Tissue.AIR
    allowed[air & unlabelled] = encode_class_set(Anatomy.GAS)
    allowed[ambiguous & unlabelled] |= encode_class_set(Anatomy.GAS, Anatomy.SOFT)
