"""The entry point of the worker process: `python main.py MESSAGE_DIRECTORY`.

Each line on stdin is a job ID, which is also the name of a request file in MESSAGE_DIRECTORY. The worker handles the
request, replaces the file with the response, and writes status lines to stdout. When stdin closes (on cancellation, or
when Slicer exits or crashes), the worker removes MESSAGE_DIRECTORY and exits.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from _thread import interrupt_main
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[3])

from SpineSynthLib.errors import InputError
from SpineSynthLib.heap import use_single_heap
from SpineSynthLib.library_messages import suppress_library_messages
from SpineSynthLib.scene.worker.client import format_error_with_hint
from SpineSynthLib.scene.worker.coroutines import POLL_INTERVAL_S, run_to_completion
from SpineSynthLib.scene.worker.messages import MESSAGE_PREFIX, PREVIEW_SUFFIX, JobStatus, Mesh, SynthesisRequest
from SpineSynthLib.scene.worker.serialisation import read_message, write_message
from SpineSynthLib.torch_environment import set_torch_environment

STDIN_FD, STDOUT_FD = 0, 1
READ_SIZE_BYTES = 256
SHUTDOWN_TIMEOUT_S = 3


def serve_requests(message_directory: Path) -> None:
    """Run the jobs that stdin names, one at a time, until stdin closes."""
    set_torch_environment()
    use_single_heap()
    tempfile.tempdir = str(message_directory)  # Temporary copies of scans are then removed with this directory.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    suppress_library_messages(keep_native_stderr=True)  # The client reports the last output after a crash.
    job_ids: SimpleQueue[int | None] = SimpleQueue()
    threading.Thread(target=_poll_stdin, args=(message_directory, job_ids), daemon=True).start()
    while (job_id := job_ids.get()) is not None:
        try:
            _run_job(job_id, message_directory / str(job_id))
            _send_status(job_id, JobStatus.DONE)
        except InputError as error:
            _send_status(job_id, JobStatus.REFUSED, str(error))
        except Exception as error:
            _send_status(job_id, JobStatus.FAILED, format_error_with_hint(error), traceback.format_exc())


def _run_job(job_id: int, message_path: Path) -> None:
    # Imported here so that a missing package fails the job, with a message, and not the process.
    from SpineSynthLib.scene.worker.handlers import handle_request

    def send_progress(stage: str, fraction: float) -> None:
        _send_status(job_id, JobStatus.PROGRESS, stage, float(fraction))

    def send_preview(mesh: Mesh) -> None:
        run_to_completion(write_message(mesh, message_path.with_suffix(PREVIEW_SUFFIX)))
        _send_status(job_id, JobStatus.PREVIEW)

    request = run_to_completion(read_message(message_path))
    message_path.unlink()
    callbacks = (send_progress, send_preview) if isinstance(request, SynthesisRequest) else (send_progress,)
    run_to_completion(write_message(handle_request(request, *callbacks), message_path))


def _poll_stdin(message_directory: Path, job_ids: SimpleQueue[int | None]) -> None:
    """Queue the job IDs from stdin; at end of file, queue None and shut the process down.

    This polls, because on Windows a thread that blocks on a pipe can deadlock the import of extension modules.
    """
    os.set_blocking(STDIN_FD, False)
    partial_line = b""
    while True:
        try:
            received = os.read(STDIN_FD, READ_SIZE_BYTES)
        except BlockingIOError:
            time.sleep(POLL_INTERVAL_S)
            continue
        if not received:
            break
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            job_ids.put(int(line))
    interrupt_main()  # KeyboardInterrupt lets a running job remove its partial output.
    job_ids.put(None)
    time.sleep(SHUTDOWN_TIMEOUT_S)
    _clean_up_and_exit(message_directory)


def _clean_up_and_exit(message_directory: Path) -> None:
    shutil.rmtree(message_directory, ignore_errors=True)
    os._exit(0)


def _send_status(job_id: int, status: JobStatus, *arguments: object) -> None:
    os.write(STDOUT_FD, MESSAGE_PREFIX + json.dumps([job_id, status, arguments]).encode() + b"\n")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):  # Slicer has closed the pipes.
        serve_requests(Path(sys.argv[1]))
    _clean_up_and_exit(Path(sys.argv[1]))
