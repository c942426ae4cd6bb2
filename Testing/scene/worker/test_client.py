"""The client and a real worker process behind a launcher, with stub handlers that simulate failures."""

import errno
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import slicer

from SpineSynthLib.scene import operations
from SpineSynthLib.scene.preview import is_preview_shown
from SpineSynthLib.scene.worker import client, serialisation
from SpineSynthLib.scene.worker.client import CancelledError, WorkerClient, WorkerError
from SpineSynthLib.scene.worker.coroutines import run_to_completion
from Testing.host import application
from Testing.scene.helpers import find_worker_processes, get_node_ids, have_exited

pytestmark = pytest.mark.slicer

STUB_HANDLERS = """
import errno, os, sys, time, types

def handle_echo(request, progress):
    os.write(1, b"caf\\xe9 \\xff\\n" * 30_000 + b"no end of line")
    progress("Échoing 脊椎", 0.5)
    return request.value, os.getpid()

def handle_synthesis(request, progress, send_preview):
    import numpy as np
    from SpineSynthLib.errors import InputError
    from SpineSynthLib.scene.worker.messages import Mesh

    send_preview(Mesh(np.eye(3) * 50 + 300, np.eye(3), np.array([[0, 1, 2]])))
    while request.settings.seed == 3:
        if os.path.exists(os.environ["PYTHONPATH"] + "/refuse"):
            raise InputError("No spine was found.")
        time.sleep(0.02)
    if request.settings.seed == 1:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/scans/Doe_Jane")
    if request.settings.seed == 2:
        sys.modules["torch"] = None
        import torch
    os.write(2, b"last output \\xff\\n")
    progress("Sleeping", 0.5)
    for _ in range(12_000):
        time.sleep(0.05)

def handle_partial_write(request, progress):
    from SpineSynthLib.reporting.output_directory import open_staging_directory
    with open_staging_directory(request.output_directory) as staging_directory:
        (staging_directory / "partial").write_text("written")
        progress("Sleeping", 0.5)
        for _ in range(12_000):
            time.sleep(600 if request.is_blocked else 0.05)

def handle_request(request, *callbacks):
    return globals()[getattr(request, "handler_name", "handle_synthesis")](request, *callbacks)

sys.modules["SpineSynthLib.scene.worker.handlers"] = types.SimpleNamespace(handle_request=handle_request)
"""


def make_echo_request(value):
    return SimpleNamespace(handler_name="handle_echo", value=value)


