import gc
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from SpineSynthLib import __version__
from SpineSynthLib.cli.common import pause_garbage_collection
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.settings import Method, Settings
from SpineSynthLib.synthesis.model_file import load_model
from Testing.helpers import make_small_scan, write_series

ROOT = Path(__file__).parents[2]


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.slow
def test_run_writes_identical_files_for_same_seed(spinesynth, phantom_file, tmp_path):
    hashes = []
    for seed in (1, 1, 2):
        status, stdout, stderr = spinesynth("run", phantom_file, "-o", tmp_path, "--samples", 2, "--seed", seed)
        assert (status, stderr) == (0, "")
        assert "not a medical device" in stdout
        hashes.append(json.loads((tmp_path / "report.json").read_text())["files"])
    assert hashes[0] == hashes[1]
    assert hashes[0]["epistemic.nii.gz"] != hashes[2]["epistemic.nii.gz"]


def test_run_exits_2_with_one_line_and_preserves_results_for_invalid_input(spinesynth, phantom_file, tmp_path):
    output_directory = tmp_path / "out"
    assert spinesynth("run", phantom_file, "-o", output_directory, "--samples", 2)[0] == 0
    before = read_directory_contents(output_directory)
    (truncated_file := tmp_path / "Doe_truncated.nii.gz").write_bytes(phantom_file.read_bytes()[:100_000])
    for arguments, message in (
        ([tmp_path / "Doe_absent.nii"], "does not exist"),
        ([truncated_file], "cut off"),
        ([output_directory / "vertebrae.nii.gz"], "label map"),
        ([output_directory / "synthetic_ct.nii.gz"], "it is a CT"),
        ([output_directory], "several images"),
        ([output_directory / "models"], "no DICOM"),
        ([phantom_file, "--model", truncated_file], "not a SpineSynth model"),
        ([phantom_file, "--samples", 0], "from 2 to 200"),
        ([phantom_file, "--smoothing", "nan"], "from 0 to 10"),
        ([phantom_file, "--samples", "many"], "--samples"),
        ([phantom_file, "--device", "abacus"], "not available"),
        ([phantom_file, "-o", truncated_file], "a file is in its way"),
        ([], "Missing argument"),
    ):
        status, stdout, stderr = spinesynth("run", "-o", output_directory, *arguments)
        assert (status, stdout, stderr.count("\n")) == (2, "", 1)
        assert message in stderr
        assert "Doe" not in stderr
        assert read_directory_contents(output_directory) == before


def test_run_lists_ambiguous_series_and_reports_selected_one(spinesynth, phantom_mr, tmp_path):
    for number in (3, 4):
        write_series(make_small_scan(phantom_mr), tmp_path / "Doe", number, "Doe t2")
    command = ("run", tmp_path / "Doe", "-o", tmp_path / "out", "--samples", 2)
    status, _, stderr = spinesynth(*command)
    assert (status, stderr.count("\n")) == (2, 1)
    assert re.search(r"--series: 3 \(axial T2.*; 4 \(axial T2", stderr)
    status, stdout, _ = spinesynth(*command, "--series", 4)
    assert (status, stdout[:23]) == (0, "Used series 4 (axial T2")
    assert "Doe" not in stdout + stderr


def test_batch_exit_status_reflects_failures_and_output_has_no_patient_name(spinesynth, phantom_mr, tmp_path):
    (directory := tmp_path / "Doe").mkdir()
    command = ("batch", directory, "-o", tmp_path / "out", "--samples", 2)
    assert spinesynth(*command)[0] == 2
    write_volume(make_small_scan(phantom_mr), directory / "Doe_Jane.nii")
    status, stdout, stderr = spinesynth(*command)
    assert (status, stdout.splitlines()[0], stderr) == (0, "Scan 1: done.", "")
    (directory / "Doe_John.nii").write_text("not a scan")
    status, stdout, stderr = spinesynth(*command)
    assert (status, stderr) == (1, "")
    assert re.match(r"Scan 1: done earlier\.\nScan 2: refused\. The file is not.*\nScans: 1 done, 1 refused", stdout)
    assert "Doe" not in stdout


