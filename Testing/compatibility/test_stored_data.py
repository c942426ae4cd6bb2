"""Files that released versions wrote must still open in full. data/README.md says how each was made."""

import json
import tarfile
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from SpineSynthLib import __version__
from SpineSynthLib.batch import run_batch
from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.reporting.output_directory import ResultState, get_result_state, read_report
from SpineSynthLib.reporting.report_schema import get_warnings
from SpineSynthLib.settings import Method, Settings
from SpineSynthLib.synthesis import block_sampler, inference, sampling
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.model_file import load_model
from Testing.synthesis.helpers import draw_independent_masks

DATA_DIRECTORY = Path(__file__).parent / "data"
OUTPUT_ATTRIBUTES = {
    "ct": "ct.array",
    "epistemic": "epistemic.array",
    "aleatoric": "aleatoric.array",
    "vertebra": "anatomy.vertebra",
}


def extract_archive(name, directory):
    with tarfile.open(DATA_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("kind", ["spinesynth", "thesis"])
@pytest.mark.parametrize("format_version", [1, 2])
def test_model_file_reproduces_stored_output(monkeypatch, format_version, kind):
    path = DATA_DIRECTORY / "models" / f"format{format_version}_{kind}.safetensors"
    model = load_model(path)
    assert model.normalisation == Normalisation(spacing_mm=1.25, ceiling=1.75)
    assert model.training == {"steps_done": 7}

    monkeypatch.setattr(inference, "select_device", lambda _: Device("cpu"))  # float32 on every CPU
    # The stored outputs are the moments of four independent samples.
    monkeypatch.setattr(block_sampler, "CONTEXT_COUNT", 4)
    monkeypatch.setattr(sampling, "INITIAL_SAMPLE_COUNT", 4)
    monkeypatch.setattr(sampling, "draw_sample_masks", draw_independent_masks)
    mr = Volume(np.load(path.with_name("input.npy")).astype(np.float32), np.eye(4))
    synthesis, _, _ = inference.run_inference(model, mr, Settings(samples=4, seed=0), ignore_progress)
    with np.load(path.with_suffix(".npz")) as outputs:
        for name, expected in outputs.items():
            actual = attrgetter(OUTPUT_ATTRIBUTES[name])(synthesis)[::3, ::3, ::3]
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0.01 * expected.std(), err_msg=name)


@pytest.mark.parametrize("name", ["vertebrae.nii.gz", "vertebrae.seg.nrrd"])
def test_result_labels_reproduce_stored_measurements(spinesynth, tmp_path, name):
    """The .seg.nrrd is on the 1 mm grid that report.json was measured on; the NIfTI file is on the scan's grid."""
    extract_archive("result", tmp_path)
    path = (tmp_path / "result" / name).rename(tmp_path / name)  # Within its directory it would be read as a result.
    assert spinesynth("measure", path, "-o", tmp_path / "measured")[0] == 0
    actual = read_json(tmp_path / "measured" / "report.json")
    expected = read_json(tmp_path / "result/report.json" if "seg" in name else DATA_DIRECTORY / "measured_report.json")
    assert [entry["name"] for entry in actual["vertebrae"]] == [entry["name"] for entry in expected["vertebrae"]]
    for entry, expected_entry in zip(actual["vertebrae"][1:], expected["vertebrae"][1:], strict=True):  # L1: truncated
        assert entry["volume_ml"] == pytest.approx(expected_entry["volume_ml"], rel=0.05)
        assert entry["centre_lps"] == pytest.approx(expected_entry["centre_lps"], abs=1)
    if "seg" in name:  # At 3 mm, this curve is within the error of the measurement, so it is not reported.
        assert actual["curves"][0]["cobb_deg"] == pytest.approx(expected["curves"][0]["cobb_deg"], abs=2)


def test_stored_report_without_warning_codes_is_unedited_and_keeps_its_warnings(tmp_path):
    extract_archive("result", tmp_path)
    report = read_report(tmp_path / "result")
    assert get_result_state(tmp_path / "result") == ResultState.AS_WRITTEN
    assert "warning_codes" not in report
    assert [warning.text for warning in get_warnings(report)] == report["warnings"] != []


