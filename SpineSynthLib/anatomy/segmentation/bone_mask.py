"""Segmentation of the spine from thresholded bone and the generator's anatomy maps, on isotropic grids."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.anatomy.segmentation.instance_segmentation import NO_SPINE_MESSAGE
from SpineSynthLib.anatomy.segmentation.thresholding import apply_median_filter
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.components import label_components
from SpineSynthLib.imaging.mask_operations import dilate_mask, find_mask_indices
from SpineSynthLib.imaging.volume import Array, Box, Volume, compute_bounding_box
from SpineSynthLib.synthesis.anatomy_classes import MIN_COLUMN_MM3

BONE_PROBABILITY_THRESHOLD = 0.5
MIN_COLUMN_FRACTION = 0.2
MIN_COMPONENT_MM3 = 40
COLUMN_MARGIN_MM = 24
SACRUM_VOTE_MM = 2.5
HALF_RESOLUTION = np.s_[::2, ::2, ::2]


def find_column(mask: Volume) -> Array:
    """Return the large components of `mask` (bodies, discs, canal and sacrum) as a half-resolution boolean array.

    Raises:
        InputError: If the largest component is under `MIN_COLUMN_MM3`.
    """
    components, _ = ndimage.label(mask.array[HALF_RESOLUTION])
    volumes_mm3 = np.bincount(components[components > 0], minlength=1) * 8 * mask.grid.voxel_mm3
    if volumes_mm3.max() < MIN_COLUMN_MM3:
        raise InputError(NO_SPINE_MESSAGE)
    return (volumes_mm3 >= MIN_COLUMN_FRACTION * volumes_mm3.max())[components]


def dilate_column(column: Array, spacing_mm: float, reach_mm: float = COLUMN_MARGIN_MM) -> Array:
    """Dilate the half-resolution mask `column` by `reach_mm` per axis. `spacing_mm` is the full-resolution spacing."""
    return dilate_mask(column, round(reach_mm / spacing_mm / 2))


def segment_by_otsu(thresholded: Volume, smoothing_mm: float) -> Array:
    """Return the median-filtered mask `thresholded` as `UNKNOWN_LEVEL`, including ribs and pelvis."""
    return apply_median_filter(thresholded, smoothing_mm).array * np.uint8(UNKNOWN_LEVEL)


def segment_by_anatomy(
    thresholded: Volume, bone_probability: Array, sacrum: Array, column: Array, smoothing_mm: float
) -> Array:
    """Return a uint8 map of `UNKNOWN_LEVEL` and `SACRUM`: thresholded bone that the generator classifies as spine.

    Args:
        thresholded: The Otsu bone mask.
        bone_probability: The probability of vertebra or sacrum, on the same grid.
        sacrum: The probability of sacrum, on the same grid.
        column: The result of `find_column`. Components distant from it are removed.
        smoothing_mm: The kernel size of the median filter.
    """
    bone = select_spinal_bone(thresholded, bone_probability, smoothing_mm)
    labels = np.zeros(bone.shape, np.uint8)
    if bone.any():
        box = compute_bounding_box(bone)
        is_kept = _select_components_near_column(thresholded.with_array(bone), box, column)
        labels[box] = is_kept * np.uint8(UNKNOWN_LEVEL)
        sigma_voxels = SACRUM_VOTE_MM / float(thresholded.grid.spacing_zyx_mm[0])
        labels[box][is_kept & _find_sacrum(bone[box], bone_probability[box], sacrum[box], sigma_voxels)] = SACRUM
    return labels


def select_spinal_bone(thresholded: Volume, bone_probability: Array, smoothing_mm: float) -> Array:
    """Return the voxels of the median-filtered mask `thresholded` that are more probably spine than not.

    The median comes first: `thresholded` includes the partial volume around bone, so a thin lamina stays connected.
    """
    return apply_median_filter(thresholded, smoothing_mm).array & (bone_probability > BONE_PROBABILITY_THRESHOLD)


def _find_sacrum(bone: Array, bone_probability: Array, sacrum: Array, sigma_voxels: float) -> Array:
    """Return where sacrum is more probable than vertebra, in a Gaussian neighbourhood within the mask `bone`."""
    is_sacrum, radius = np.zeros_like(bone), int(2 * sigma_voxels + 0.5)
    is_sacrum[bone] = 2 * sacrum[bone] > bone_probability[bone]
    if is_sacrum.any():
        # The result is False beyond one radius of such a voxel, and depends on the voxels within another.
        box = compute_bounding_box(is_sacrum, 2 * radius)
        margins = (2 * sacrum[box] - bone_probability[box]) * bone[box]
        is_sacrum[box] = ndimage.gaussian_filter(margins, sigma_voxels, radius=radius) > 0
    return is_sacrum


def remove_distant_components(bone: Volume, column_mask: Array) -> Array:
    """Return the mask `bone` without the connected components that are small or distant from the spinal column.

    A component is kept if at least `MIN_COMPONENT_MM3` of it lies within `COLUMN_MARGIN_MM` of `column_mask`.
    Both arguments are boolean, on the same isotropic grid.
    """
    filtered = np.zeros(bone.array.shape, bool)
    if bone.array.any():
        box = compute_bounding_box(bone.array)
        filtered[box] = _select_components_near_column(bone, box, column_mask[HALF_RESOLUTION])
    return filtered


def _select_components_near_column(bone: Volume, box: Box, column: Array) -> Array:
    """Return the mask of the kept components within `box`, the bounding box of `bone`. `column` is half-resolution."""
    neighbourhood = dilate_column(column, float(bone.grid.spacing_zyx_mm[0]))
    mask = bone.array[box]
    components, component_count = label_components(mask)
    component_ids = components[mask]
    is_near = neighbourhood[*((find_mask_indices(mask) + [axis.start for axis in box]) // 2).T]
    near_volumes_mm3 = np.bincount(component_ids, is_near, component_count + 1) * bone.grid.voxel_mm3
    is_kept = np.zeros(mask.shape, bool)
    is_kept[mask] = (near_volumes_mm3 >= MIN_COMPONENT_MM3)[component_ids]
    return is_kept
