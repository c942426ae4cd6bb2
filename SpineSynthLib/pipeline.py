"""The pipeline behind every interface: from a spine MR to its synthetic CT, uncertainty, labels and measurements."""

import logging
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.levels import SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.background_imports import import_in_background
from SpineSynthLib.errors import InputError
from SpineSynthLib.heap import configure_heap, prefault_heap, release_free_memory
from SpineSynthLib.imaging.input_checks import check_grid, check_is_mr
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.normalisation import Normalisation, normalise_scan
from SpineSynthLib.imaging.padding import find_padding, find_scanned_voxels
from SpineSynthLib.imaging.resampling import make_working_grid
from SpineSynthLib.imaging.volume import AIR_HU, WHOLE_BOX, Array, Box, Volume, expand_box, merge_boxes
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.reporting.baseline import CorrectableVolumes
from SpineSynthLib.reporting.report_schema import (
    REPORT_HEADER,
    ModelEntry,
    Report,
    RunMetadata,
    make_warning_fields,
    merge_report,
)
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.settings import Method, Settings
from SpineSynthLib.synthesis.gas_constraint import remove_bright_gas_in_place
from SpineSynthLib.synthesis.model_metadata import SHIPPED_MODEL, read_model_metadata
from SpineSynthLib.synthesis.outputs import PreviewCallback, ScanSynthesis
from SpineSynthLib.warning_codes import WarningCode, make_warning

logger = logging.getLogger(__name__)

WORKING_SPACING_MM = 1.0
LATER_STAGE_MODULES = ("SpineSynthLib.segmenting", "SpineSynthLib.measuring", "SpineSynthLib.reporting.spine_writer")


@dataclass(frozen=True, repr=False)
class ResultSource:
    """The directory that a result was read from, and the `checksum` of its report at that time."""

    directory: Path
    checksum: str


@dataclass(frozen=True)
class Result(CorrectableVolumes):
    """The output of `process`: the fields of `CorrectableVolumes`, the measured spine and the report.

    `report` is `merge_report(run_metadata, spine.report)`. `source` is set by `load_result`.
    """

    spine: MeasuredSpine
    report: Report
    run_metadata: RunMetadata
    source: ResultSource | None = None

    @property
    def corrected(self) -> Volume:
        """The bool mask of the voxels that a user changed from bone to background or from background to bone."""
        labels, model_labels = self.spine.labels, self.get_baseline(self.spine).labels
        box = merge_boxes(labels.find_nonzero_box(), model_labels.find_nonzero_box())
        return SparseVolume((labels.crop(box).array > 0) != (model_labels.crop(box).array > 0), box, labels.grid)

    @property
    def review(self) -> Volume:
        """The probability, from 0 to 1, that the classification of each voxel as bone or background is wrong."""
        return self.compute_review_volume(self.spine.labels)


