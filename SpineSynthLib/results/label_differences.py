"""The difference between two label maps: renamed labels, and changed voxels."""

from collections.abc import Mapping

import numpy as np

from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

LABEL_COUNT = 256


def list_labels(labels: Array) -> list[int]:
    """Return the non-zero values of the uint8 array `labels`, in ascending order."""
    return np.flatnonzero(np.bincount(labels[labels > 0])).tolist()


def match_labels(old_labels: Array, new_labels: Array) -> dict[int, int]:
    """Map each old label to the new label that it overlaps most, one to one. Both arrays are uint8.

    A label that was erased, or merged into a larger one, has no entry.
    """
    indices = np.flatnonzero(old_labels > 0)
    old_values, new_values = old_labels.take(indices), new_labels.take(indices)
    counts = np.bincount((old_values.astype(np.uint16) * LABEL_COUNT + new_values)[new_values > 0])
    mapping: dict[int, int] = {}
    for pair in sorted(np.flatnonzero(counts).tolist(), key=lambda pair: -counts[pair]):
        old_label, new_label = divmod(pair, LABEL_COUNT)
        if old_label not in mapping and new_label not in mapping.values():
            mapping[old_label] = new_label
    return mapping


def rename_labels(labels: Volume, mapping: Mapping[int, int]) -> Volume:
    """Return `labels` with the values of `mapping`. A label that is not a key keeps its value."""
    if all(old_label == new_label for old_label, new_label in mapping.items()):
        return labels
    lookup_table = np.arange(LABEL_COUNT, dtype=np.uint8)
    lookup_table[list(mapping)] = list(mapping.values())
    return labels.with_array(lookup_table[labels.array])


def transfer_edit(fine_labels: Volume, before: Volume, after: Volume) -> Volume:
    """Return `fine_labels` with the edit from `before` to `after`, which share another grid.

    Away from the edit the voxels of `fine_labels` are kept, and with them the detail that thick slices cannot hold.
    """
    renamed = match_labels(before.array, after.array)
    remaining_labels = list_labels(after.array)
    mapping = {}
    for label in list_labels(before.array):
        # A label without a match was erased or merged. All its fine voxels follow, also those between the slices.
        is_replaced = label not in renamed and (label not in remaining_labels or label in renamed.values())
        if is_replaced:
            mapping[label] = int(np.bincount(after.array[before.array == label]).argmax())
    mapping |= renamed
    edited = rename_labels(fine_labels, mapping)
    is_changed = rename_labels(before, mapping).array != after.array
    if not is_changed.any():
        return edited
    edited = edited.with_array(edited.array.copy())
    changed = after.with_array(is_changed).crop(compute_bounding_box(is_changed, 1))
    region = edited.crop(edited.grid.get_covering_box(changed.grid.get_corners_lps()))
    if region.array.size:
        weights = resample_volume(changed.with_array(changed.array.astype(np.float32)), region.grid, outside=0).array
        np.copyto(region.array, resample_labels(after, region.grid).array, where=weights > 0.01)
    return edited
