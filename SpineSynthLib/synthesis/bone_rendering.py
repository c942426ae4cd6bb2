"""Renders labelled bone into the generator's CT with the bone network, and updates the aleatoric uncertainty."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import torch
from scipy import ndimage

from SpineSynthLib.imaging.volume import Array, Box, compute_bounding_box
from SpineSynthLib.synthesis.bone_features import (
    BAND_THRESHOLD,
    CELL_VOXELS,
    MARGIN_VOXELS,
    BoneFeatures,
    compute_features,
    smooth_step,
    sum_binomial,
)
from SpineSynthLib.synthesis.bone_network import BoneNetwork

BAND_VOXELS = 4
"""The band around a label is at most this wide along any axis."""
MAX_SLAB_VOXELS = 128
CEILING_MARGIN_VOXELS = 8
"""The support of the filters in `_remove_generated_bone`, rounded up to whole cells."""
MAX_THREADS = 2
CHUNK_VOXELS = 2**14
PROXIMITY_RAMP = (BAND_THRESHOLD, 0.15)
MIN_PROBABILITY = 0.01
DENSEST_GENERATED_HU = 1000
CLEAR_PROBABILITY = 0.15
OPAQUE_PROXIMITY = 0.8
FAT_HU = -100
MIN_CEILING_HU = 30
DISC_HU = 80
DISC_PRIOR_WEIGHT = 0.02
LABEL_ERROR_HU = 400
"""The typical change of a voxel's HU if its label, bone or background, is wrong."""


@dataclass(frozen=True)
class BoneInputs:
    """Arrays of one shape on the 1 mm working grid.

    `labels` holds VerSe numbers and `body_mask` marks the bone that is rendered like a vertebral body. `mr` is
    normalised and `scanned` marks the field of view.
    `ct`, `aleatoric` and `bone_probability` are the generator's, before any bone is rendered.
    """

    labels: Array
    body_mask: Array
    mr: Array
    scanned: Array
    ct: Array
    aleatoric: Array
    bone_probability: Array


def render_spine_in_place(network: BoneNetwork, inputs: BoneInputs) -> None:
    """Render all labels into `inputs.ct` and `inputs.aleatoric`."""
    slab_count = MAX_THREADS * ceil(len(inputs.labels) / (MAX_THREADS * MAX_SLAB_VOXELS))  # Equal work per thread.
    slab_voxels = CELL_VOXELS * ceil(len(inputs.labels) / (CELL_VOXELS * slab_count))
    boxes = find_slab_boxes((inputs.labels > 0) | (inputs.bone_probability > MIN_PROBABILITY), slab_voxels)
    for box, (ct, aleatoric) in zip(boxes, render_boxes(network, inputs, boxes), strict=True):
        inputs.ct[box], inputs.aleatoric[box] = ct, aleatoric


def find_slab_boxes(mask: Array, slab_voxels: int) -> list[Box]:
    """Return boxes that cover `mask` and `BAND_VOXELS` around it, each within one slab of `slab_voxels` along z.

    The slabs follow the spine: unlike the boxes of the vertebrae, they do not overlap.
    """
    boxes = []
    for start in range(0, len(mask), slab_voxels):
        stop, first = min(start + slab_voxels, len(mask)), max(start - BAND_VOXELS, 0)
        if (slab := mask[first : stop + BAND_VOXELS]).any():
            z_axis, *other_axes = compute_bounding_box(slab, BAND_VOXELS)
            boxes.append((slice(max(first + z_axis.start, start), min(first + z_axis.stop, stop)), *other_axes))
    return boxes


def render_boxes(network: BoneNetwork, inputs: BoneInputs, boxes: list[Box]) -> list[tuple[Array, Array]]:
    """Return `render_box` of each of `boxes`, computed in threads."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)) as executor:
        return list(executor.map(partial(render_box, network, inputs), boxes))


def render_box(network: BoneNetwork, inputs: BoneInputs, box: Box) -> tuple[Array, Array]:
    """Return the final CT and aleatoric uncertainty of `box`. A voxel's values do not depend on the choice of box."""
    starts, stops = np.array([axis.indices(size)[:2] for axis, size in zip(box, inputs.ct.shape, strict=True)]).T
    first, last = starts // CELL_VOXELS * CELL_VOXELS, -(-stops // CELL_VOXELS) * CELL_VOXELS
    block = (first - MARGIN_VOXELS, last + MARGIN_VOXELS)
    labels, body_mask = _crop_labels(inputs, *block)
    features = compute_features(labels, body_mask, _crop_with_padding(inputs.mr, *block))
    bone_hu, sigma = _predict_voxels(network, features)

    inner_block = (first - CEILING_MARGIN_VOXELS, last + CEILING_MARGIN_VOXELS)
    ct, aleatoric, probability = (
        _crop_with_padding(array, *inner_block) for array in (inputs.ct, inputs.aleatoric, inputs.bone_probability)
    )
    proximity = features.proximity[tuple(map(slice, *(bound - block[0] for bound in inner_block)))]
    in_box = tuple(map(slice, starts - inner_block[0], stops - inner_block[0]))
    _remove_generated_bone(ct, probability, proximity, in_box)
    flat = np.ravel_multi_index(tuple(features.indices_zyx.T + CEILING_MARGIN_VOXELS), ct.shape)
    hu, variance = ct.take(flat), np.square(aleatoric.take(flat))
    ct.put(flat, hu + features.occupancy * (bone_hu - hu))
    label_variance = np.abs((labels.take(features.flat_indices) > 0) - probability.take(flat)) * LABEL_ERROR_HU**2
    blend = smooth_step(features.proximity.take(features.flat_indices), *PROXIMITY_RAMP)
    aleatoric.put(flat, np.sqrt(variance + blend * (np.square(sigma) + label_variance - variance)))
    return ct[in_box], aleatoric[in_box]


