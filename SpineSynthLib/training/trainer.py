"""The training loop of both presets. An interrupted run resumes from its last checkpoint."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from SpineSynthLib import __version__
from SpineSynthLib.errors import InputError
from SpineSynthLib.progress import ProgressCallback, ignore_progress
from SpineSynthLib.synthesis.device import Device, select_device
from SpineSynthLib.synthesis.model_file import Model, save_model
from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.synthesis.thesis_generator import ThesisGenerator
from SpineSynthLib.training.checkpoint import restore_state, save_state
from SpineSynthLib.training.config import RunConfig, SupervisedConfig, ThesisConfig
from SpineSynthLib.training.distributed import ProcessGroup, join_process_group
from SpineSynthLib.training.metrics_logger import MetricsLogger
from SpineSynthLib.training.supervised_preset import SupervisedPreset
from SpineSynthLib.training.thesis_preset import ThesisPreset

logger = logging.getLogger(__name__)

MODEL_FILE, CHECKPOINT_FILE = "generator.safetensors", "checkpoint.safetensors"


class Preset(Protocol):
    """A training method. `state` holds every tensor of a checkpoint; the dataset changes at the steps in `stages`."""

    state: dict[str, Tensor]
    stages: list[int]
    case_counts: dict[str, int]

    def make_dataset(self, stage: int, progress: ProgressCallback) -> Dataset[Any]:
        """Return the dataset, indexed by step, of the stage that starts at step `stage`."""

    def step(self, batch: Any, step: int, random: torch.Generator, /) -> dict[str, Tensor]:  # noqa: ANN401
        """Run one optimisation step and return the losses."""

    def get_generator(self) -> Generator | ThesisGenerator: ...

    def make_example_images(self, batch: Any, /) -> Sequence[Tensor]:  # noqa: ANN401
        """Return an MR patch and its synthetic CT, each (1, 1, z, y, x) from -1 to 1."""


def train_generator(config: SupervisedConfig | ThesisConfig, progress: ProgressCallback = ignore_progress) -> Path:
    """Start or resume the run in `config.output`, and return the path of its model file."""
    device = select_device(config.device)
    with join_process_group(device.name) as process_group:
        torch.manual_seed(config.seed)
        preset = (
            SupervisedPreset(config, device, process_group)
            if isinstance(config, SupervisedConfig)
            else ThesisPreset(config, device, process_group)
        )
        _TrainingRun(config, preset, device, process_group).run_remaining_steps(
            progress if process_group.rank == 0 else ignore_progress
        )
    return config.output / MODEL_FILE


class _TrainingRun:
    def __init__(self, config: RunConfig, preset: Preset, device: Device, process_group: ProcessGroup) -> None:
        self.config, self.preset, self.device, self.process_group = config, preset, device, process_group
        self.counters = torch.zeros(2, dtype=torch.float64)  # completed steps and elapsed seconds
        self.state = {**preset.state, "clock": self.counters}
        if (config.output / CHECKPOINT_FILE).exists():
            restore_state(self.state, config.output / CHECKPOINT_FILE)
        self.start_time = time.monotonic() - float(self.counters[1])
        self.metrics_logger = MetricsLogger(config.output)
        self.loss_history: defaultdict[str, list[Tensor]] = defaultdict(list)

    def run_remaining_steps(self, progress: ProgressCallback) -> None:
        config, first_step = self.config, int(self.counters[0])
        boundaries = sorted({config.steps, *(start for start in self.preset.stages if start < config.steps)})
        for stage, stop in pairwise(boundaries):
            steps = range(max(stage, first_step), stop)
            if not steps:
                continue
            dataset = self.preset.make_dataset(stage, progress)
            logger.info("Training steps %d to %d with case counts %s", steps.start, stop, self.preset.case_counts)
            loader = DataLoader(dataset, batch_size=None, sampler=steps, num_workers=config.workers)
            for step, batch in zip(steps, loader, strict=True):
                random = torch.Generator().manual_seed(
                    (config.seed + step) * self.process_group.world_size + self.process_group.rank
                )
                with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                    losses = self.preset.step(batch, step, random)
                for name, loss in losses.items():
                    self.loss_history[name].append(loss.detach())
                progress("Training", (step + 1 - first_step) / (config.steps - first_step))
                if (step + 1) % config.checkpoint_every == 0 or step + 1 == stop:
                    self.save_checkpoint(step + 1, batch)

    def save_checkpoint(self, steps_done: int, batch: object) -> None:
        if not all(value.isfinite().all() for value in self.state.values()):
            raise InputError(
                f"Training diverged before step {steps_done} with learning_rate={self.config.learning_rate}; reduce it."
            )
        mean_losses = {name: round(torch.stack(values).mean().item(), 4) for name, values in self.loss_history.items()}
        self.loss_history.clear()
        if self.process_group.rank != 0:
            return
        seconds = round(time.monotonic() - self.start_time)
        self.counters[0], self.counters[1] = steps_done, seconds
        record = {
            "spinesynth": __version__,
            "settings": self.config.to_metadata(),
            "cases": self.preset.case_counts,
            "device": f"{self.device.name}, {self.device.precision}",
            "processes": self.process_group.world_size,
            "steps_done": steps_done,
            "seconds": seconds,
            "losses": mean_losses,
        }
        with torch.no_grad():
            save_model(Model(self.preset.get_generator(), training=record), self.config.output / MODEL_FILE)
            save_state(self.state, self.config.output / CHECKPOINT_FILE)
            self.metrics_logger.write_metrics(steps_done, seconds, mean_losses, self.preset.make_example_images(batch))