@pytest.mark.parametrize("edited", [False, True])
def test_rerun_replaces_stored_result_and_preserves_only_edited_files(spinesynth, tmp_path, edited):
    extract_archive("result", tmp_path)
    extract_archive("batch", tmp_path)
    result_directory, edited_file = tmp_path / "result", Path("vertebrae.nii.gz")
    if edited:
        (result_directory / edited_file).write_bytes(b"correction")
    options = ("--samples", 2, "--method", "otsu", "--model", tmp_path / "model.safetensors")
    assert spinesynth("run", tmp_path / "phantom.nii.gz", "-o", result_directory, *options)[0] == 0
    assert not (result_directory / "models" / "L3.stl").exists()
    assert read_files(result_directory / "kept-1") == ({edited_file: b"correction"} if edited else {})


def test_batch_resumes_without_recomputing_or_overwriting(tmp_path):
    extract_archive("batch", tmp_path)
    output_directory = tmp_path / "batch"
    expected = {name: read_files(output_directory / name) for name in ("first", "second")}
    stored_report = read_json(output_directory / "first" / "report.json")
    settings = Settings(samples=2, device="cpu", method=Method.OTSU, model=tmp_path / "model.safetensors")

    rows = run_batch(tmp_path / "scans", output_directory, settings)

    assert [row.status for row in rows] == ["refused", "done", "edited"]
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == [
        *("curves.csv", "first", "index.html", "pedicles.csv", "second", "summary.csv", "vertebrae.csv")
    ]
    # The edited labels have no levels. They are split when they are measured again, so the user's file is archived.
    labels_file = Path("vertebrae.nii.gz")
    assert read_files(output_directory / "second" / "kept-1") == {labels_file: expected["second"][labels_file]}
    assert (read_report(output_directory / "second")["edited"], rows[2].computed) == (True, True)
    # The resume key includes the version, so another version recomputes the results that were not edited.
    same_version = stored_report["spinesynth"] == __version__
    assert (read_files(output_directory / "first") == expected["first"]) == same_version
    assert not list(output_directory.glob("first/kept-*"))


def test_training_resumes_from_stored_checkpoint(spinesynth, tmp_path):
    extract_archive("training", tmp_path)
    model_path = tmp_path / "run" / "generator.safetensors"
    initial_weights = load_model(model_path).generator.state_dict()
    assert spinesynth("train", tmp_path / "train.toml")[0] == 0
    log_lines = (tmp_path / "run" / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["steps_done"] for line in log_lines] == [2, 4]
    final_weights = load_model(model_path).generator.state_dict()
    assert any(not torch.equal(final_weights[name], weight) for name, weight in initial_weights.items())


def test_resumed_training_restores_stored_weights(spinesynth, tmp_path):
    """With another seed and a negligible learning rate, weights equal the stored ones only if they were restored."""
    extract_archive("training", tmp_path)
    config_path, model_path = tmp_path / "train.toml", tmp_path / "run" / "generator.safetensors"
    config_path.write_text(config_path.read_text().replace("seed = 0", "seed = 1").replace("0.03", "1e-12"))
    checkpoint_path = model_path.with_name("checkpoint.safetensors")
    expected_weights = load_model(model_path).generator.state_dict()
    expected_state = {
        name: tensor.clone()
        for name, tensor in load_file(checkpoint_path).items()
        if name.startswith(("critics.", "to_mr."))
    }
    assert expected_state

    assert spinesynth("train", config_path)[0] == 0

    model, state = load_model(model_path), load_file(checkpoint_path)
    assert model.training["steps_done"] == 4
    torch.testing.assert_close(model.generator.state_dict(), expected_weights, rtol=0, atol=1e-6)
    torch.testing.assert_close({name: state[name] for name in expected_state}, expected_state, rtol=0, atol=0)