def _crop_with_padding(array: Array, starts: Array, stops: Array) -> Array:
    """Return a copy of the block from `starts` to `stops`, with the edge values repeated outside `array`."""
    padding = np.stack([-starts, stops - array.shape], axis=1).clip(0)
    return np.pad(array[tuple(map(slice, starts.clip(0), stops))], padding, mode="edge")


def _crop_labels(inputs: BoneInputs, starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return a block of the labels and of the body mask.

    Both are dilated into the voxels outside the field of view, so that a bone gets no cortex where the scan cuts it.
    """
    labels, body_mask, scanned = (
        _crop_with_padding(array, starts - BAND_VOXELS, stops + BAND_VOXELS)
        for array in (inputs.labels, inputs.body_mask, inputs.scanned)
    )
    unscanned = ~scanned
    packed = labels * np.uint8(2) + body_mask  # one uint8 array, so that one dilation serves both
    for _ in range(BAND_VOXELS if unscanned.any() else 0):
        dilated = packed.copy()
        for axis in range(3):
            source, target = packed.swapaxes(0, axis), dilated.swapaxes(0, axis)
            np.maximum(target[1:], source[:-1], out=target[1:])
            np.maximum(target[:-1], source[1:], out=target[:-1])
        np.copyto(packed, dilated, where=unscanned)
    packed = packed[(slice(BAND_VOXELS, -BAND_VOXELS),) * 3]
    return packed // 2, (packed & 1).view(bool)


@torch.inference_mode()
def _predict_voxels(network: BoneNetwork, features: BoneFeatures) -> Array:
    """Return (2, n) bone HU and sigma. The perceptron runs on chunks that fit in the CPU's cache."""
    # torch selects oneDNN for a batch of two. Its kernel for one small input is slower and allocates 50 MB a layer.
    encoded = network.encode_context(torch.from_numpy(features.context).expand(2, -1, -1, -1, -1))[0]
    indices, voxels = (torch.from_numpy(array).split(CHUNK_VOXELS) for array in (features.indices_zyx, features.voxels))
    return torch.cat([torch.stack(network(encoded, *chunk)) for chunk in zip(indices, voxels, strict=True)], 1).numpy()


def _remove_generated_bone(ct: Array, probability: Array, proximity: Array, box: Box) -> None:
    """Lower `ct[box]` in place to the surrounding tissue's HU, near the labels and where the generator drew spine.

    The surrounding HU are the local mean of the other voxels, so a rib or an ilium raises them; a gap without such
    voxels is taken for a disc. Darker voxels, such as fat and lung, stay as they are.
    """
    coarse = np.s_[::2, ::2, ::2]
    weight = (1 - np.maximum(proximity[coarse] / PROXIMITY_RAMP[1], probability[coarse] / CLEAR_PROBABILITY)).clip(0)
    total, weight = (sum_binomial(sum_binomial(array)) / 4096 for array in (weight * ct[coarse].clip(FAT_HU), weight))
    ceiling = ((total + DISC_PRIOR_WEIGHT * DISC_HU) / (weight + DISC_PRIOR_WEIGHT)).clip(MIN_CEILING_HU)

    selected = np.zeros(ct.shape, bool)
    selected[box] = (proximity[box] > PROXIMITY_RAMP[0]) | (probability[box] > MIN_PROBABILITY)
    selected[box] &= (ct[box] > MIN_CEILING_HU) & (proximity[box] < OPAQUE_PROXIMITY)
    indices = np.unravel_index(np.flatnonzero(selected), ct.shape)
    excess = ct[indices] - ndimage.map_coordinates(ceiling, np.divide(indices, 2), order=1)
    explained = (probability[indices] - MIN_PROBABILITY) * DENSEST_GENERATED_HU
    excess = excess.clip(0)
    ct[indices] -= explained.clip(smooth_step(proximity[indices], *PROXIMITY_RAMP) * excess, excess)