@pytest.fixture
def worker(logic, german, tmp_path, monkeypatch):
    """The client of a worker in a German locale, whose `sitecustomize` module installs `STUB_HANDLERS`."""
    (tmp_path / "sitecustomize.py").write_text(STUB_HANDLERS, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name, value in german.items():
        monkeypatch.setenv(name, value)
    operations.get_worker().stop()
    yield operations.get_worker()
    operations.get_worker().stop()


def start_sleeping_job(panel):
    panel.ui.synthesizeButton.click()
    application.wait_until(lambda: panel.ui.statusLabel.text.startswith("Sleeping"))
    assert (panel.ui.progressBar.value, panel.ui.synthesizeButton.enabled) == (50, False)
    assert "blue bone: preview" in panel.ui.statusLabel.text
    processes = find_worker_processes()
    assert len(processes) == 2
    return processes


def test_call_returns_arrays_despite_library_output_and_reuses_process(worker):
    array = np.random.default_rng(0).random((3, 700, 600))
    echoed, pid = run_to_completion(worker.call(make_echo_request({"a": array, "b": array[:, ::2].T})))
    assert np.array_equal(echoed["a"], array)
    assert np.array_equal(echoed["b"], array[:, ::2].T)
    assert run_to_completion(worker.call(make_echo_request("脊椎"))) == ("脊椎", pid)
    assert not list(worker._message_directory.iterdir())


def test_stop_ends_process_and_next_call_starts_new_one(worker, logic):
    _, pid = run_to_completion(worker.call(make_echo_request(1)))
    processes = find_worker_processes()
    assert pid in [process.pid for process in processes]
    logic.stopWorker()
    assert have_exited(processes)
    logic.stopWorker()
    value, new_pid = run_to_completion(worker.call(make_echo_request(2)))
    assert (value, new_pid == pid) == (2, False)


def test_panel_stays_responsive_during_job_and_cancel_leaves_no_node(worker, panel, mr):
    node_ids = get_node_ids()
    processes = start_sleeping_job(panel)
    panel.ui.samplesBox.value = 5
    assert panel.logic.parameters.get_settings().samples == 5
    panel.ui.cancelButton.click()
    assert have_exited(processes)
    assert get_node_ids() == node_ids
    assert (panel.ui.statusLabel.text, panel.ui.synthesizeButton.enabled) == ("Cancelled.", True)


def test_closing_scene_stops_panel_job(worker, panel, mr):
    processes = start_sleeping_job(panel)
    slicer.mrmlScene.Clear(0)
    assert have_exited(processes)
    assert not panel.ui.progressRow.visible
    assert not is_preview_shown()


def test_refusal_removes_preview(worker, panel, mr, tmp_path):
    node_ids = get_node_ids()
    panel.ui.seedBox.value = 3
    panel.ui.synthesizeButton.click()
    application.wait_until(is_preview_shown)
    (tmp_path / "refuse").touch()
    application.wait_until(lambda: not panel.activity.is_busy)
    assert application.dialogs.pop()[0] == "No spine was found."
    assert get_node_ids() == node_ids
    assert not list(worker._message_directory.iterdir())


def test_closing_scene_cancels_console_call(worker, logic, mr):
    def close_scene_when_sleeping(stage, _):
        if stage == "Sleeping":
            slicer.mrmlScene.Clear(0)

    logic.progress = close_scene_when_sleeping
    with pytest.raises(CancelledError):
        logic.synthesize(mr)
    assert have_exited(find_worker_processes())


def test_killed_worker_is_reported_and_restarted(worker, panel, mr):
    node_ids = get_node_ids()
    processes = start_sleeping_job(panel)
    os.kill(processes[-1].pid, signal.SIGKILL)
    application.wait_until(lambda: not panel.activity.is_busy)
    text, details = application.dialogs.pop()
    assert "lack of memory" in text
    assert "last output \ufffd" in details
    assert have_exited(processes)
    assert get_node_ids() == node_ids
    assert run_to_completion(worker.call(make_echo_request(7)))[0] == 7


def test_worker_removes_its_directory_and_exits_when_stdin_closes(worker, panel, mr):
    processes = start_sleeping_job(panel)
    (worker._message_directory / "scan").write_bytes(b"voxels")
    panel.activity.tasks._timer.stop()
    worker._process.stdin.close()
    assert have_exited(processes)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_cancel_during_write_ends_worker_and_publishes_no_file(worker, tmp_path, is_blocked):
    request = SimpleNamespace(
        handler_name="handle_partial_write", output_directory=tmp_path / "out", is_blocked=is_blocked
    )
    steps = worker.call(request)
    application.wait_until(lambda: next(steps) == ("Sleeping", 0.5))
    processes = find_worker_processes()
    steps.close()
    assert have_exited(processes)
    assert not list(tmp_path.glob("out/[!.]*" if is_blocked else "out"))


def test_missing_torch_raises_worker_error_with_installation_hint(worker, logic, mr):
    with pytest.raises(WorkerError, match=r"package torch is missing.*PyTorch Utils"):
        logic.synthesize(mr, seed=2)


def test_full_disk_in_worker_or_client_raises_worker_error_without_path(worker, logic, mr, monkeypatch):
    node_ids = get_node_ids()
    with pytest.raises(WorkerError, match=r"No space left on device\. Check the free space") as failure:
        logic.synthesize(mr, seed=1)
    assert "Doe" not in str(failure.value)
    monkeypatch.setattr(client, "write_message", lambda value, _: serialisation.write_message(value, Path("/dev/full")))
    with pytest.raises(WorkerError, match=os.strerror(errno.ENOSPC)):
        logic.synthesize(mr)
    assert get_node_ids() == node_ids


def test_missing_python_executable_raises_worker_error_and_leaves_no_directory(tmp_path):
    with pytest.raises(WorkerError, match="could not be started"):
        run_to_completion(WorkerClient(str(tmp_path / "missing_python"), str(tmp_path)).call(make_echo_request(1)))
    assert not list(tmp_path.iterdir())
