"""Comparison of an accelerator with the CPU. Some torch versions compute wrong 3D convolutions without an error."""

from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache

import numpy as np
from torch import nn

from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.synthesis.device import Device, is_out_of_memory
from SpineSynthLib.synthesis.outputs import SynthesisOutput

TILE_SHAPE_ZYX = (32, 32, 32)
ABSOLUTE_TOLERANCE_HU, RELATIVE_TOLERANCE = 1.0, 0.1
"""Limits on the mean absolute error; the second is a fraction of the standard deviation of the CPU's float32 output.

The rounding error of bfloat16 is about 0.01 of that deviation, and 0.04 for the thesis's architecture.
"""


@lru_cache(maxsize=1)
def matches_cpu(run_generator: Callable[..., SynthesisOutput], generator: nn.Module, device: Device) -> bool:
    """Return whether `device` reproduces the CPU's output on one small tile.

    An out-of-memory error propagates; any other RuntimeError counts as a mismatch.
    """
    z, y, x = np.indices(TILE_SHAPE_ZYX, np.float32)
    tile = Volume(0.45 + 0.4 * np.sin(z / 3) * np.cos(y / 4 + x / 5), np.eye(4))
    generator = deepcopy(generator)  # Weights cannot always be copied back from a device that has failed.
    expected = run_generator(generator, tile, samples=2, seed=0, device=Device("cpu"))
    try:
        actual = run_generator(generator, tile, samples=2, seed=0, device=device)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return _is_close(actual.ct.array, expected.ct.array) and _is_close(actual.aleatoric.array, expected.aleatoric.array)


def _is_close(actual_hu: Array, expected_hu: Array) -> bool:
    """Return whether the mean absolute error is within tolerance; False if `actual_hu` contains NaN."""
    tolerance_hu = ABSOLUTE_TOLERANCE_HU + RELATIVE_TOLERANCE * expected_hu.std()
    return bool(np.abs(actual_hu - expected_hu).mean() <= tolerance_hu)
