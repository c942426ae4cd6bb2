"""The JSON metadata of a model file. Reading it needs no torch, so a scan can be prepared while torch is imported."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import Normalisation

FORMAT_VERSION = 2
METADATA_KEY = "spinesynth"
SHIPPED_MODEL = Path(__file__).parent / "weights" / "generator.safetensors"


@contextmanager
def translate_model_errors(path: Path) -> Iterator[None]:
    """Raise `InputError` if `path` is not a file, or if the block fails to parse it."""
    if not path.is_file():
        raise InputError("The model file does not exist.")
    try:
        yield
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise InputError("The model file is damaged, or is not a SpineSynth model.") from None


def read_model_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of `path`, with "normalisation" as a `Normalisation`. Raise `InputError` if it is invalid."""
    with translate_model_errors(path), safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()[METADATA_KEY])
        if metadata["format_version"] > FORMAT_VERSION:
            raise InputError(f"The model file has format {metadata['format_version']}: update SpineSynth to use it.")
        return {**metadata, "normalisation": Normalisation(**metadata["normalisation"])}
