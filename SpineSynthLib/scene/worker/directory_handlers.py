"""The worker's handlers that read and write result directories."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom

from SpineSynthLib import label_measuring, runs
from SpineSynthLib.batch.cases import read_case_headers, refresh_summary
from SpineSynthLib.batch.summary import SUMMARY_FILE
from SpineSynthLib.imaging.resampling import make_working_grid, resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.pipeline import Result
from SpineSynthLib.progress import ProgressCallback
from SpineSynthLib.reporting import review_status
from SpineSynthLib.reporting.edited_screws import apply_edited_screws
from SpineSynthLib.reporting.output_directory import REPORT_FILE
from SpineSynthLib.reporting.report_schema import Report, add_warnings, merge_report
from SpineSynthLib.results import LabelResult, ResultSource, load_result, save_result
from SpineSynthLib.results.current_labels import find_edited_label_file
from SpineSynthLib.scene.worker.dispatch import handle_request
from SpineSynthLib.scene.worker.messages import (
    CohortCase,
    CohortRequest,
    ExportRequest,
    LabelImportResponse,
    OpenRequest,
    OpenResponse,
    ReviewRequest,
    SynthesisResponse,
)
from SpineSynthLib.scene.worker.responses import make_label_response, make_synthesis_response
from SpineSynthLib.scene.worker.sessions import compute_session, get_cached_session
from SpineSynthLib.warning_codes import WarningCode, make_warning

DONE_SPOTS_KEY = "done_spots_lps"
SAME_SPOT_DISTANCE_MM = 2


@handle_request.register
def handle_open(request: OpenRequest, progress: ProgressCallback) -> OpenResponse:
    progress("Reading", 0)
    result = load_result(request.directory)
    assert result.source
    content: SynthesisResponse | LabelImportResponse
    if isinstance(result, LabelResult):
        content = make_label_response(result.spine)
    else:
        progress("Finding uncertain spots", 0.8)
        content = make_synthesis_response(result)
        done_positions_lps = np.reshape(_read_done_positions(request.directory), (-1, 3))
        for spot in content.spots:
            distances_mm = np.linalg.norm(done_positions_lps - spot["position_lps"], axis=1)
            spot["done"] = bool((distances_mm <= SAME_SPOT_DISTANCE_MM).any())
    return OpenResponse(
        content=content,
        checksum=result.source.checksum,
        has_newer_labels=bool(find_edited_label_file(request.directory)),
        scan_grid=result.spine.metadata.scan_grid,
        end_vertebrae=result.spine.end_vertebrae,
    )


@handle_request.register
def handle_cohort(request: CohortRequest, progress: ProgressCallback) -> list[CohortCase]:
    progress("Finding cases", 0)
    directory = request.directory
    is_result = (directory / REPORT_FILE).is_file()
    batch_directory = directory.parent if is_result else directory
    if is_result and not (batch_directory / SUMMARY_FILE).is_file():
        return []
    return [CohortCase(case.directory, case.reviewed) for case in review_status.list_cases(batch_directory)]


@handle_request.register
def handle_review(request: ReviewRequest, progress: ProgressCallback) -> None:
    progress("Saving", 0)
    if request.done_positions_lps != _read_done_positions(request.directory):
        review_status.write_review_progress(request.directory, {DONE_SPOTS_KEY: request.done_positions_lps})
    if request.reviewed is not None:
        review_status.set_reviewed(request.directory, request.reviewed)
        refresh_summary(request.directory.parent)


@handle_request.register
def handle_export(request: ExportRequest, progress: ProgressCallback) -> Report | None:
    progress("Measuring", 0)
    cached = get_cached_session(request.state)  # An export follows a measurement of the same state.
    session = cached if cached and cached.result else compute_session(request.state)
    if session is None:
        return None
    result, spine, settings = session.result, session.spine, request.settings
    measurements = apply_edited_screws(
        request.original_measurements or spine.report, spine.labels, request.edited_screws
    )
    run_metadata = result.run_metadata if result and "labels" in session.volumes else request.state.run_metadata
    report = merge_report(run_metadata, measurements)
    if run_metadata:
        report.setdefault("edited", False)
    add_warnings(report, request.warnings)
    spine = replace(spine, report=report)

    progress("Writing", 0.3)
    directory, headers = request.output_directory, _read_headers(request) if settings.dicom else None
    if settings.dicom and not headers:
        add_warnings(report, [make_warning(WarningCode.GENERATED_PATIENT_ID)])
    if directory == request.source_directory:
        source = ResultSource(directory, request.source_checksum)
        saved = (
            replace(result, spine=spine, report=report, source=source) if result else LabelResult(spine, report, source)
        )
        report = save_result(saved, directory, dicom=settings.dicom, headers=headers)
        refresh_summary(directory.parent)
        return report
    if not result:
        return label_measuring.save_measured_spine(spine, directory)
    result = replace(result, spine=spine, report=report)
    if request.state.original_grid:
        result = _move_result(result, request.state.snapshot.grid)
    return runs.save(result, directory, request.output_grid, replace(settings, seg_nrrd=True), headers)


def _read_done_positions(directory: Path) -> list[list[float]]:
    return review_status.read_review_progress(directory).get(DONE_SPOTS_KEY, [])


def _read_headers(request: ExportRequest) -> Sequence[pydicom.Dataset] | None:
    """Return the headers of the MR, from Slicer's database or from the input of the batch."""
    if request.source_directory:
        headers = read_case_headers(request.source_directory)
    else:
        headers = [pydicom.dcmread(path, stop_before_pixels=True) for path in request.dicom_paths]
    if headers and request.is_transformed:
        for header in headers:
            header.FrameOfReferenceUID = header.PositionReferenceIndicator = None
    return headers


def _move_result(result: Result, grid: Grid) -> Result:
    """Give the volumes of `result` the matrix of `grid`, a working grid into which a transform was hardened.

    The HU volumes stay on that grid, so that they are interpolated only once. The others are aligned with the axes.
    """
    aligned_grid = make_working_grid(grid, float(grid.spacing_zyx_mm.min()))

    def move_volume(volume: Volume) -> Volume:
        return Volume(volume.array, grid.ijk_to_lps)

    spine = result.spine
    scanned = resample_labels(Volume(result.scanned.array.astype(np.uint8), grid.ijk_to_lps), aligned_grid)
    return replace(
        result,
        mr=resample_volume(move_volume(result.mr), aligned_grid),
        ct=move_volume(result.ct),
        epistemic=move_volume(result.epistemic),
        aleatoric=move_volume(result.aleatoric),
        bone=resample_volume(move_volume(result.bone), aligned_grid),
        scanned=scanned.with_array(scanned.array > 0),
        spine=replace(
            spine,
            labels=resample_labels(spine.labels, aligned_grid),
            bodies=resample_labels(spine.bodies, aligned_grid),
            discs=spine.discs and resample_labels(spine.discs, aligned_grid),
            canal=spine.canal and resample_labels(spine.canal, aligned_grid),
        ),
    )
