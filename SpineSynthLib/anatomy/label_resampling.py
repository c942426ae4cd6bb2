"""Resampling of vertebra and body labels from the working grid to the input grid."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from SpineSynthLib.anatomy.levels import UNKNOWN_LEVEL
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.resampling import LABEL_SLAB_VOXELS, resample_labels, resample_volume, reslice_volume
from SpineSynthLib.imaging.volume import PROBABILITY_STEPS, Array, Grid, Volume, compute_bounding_box

MAX_OUTLINE_ERROR = 0.8
"""A label whose error probability exceeds this was not decided by the probability, which then gives no position."""


def resample_vertebra_labels(labels: Volume, bone_probability: Volume, grid: Grid) -> Volume:
    """Resample `labels` onto `grid`, with the sub-voxel outline of `bone_probability`, which is on their grid."""
    if not (box := labels.find_nonzero_box(1)):
        return resample_labels(labels, grid)
    region = labels.crop(box)
    occupancy = compute_outline_occupancy(region.array > 0, bone_probability.crop(box).array)
    return resample_labels(labels, grid, region.with_array(occupancy))


def compute_outline_occupancy(is_bone: Array, bone_probability: Array) -> Array:
    """Return `bone_probability`, changed so that it exceeds 0.5 exactly at the voxels of the mask `is_bone`.

    A mask locates its outline only to half a voxel. The interpolated result locates it between two voxel centres.
    """
    occupancy: Array = np.multiply(bone_probability, PROBABILITY_STEPS, dtype=np.float32)
    np.rint(occupancy, out=occupancy)
    occupancy /= PROBABILITY_STEPS
    contradicted = np.flatnonzero((occupancy > 0.5) != is_bone)
    is_labelled = is_bone.flat[contradicted]
    is_overridden = np.abs(occupancy.take(contradicted) - is_labelled) > MAX_OUTLINE_ERROR
    occupancy.put(contradicted, np.where(is_overridden, is_labelled, np.where(is_labelled, 0.51, 0.49)))
    return occupancy


def transfer_level_labels(input_labels: Volume, labels: Volume) -> Volume:
    """Return `input_labels` with its `UNKNOWN_LEVEL` voxels numbered from `labels`. The foreground is unchanged."""
    is_unknown = input_labels.array == UNKNOWN_LEVEL
    if not is_unknown.any():
        return input_labels
    box, transferred = compute_bounding_box(is_unknown), input_labels.with_array(input_labels.array.copy())
    numbered = np.where(labels.array == UNKNOWN_LEVEL, np.uint8(0), labels.array)
    dilated = labels.with_array(np.where(labels.array > 0, labels.array, ndimage.maximum_filter(numbered, 5)))
    nearest = resample_volume(dilated, input_labels.crop(box).grid, sitk.sitkNearestNeighbor).array
    np.copyto(transferred.array[box], nearest, where=is_unknown[box] & (nearest > 0))
    return transferred


def resample_body_labels(target: Volume, labels: Volume, bodies: Volume) -> Volume:
    """Return the voxels of `target` at which the interpolated body mask exceeds the interpolated arch mask.

    Args:
        target: `labels` on the output grid.
        labels: The whole vertebrae, on the working grid.
        bodies: The vertebral bodies, on the working grid.
    """
    target_box = target.support_box
    region = target.crop(target_box)
    body_labels = np.zeros_like(region.array)
    if body_box := bodies.find_nonzero_box(4):
        body_region = bodies.crop(body_box)
        arch_scores = -(labels.crop(body_box).array > 0).astype(np.float32)
        scores = body_region.with_array(np.where(body_region.array > 0, np.float32(1), arch_scores))
        box = region.grid.get_covering_box(scores.grid.get_corners_lps())
        if (region := region.crop(box)).array.size:
            for slab in region.grid.split_into_slabs(LABEL_SLAB_VOXELS):
                body_labels[box][slab] = region.array[slab] * (reslice_volume(scores, region.grid.crop(slab)) > 0)
    return SparseVolume(body_labels, target_box, target.grid)
