"""The client that Slicer uses to run requests in a persistent worker process, without blocking."""

import errno
import json
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from SpineSynthLib.errors import InputError, format_error_message
from SpineSynthLib.scene.worker.coroutines import ProgressUpdate, Steps
from SpineSynthLib.scene.worker.messages import MESSAGE_PREFIX, PREVIEW_SUFFIX, JobStatus, Mesh, Request
from SpineSynthLib.scene.worker.serialisation import read_message, write_message

logger = logging.getLogger(__name__)

WORKER_SCRIPT = Path(__file__).with_name("main.py")
READ_SIZE_BYTES = 2**16
OUTPUT_TAIL_BYTES = 4000
STORAGE_ERRNOS = (errno.ENOSPC, errno.EACCES, errno.EROFS)
MEMORY_HINT = "Close other programs or choose a region around the spine, and try again."
WORKER_EXITED_MESSAGE = f"The computation stopped unexpectedly, most often for lack of memory. {MEMORY_HINT}"


class WorkerError(Exception):
    """A failure other than invalid input. `details` is worker output, which may contain paths: do not log it."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class CancelledError(Exception):
    """The operation was cancelled, or its nodes were removed from the scene."""


@dataclass
class _Job:
    progress: ProgressUpdate
    is_done: bool = False
    has_new_preview: bool = False
    error: Exception | None = None


class WorkerClient:
    """Runs requests in call order. The first call starts the process, in a subdirectory of `temporary_directory`."""

    def __init__(self, python_executable: str, temporary_directory: str) -> None:
        self._python_executable = python_executable
        self._temporary_directory = temporary_directory
        self._job_ids = count(1)
        self._jobs: dict[int, _Job] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._message_directory = Path()
        self._partial_line = b""
        self._output_tail = b""

    def call[Response](
        self, request: Request[Response], on_preview: Callable[[Mesh], None] = lambda _: None
    ) -> Steps[Response]:
        """Run `request` in the worker and return its response. `on_preview` receives the preview of a synthesis.

        Closing the generator early stops the process, which cancels all other jobs.

        Raises:
            InputError: The handler rejected the input.
            WorkerError: The handler or the process failed.
            CancelledError: `stop` was called.
        """
        self._poll_output()
        if self._process is None:
            self._start_process()
        start_time = time.perf_counter()
        process = self._process
        job_id = next(self._job_ids)
        job = self._jobs[job_id] = _Job(ProgressUpdate("Starting", 0))
        message_path = self._message_directory / str(job_id)
        preview_path = message_path.with_suffix(PREVIEW_SUFFIX)
        try:
            yield from write_message(request, message_path)
            if process and process.stdin and not job.error:
                with suppress(OSError):  # If the process has exited, `_poll_output` reports it.
                    process.stdin.write(b"%d\n" % job_id)
            while not (job.is_done or job.error):
                if job.has_new_preview:
                    job.has_new_preview = False
                    mesh = yield from read_message(preview_path)
                    if not job.error:  # The scene may have closed meanwhile.
                        on_preview(mesh)
                yield job.progress
                self._poll_output()
            if job.error:
                raise job.error
            logger.info("%s took %.2f s", type(request).__name__, time.perf_counter() - start_time)
            return (yield from read_message(message_path))
        except OSError as error:
            raise job.error or WorkerError(format_error_with_hint(error)) from None
        except GeneratorExit:
            if process is self._process and not job.is_done:
                self.stop()
            raise
        finally:
            del self._jobs[job_id]
            for path in (message_path, preview_path):
                with suppress(OSError):
                    path.unlink()
            if process is not self._process:  # On Windows, `stop` cannot remove a directory with an open file.
                shutil.rmtree(message_path.parent, ignore_errors=True)

    def stop(self, error: Exception | None = None) -> None:
        """Stop the process and remove its directory. Pending calls raise `error`, by default `CancelledError`."""
        process = self._process
        if process is None:
            return
        self._process = None
        # PythonSlicer is a launcher whose child survives the kill. The child exits when `with` closes its stdin.
        with process:
            process.kill()
        logger.debug("Stopped the worker process with %d pending jobs", len(self._jobs))
        shutil.rmtree(self._message_directory, ignore_errors=True)
        for job in self._jobs.values():
            job.error = job.error or error or CancelledError()

    def _start_process(self) -> None:
        self._partial_line = self._output_tail = b""
        try:
            with ExitStack() as cleanup:
                self._message_directory = Path(tempfile.mkdtemp(prefix="SpineSynth-", dir=self._temporary_directory))
                cleanup.callback(self._message_directory.rmdir)
                self._process = subprocess.Popen(
                    [self._python_executable, str(WORKER_SCRIPT), str(self._message_directory)],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
                cleanup.pop_all()
        except OSError as error:
            raise WorkerError(f"The worker process could not be started. {format_error_with_hint(error)}") from None
        logger.debug("Started the worker process")
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)

    def _poll_output(self) -> None:
        """Read the available output without blocking, update the jobs, and fail them if the process has exited."""
        if not (self._process and self._process.stdout):
            return
        has_exited = self._process.poll() is not None
        output = self._partial_line + (self._process.stdout.read(READ_SIZE_BYTES) or b"")
        *lines, self._partial_line = output.split(b"\n")
        for line in lines:
            library_output, _, status_line = line.partition(MESSAGE_PREFIX)
            if library_output:
                self._output_tail = (self._output_tail + library_output + b"\n")[-OUTPUT_TAIL_BYTES:]
            if status_line:
                self._update_job(*json.loads(status_line))
        if has_exited:
            details = (self._output_tail + self._partial_line).decode(errors="replace")
            self.stop(WorkerError(WORKER_EXITED_MESSAGE, details))

    def _update_job(self, job_id: int, status: str, arguments: list[Any]) -> None:
        job = self._jobs.get(job_id)
        if job is None:
            return
        match status:
            case JobStatus.PROGRESS:
                job.progress = ProgressUpdate(*arguments)
            case JobStatus.PREVIEW:
                job.has_new_preview = True
            case JobStatus.DONE:
                job.is_done = True
            case JobStatus.REFUSED:
                job.error = InputError(*arguments)
            case JobStatus.FAILED:
                job.error = WorkerError(*arguments)


def format_error_with_hint(error: Exception) -> str:
    """Return `format_error_message(error)`, followed by the remedy in Slicer."""
    if isinstance(error, MemoryError):
        hint = MEMORY_HINT
    elif isinstance(error, ImportError):
        hint = "Reinstall torch in the module PyTorch Utils, or another package with slicer.packaging.pip_install."
    elif isinstance(error, OSError) and error.errno in STORAGE_ERRNOS:
        hint = "Check the free space and permissions of the output directory and of Slicer's temporary directory."
    else:
        hint = "If it happens again, please report it with the details."
    return f"{format_error_message(error).rstrip('.')}. {hint}"
