"""Redraws a finished synthetic CT and its aleatoric uncertainty around the voxels whose labels a user changed."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from SpineSynthLib.imaging.volume import AIR_HU, Array, Box, expand_box, localise_box
from SpineSynthLib.synthesis.bone_features import MARGIN_VOXELS
from SpineSynthLib.synthesis.bone_network import BoneNetwork
from SpineSynthLib.synthesis.bone_rendering import DISC_HU, FAT_HU, BoneInputs, find_slab_boxes, render_boxes

REDRAWN_VOXELS = 3
"""The width of the band around a changed voxel that is redrawn. The outermost voxel is blended."""
OUTLINE_VOXELS = 2
CORRECTION_SLAB_VOXELS = 64
FILL_SIGMA_VOXELS = 2
FILL_PRIOR_WEIGHT = 0.02
SOFT_TISSUE_SIGMA_HU = 50
MAX_SOFT_TISSUE_HU = 100


def find_decided_voxels(labels: Array, model_labels: Array) -> Array:
    """Return the mask of the voxels that a user painted or erased, and of the former outline that these cover.

    That outline is the voxels within `OUTLINE_VOXELS` of a stroke that are no longer that close to the bone's surface.
    """
    is_bone = labels > 0
    is_corrected = is_bone != (model_labels > 0)
    is_decided, size = is_corrected.copy(), 2 * OUTLINE_VOXELS + 1
    for box in find_slab_boxes(is_corrected, CORRECTION_SLAB_VOXELS):
        block, in_block = _pad_box(box, OUTLINE_VOXELS)
        is_uniform = ndimage.maximum_filter(is_bone[block], size) == ndimage.minimum_filter(is_bone[block], size)
        is_decided[box] |= (ndimage.maximum_filter(is_corrected[block], size) & is_uniform)[in_block]
    return is_decided


def redraw_bone(network: BoneNetwork, inputs: BoneInputs, model_labels: Array) -> tuple[Array, Array]:
    """Return copies of `inputs.ct` and `inputs.aleatoric`, which show `model_labels`, that show `inputs.labels`.

    Voxels more than `REDRAWN_VOXELS` from a change along any axis keep their values.
    """
    is_changed = inputs.labels != model_labels
    boxes = find_slab_boxes(is_changed, CORRECTION_SLAB_VOXELS)
    ct, aleatoric = inputs.ct.copy(), inputs.aleatoric.copy()
    for box in boxes:
        _fill_erased_bone(inputs, model_labels, box, ct, aleatoric)
    rendered = render_boxes(network, replace(inputs, ct=ct, aleatoric=aleatoric), boxes)
    for box, new_arrays in zip(boxes, rendered, strict=True):
        block, in_block = _pad_box(box, REDRAWN_VOXELS)
        inner = ndimage.maximum_filter(is_changed[block], 2 * REDRAWN_VOXELS - 1)
        weight = (inner.astype(np.float32) + ndimage.maximum_filter(inner, 3))[in_block] / 2
        weight *= inputs.ct[box] != AIR_HU  # The padding of the scan stays air.
        for target, old, new in zip((ct, aleatoric), (inputs.ct, inputs.aleatoric), new_arrays, strict=True):
            target[box] = old[box] + weight * (new - old[box])
    return ct, aleatoric


def _fill_erased_bone(inputs: BoneInputs, model_labels: Array, box: Box, ct: Array, aleatoric: Array) -> None:
    """In `box` of `ct` and `aleatoric`, give erased bone and its blurred rim the local mean of the soft tissue."""
    block, in_block = _pad_box(box, MARGIN_VOXELS // 2)
    was_bone, is_bone = model_labels[block] > 0, inputs.labels[block] > 0
    if not (is_erased := was_bone & ~is_bone).any():
        return
    is_filled = (ndimage.maximum_filter(is_erased, 3) & ~is_bone)[in_block]
    weights = (inputs.scanned[block] & ~ndimage.maximum_filter(was_bone | is_bone, 3)).astype(np.float32)
    total_weight = ndimage.gaussian_filter(weights, FILL_SIGMA_VOXELS)[in_block][is_filled] + FILL_PRIOR_WEIGHT
    for target, values, prior in (
        (ct, inputs.ct[block].clip(FAT_HU, MAX_SOFT_TISSUE_HU), DISC_HU),
        (aleatoric, inputs.aleatoric[block], SOFT_TISSUE_SIGMA_HU),
    ):
        total = ndimage.gaussian_filter(weights * values, FILL_SIGMA_VOXELS)[in_block][is_filled]
        target[box][is_filled] = (total + FILL_PRIOR_WEIGHT * prior) / total_weight


def _pad_box(box: Box, margin: int) -> tuple[Box, Box]:
    """Return `box` expanded by `margin` voxels, and the position of `box` within that."""
    block = expand_box(box, margin)
    return block, localise_box(box, block)
