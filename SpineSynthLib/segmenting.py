"""The segmentation stage of the pipeline: from the generator's outputs to labelled vertebrae, discs and canal."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import special

from SpineSynthLib.anatomy.levels import CANAL_LABEL, DISC_LABEL, SACRUM
from SpineSynthLib.anatomy.segmentation.bone_mask import find_column, segment_by_anatomy, segment_by_otsu
from SpineSynthLib.anatomy.segmentation.instance_segmentation import label_vertebrae
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.anatomy.segmentation.thresholding import apply_bone_window, compute_otsu_threshold, threshold_bone
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import AIR_HU, Array, Grid, Volume
from SpineSynthLib.settings import Method, Settings
from SpineSynthLib.synthesis.outputs import MAX_VOTING_SAMPLES, AnatomyMaps, ScanSynthesis, SpineDetail
from SpineSynthLib.warning_codes import ReportWarning, WarningCode, make_warning


@dataclass(frozen=True)
class Segmentation:
    """A label map and the bone probability on the working grid, with the metadata and warnings of the labels."""

    labels: Volume
    bone_probability: Volume
    metadata: SegmentationMetadata
    warnings: list[ReportWarning]


def segment_spine(synthesis: ScanSynthesis, scanned: Volume, scan_grid: Grid, settings: Settings) -> Segmentation:
    """Segment the bone inside the mask `scanned`. `scan_grid` is the grid of the MR as acquired."""
    detail, grid = synthesis.detail, synthesis.ct.grid
    if detail is None or settings.method == Method.OTSU:
        return _segment_by_threshold(synthesis, scanned, scan_grid, settings)
    anatomy, detail_scanned = detail.anatomy, crop_scanned_mask(detail, scanned)
    with ThreadPoolExecutor(1) as executor:
        bone_probability = executor.submit(_expand_to_grid, anatomy.bone, detail, grid, resample_volume)
        votes = executor.submit(_expand_to_grid, anatomy.votes, detail, grid, _resample_nearest)
        soft_tissue = executor.submit(lambda: _expand_labels(_label_soft_tissue(anatomy), detail, scanned))
        spine = find_spine_mask(detail, detail_scanned, settings.smoothing_mm)
        vertebrae = label_vertebrae(spine, anatomy, compute_slice_voxels(detail, scan_grid), detail_scanned)
        labels = _expand_labels(vertebrae.labels, detail, scanned)

    warnings = []
    if vertebrae.uncertainty_reason:
        warnings.append(make_warning(WarningCode.LEVEL_COUNT_UNCERTAIN, reason=vertebrae.uncertainty_reason))
    sample_count = min(settings.samples, MAX_VOTING_SAMPLES)
    metadata = SegmentationMetadata(
        scanned,
        vertebrae.confidence,
        vertebrae.uncertain_levels - {SACRUM},
        votes.result(),
        sample_count,
        soft_tissue.result(),
        scan_grid,
        bone_probability.result(),
    )
    return Segmentation(labels, bone_probability.result(), metadata, warnings)


def crop_scanned_mask(detail: SpineDetail, scanned: Volume) -> Array:
    """Return the mask `scanned`, which is on the working grid, on the grid of `detail`."""
    mask = scanned.crop(detail.box)
    mask = mask.with_array(mask.array.view(np.uint8))
    return _resample_nearest(mask, detail.ct.grid).array.view(bool)


def compute_slice_voxels(detail: SpineDetail, scan_grid: Grid) -> float:
    """Return the slice thickness of `scan_grid` in voxels of `detail`."""
    return float(scan_grid.spacing_zyx_mm.max() / detail.ct.grid.spacing_zyx_mm[0])


def find_spine_mask(detail: SpineDetail, scanned: Array, smoothing_mm: float) -> Array:
    """Return the spine inside `scanned` as `UNKNOWN_LEVEL` and `SACRUM`. Both are on the grid of `detail`.

    Its voxels count as 1 mm, so every length of the segmentation, `smoothing_mm` included, scales with the patient.
    """
    anatomy, ct = detail.anatomy, Volume(detail.ct.array, np.eye(4))
    column = find_column(ct.with_array((anatomy.column > 0.5) & scanned))
    return segment_by_anatomy(threshold_bone(ct, scanned), anatomy.bone, anatomy.sacrum, column, smoothing_mm) * scanned


def _label_soft_tissue(anatomy: AnatomyMaps) -> Array:
    soft_tissue = (anatomy.disc > 0.5) * np.uint8(DISC_LABEL)
    soft_tissue[anatomy.canal > 0.5] = CANAL_LABEL
    return soft_tissue


def _expand_labels(labels: Array, detail: SpineDetail, scanned: Volume) -> Volume:
    expanded = _expand_to_grid(labels, detail, scanned.grid, resample_labels)
    expanded.crop_for_writing(detail.box).array[:] *= scanned.crop(detail.box).array
    return expanded


def _resample_nearest(volume: Volume, grid: Grid) -> Volume:
    return resample_volume(volume, grid, sitk.sitkNearestNeighbor)


def _expand_to_grid(
    values: Array, detail: SpineDetail, grid: Grid, resample: Callable[[Volume, Grid], Volume]
) -> Volume:
    """Return `values`, which are on the grid of `detail`, on the working `grid`, with zeros outside `detail.box`."""
    return SparseVolume(resample(detail.ct.with_array(values), grid.crop(detail.box)).array, detail.box, grid)


def _segment_by_threshold(
    synthesis: ScanSynthesis, scanned: Volume, scan_grid: Grid, settings: Settings
) -> Segmentation:
    """Segment all bone by Otsu's threshold and a median filter, without levels."""
    ct = synthesis.ct.with_array(np.where(scanned.array, synthesis.ct.array, np.float32(AIR_HU)))
    warnings = []
    if detail := synthesis.detail:
        is_column = (detail.anatomy.column > 0.5) & crop_scanned_mask(detail, scanned)
        find_column(detail.ct.with_array(is_column))  # Raises for a scan without a spine.
        bone_probability = _expand_to_grid(detail.anatomy.bone, detail, ct.grid, resample_volume)
    else:
        warnings.append(make_warning(WarningCode.NO_ANATOMY_HEADS))
        standard_deviation_hu = np.hypot(synthesis.epistemic.array, synthesis.aleatoric.array) + 1
        threshold_hu = compute_otsu_threshold(apply_bone_window(ct).array)
        bone_probability = ct.with_array(special.ndtr((synthesis.ct.array - threshold_hu) / standard_deviation_hu))
    labels = segment_by_otsu(threshold_bone(ct), settings.smoothing_mm) * scanned.array
    if not labels.any():
        raise InputError(
            f"No bone was found in the scan with smoothing_mm={settings.smoothing_mm:g}. "
            "Check that it is an MR of the spine, or reduce smoothing_mm."
        )
    metadata = SegmentationMetadata(scanned, scan_grid=scan_grid, bone_probability=bone_probability)
    return Segmentation(ct.with_array(labels), bone_probability, metadata, warnings)
