"""The network that predicts HU and their standard deviation in and next to labelled bone."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from SpineSynthLib.synthesis.bone_features import CELL_CORNERS, CELL_VOXELS, CONTEXT_CHANNELS, VOXEL_FEATURES

SHIPPED_BONE_WEIGHTS = Path(__file__).parent / "weights" / "bone.safetensors"
CELL_BITS = CELL_VOXELS.bit_length() - 1
CONTEXT_WIDTH = 16
HIDDEN_WIDTH = 32
HU_SCALE = 300.0
MIN_BONE_HU = 170.0
SIGMA_SCALE_HU = 100.0


class BoneNetwork(nn.Module):
    """Unpadded convolutions at 4 mm cells, interpolated into a multilayer perceptron that runs on single voxels.

    The perceptron is the same at every voxel and its inputs are smooth, so it cannot produce a checkerboard.
    """

    corner_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv3d(CONTEXT_CHANNELS, CONTEXT_WIDTH, 3),
            nn.ReLU(inplace=True),
            nn.Conv3d(CONTEXT_WIDTH, CONTEXT_WIDTH, 3, dilation=2),
            nn.ReLU(inplace=True),
            nn.Conv3d(CONTEXT_WIDTH, CONTEXT_WIDTH, 3),
        )
        self.perceptron = nn.Sequential(
            nn.Linear(CONTEXT_WIDTH + VOXEL_FEATURES, HIDDEN_WIDTH),
            nn.SiLU(inplace=True),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.SiLU(inplace=True),
            nn.Linear(HIDDEN_WIDTH, 2),
        )
        fractions = (np.array(list(np.ndindex(*[CELL_VOXELS] * 3)))[:, None] + 0.5) / CELL_VOXELS
        weights = np.where(CELL_CORNERS, fractions, 1 - fractions).prod(axis=-1)
        self.register_buffer("corner_weights", torch.from_numpy(weights).float(), persistent=False)

    def encode_context(self, context: Tensor) -> Tensor:
        """Map (blocks, channels, z, y, x) to (blocks, z, y, x, channels), which keeps one cell of the margin."""
        return self.encoder(context.contiguous(memory_format=torch.channels_last_3d)).movedim(1, -1).contiguous()

    def forward(self, encoded: Tensor, indices_zyx: Tensor, voxels: Tensor) -> tuple[Tensor, Tensor]:
        """Return bone HU and sigma for n voxels of one block, given its (z, y, x, channels) `encoded` context."""
        shifted = indices_zyx.T + CELL_VOXELS // 2
        (cell_z, cell_y, cell_x), (z, y, x) = shifted >> CELL_BITS, shifted & (CELL_VOXELS - 1)
        _, rows, columns, _ = encoded.shape
        cell = (cell_z * rows + cell_y) * columns + cell_x
        phase = (z * CELL_VOXELS + y) * CELL_VOXELS + x
        corners = cell[:, None] + torch.from_numpy(CELL_CORNERS @ (rows * columns, columns, 1))
        # Trilinear interpolation; `grid_sample` is several times slower on the CPU.
        context = functional.embedding_bag(
            corners, encoded.flatten(0, 2), mode="sum", per_sample_weights=self.corner_weights.index_select(0, phase)
        )
        hu, sigma = self.perceptron(torch.cat([context, voxels], dim=1)).unbind(1)
        return MIN_BONE_HU + HU_SCALE * functional.softplus(hu + 0.4, beta=8), SIGMA_SCALE_HU * functional.softplus(
            sigma
        )


def save_bone_network(network: BoneNetwork, path: Path, training: dict[str, Any]) -> None:
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    save_file(weights, path, {"training": json.dumps(training)})


@cache
def load_bone_network(path: Path = SHIPPED_BONE_WEIGHTS) -> BoneNetwork:
    network = BoneNetwork()
    network.load_state_dict(load_file(path))
    return network.eval()


def describe_bone_network() -> dict[str, str]:
    """Return the report's entry for the shipped weights."""
    return {
        "sha256": hashlib.sha256(SHIPPED_BONE_WEIGHTS.read_bytes()).hexdigest(),
        "note": "Cortex and bone density are typical of young bone; they are not the patient's.",
    }
