"""Merge a segmentation's layers into one label map, and threshold its bone again while keeping the levels."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from SpineSynthLib.anatomy.levels import UNKNOWN_LEVEL
from SpineSynthLib.anatomy.segmentation.bone_mask import remove_distant_components, select_spinal_bone
from SpineSynthLib.anatomy.segmentation.thresholding import apply_median_filter, threshold_bone
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box
from SpineSynthLib.scene.worker.messages import SegmentationSnapshot
from SpineSynthLib.settings import Method, Settings

MAX_ASSIGNMENT_DISTANCE_MM = 10


def merge_layers(snapshot: SegmentationSnapshot) -> Volume:
    """Return the layers of `snapshot` as one uint8 label map of VerSe numbers on `snapshot.grid`."""
    grid = snapshot.grid
    labels = Volume(np.zeros(grid.shape_zyx, np.uint8), grid.ijk_to_lps)
    for layer in snapshot.layers:
        # Only the voxels whose centres the layer covers, so that a layer on the same lattice is not resampled.
        corner_indices = grid.to_index(layer.volume.grid.get_corners_lps())
        starts, stops = (
            np.ceil([corner_indices.min(axis=0) - 0.01, corner_indices.max(axis=0) + 0.01]).clip(0).astype(int).tolist()
        )
        target = labels.crop(tuple(map(slice, starts, stops)))
        if target.array.size:
            layer_labels = layer.volume.with_array(layer.to_level_labels())
            resampled = resample_volume(layer_labels, target.grid, sitk.sitkNearestNeighbor, 0).array
            np.copyto(target.array, resampled, where=resampled > 0)
    return labels


def rethreshold_labels(labels: Volume, ct: Volume, bone_probability: Volume, settings: Settings) -> Volume:
    """Segment bone in `ct` with `settings.method` and `settings.smoothing_mm`, and label it from `labels`.

    All volumes are on the working grid. If `labels` is empty, all bone gets `UNKNOWN_LEVEL`.
    """
    thresholded, has_labels = threshold_bone(ct), labels.array.any()
    if settings.method == Method.OTSU:
        bone = apply_median_filter(thresholded, settings.smoothing_mm)
    else:
        bone = ct.with_array(select_spinal_bone(thresholded, bone_probability.array, settings.smoothing_mm))
        # Without labels the column's position is unknown, so components are filtered by size alone.
        column_mask = labels.array > 0 if has_labels else bone.array
        bone = bone.with_array(remove_distant_components(bone, column_mask))
    if not has_labels:
        return labels.with_array(np.where(bone.array, np.uint8(UNKNOWN_LEVEL), np.uint8(0)))
    return _assign_nearest_labels(bone.array, labels)


def _assign_nearest_labels(mask: Array, labels: Volume) -> Volume:
    """Give each voxel of `mask` the nearest label within `MAX_ASSIGNMENT_DISTANCE_MM`, and all other voxels 0."""
    spacing_zyx_mm = labels.grid.spacing_zyx_mm
    box = compute_bounding_box(labels.array > 0, round(MAX_ASSIGNMENT_DISTANCE_MM / spacing_zyx_mm.min()))
    cropped_labels = labels.array[box]
    nearest_indices = ndimage.distance_transform_edt(
        cropped_labels == 0, spacing_zyx_mm, return_distances=False, return_indices=True
    )
    mask_indices = np.nonzero(mask[box])
    source_indices = nearest_indices[:, *mask_indices]
    distances_mm = np.linalg.norm((source_indices.T - np.transpose(mask_indices)) * spacing_zyx_mm, axis=1)
    nearest_labels = cropped_labels[tuple(source_indices)]
    assigned = np.zeros_like(labels.array)
    assigned[box][mask_indices] = np.where(distances_mm <= MAX_ASSIGNMENT_DISTANCE_MM, nearest_labels, 0)
    return labels.with_array(assigned)
