"""Trains the bone network on labelled CT."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.synthesis.bone_network import HU_SCALE, BoneNetwork, save_bone_network
from SpineSynthLib.training.bone.examples import BoneExample, LabelledCt, prepare_labelled_ct, sample_example
from SpineSynthLib.training.data.sources import Source

BATCH_SIZE = 8
LEARNING_RATE = 6e-3
MAX_VOXEL_MM3 = 8
BACKGROUND_HU = 40
INTERVAL_COVERAGE = 0.9
INTERVAL_HALF_WIDTH_SIGMAS = float(np.log(10) / np.sqrt(2))
"""Half the width of a Laplace distribution's 90% interval, in standard deviations."""


@dataclass(frozen=True)
class BoneTrainingConfig:
    steps: int
    example_count: int
    seed: int = 0


def load_labelled_cts(sources: Sequence[Source], seed: int) -> list[LabelledCt]:
    """Prepare the CTs that have whole-vertebra labels and voxels of at most `MAX_VOXEL_MM3`."""
    rng, subjects = np.random.default_rng(seed), []
    for source in sources:
        if source.modality == "CT" and source.label_kind == "whole" and source.image and source.labels:
            scan = read_volume(source.image)
            if scan.grid.voxel_mm3 <= MAX_VOXEL_MM3:
                subjects.append(prepare_labelled_ct(scan, read_volume(source.labels), rng))
    if not subjects:
        raise InputError(f"The data has no training CT with 'whole' labels and voxels of at most {MAX_VOXEL_MM3} mm3.")
    return subjects


def train_bone_network(
    subjects: Sequence[LabelledCt], path: Path, config: BoneTrainingConfig, progress: ProgressCallback = ignore_progress
) -> None:
    """Sample `config.example_count` examples, train on them and write the weights to `path`."""
    rng = np.random.default_rng(config.seed)
    examples: list[BoneExample] = []
    weights = np.array([subject.weight for subject in subjects])
    for index in rng.choice(len(subjects), config.example_count, p=weights / weights.sum()):
        progress("Sampling examples", 0.4 * len(examples) / config.example_count)
        examples.append(sample_example(subjects[index], rng))
    network = fit_bone_network(examples, config, scale_progress(progress, 0.4, 1))
    save_bone_network(network, path, {**asdict(config), "subject_count": len(subjects)})


def fit_bone_network(
    examples: Sequence[BoneExample], config: BoneTrainingConfig, progress: ProgressCallback
) -> BoneNetwork:
    torch.manual_seed(config.seed)
    network, rng = BoneNetwork(), np.random.default_rng(config.seed)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=config.steps, pct_start=0.1)
    for step in range(config.steps):
        loss = compute_loss(network, [examples[index] for index in rng.integers(len(examples), size=BATCH_SIZE)])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        progress(f"Loss {loss.item():.4f}", (step + 1) / config.steps)
    return network


def compute_loss(network: BoneNetwork, batch: Sequence[BoneExample]) -> Tensor:
    """Return a Huber loss on the young HU plus a quantile loss that fits sigma to the error against the measured HU.

    Sigma thus includes the difference between typical young bone and a patient's real density.
    """
    encoded = network.encode_context(torch.from_numpy(np.stack([example.context for example in batch])))
    outputs = [
        torch.stack(network(context, torch.from_numpy(example.indices_zyx), torch.from_numpy(example.voxels)))
        for context, example in zip(encoded, batch, strict=True)
    ]
    hu, sigma = torch.cat(outputs, dim=1)
    targets = [(example.occupancy, example.measured_hu, example.young_hu) for example in batch]
    occupancy, measured_hu, young_hu = torch.from_numpy(np.concatenate(targets, axis=1))
    hu_loss = (occupancy.sqrt() * functional.smooth_l1_loss(hu, young_hu, reduction="none", beta=HU_SCALE)).mean()
    error = (BACKGROUND_HU + occupancy * (hu.detach() - BACKGROUND_HU) - measured_hu).abs()
    excess = error - INTERVAL_HALF_WIDTH_SIGMAS * sigma
    sigma_loss = torch.maximum(INTERVAL_COVERAGE * excess, (INTERVAL_COVERAGE - 1) * excess).mean()
    return (hu_loss + 0.3 * sigma_loss) / HU_SCALE
