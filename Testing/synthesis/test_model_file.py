import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.synthesis.model_file import METADATA_KEY, SHIPPED_MODEL, Model, load_model, save_model


def test_save_and_load_model_preserve_weights_and_metadata(generator, tmp_path):
    save_model(Model(generator, Normalisation(spacing_mm=0.8), {"steps_done": 5}), tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert (loaded.normalisation.spacing_mm, loaded.training) == (0.8, {"steps_done": 5})
    assert loaded.generator.architecture.dropout == 0.2
    torch.testing.assert_close(loaded.generator.state_dict(), generator.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["spinesynth", "thesis"])
def test_load_model_restores_every_weight_of_stored_format_1_file(kind):
    path = Path(__file__).parents[1] / "compatibility" / "data" / "models" / f"format1_{kind}.safetensors"
    expected = {name: tensor.float() for name, tensor in load_file(path).items()}
    torch.testing.assert_close(load_model(path).generator.state_dict(), expected, rtol=0, atol=0)


def test_shipped_model_is_within_size_limit_and_fully_trained():
    training = load_model().training
    assert SHIPPED_MODEL.stat().st_size <= 12e6
    assert training["steps_done"] == training["settings"]["steps"]


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "not a SpineSynth model"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not a SpineSynth model"),
        (lambda path: path.write_bytes(SHIPPED_MODEL.read_bytes()[:-100]), "damaged"),
        (lambda path: save_file({}, path, {METADATA_KEY: json.dumps({"format_version": 3})}), "update SpineSynth"),
    ],
)
def test_load_model_raises_input_error_for_invalid_file(tmp_path, write_file, message):
    write_file(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model")
