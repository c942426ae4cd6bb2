"""The CT, uncertainty and review volumes on the output grid, computed in slabs along z to limit memory."""

from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np

from SpineSynthLib.imaging.resampling import resample_volume, reslice_volume
from SpineSynthLib.imaging.volume import AIR_HU, WHOLE_BOX, Array, Box, Grid, Volume, offset_box
from SpineSynthLib.reporting.result_types import SynthesisVolumes
from SpineSynthLib.reporting.review_map import compute_review_values
from SpineSynthLib.reporting.volume_encoding import VOLUME_ENCODINGS

REVIEW_QUANTISATION_STEPS = 1024
SLABS_PER_CROP = 8
"""The crop that covers an oblique slab is much thicker than the slab, so a crop for each slab would be slow."""
MAX_PADDING_WEIGHT = 0.75
"""A voxel with a larger interpolation weight of padding keeps its interpolated value, even if it is labelled."""


class PaddingWeights(NamedTuple):
    """The (n, 3) indices of labelled output voxels beside the scan's padding, and its interpolation weight in each."""

    indices_zyx: Array
    weights: Array


def iterate_hu_slabs(
    volumes: SynthesisVolumes, role: str, grid: Grid | None, padding: PaddingWeights
) -> Iterator[Array]:
    """Yield the volume `role` of `volumes` as int16, on `grid` or else on the working grid.

    The voxels of `padding`, on `grid`, are interpolated without the scan's padding, so that bone beside it
    is not mixed with air. The volume may be on a rotated copy of the working grid, if a transform was hardened in
    3D Slicer.
    """
    volume, outside_hu = getattr(volumes, role), VOLUME_ENCODINGS[role].outside_value
    if grid is None:
        working_volume = resample_volume(volume, volumes.mr.grid)
        for box in working_volume.grid.split_into_slabs():
            slab = np.where(volumes.scanned.crop(box).array, working_volume.crop(box).array, outside_hu)
            yield np.rint(slab).astype(np.int16)
        return
    indices_zyx, padding_weights = padding
    for box, slab in _iterate_resliced_slabs(volume, grid, outside_hu):
        is_in_slab = (box[0].start <= indices_zyx[:, 0]) & (indices_zyx[:, 0] < box[0].stop)
        indices, weights = tuple((indices_zyx[is_in_slab] - (box[0].start, 0, 0)).T), padding_weights[is_in_slab]
        slab[indices] = (slab[indices] - weights * outside_hu) / (1 - weights)
        yield np.rint(slab, out=slab).astype(np.int16)


def _iterate_resliced_slabs(volume: Volume, grid: Grid, outside: float) -> Iterator[tuple[Box, Array]]:
    """Yield each slab of `grid` with the values of `volume` in it. Consecutive slabs share one crop of `volume`."""
    for boxes in batched(grid.split_into_slabs(), SLABS_PER_CROP):
        region = grid.crop(np.s_[boxes[0][0].start : boxes[-1][0].stop, :, :])
        source = volume.crop(volume.grid.get_covering_box(region.get_corners_lps()))
        source = source.with_array(np.ascontiguousarray(source.array, np.float32))
        for box in boxes:
            slab_grid = grid.crop(box)
            if source.array.size:
                yield box, reslice_volume(source, slab_grid, outside)
            else:
                yield box, np.full(slab_grid.shape_zyx, outside, np.float32)


def compute_padding_weights(volumes: SynthesisVolumes, labels: Volume) -> PaddingWeights:
    """Return the voxels of `labels`, on the output grid, whose linear interpolation includes padding."""
    indices_zyx, weights = [np.empty((0, 3), int)], [np.empty(0, np.float32)]
    for box in labels.grid.split_into_slabs():
        slab = labels.crop(box)
        if not (label_box := slab.find_nonzero_box(1)):
            continue
        region = slab.crop(label_box)
        ct, scanned = (
            volume.crop(volume.grid.get_covering_box(region.grid.get_corners_lps()))
            for volume in (volumes.ct, volumes.scanned)
        )
        if (is_air := ct.array == AIR_HU).any():
            # Padding is air that was not scanned. The CT is extrapolated, and not air, outside the field of view.
            region_weights = np.minimum(
                reslice_volume(ct.with_array(is_air), region.grid),
                reslice_volume(scanned.with_array(scanned.array == 0), region.grid),
            )
            is_mixed = (region.array > 0) & (region_weights > 0) & (region_weights < MAX_PADDING_WEIGHT)
            region_box = offset_box(label_box, labels.grid.clip_box(box))
            indices_zyx.append(np.argwhere(is_mixed) + [axis.start for axis in region_box])
            weights.append(region_weights[is_mixed])
    return PaddingWeights(np.concatenate(indices_zyx), np.concatenate(weights))


def iterate_review_slabs(
    bone_probability: Volume, epistemic: Volume, labels: Volume, model_labels: Volume
) -> Iterator[Array]:
    """Yield the review map of `labels` on their own grid, quantised so that it compresses well.

    It is 0 where a user changed bone or background from `model_labels`, which is on the same grid.
    """
    bone_probability = bone_probability.crop(bone_probability.find_nonzero_box(1) or WHOLE_BOX)
    epistemic = epistemic.crop(epistemic.grid.get_covering_box(bone_probability.grid.get_corners_lps()))
    sources = [volume.with_array(np.ascontiguousarray(volume.array)) for volume in (bone_probability, epistemic)]
    for box in labels.grid.split_into_slabs():
        label_slab = labels.crop(box)
        probability = (label_slab.array > 0).astype(np.float32)  # The value where the bone probability is 0.
        bone_box = label_slab.grid.get_covering_box(bone_probability.grid.get_corners_lps())
        if (region := label_slab.crop(bone_box)).array.size:
            errors = compute_review_values(region.array, *(reslice_volume(source, region.grid) for source in sources))
            probability[bone_box] = np.rint(errors * REVIEW_QUANTISATION_STEPS) / REVIEW_QUANTISATION_STEPS
        if model_labels is not labels:
            probability[(label_slab.array > 0) != (model_labels.crop(box).array > 0)] = 0
        yield probability
