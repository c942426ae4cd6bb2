"""Detection of the air anterior to an abdominal wall whose signal is barely above the noise.

The detection is a vote over the whole scan, so it runs once, before augmentation.
"""

import numpy as np
from scipy import ndimage

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.data.label_morphology import mask_anterior

CELL_MM = 2
MIN_TISSUE_SIGNAL = 0.02
MIN_SKIN_FRACTION = 0.6
MIN_AIR_CELLS = 5
SKIN_STEP_CELLS = 3
BAND_CELLS = 25
"""A saturation band has as sharp an edge as skin, but ends within this distance of the vertebral bodies."""


def measure_anterior_air_mm(mr: Array, bodies: Array) -> Array | None:
    """Return the (z, 1, x) depth of air on each anteroposterior line of normalised 1 mm MR.

    Return None unless MIN_SKIN_FRACTION of the lines have a step edge on one smooth surface. The gradual signal loss
    away from a coil has no such edge.
    """
    cells = np.s_[::CELL_MM, ::CELL_MM, ::CELL_MM]
    signal = ndimage.uniform_filter(mr[cells], 3)
    noise = np.median(signal[:, :MIN_AIR_CELLS])
    tissue = ndimage.maximum_filter(ndimage.minimum_filter(signal > noise + MIN_TISSUE_SIGNAL, (3, 1, 1)), 3)
    depth = np.count_nonzero(mask_anterior(tissue), axis=1, keepdims=True)
    outside, inside = (
        np.take_along_axis(signal, (depth + step).clip(0, signal.shape[1] - 1), axis=1)
        for step in (-SKIN_STEP_CELLS, SKIN_STEP_CELLS)
    )
    max_depth = bodies[cells].any(axis=(0, 2)).argmax() - BAND_CELLS
    is_smooth = ndimage.morphological_gradient(depth, (9, 1, 5)) <= 2 * SKIN_STEP_CELLS
    is_skin = (depth >= MIN_AIR_CELLS) & (depth < max_depth) & (inside - outside > 2 * MIN_TISSUE_SIGNAL) & is_smooth
    if is_skin.mean() < MIN_SKIN_FRACTION:
        return None
    depth_mm = CELL_MM * np.where(is_skin, depth, 0)
    return depth_mm.repeat(CELL_MM, axis=0).repeat(CELL_MM, axis=2)[: mr.shape[0], :, : mr.shape[2]]
