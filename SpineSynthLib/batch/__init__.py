"""Resumable processing of many scans, with one result directory per scan, a summary table and an HTML index."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from SpineSynthLib.batch.cases import write_batch_summary
from SpineSynthLib.batch.directory_names import assign_directory_names
from SpineSynthLib.batch.discovery import find_sources
from SpineSynthLib.batch.job_stages import BatchJob, compute_configuration_key
from SpineSynthLib.batch.local_executor import run_locally
from SpineSynthLib.batch.state import LOCK_FILE, STATE_DIRECTORY
from SpineSynthLib.batch.summary_rows import Row, Status
from SpineSynthLib.errors import InputError
from SpineSynthLib.progress import ProgressCallback, ignore_progress
from SpineSynthLib.reporting.output_directory import archive_validation_files
from SpineSynthLib.settings import Settings
from SpineSynthLib.torch_environment import set_torch_environment

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["Row", "Status", "run_batch"]

SUMMARY_INTERVAL_S = 2

logger = logging.getLogger(__name__)

# No import above loads torch. In a Dask worker, importing this package is the first code of ours to run.
set_torch_environment()


def run_batch(
    folder: Path,
    output: Path,
    settings: Settings,
    progress: ProgressCallback = ignore_progress,
    *,
    client: "Client | None" = None,
    announce: Callable[[Row], None] = lambda row: None,
) -> list[Row]:
    """Process every scan in `folder` that has no current result in `output`, and return the rows of summary.csv.

    A scan that cannot be processed gets a row with the cause and does not stop the batch.

    Args:
        folder: The directory of the scans.
        output: The directory for the summary and for one subdirectory per scan.
        settings: The options for every scan.
        progress: Receives the progress of the whole batch. An exception that it raises cancels the batch.
        client: A Dask client whose workers process the scans, or None to process them in this process.
        announce: Called with each row when its status is final.

    Raises:
        InputError: If the batch cannot start.
    """
    input_directory, output_directory = folder.resolve(), output.resolve()
    progress("Finding scans", 0)
    sources = find_sources(input_directory, output_directory)
    logger.info("Found %d scans.", len(sources))
    if settings.model is not None:
        settings = replace(settings, model=settings.model.resolve())
    configuration_key = compute_configuration_key(settings, check_device=client is None)
    with _lock_output_directory(output_directory):
        names = assign_directory_names([source.name for source in sources], input_directory, output_directory)
        jobs = [
            BatchJob(number, source, output_directory / name, settings, configuration_key)
            for number, (source, name) in enumerate(zip(sources, names, strict=True), start=1)
        ]
        rows = [job.make_row(Status.WAITING) for job in jobs]
        last_summary_time = time.monotonic()
        if client is None:
            finished_rows = run_locally(jobs, progress)
        else:
            from SpineSynthLib.batch.dask_executor import run_on_cluster

            finished_rows = run_on_cluster(jobs, client, progress)
        try:
            with closing(finished_rows):
                for row in finished_rows:
                    logger.info("Scan %d has status %s.", row.number, row.status)
                    if row.computed:  # A validation of the cohort no longer describes its results.
                        row = replace(
                            row, message=f"{row.message} {_archive_cohort_validation(output_directory)}".strip()
                        )
                    rows[row.number - 1] = row
                    if time.monotonic() - last_summary_time > SUMMARY_INTERVAL_S:
                        with suppress(OSError):  # The final write reports an error that persists.
                            write_batch_summary(rows, output_directory)
                        last_summary_time = time.monotonic()
                    announce(row)
        finally:
            for warning in write_batch_summary(rows, output_directory):
                logger.warning(warning)
    progress("Done", 1)
    return rows


def _archive_cohort_validation(output_directory: Path) -> str:
    """Archive the cohort's validation and evaluation, and return the row's message. A locked file is not an error."""
    try:
        return " ".join(archive_validation_files(output_directory))
    except PermissionError as error:
        return f"The earlier validation or evaluation is out of date and could not be moved: {error.strerror}."


@contextmanager
def _lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `output_directory`. The operating system releases it if the process is killed."""
    try:
        (output_directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        lock = FileLock(output_directory / STATE_DIRECTORY / LOCK_FILE).acquire(timeout=0)
    except (FileExistsError, NotADirectoryError):
        raise InputError("The output directory cannot be created: a file is in its way.") from None
    except Timeout:
        raise InputError("Another batch is writing to this output directory.") from None
    with lock:
        yield