@pytest.mark.parametrize(("command", "target"), [("run", "runs.run"), ("batch", "batch.run_batch")])
def test_options_map_to_settings_fields(spinesynth, monkeypatch, command, target):
    received = []

    def record_arguments(source, output, settings, *_, **__):
        received.append((source, output, settings))
        raise InputError("stop before processing")

    monkeypatch.setattr(f"SpineSynthLib.{target}", record_arguments)
    options = "--samples 7 --seed 3 --device cpu --model m --method otsu --smoothing 1.5 --series T1"
    for extra_options in ("", f"{options} --fine-grid", "--seg-nrrd", "--dicom"):
        spinesynth(command, "in", "-o", "out", *extra_options.split())
    changed = Settings(7, 3, "cpu", Path("m"), Method.OTSU, 1.5, fine_grid=True, series="T1")
    expected = (Settings(), changed, Settings(seg_nrrd=True), Settings(dicom=True))
    assert received == [(Path("in"), Path("out"), settings) for settings in expected]


@pytest.mark.slow
def test_run_shows_progress_bar_with_remaining_time_on_terminal(phantom_file, tmp_path):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "SpineSynthLib", "run", phantom_file, "-o", tmp_path, "--samples", "8"]
    terminal_output = b""
    with subprocess.Popen(command, stderr=slave_fd, cwd=ROOT, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(slave_fd)
        try:
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        except OSError:  # Linux raises EIO when the other end of a pty closes.
            os.close(master_fd)
    assert process.returncode == 0
    assert re.search(rb"Synthesizing.*\d+%.*\d:\d\d:\d\d.* left", terminal_output)


def test_demo_segments_phantom_and_writes_overview_image(spinesynth, tmp_path):
    status, stdout, _ = spinesynth("demo", "-o", tmp_path, "--cobb", 40)
    assert status == 0
    assert float(re.search(r"labels: (0\.\d+)", stdout)[1]) > 0.85
    assert json.loads((tmp_path / "report.json").read_text())["settings"]["samples"] == 20
    image = np.asarray(Image.open(tmp_path / "demo.png").convert("L"))
    assert all(panel.std() > 20 for panel in np.array_split(image, 8, axis=1))


@pytest.mark.parametrize("options", [[], ["--verbose"]])
def test_log_is_printed_only_with_verbose_and_has_no_path(phantom, tmp_path, options):
    write_volume(phantom.vertebrae.crop(np.s_[-40:, :, :]), labels_path := tmp_path / "Doe.nii.gz")
    arguments = ["evaluate", labels_path, "--labels", labels_path, "-o", tmp_path / "Doe"]
    command = [sys.executable, "-m", "SpineSynthLib", *options, *arguments]
    stderr = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    if options:
        assert "INFO SpineSynthLib.evaluating: Evaluated 1 scans" in stderr
        assert "Doe" not in stderr
    else:
        assert stderr == ""


def test_version_option_prints_version(spinesynth):
    assert spinesynth("--version") == (0, f"{__version__}\n", "")


def test_cli_and_pipeline_import_neither_torch_nor_training():
    code = "import sys, SpineSynthLib.cli, SpineSynthLib.pipeline; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "SpineSynthLib.pipeline" in modules
    assert not {"torch", "SpineSynthLib.training"} & set(modules)


def test_batch_identifies_shipped_model_without_importing_torch():
    code = (
        "import sys; from SpineSynthLib.batch.job_stages import Settings, compute_configuration_key\n"
        "print(compute_configuration_key(Settings(), check_device=True), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert load_model().sha256 in output
    assert output.split()[-1] == "False"


def test_process_runs_exit_handlers_and_flushes_output_before_skipping_teardown():
    script = (
        "import atexit, sys\n"
        "from SpineSynthLib import __main__, cli\n"
        "class Sentinel:\n"
        "    def __del__(self): print('teardown')\n"
        "sentinel = Sentinel()\n"
        "cli.main = lambda: (atexit.register(print, 'handler'), sys.exit(3))\n"
        "__main__.run_process()"
    )
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (3, "handler\n")


def test_pause_garbage_collection_enables_collector_after_error():
    with suppress(InterruptedError), pause_garbage_collection():
        assert not gc.isenabled()
        raise InterruptedError
    assert gc.isenabled()
    gc.unfreeze()
