"""Validation, clean-up and cropping of vertebra label maps, and detection of truncated labels."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from SpineSynthLib.anatomy.levels import C1, CANAL_LABEL, COCCYX, DISC_LABEL, LEVEL_NAMES, LEVELS, SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.components import label_components
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.resampling import compute_field_of_view, make_working_grid, resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Array, Box, Grid, Volume, compute_bounding_box
from SpineSynthLib.threads import map_in_threads

BINARY_VALUES = (C1, 255)
MAX_VERTEBRA_MM3 = 140_000
MARGIN_MM = 12
MIN_COMPONENT_MM3 = 15
MAX_OUTLIER_COMPONENT_MM3 = 1500
OUTLIER_DISTANCE_MM = 45
MIN_LABEL_MM3 = 60
TRUNCATION_MARGIN_VOXELS = 2
"""The generator can misclassify the edge of a blank margin as cortex and end the bone one voxel before it."""
VERSE_NUMBERING_MESSAGE = (
    "Vertebrae must have VerSe numbers (1-7 C1-C7, 8-19 T1-T12, 20-25 L1-L6, 26 sacrum), or all be 1 or 99. "
    "For another tool's numbers, set --label-scheme."
)


def to_uint8_labels(labels: Volume) -> Volume:
    """Return `labels` as uint8, sharing the array if it has that type. NaN becomes 0.

    Raises:
        InputError: If the values are fractional or outside 0-255.
    """
    if labels.array.dtype == np.uint8:
        return labels
    foreground = labels.array != 0
    values = labels.array[foreground]
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=-1, neginf=-1)
        rounded = np.rint(values)
        if np.abs(values - rounded).max(initial=0) > 0.01:
            raise InputError("The image has fractional values: it is a scan or a probability map, not a label map.")
        values = rounded
    if values.min(initial=0) < 0 or values.max(initial=0) > 255:
        raise InputError(
            f"The image's values range from {values.min():g} to {values.max():g}. {VERSE_NUMBERING_MESSAGE}"
        )
    array = np.zeros(foreground.shape, np.uint8)
    array[foreground] = values
    return labels.with_array(array)


def to_verse_labels(labels: Volume) -> Volume:
    """Return a uint8 copy of `labels` with only vertebrae and the sacrum. A binary map becomes `UNKNOWN_LEVEL`.

    Raises:
        InputError: If the values are fractional, are not VerSe numbers, or include no vertebra.
    """
    array = to_uint8_labels(labels).array
    foreground = array != 0
    values = array[foreground]
    voxel_counts = np.bincount(values)
    present_labels = set(np.flatnonzero(voxel_counts).tolist()) - {COCCYX, DISC_LABEL, CANAL_LABEL}
    lookup = np.zeros(256, np.uint8)
    first_label = min(present_labels, default=0)
    if len(present_labels) == 1 and _is_binary_map(first_label, voxel_counts[first_label] * labels.grid.voxel_mm3):
        lookup[first_label] = UNKNOWN_LEVEL
    elif invalid_labels := present_labels - set(LEVEL_NAMES):
        raise InputError(
            f"The image has {len(invalid_labels)} values that are not vertebra labels, such as {min(invalid_labels)}. "
            f"{VERSE_NUMBERING_MESSAGE}"
        )
    elif not present_labels:
        raise InputError("The label map contains no vertebra.")
    else:
        lookup[list(present_labels)] = list(present_labels)
    verse_array = np.zeros(array.shape, np.uint8)
    verse_array[foreground] = lookup[values]
    return labels.with_array(verse_array)


def extract_soft_tissue(labels: Volume) -> Volume | None:
    """Return a uint8 map with only the `DISC_LABEL` and `CANAL_LABEL` of `labels`, or None if it has neither."""
    array = to_uint8_labels(labels).array
    is_soft_tissue = (array == DISC_LABEL) | (array == CANAL_LABEL)
    return labels.with_array(array * is_soft_tissue) if is_soft_tissue.any() else None


def merge_soft_tissue(discs: Array | None, canal: Array | None) -> Array | None:
    """Return `DISC_LABEL` where `discs` is non-zero and `CANAL_LABEL` where `canal` is; None if both are None."""
    layers = [
        (array > 0) * np.uint8(label)
        for array, label in ((discs, DISC_LABEL), (canal, CANAL_LABEL))
        if array is not None
    ]
    return reduce(np.maximum, layers) if layers else None


def _is_binary_map(label: int, volume_mm3: float) -> bool:
    """Return whether a map whose only label is `label` marks all bone rather than one vertebra."""
    return label in BINARY_VALUES or (label != SACRUM and volume_mm3 > MAX_VERTEBRA_MM3)


def has_no_levels(labels: Volume) -> bool:
    """Return whether `labels` contains `UNKNOWN_LEVEL` and no numbered vertebra."""
    return bool((labels.array == UNKNOWN_LEVEL).any() and not np.isin(labels.array[labels.array > 0], LEVELS).any())


def find_label_boxes(labels: Array, margin: int = 0) -> dict[int, Box]:
    """Return each label's bounding box, padded by `margin` voxels, in cranial-to-caudal order."""
    if not (foreground := labels > 0).any():
        return {}
    region = compute_bounding_box(foreground)
    boxes = ndimage.find_objects(labels[region], max(LEVEL_NAMES))
    return {
        label: tuple(
            slice(max(outer.start + axis.start - margin, 0), outer.start + axis.stop + margin)
            for outer, axis in zip(region, box, strict=True)
        )
        for label in LEVEL_NAMES
        if (box := boxes[label - 1])
    }


