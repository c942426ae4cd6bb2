"""The input of the generator's coarse pass, and the blending of its outputs with those of a fine pass."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from SpineSynthLib.imaging.lazy_volume import LazyVolume
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.spill_file import is_large_grid, spill_volume
from SpineSynthLib.imaging.volume import AIR_HU, WHOLE_BOX, Array, Box, Grid, Volume, compute_bounding_box
from SpineSynthLib.synthesis.filters import downsample_by_mean, upsample_linearly
from SpineSynthLib.synthesis.gas_constraint import MAX_GAS_HU
from SpineSynthLib.synthesis.outputs import SynthesisOutput

COARSE_TO_FINE_INDEX = np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
BLEND_MM = 5
MIN_SIGNAL = 0.06
"""A plane of the coarse, normalised MR whose maximum is below this holds only air."""
AIR_MARGIN_VOXELS = 8
COARSE_SAMPLE_COUNT = 2


def make_coarse_input(mr: Volume) -> tuple[Volume, Box]:
    """Return `mr` at twice its spacing, cropped to AIR_MARGIN_VOXELS around its signal, and the box of that crop."""
    slabs = (torch.from_numpy(mr.crop(box).array) for box in mr.grid.split_into_slabs(multiple=2))
    coarse = Volume(torch.cat([*map(downsample_by_mean, slabs)]).numpy(), mr.ijk_to_lps @ COARSE_TO_FINE_INDEX)
    has_signal = coarse.array > MIN_SIGNAL
    box = compute_bounding_box(has_signal if has_signal.any() else ~has_signal, AIR_MARGIN_VOXELS)
    return coarse.crop(box), box


def expand_coarse_output(coarse: SynthesisOutput, box: Box, grid: Grid) -> Iterator[Volume]:
    """Yield the CT and its epistemic and aleatoric uncertainty at twice the spacing of the whole working `grid`.

    `box` is that of `make_coarse_input`. Outside it is air, with the median uncertainty of the air inside it.
    """
    sizes = [(size + 1) // 2 for size in grid.shape_zyx]
    padding = [(span.start, size - span.stop) for span, size in zip(box, sizes, strict=True)]
    is_air = coarse.ct.array[::4] <= max(MAX_GAS_HU, coarse.ct.array[::4].min())
    for source in (coarse.ct, coarse.epistemic, coarse.aleatoric):
        values = source.array
        if np.any(padding):
            air_value = AIR_HU if source is coarse.ct else np.median(values[::4][is_air])
            values = np.pad(values, padding, constant_values=air_value)
        volume = Volume(values, grid.ijk_to_lps @ COARSE_TO_FINE_INDEX)
        yield spill_volume(volume) if is_large_grid(grid) else volume


def blend_passes(coarse_volumes: Iterable[Volume], fine: SynthesisOutput, grid: Grid, box: Box) -> Iterator[Volume]:
    """Yield the volumes of `expand_coarse_output` on the working `grid`, blended with `fine`, which covers its `box`.

    On a large grid, they are stored at 1 mm only in `box`.
    """
    weights = torch.from_numpy(_compute_blend_weights(fine, grid, box))
    for coarse, fine_volume in zip(coarse_volumes, (fine.ct, fine.epistemic, fine.aleatoric), strict=True):
        if is_large_grid(grid):
            result: Volume = LazyVolume(grid, box, partial(_upsample_box, coarse))
        else:
            result = Volume(_upsample_box(coarse, grid.clip_box(WHOLE_BOX)), grid.ijk_to_lps)
        fine_values = torch.from_numpy(resample_volume(fine_volume, grid.crop(box)).array)
        torch.from_numpy(result.crop(box).array).lerp_(fine_values, weights)
        yield result


def _upsample_box(coarse: Volume, box: Box) -> Array:
    """Return `box` of `coarse` upsampled to half its spacing."""
    coarse_box = tuple(slice(max(axis.start // 2 - 1, 0), axis.stop // 2 + 2) for axis in box)
    inner = tuple(
        slice(axis.start - 2 * outer.start, axis.stop - 2 * outer.start)
        for axis, outer in zip(box, coarse_box, strict=True)
    )
    return upsample_linearly(torch.from_numpy(coarse.crop(coarse_box).array), inner).numpy()


def _compute_blend_weights(fine: SynthesisOutput, grid: Grid, box: Box) -> Array:
    """Return the coverage of `fine` in `box` of `grid`, faded within BLEND_MM of the faces that lie inside `grid`."""
    coverage = np.ones_like(fine.ct.array) if fine.coverage is None else fine.coverage
    weights = resample_volume(fine.ct.with_array(coverage), grid.crop(box)).array
    ramp = np.arange(BLEND_MM, dtype=np.float32)[:, None, None] / BLEND_MM
    for axis, (span, size) in enumerate(zip(box, grid.shape_zyx, strict=True)):
        for step, is_inside in ((1, span.start > 0), (-1, span.stop < size)):
            if is_inside:
                np.moveaxis(weights, axis, 0)[::step][:BLEND_MM] *= ramp
    return weights
