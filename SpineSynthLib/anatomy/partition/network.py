"""The CNN that predicts the thin-plate spline between a vertebra's body and its posterior elements."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from SpineSynthLib.anatomy.partition.input_grid import SHAPE_ZYX
from SpineSynthLib.anatomy.partition.thin_plate_spline import compute_spline_matrix
from SpineSynthLib.atomic_write import write_atomically
from SpineSynthLib.imaging.volume import Array

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights" / "partition.safetensors"
CONTROL_SHAPE_ZX = (SHAPE_ZYX[0] // 2, SHAPE_ZYX[2] // 2)
MEAN_HEIGHT_CELLS = 19.0
HEIGHT_RANGE_CELLS = 4.0


def make_convolution_block(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a 2D convolution followed by batch normalisation and ReLU."""
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


class PartitionNetwork(nn.Module):
    """A 2D U-Net on the coronal (z, x) plane, with the y axis as channels.

    It predicts the y position of each of the 12 x 16 control points. The attribute names are weight keys.
    """

    spline: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(make_convolution_block(SHAPE_ZYX[1], 64, 4, 2), make_convolution_block(64, 64))
        self.middle = nn.Sequential(make_convolution_block(64, 96, 3, 2), make_convolution_block(96, 96))
        self.coarse = nn.Sequential(
            make_convolution_block(96, 128, 3, 2), make_convolution_block(128, 128), make_convolution_block(128, 96)
        )
        self.middle_up = nn.Sequential(make_convolution_block(96, 96), make_convolution_block(96, 64))
        self.fine_up = nn.Sequential(make_convolution_block(64, 64), make_convolution_block(64, 64))
        self.head = nn.Conv2d(64, 1, 1)
        cells = np.argwhere(np.ones(SHAPE_ZYX[::2])) / SHAPE_ZYX[2]
        control_points = (2 * np.argwhere(np.ones(CONTROL_SHAPE_ZX)) + 0.5) / SHAPE_ZYX[2]
        self.register_buffer(
            "spline", torch.from_numpy(compute_spline_matrix(control_points, cells)).float(), persistent=False
        )

    def forward(self, occupancy: Tensor) -> Tensor:
        """Map (n, z, y, x) `occupancy` to the (n, z, x) y indices of the surfaces, in cells."""
        fine = self.fine(occupancy.transpose(1, 2).contiguous(memory_format=torch.channels_last))
        middle = self.middle(fine)
        middle = self.middle_up(middle + functional.interpolate(self.coarse(middle), scale_factor=2))
        fine = self.fine_up(fine + functional.interpolate(middle, scale_factor=2))
        with torch.autocast("cpu", enabled=False):
            heights = MEAN_HEIGHT_CELLS + HEIGHT_RANGE_CELLS * self.head(fine.float()).flatten(1)
            return (heights @ self.spline.T).view(-1, *SHAPE_ZYX[::2])


def save_network(network: PartitionNetwork, path: Path, training: dict[str, Any]) -> None:
    """Write the weights of `network` to `path` atomically, in float16, with `training` as JSON metadata."""
    weights = {
        name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in network.state_dict().items()
    }
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    with write_atomically(path) as temporary_path:
        save_file(weights, temporary_path, {"training": json.dumps(training)})


@cache
def load_network(path: Path) -> PartitionNetwork:
    """Return the network with the weights at `path`, in evaluation mode. Cached by `path`."""
    network = PartitionNetwork()
    network.load_state_dict(load_file(path))
    return network.eval()


def predict_heights(occupancy: Array, weights: Path | None) -> Array:
    """Return the (n, z, x) surface heights for (n, z, y, x) `occupancy`, averaged with the left-right flipped input."""
    network, batch = load_network(weights or SHIPPED_WEIGHTS), torch.from_numpy(occupancy)
    with torch.inference_mode():
        heights, flipped_heights = network(torch.cat([batch, batch.flip(-1)])).chunk(2)
        return ((heights + flipped_heights.flip(-1)) / 2).numpy()