def extract_label_masks(labels: Volume, boxes: dict[int, Box] | None = None) -> dict[int, Volume]:
    """Return each label's boolean mask, cropped to its entry in `boxes` (default: bounding box plus 2 voxels)."""
    crops = {label: labels.crop(box) for label, box in (boxes or find_label_boxes(labels.array, 2)).items()}
    return {label: crop.with_array(crop.array == label) for label, crop in crops.items()}


def remove_small_components(labels: Volume) -> tuple[int, list[int]]:
    """Remove small connected components from `labels`, in place.

    A component is removed if it is under `MIN_COMPONENT_MM3` or is an outlier. Outliers are components under
    `MAX_OUTLIER_COMPONENT_MM3` more than `OUTLIER_DISTANCE_MM` from their label's largest component, and all components
    of a label under `MIN_LABEL_MM3`.

    Returns:
        The number of outliers removed, and the labels that retain a large distant component.

    Raises:
        InputError: If no component remains.
    """
    boxes = find_label_boxes(labels.array)
    results = map_in_threads(lambda label: _remove_label_components(labels.crop(boxes[label]), label), boxes)
    if not any(result.has_remaining_component for result in results.values()):
        raise InputError(
            f"The label map contains no vertebra: all components are too small at {labels.grid.voxel_mm3:.3g} mm3 "
            "per voxel. Check its spacing."
        )
    scattered_labels = [label for label, result in results.items() if result.is_scattered]
    return sum(result.outlier_count for result in results.values()), scattered_labels


class _RemovalResult(NamedTuple):
    outlier_count: int
    is_scattered: bool
    has_remaining_component: bool


def _remove_label_components(crop: Volume, label: int) -> _RemovalResult:
    """Apply `remove_small_components` to one `label` of `crop`. No voxel of another label is written."""
    mask = crop.array == label
    components, component_count = label_components(mask, is_fully_connected=True)
    volumes_mm3 = np.bincount(components[mask])[1:] * crop.grid.voxel_mm3
    is_distant = np.zeros(component_count, bool)
    if component_count > 1 and label != UNKNOWN_LEVEL:
        component_boxes = ndimage.find_objects(components)
        starts, stops = np.array([[(axis.start, axis.stop) for axis in axes] for axes in component_boxes]).T
        largest = [volumes_mm3.argmax()]
        gaps = np.maximum(starts - stops[:, largest], starts[:, largest] - stops).clip(0).T
        is_distant = np.linalg.norm(gaps * crop.grid.spacing_zyx_mm, axis=1) > OUTLIER_DISTANCE_MM
    is_outlier = (is_distant & (volumes_mm3 < MAX_OUTLIER_COMPONENT_MM3)) | (volumes_mm3.sum() < MIN_LABEL_MM3)
    if (is_removed := is_outlier | (volumes_mm3 < MIN_COMPONENT_MM3)).any():
        crop.array[np.append(False, is_removed)[components]] = 0
    return _RemovalResult(int(is_outlier.sum()), bool((is_distant & ~is_removed).any()), not is_removed.all())


def is_working_grid(grid: Grid) -> bool:
    """Return whether `grid` has 1 mm voxels along the LPS axes."""
    return np.allclose(grid.ijk_to_lps[:3, :3], np.eye(3), atol=1e-5)


def make_measurement_grid(labels: Volume) -> Grid:
    """Return the grid of `labels` if it is a 1 mm working grid, else such a grid over the foreground plus a margin."""
    if is_working_grid(labels.grid):
        return labels.grid
    margins = np.ceil(MARGIN_MM / labels.grid.spacing_zyx_mm).astype(int).tolist()
    bounding_box = compute_bounding_box(labels.array > 0)
    box = tuple(
        slice(max(axis.start - margin, 0), axis.stop + margin)
        for axis, margin in zip(bounding_box, margins, strict=True)
    )
    return make_working_grid(labels.crop(box).grid, 1.0)


def find_boundary_voxels(mask: Volume, scanned: Volume, margin_voxels: int = 1) -> Array:
    """Return the voxels of `mask` within `margin_voxels` of the edge of the field of view `scanned` (same grid)."""
    interior = (slice(margin_voxels, -margin_voxels),) * 3
    boundary = mask.array.copy()
    boundary[interior] &= False if scanned.array.all() else dilate_mask(~scanned.array, margin_voxels)[interior]
    return boundary


def find_truncated_labels(labels: Volume, scanned: Volume | None = None) -> frozenset[int]:
    """Return the labels within `TRUNCATION_MARGIN_VOXELS` of the edge of the field of view, on the 1 mm working grid.

    Args:
        labels: A non-empty map of VerSe numbers, on any grid.
        scanned: The field of view as a mask, on any grid. Defaults to the extent of `labels`.
    """
    grid = make_measurement_grid(labels)
    if scanned is None:
        in_view = compute_field_of_view(labels.grid, grid)
    else:
        scanned = scanned.with_array(scanned.array.astype(np.uint8))
        in_view = resample_volume(scanned, grid, sitk.sitkNearestNeighbor, outside=0).array > 0
    field_of_view, working_labels = Volume(in_view, grid.ijk_to_lps), resample_labels(labels, grid)
    boxes = find_label_boxes(working_labels.array, TRUNCATION_MARGIN_VOXELS)
    return frozenset(
        label
        for label, mask in extract_label_masks(working_labels, boxes).items()
        if find_boundary_voxels(mask, field_of_view.crop(boxes[label]), TRUNCATION_MARGIN_VOXELS).any()
    )
