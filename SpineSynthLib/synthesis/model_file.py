"""Model files: safetensors weights with JSON metadata. Nothing is unpickled."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from SpineSynthLib.atomic_write import write_atomically
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.synthesis.model_metadata import (
    FORMAT_VERSION,
    METADATA_KEY,
    SHIPPED_MODEL,
    read_model_metadata,
    translate_model_errors,
)
from SpineSynthLib.synthesis.network import Architecture, Generator
from SpineSynthLib.synthesis.thesis_generator import ThesisArchitecture, ThesisGenerator

FORMAT_1_DEPTHS = (1, 2, 2, 2)
GENERATOR_TYPES: dict[str, Any] = {
    "spinesynth": (Generator, Architecture),
    "thesis": (ThesisGenerator, ThesisArchitecture),
}


@dataclass(frozen=True)
class Model:
    """A generator, the input normalisation that it expects, its training record, and the hash of its file."""

    generator: Generator | ThesisGenerator
    normalisation: Normalisation = field(default_factory=Normalisation)
    training: dict[str, Any] = field(default_factory=dict)
    sha256: str = ""


def save_model(model: Model, path: Path) -> None:
    """Write `model` to `path` atomically, with float16 weights."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "kind": "spinesynth" if isinstance(model.generator, Generator) else "thesis",
        "architecture": asdict(model.generator.architecture),
        "normalisation": asdict(model.normalisation),
        "training": model.training,
    }
    weights = {name: tensor.cpu().half().contiguous() for name, tensor in model.generator.state_dict().items()}
    with write_atomically(path) as temporary_path:
        save_file(weights, temporary_path, {METADATA_KEY: json.dumps(metadata)})


def load_model(path: Path = SHIPPED_MODEL) -> Model:
    """Return the model at `path`. The last model is cached by path and hash, since a batch loads it per scan."""
    with translate_model_errors(path), path.open("rb") as file:
        return _read_model(path, hashlib.file_digest(file, "sha256").hexdigest())


@lru_cache(maxsize=1)
def _read_model(path: Path, sha256: str) -> Model:
    metadata = read_model_metadata(path)
    if (metadata["format_version"], metadata["kind"]) == (1, "spinesynth"):
        metadata["architecture"]["depths"] = FORMAT_1_DEPTHS
    generator_type, architecture_type = GENERATOR_TYPES[metadata["kind"]]
    generator = generator_type(architecture_type(**metadata["architecture"]))
    generator.load_state_dict(load_file(path))
    if not all(tensor.sum().isfinite() for tensor in generator.state_dict().values()):
        raise InputError("The model file contains non-finite weights: its training diverged.")
    return Model(generator, metadata["normalisation"], metadata["training"], sha256)
