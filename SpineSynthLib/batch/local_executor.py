"""Execution of a batch in this process. Reading and writing run in threads, concurrently with the computation."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from SpineSynthLib.batch import job_stages
from SpineSynthLib.batch.job_stages import BatchJob, ComputedJob, LoadedJob
from SpineSynthLib.batch.state import STATE_DIRECTORY
from SpineSynthLib.batch.summary_rows import Row
from SpineSynthLib.progress import ProgressCallback


def run_locally(jobs: Sequence[BatchJob], progress: ProgressCallback) -> Generator[Row, None, None]:
    """Yield the row of each job. Interrupted jobs run last, so that a scan that kills the process blocks no other."""
    jobs = sorted(jobs, key=_count_attempts)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        pending_read = reader.submit(_start_job, jobs[0])
        pending_writes: list[Future[Row]] = []
        for index, job in enumerate(jobs):

            def report_progress(stage: str, fraction: float, index: int = index) -> None:
                progress(f"Scan {index + 1} of {len(jobs)}", (index + fraction) / len(jobs))

            report_progress("Reading", 0)
            loaded = pending_read.result()
            if index + 1 < len(jobs):
                pending_read = reader.submit(_start_job, jobs[index + 1])
            computed = job_stages.compute_job(job, loaded, report_progress)
            finished_rows = [future.result() for future in pending_writes]
            pending_writes = [writer.submit(_finish_job, job, computed)]
            del loaded, computed  # Release the volumes before the next scan is computed.
            yield from finished_rows
        yield pending_writes[0].result()


def _get_marker_path(job: BatchJob) -> Path:
    """Return the path of the file that grows by one byte per attempt at `job` and is deleted when the job ends."""
    return job.output_directory.parent / STATE_DIRECTORY / f"{job.output_directory.name}.begun"


def _count_attempts(job: BatchJob) -> int:
    marker_path = _get_marker_path(job)
    return marker_path.stat().st_size if marker_path.exists() else 0


def _start_job(job: BatchJob) -> LoadedJob | Row:
    with _get_marker_path(job).open("ab") as marker:
        marker.write(b".")
    return job_stages.read_job(job)


def _finish_job(job: BatchJob, computed: ComputedJob | Row) -> Row:
    row = job_stages.write_job(job, computed)
    _get_marker_path(job).unlink(missing_ok=True)
    return row
