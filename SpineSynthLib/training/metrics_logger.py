"""Logging of a run's losses and example images, to TensorBoard and JSON Lines."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from SpineSynthLib.errors import InputError


class MetricsLogger:
    def __init__(self, output_directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("Training needs the 'train' extra: install SpineSynth again with [train].") from None
        self.output_directory, self.writer_type = output_directory, SummaryWriter

    def write_metrics(self, step: int, seconds: int, losses: Mapping[str, float], images: Sequence[Tensor]) -> None:
        """Log `losses`, and the mid-sagittal slices of `images`, each (1, 1, z, y, x) from -1 to 1."""
        with (self.output_directory / "log.jsonl").open("a") as file:
            print(json.dumps({"steps_done": step, "seconds": seconds, **losses}), file=file)
        with self.writer_type(self.output_directory / "tensorboard", filename_suffix=f".{step}") as writer:
            for name, loss in losses.items():
                writer.add_scalar(f"loss/{name}", loss, step)
            slices = torch.cat([image[0, ..., image.shape[-1] // 2].flip(1) for image in images], dim=2)
            writer.add_image("MR and synthetic CT", (slices + 1) / 2, step)
