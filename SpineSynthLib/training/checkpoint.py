"""Checkpoints: the whole state of a training run in one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from SpineSynthLib.atomic_write import write_atomically
from SpineSynthLib.errors import InputError


def save_state(state: Mapping[str, Tensor], path: Path) -> None:
    """Write `state` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        save_file({name: value.cpu().contiguous() for name, value in state.items()}, temporary_path)


def restore_state(state: Mapping[str, Tensor], path: Path) -> None:
    """Copy the checkpoint at `path` into the tensors of `state`."""
    saved = load_file(path)
    if {name: value.shape for name, value in saved.items()} != {name: value.shape for name, value in state.items()}:
        raise InputError("The checkpoint in 'output' has another architecture; set 'output' to a new directory.")
    for name, value in saved.items():
        state[name].copy_(value)
