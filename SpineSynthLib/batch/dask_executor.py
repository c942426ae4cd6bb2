"""Execution of a batch on a Dask cluster. The workers must access the scans and the output at the client's paths."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from SpineSynthLib.batch import job_stages
from SpineSynthLib.batch.job_stages import BatchJob
from SpineSynthLib.batch.state import STATE_DIRECTORY
from SpineSynthLib.batch.summary_rows import Row, Status
from SpineSynthLib.errors import InputError
from SpineSynthLib.library_messages import suppress_library_messages
from SpineSynthLib.progress import ProgressCallback

try:
    from distributed import Client, KilledWorker, as_completed
except ImportError:
    raise InputError("A cluster needs Dask: pip install 'spinesynth[dask]'.") from None

_JOB_LOCK = threading.Lock()
"""Allows one job per worker process. A job uses all cores, so concurrent jobs would only multiply the memory use."""


@contextmanager
def connect_to_scheduler(scheduler: str) -> Iterator[Client]:
    """Yield a client of `scheduler`: an address, or the .json file from `dask scheduler --scheduler-file`."""
    is_file = scheduler.endswith(".json")
    if is_file and not Path(scheduler).is_file():
        raise InputError("The scheduler file does not exist.")
    try:
        client = Client(scheduler_file=scheduler) if is_file else Client(scheduler)
    except (OSError, ValueError):
        raise InputError("The Dask scheduler cannot be reached; check its address.") from None
    with client:
        yield client


def run_on_cluster(jobs: Sequence[BatchJob], client: Client, progress: ProgressCallback) -> Generator[Row, None, None]:
    """Yield the row of each job in order of completion. Dask resubmits the jobs of a worker that dies."""
    jobs_by_future = {client.submit(_run_job, job, pure=False): job for job in jobs}
    try:
        progress("Waiting for workers", 0)
        for finished_count, future in enumerate(as_completed(list(jobs_by_future)), start=1):
            job = jobs_by_future.pop(future)
            try:
                row = future.result()
            except KilledWorker:
                row = job.make_row(Status.FAILED, "Several workers died on this scan; they may need more memory.")
            except Exception as error:
                row = job_stages.make_failure_row(job, error)
            future.release()
            yield row
            progress(f"Scan {finished_count} of {len(jobs)}", finished_count / len(jobs))
    finally:
        if jobs_by_future:
            client.cancel(list(jobs_by_future))


def _run_job(job: BatchJob) -> Row:
    """Run `job` in a worker. The file lock excludes a worker that Dask considers dead but that is still writing."""
    suppress_library_messages(keep_native_stderr=True)
    try:
        if not (state_directory := job.output_directory.parent / STATE_DIRECTORY).is_dir():
            return job.make_row(Status.FAILED, "A worker cannot access the output directory; use a shared drive.")
        with _JOB_LOCK, FileLock(state_directory / f"{job.output_directory.name}.lock"):
            return job_stages.write_job(job, job_stages.compute_job(job, job_stages.read_job(job)))
    except OSError as error:  # Dask would log its text, which contains the path.
        return job_stages.make_failure_row(job, error)
