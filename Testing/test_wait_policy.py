"""OpenMP reads OMP_WAIT_POLICY when torch is imported, so a stub torch prints the value that it sees."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from SpineSynthLib.scene.worker.client import WORKER_SCRIPT
from SpineSynthLib.scene.worker.coroutines import run_to_completion
from SpineSynthLib.scene.worker.messages import SynthesisRequest
from SpineSynthLib.scene.worker.serialisation import write_message
from SpineSynthLib.settings import Settings

STUB_TORCH = "import os\nprint('policy', os.environ.get('OMP_WAIT_POLICY'), flush=True)\nos._exit(0)\n"


@pytest.mark.parametrize(("user_value", "expected"), [(None, "passive"), ("active", "active")])
@pytest.mark.parametrize("entry_point", ["shell", "batch worker", "Slicer worker"])
def test_wait_policy_is_set_before_torch_is_imported(
    phantom_mr, tmp_path, monkeypatch, entry_point, user_value, expected
):
    (tmp_path / "torch.py").write_text(STUB_TORCH)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])]))
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if user_value:
        monkeypatch.setenv("OMP_WAIT_POLICY", user_value)
    (job_directory := tmp_path / "jobs").mkdir()
    run_to_completion(write_message(SynthesisRequest(phantom_mr, Settings()), job_directory / "1"))
    arguments = {
        "shell": ["-m", "SpineSynthLib", "demo", "-o", tmp_path / "output"],
        "batch worker": ["-c", "import SpineSynthLib.batch, torch"],
        "Slicer worker": [WORKER_SCRIPT, job_directory],
    }[entry_point]
    with subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"1\n")
        first_line = next(line for line in process.stdout if b'"progress"' not in line)
        assert first_line.decode().split()[-2:] == ["policy", expected]
