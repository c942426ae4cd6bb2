"""Metrics of one result against reference labels or a registered CT, per scan and per vertebra."""

from dataclasses import asdict

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from SpineSynthLib.anatomy.label_maps import find_label_boxes
from SpineSynthLib.anatomy.levels import LEVEL_NAMES, LEVELS, SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Array, Box, Volume, expand_box
from SpineSynthLib.validation.metrics import compute_agreement, compute_hu_error
from SpineSynthLib.validation.reference_pairing import compute_mean_and_sd
from SpineSynthLib.validation.validation_schema import Metrics

MIN_MATCH_FRACTION = 0.1
"""A reference vertebra matches the predicted label that overlaps it most, if it covers at least this fraction."""
SKIN_HU, PADDING_HU = -500, -1100


def compare_labels(predicted: Volume, reference: Volume, scanned: Volume) -> tuple[Metrics, dict[int, Metrics]]:
    """Return the scan's metrics and those by VerSe number, on the reference grid and within the mask `scanned`.

    Vertebrae are matched by overlap, not by level. A reference often labels only some levels, so predicted vertebrae
    without a match are listed in `not_in_reference` and do not count as errors.
    """
    reference = reference.crop(reference.grid.get_covering_box(scanned.grid.get_corners_lps()))
    inside = resample_mask(scanned, reference)
    if not (reference_array := reference.array * inside).any():
        raise InputError("The reference labels lie outside the scan; register them to the MR first.")
    labels = resample_labels(predicted, reference.grid).array * inside
    predicted_boxes = find_label_boxes(labels)
    by_level, matches = {}, set()
    for level, box in find_label_boxes(reference_array).items():
        if UNKNOWN_LEVEL in (level, *predicted_boxes) and level != SACRUM:
            continue
        counts = np.bincount(labels[box][reference_array[box] == level], minlength=2)
        match = int(counts[1:].argmax()) + 1 if counts[1:].max() >= MIN_MATCH_FRACTION * counts.sum() else None
        matches.add(match)
        union_box = _join_boxes(box, predicted_boxes.get(match or 0, box))
        matched = reference.crop(union_box).with_array(labels[union_box] == (match or -1))
        metrics = compute_agreement(matched, reference_array[union_box] == level, inside[union_box])
        by_level[level] = {"found_as": LEVEL_NAMES.get(match or 0), "level_right": match == level, **asdict(metrics)}

    vertebrae = [metrics for level, metrics in by_level.items() if level != SACRUM]
    unmatched_labels = (
        [label for label in predicted_boxes if label in LEVELS and label not in matches] if vertebrae else []
    )
    compared = np.isin(labels, [0, SACRUM, *unmatched_labels], invert=True)
    summary: Metrics = asdict(
        compute_agreement(reference.with_array(compared), (reference_array > 0) & (reference_array != SACRUM), inside)
    )
    summary["vertebra_dice"] = compute_mean_and_sd(metrics["dice"] for metrics in vertebrae)[0]
    summary["vertebrae_found"] = compute_mean_and_sd(bool(metrics["found_as"]) for metrics in vertebrae)[0]
    summary["levels_right"] = compute_mean_and_sd(metrics["level_right"] for metrics in vertebrae)[0]
    summary["not_in_reference"] = " ".join(LEVEL_NAMES[label] for label in unmatched_labels)
    return summary, by_level


def _join_boxes(first: Box, second: Box) -> Box:
    """Return the box that contains `first` and `second`, and one more voxel on each side."""
    return expand_box(
        tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    )


def check_reference_ct(reference_ct: Volume) -> None:
    """Raise `InputError` unless the values of `reference_ct` can be Hounsfield units."""
    if not np.nanmin(reference_ct.array) < -50 < 150 < np.nanmax(reference_ct.array):
        raise InputError("The reference CT is not in Hounsfield units: it lacks the values of fat or air, or of bone.")


def compare_ct(
    synthetic: Volume, sd: Array, reference_ct: Volume, labels: Volume, scanned: Volume
) -> tuple[Metrics, dict[int, Metrics]]:
    """Return the HU error in the body and in all of `labels`, and the error by VerSe number.

    The error is computed on the grid of `synthetic`, where both CTs have values. `sd` is its standard deviation in
    HU.
    """
    inside = resample_mask(scanned, synthetic) & resample_mask(
        reference_ct.with_array(reference_ct.array > PADDING_HU), synthetic
    )
    reference_hu = resample_volume(
        reference_ct.with_array(np.fmax(reference_ct.array, -1024, dtype=np.float32)), synthetic.grid
    ).array
    if not (body := inside & (reference_hu > SKIN_HU)).any():
        raise InputError("The reference CT lies outside the scan; register it to the MR first.")
    body = _extract_body_mask(synthetic.with_array(body)) & inside
    bone = resample_labels(labels, synthetic.grid).array * inside

    def compute_error_metrics(mask: Array, prefix: str = "", box: Box = np.s_[:, :, :]) -> Metrics:
        values = [array[box][mask] for array in (synthetic.array, reference_hu, sd)]
        metrics = asdict(compute_hu_error(*values)) if mask.any() else {}
        return {prefix + key: value for key, value in metrics.items()}

    by_level = {
        level: compute_error_metrics(bone[box] == level, box=box) for level, box in find_label_boxes(bone).items()
    }
    return compute_error_metrics(body, "body_") | compute_error_metrics(bone > 0, "bone_"), by_level


def resample_mask(mask: Volume, target: Volume) -> Array:
    """Return `mask` as a boolean array on the grid of `target`."""
    if not target.array.size:
        return np.zeros(target.array.shape, bool)
    uint8_mask = mask.with_array(mask.array.astype(np.uint8))
    return resample_volume(uint8_mask, target.grid, sitk.sitkNearestNeighbor, 0).array > 0


def _extract_body_mask(tissue: Volume) -> Array:
    """Return the largest connected component, which excludes the table, with holes filled in axial slices."""
    components, _ = ndimage.label(tissue.array)
    largest = components == np.bincount(components[tissue.array]).argmax()
    in_plane = ndimage.generate_binary_structure(3, 1)
    axial = int(np.abs(tissue.ijk_to_lps[2, 2::-1] / tissue.grid.spacing_zyx_mm).argmax())
    in_plane.swapaxes(0, axial)[::2] = False
    return ndimage.binary_fill_holes(largest, in_plane)
