"""The three stages of a batch job: read, compute and write. The stages of different jobs can run concurrently.

Each stage takes the result of the previous one. A `Row` means that the job has ended; later stages return it as is.
"""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from SpineSynthLib import __version__, runs
from SpineSynthLib.batch.cases import EDITED_MESSAGE, compute_batch_key, make_case_row, record_case_source
from SpineSynthLib.batch.discovery import ScanSource
from SpineSynthLib.batch.summary_rows import Row, Status
from SpineSynthLib.errors import InputError, format_error_message
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.scans import open_files
from SpineSynthLib.imaging.volume import Grid
from SpineSynthLib.pipeline import Result
from SpineSynthLib.progress import ProgressCallback, ignore_progress
from SpineSynthLib.reporting.output_directory import (
    REPORT_FILE,
    ResultOrigin,
    ResultState,
    compute_file_sha256,
    get_result_state,
    read_report,
    remove_staging_directories,
)
from SpineSynthLib.reporting.report_schema import Report
from SpineSynthLib.reporting.review_status import is_reviewed
from SpineSynthLib.results.current_labels import find_edited_label_file
from SpineSynthLib.results.measure_workflow import remeasure_result
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.model_metadata import SHIPPED_MODEL

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class BatchJob:
    """One scan to process. `configuration_key` identifies everything except the scan that determines the result."""

    number: int
    source: ScanSource
    output_directory: Path
    settings: Settings
    configuration_key: str

    def make_row(self, status: Status, message: str = "", report: Report | None = None) -> Row:
        """Return the job's summary row, with the findings of `report` if there is one."""
        return make_case_row(self.number, self.source.name, self.output_directory, status, message, report)

    def record_source(self) -> None:
        """Store where the scan of the job's result is, for `read_case_headers`."""
        record_case_source(self.output_directory, self.source.paths, self.settings.series, self.configuration_key)


@dataclass(frozen=True)
class LoadedJob:
    """The result of `read_job`. `batch_key` is the hash of the scan's files and the configuration key."""

    scan: LoadedScan
    batch_key: str
    read_s: float


@dataclass(frozen=True)
class ComputedJob:
    """The result of `compute_job`, with the grid and DICOM headers of the scan but not its voxels."""

    result: Result
    grid: Grid
    headers: "Sequence[Dataset] | None"


def compute_configuration_key(settings: Settings, *, check_device: bool) -> str:
    """Return a string that identifies the settings, the model's content and the SpineSynth version.

    The device is excluded, so that a batch can resume on another one. Raises `InputError` for an invalid model or,
    with `check_device`, an unavailable device, because every scan would fail.
    """
    # The defaults need no check, so a batch with nothing left to compute does not import torch.
    if check_device and settings.device != Settings.device:
        from SpineSynthLib.synthesis.device import select_device

        select_device(settings.device)
    if settings.model:
        from SpineSynthLib.synthesis.model_file import load_model

        model_sha256 = load_model(settings.model).sha256
    else:
        model_sha256 = compute_file_sha256(SHIPPED_MODEL)
    return json.dumps({**asdict(settings), "device": None, "model": model_sha256, "version": __version__})


def read_job(job: BatchJob) -> LoadedJob | Row:
    """Read the scan, or return the final row if it is skipped, already has a result, or cannot be read."""
    if job.source.skip_reason:
        return job.make_row(Status.SKIPPED, job.source.skip_reason)
    try:
        start_time = time.perf_counter()
        batch_key = compute_batch_key(job.configuration_key, job.source.paths)
        remove_staging_directories(job.output_directory)
        if cached_row := _find_cached_row(job, batch_key):
            logger.debug("Scan %d keeps its existing result.", job.number)
            if read_report(job.output_directory).get("batch_key") == batch_key:
                job.record_source()
            return cached_row
        scan = open_files(job.source.paths, job.settings.series)
        return LoadedJob(scan, batch_key, time.perf_counter() - start_time)
    except Exception as error:
        return make_failure_row(job, error)


def compute_job(
    job: BatchJob, loaded: LoadedJob | Row, progress: ProgressCallback = ignore_progress
) -> ComputedJob | Row:
    """Run the pipeline on the loaded scan. An exception from `progress` propagates; any other becomes a row."""
    if isinstance(loaded, Row):
        return loaded
    progress_monitor = _ProgressMonitor(progress)
    try:
        result = runs.process_loaded_scan(loaded.scan, job.settings, loaded.read_s, progress_monitor)
    except Exception as error:
        if error is progress_monitor.error:
            raise
        return make_failure_row(job, error)
    result.report["batch_key"] = loaded.batch_key
    return ComputedJob(result, loaded.scan.volume.grid, loaded.scan.headers)


def write_job(job: BatchJob, computed: ComputedJob | Row) -> Row:
    """Write the result to the job's output directory and return the final row."""
    if isinstance(computed, Row):
        return computed
    try:
        report = runs.save(
            computed.result,
            job.output_directory,
            computed.grid,
            job.settings,
            computed.headers,
            origin=ResultOrigin.RUN,
        )
        job.record_source()
    except Exception as error:
        return make_failure_row(job, error)
    return replace(job.make_row(Status.DONE, report=report), computed=True)


def make_failure_row(job: BatchJob, error: BaseException) -> Row:
    """Return the row for `error`: REFUSED for an `InputError`, otherwise FAILED."""
    message = format_error_message(error)
    if not isinstance(error, InputError | OSError | MemoryError | ImportError):
        message += " Use spinesynth run on this scan for the traceback."
    if (job.output_directory / REPORT_FILE).is_file():
        message += " Its directory still contains an earlier result."
    return job.make_row(Status.REFUSED if isinstance(error, InputError) else Status.FAILED, message)


@dataclass
class _ProgressMonitor:
    """Records an exception from the progress callback, to distinguish a cancellation from a failure of the scan."""

    progress: ProgressCallback
    error: Exception | None = None

    def __call__(self, stage: str, fraction: float) -> None:
        try:
            self.progress(stage, fraction)
        except Exception as error:
            self.error = error
            raise


def _find_cached_row(job: BatchJob, batch_key: str) -> Row | None:
    """Return the row of an existing result that is current, edited, reviewed or made outside the batch, else None."""
    state, report = get_result_state(job.output_directory), read_report(job.output_directory)
    is_external = bool(report) and ("batch_key" not in report or report.get("origin") != ResultOrigin.RUN)
    if state == ResultState.AS_WRITTEN and not is_external and report["batch_key"] == batch_key:
        return job.make_row(Status.DONE, report=report)
    if state == ResultState.EDITED or is_external:
        row = _update_edited_result(job, report)
    elif report and is_reviewed(job.output_directory):
        row = job.make_row(Status.DONE, "The result was reviewed, and is not computed again.", report)
    else:
        return None
    if report.get("batch_key", batch_key) != batch_key:
        advice = "The scan, model or settings have changed since; move its directory away to recompute it."
        row = replace(row, message=f"{row.message} {advice}")
    return row


def _update_edited_result(job: BatchJob, report: Report) -> Row:
    """Return the row of an edited result, after measuring it again if its labels are newer than its `report`."""
    try:
        if not (isinstance(report.get("files"), dict) and find_edited_label_file(job.output_directory)):
            return job.make_row(Status.EDITED, EDITED_MESSAGE, report)
        report = remeasure_result(job.output_directory, job.output_directory)
    except InputError as error:
        return job.make_row(Status.EDITED, f"The edited labels cannot be measured: {format_error_message(error)}")
    return replace(job.make_row(Status.EDITED, "The edited labels were measured again.", report), computed=True)
