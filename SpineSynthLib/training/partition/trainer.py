"""Training of a body-shape autoencoder, then of the partition network with a shape loss and a supervised loss."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from SpineSynthLib.anatomy.partition.input_grid import SHAPE_ZYX
from SpineSynthLib.anatomy.partition.network import (
    MEAN_HEIGHT_CELLS,
    PartitionNetwork,
    make_convolution_block,
    save_network,
)
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.training.partition.batch_sampler import BatchSampler
from SpineSynthLib.training.partition.examples import Example, ExampleKind

CLEAN_EXAMPLE_COUNT, CORRUPTED_EXAMPLE_COUNT = 10, 22
SOFTNESS_CELLS = 0.3
LATENT_SIZE = 24
Y_INDICES = torch.arange(SHAPE_ZYX[1]).view(-1, 1)


@dataclass(frozen=True)
class PartitionConfig:
    """Training parameters. `supervision=0, shape=1` is the unpaired training of Lessmann et al. (2019).

    Attributes:
        steps: The number of optimiser steps for the partition network.
        supervision: The weight of the cross-entropy against the body masks.
        shape: The weight of the autoencoder's reconstruction loss.
        bfloat16: Whether to use bfloat16 autocast.
        seed: The seed of the initial weights and of the augmentation.
        shape_steps: The number of optimiser steps for the autoencoder.
    """

    steps: int = 2000
    supervision: float = 1.0
    shape: float = 0.3
    bfloat16: bool = False
    seed: int = 0
    shape_steps: int = 400


class ShapeAutoencoder(nn.Module):
    """A convolutional autoencoder of vertebral bodies; its reconstruction error serves as a shape prior."""

    def __init__(self) -> None:
        super().__init__()
        bottleneck_shape = (48, SHAPE_ZYX[0] // 8, SHAPE_ZYX[2] // 8)
        feature_count = bottleneck_shape[0] * bottleneck_shape[1] * bottleneck_shape[2]
        self.layers = nn.Sequential(
            make_convolution_block(SHAPE_ZYX[1], 32, 4, 2),
            make_convolution_block(32, 48, 3, 2),
            make_convolution_block(48, 48, 3, 2),
            nn.Flatten(),
            nn.Linear(feature_count, LATENT_SIZE),
            nn.Linear(LATENT_SIZE, feature_count),
            nn.Unflatten(1, bottleneck_shape),
            nn.Upsample(scale_factor=2),
            make_convolution_block(48, 48),
            nn.Upsample(scale_factor=2),
            make_convolution_block(48, 32),
            nn.ConvTranspose2d(32, SHAPE_ZYX[1], 4, 2, 1),
        )

    def forward(self, bodies: Tensor) -> Tensor:
        """Return the reconstruction logits of the (n, z, y, x) masks `bodies`."""
        return self.layers(bodies.transpose(1, 2)).transpose(1, 2).float() - 3


def compute_body_logits(heights: Tensor) -> Tensor:
    """Return the (n, z, y, x) logits of the soft body mask: scaled distances anterior to the (n, z, x) `heights`."""
    return (heights[:, :, None] - Y_INDICES) / SOFTNESS_CELLS


def compute_shape_loss(model: ShapeAutoencoder, bodies: Tensor) -> Tensor:
    """Return the reconstruction error of `bodies`, normalised by their size so that an empty mask is not optimal."""
    reconstruction = model(bodies).sigmoid()
    squared_errors = (reconstruction - bodies).square().sum((1, 2, 3))
    return (squared_errors / (reconstruction.square() + bodies.square()).sum((1, 2, 3))).mean()


def train_partition(
    examples: Sequence[Example], path: Path, config: PartitionConfig, progress: ProgressCallback = ignore_progress
) -> None:
    """Train the partition network on `examples` and write its weights to `path`."""
    torch.manual_seed(config.seed)
    autoencoder, network = ShapeAutoencoder(), PartitionNetwork()
    body_sampler = BatchSampler([example for example in examples if example.kind == ExampleKind.MR_BODY], config.seed)
    vertebra_sampler = BatchSampler(examples, config.seed)

    def compute_autoencoder_loss() -> Tensor:
        body = body_sampler.sample_batch(2 * CLEAN_EXAMPLE_COUNT, corrupted=False)[:, 0]
        return functional.binary_cross_entropy_with_logits(autoencoder(body), body)

    def compute_partition_loss() -> Tensor:
        body, arch = torch.cat(
            [
                vertebra_sampler.sample_batch(CLEAN_EXAMPLE_COUNT, corrupted=False),
                vertebra_sampler.sample_batch(CORRUPTED_EXAMPLE_COUNT, corrupted=True),
            ]
        ).unbind(1)
        occupancy = body + arch
        heights = network(occupancy)
        logits = compute_body_logits(heights)
        cross_entropy = (occupancy * functional.softplus(logits) - body * logits).sum() / occupancy.sum()
        shape_loss = compute_shape_loss(
            autoencoder, occupancy[:CLEAN_EXAMPLE_COUNT] * logits[:CLEAN_EXAMPLE_COUNT].sigmoid()
        )
        # The other terms do not constrain the surface outside the bone, where it is still displayed.
        regularisation = sum(heights.diff(dim=dim).square().mean() for dim in (1, 2))
        regularisation = regularisation + 0.02 * (heights - MEAN_HEIGHT_CELLS).square().mean()
        return config.supervision * cross_entropy + config.shape * shape_loss + 5e-4 * regularisation

    _optimise_model(
        autoencoder, compute_autoencoder_loss, config.shape_steps, config.bfloat16, scale_progress(progress, 0, 0.1)
    )
    autoencoder.eval().requires_grad_(False)
    _optimise_model(network, compute_partition_loss, config.steps, config.bfloat16, scale_progress(progress, 0.1, 1))
    save_network(network, path, asdict(config))


def _optimise_model(
    model: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, bfloat16: bool, progress: ProgressCallback
) -> None:
    """Minimise `compute_loss` over the parameters of `model` with AdamW and a one-cycle schedule."""
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, foreach=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=step_count, pct_start=0.1)
    for step in range(step_count):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = compute_loss()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
        progress(f"Loss {loss.item():.4f}", (step + 1) / step_count)