def process(
    scan: Volume,
    settings: Settings,
    progress: ProgressCallback = ignore_progress,
    *,
    end_vertebrae: Sequence[tuple[int, int]] = (),
    preview: PreviewCallback | None = None,
) -> Result:
    """Synthesize a CT from `scan`, then segment, label and measure its vertebrae. No result file is written.

    Args:
        scan: A spine MR on any grid.
        settings: The model, device, sampling and segmentation options.
        progress: Called with the name of the stage and the completed fraction, from 0 to 1.
        end_vertebrae: The upper and lower label of each curve to measure. Empty finds the curves.
        preview: Called once with a coarse `Preview`, before the fine pass. The thesis's generator has none.

    Raises:
        InputError: `scan` is not a usable spine MR, or `settings.model` is not a usable model.
    """
    start_time = time.perf_counter()
    progress("Preparing", 0)
    check_grid(scan.grid)
    check_is_mr(scan)
    model_path, scan_grid = settings.model or SHIPPED_MODEL, scan.grid
    voxel_count = prod(make_working_grid(scan_grid, WORKING_SPACING_MM).shape_zyx)
    with configure_heap(voxel_count) as heap_bytes:
        # Importing torch leaves one core idle. A second thread would slow the import down.
        with ThreadPoolExecutor(1) as executor, ExitStack() as stack:
            preparation = executor.submit(_prepare_scan, scan, _read_checked_normalisation(model_path))
            if "torch" not in sys.modules:
                stack.enter_context(prefault_heap(heap_bytes, executor))
            # Import torch only after the input checks, so that an invalid scan is rejected without that delay.
            from SpineSynthLib.synthesis.bone_network import describe_bone_network
            from SpineSynthLib.synthesis.model_file import load_model
            from SpineSynthLib.synthesizing import synthesize_scan

            model = load_model(model_path)
            mr, padding, scanned = preparation.result()
        release_free_memory(voxel_count)
        prepare_end_time = time.perf_counter()

        scans = [scan]
        del scan  # `synthesize_scan` gets the only reference to the voxels, unless the caller has one.
        synthesis_progress = scale_progress(progress, 0.1, 0.7)
        with (
            import_in_background(*LATER_STAGE_MODULES),
            synthesize_scan(model, scans.pop(), mr, settings, synthesis_progress, preview=preview) as outputs,
        ):
            from SpineSynthLib.measuring import measure_spine
            from SpineSynthLib.reporting.report_entries import describe_scan
            from SpineSynthLib.reporting.report_warnings import make_scan_warnings
            from SpineSynthLib.segmenting import segment_spine

            synthesis, device, device_messages = outputs
            del outputs
            release_free_memory(voxel_count)
            synthesis_end_time = time.perf_counter()

            progress("Finding the spine", 0.7)
            if synthesis.detail:
                remove_bright_gas_in_place(synthesis.ct, mr, scanned)
            segmentation = segment_spine(synthesis, scanned, scan_grid, settings)
        spine_box, synthesis = synthesis.detail.box if synthesis.detail else None, replace(synthesis, detail=None)
        bone = segmentation.bone_probability
        _fill_padding(padding, 0, bone.crop_for_writing(bone.support_box).array, bone.support_box)
        release_free_memory(voxel_count)
        segmentation_end_time = time.perf_counter()

        progress("Measuring", 0.85)
        spine = measure_spine(segmentation.labels, segmentation.metadata, end_vertebrae=end_vertebrae)
        release_free_memory(voxel_count)
        measurement_end_time = time.perf_counter()

        model_entry = ModelEntry(shipped=settings.model is None, sha256=model.sha256, training=model.training)
        if spine_box and settings.method == Method.ANATOMY:
            progress("Rendering bone", 0.93)
            _render_bone_in_place(synthesis, spine, mr, scanned, bone, spine_box)
            model_entry["bone_network"] = describe_bone_network()
    for volume, padding_value in ((synthesis.ct, AIR_HU), (synthesis.epistemic, 0), (synthesis.aleatoric, 0)):
        volume.update_voxels(partial(_fill_padding, padding, padding_value))

    device_warnings = [make_warning(WarningCode.DEVICE_FALLBACK, message=message) for message in device_messages]
    run_metadata: RunMetadata = {
        **REPORT_HEADER,
        **make_warning_fields([*make_scan_warnings(scan_grid), *device_warnings, *segmentation.warnings]),
        "scan": describe_scan(scan_grid),
        "model": model_entry,
        "settings": {
            "samples": settings.samples,
            "seed": settings.seed,
            "device": device.name,
            "precision": device.precision,
            "method": settings.method if spine_box else Method.OTSU,
            "smoothing_mm": settings.smoothing_mm,
        },
        "timing": {
            "prepare_s": round(prepare_end_time - start_time, 2),
            "synthesize_s": round(synthesis_end_time - prepare_end_time, 2),
            "segment_s": round(segmentation_end_time - synthesis_end_time, 2),
            "measure_s": round(measurement_end_time - segmentation_end_time, 2),
            "render_bone_s": round(time.perf_counter() - measurement_end_time, 2),
        },
    }
    logger.info("Processed a grid of shape %s on %s: %s", mr.grid.shape_zyx, device.name, run_metadata["timing"])
    return Result(
        mr=mr,
        ct=synthesis.ct,
        epistemic=synthesis.epistemic,
        aleatoric=synthesis.aleatoric,
        bone=bone,
        scanned=scanned,
        spine=spine,
        report=merge_report(run_metadata, spine.report),
        run_metadata=run_metadata,
    )


def compute_body_mask(spine: MeasuredSpine, box: Box = WHOLE_BOX) -> Array:
    """Return the mask of the bone in `box` that the bone network renders like a vertebral body."""
    labels = spine.labels.crop(box).array
    return (spine.bodies.crop(box).array > 0) | (labels == SACRUM) | (labels == UNKNOWN_LEVEL)


def _render_bone_in_place(
    synthesis: ScanSynthesis, spine: MeasuredSpine, mr: Volume, scanned: Volume, bone: Volume, spine_box: Box
) -> None:
    """Render the labels of `spine`, which lie in `spine_box`, into the CT and the aleatoric map of `synthesis`."""
    from SpineSynthLib.synthesis.bone_network import load_bone_network
    from SpineSynthLib.synthesis.bone_rendering import BoneInputs, render_spine_in_place
    from SpineSynthLib.synthesis.spine_box import CONTEXT_VOXELS

    box = expand_box(spine_box, CONTEXT_VOXELS)
    ct, aleatoric = (volume.crop_for_writing(box).array for volume in (synthesis.ct, synthesis.aleatoric))
    labels, image, is_scanned, probability = (volume.crop(box).array for volume in (spine.labels, mr, scanned, bone))
    inputs = BoneInputs(labels, compute_body_mask(spine, box), image, is_scanned, ct, aleatoric, probability)
    render_spine_in_place(load_bone_network(), inputs)


def _fill_padding(padding: Volume, value: float, values: Array, box: Box) -> None:
    np.copyto(values, value, where=padding.crop(box).array)


def _read_checked_normalisation(model_path: Path) -> Normalisation:
    """Return the normalisation of the model. Raise `InputError` unless its spacing is the working grid's."""
    normalisation: Normalisation = read_model_metadata(model_path)["normalisation"]
    if normalisation.spacing_mm != WORKING_SPACING_MM:
        raise InputError(
            f"The model has spacing_mm={normalisation.spacing_mm:g}, but segmentation and measurement need "
            f"spacing_mm={WORKING_SPACING_MM:g}. Use another model."
        )
    return normalisation


def _prepare_scan(scan: Volume, normalisation: Normalisation) -> tuple[Volume, Volume, Volume]:
    """Return the normalised MR on the working grid, the mask of its padding and the mask of the scanned voxels."""
    mr = normalise_scan(scan, normalisation)
    padding = find_padding(mr)
    return mr, padding, find_scanned_voxels(scan, padding)
