"""The generator: a 3D U-Net from MR to HU, log sigma, anatomy classes and vertebra instances.

It operates on cells of 2x2x2 voxels, since narrow full-resolution layers are slow, and its head unfolds each cell. It
has no normalisation layers, so each output depends only on its receptive field and tiles join exactly. Dropout masks
whole channels in the decoder only, so the encoder runs once for all samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.anatomy_classes import LEVEL_CLASS_COUNT, MATERIAL_BY_CLASS, Anatomy
from SpineSynthLib.synthesis.device import copy_to_device
from SpineSynthLib.synthesis.winograd import WinogradConv3d

CELL_VOXELS = 8
COARSE_SPACING_MM = 2
"""The generator is trained at 1 mm and at this spacing, at which it covers a whole scan at an eighth of the cost."""
SIZE_MULTIPLE_ZYX = (16, 16, 8)
MATERIAL_CENTRE_HU = (-950.0, 0.0, 300.0)
MATERIAL_SCALE_HU = (100.0, 100.0, 250.0)
SIGMA_UNIT_HU = 100.0
LOG_SIGMA_RANGE = (-5, 3)
OFFSET_UNIT_MM = 20.0


@dataclass(frozen=True)
class Architecture:
    """The size of a `Generator`. The field names are stored in model files.

    widths: channel counts at strides 2, 4, 8 and 16.
    features: input channel count of the head.
    dropout: probability of masking a channel at each decoder input.
    depths: residual layer counts of the encoder at strides 2, 4, 8 and 16.
    """

    widths: Sequence[int] = (32, 64, 128, 160)
    features: int = 32
    dropout: float = 0.1
    depths: Sequence[int] = (2, 3, 4, 4)

    @property
    def fine_reach(self) -> int:
        """The halo that `encode_fine` needs, in voxels, rounded up to a multiple of 4."""
        return 4 * (self.depths[0] // 2 + 1 + self.depths[1])


class HeadOutputs(NamedTuple):
    """Outputs in float32, each shaped (channels, 8 voxels, cells)."""

    logits: Tensor
    material_hu: Tensor
    log_sigma: Tensor

    def compute_hu(self, probabilities: Tensor) -> Tensor:
        """Return the mean of the materials' HU, weighted by the class `probabilities`, so CT and anatomy agree."""
        membership = copy_to_device(np.eye(3, dtype=np.float32)[:, MATERIAL_BY_CLASS], probabilities)
        return (torch.tensordot(membership, probabilities, 1) * self.material_hu).sum(dim=0)

    def compute_sigma_hu(self) -> Tensor:
        return SIGMA_UNIT_HU * self.log_sigma[0].clamp(*LOG_SIGMA_RANGE).exp()


class CellConv3d(nn.Conv3d):
    """A 4x4x4 convolution of one channel with stride 2, computed as a 2x2x2 convolution of eight channels.

    Convolution libraries have no fast kernel for a single channel.
    """

    def __init__(self, width: int) -> None:
        super().__init__(1, width, 4, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        cells, weight = (_fold_cells(tensor) for tensor in (functional.pad(image, [1] * 6), self.weight))
        return functional.conv3d(cells, weight, self.bias)


def _fold_cells(tensor: Tensor) -> Tensor:
    """Reshape (n, 1, 2z, 2y, 2x) to (n, 8, z, y, x) in the channels-last layout."""
    return torch.stack([tensor[:, 0, z::2, y::2, x::2] for z, y, x in np.ndindex(2, 2, 2)], dim=-1).movedim(-1, 1)


class EncoderStage(nn.Module):
    """A strided convolution followed by `depth` residual convolutions, which are 3x3x1 if `is_sagittal`."""

    def __init__(self, down: nn.Conv3d, depth: int, *, is_sagittal: bool = False) -> None:
        super().__init__()
        self.down = down
        width = down.out_channels
        self.convs = nn.ModuleList(WinogradConv3d(width, width, 1 if is_sagittal else 3) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x).relu_()
        for conv in self.convs:
            x = conv(x, add_input=True, apply_relu=True)
        return x


class DecoderBlock(nn.Module):
    """Projection and nearest-neighbour upsampling of coarse features, added to a skip connection and convolved."""

    def __init__(self, coarse_channels: int, skip_channels: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(coarse_channels, skip_channels)
        self.conv = WinogradConv3d(skip_channels, width)

    def forward(self, coarse: Tensor, skip: Tensor, dropout_mask: Tensor) -> Tensor:
        """Return features at the resolution of `skip`. `dropout_mask` is (batch, channels) and masks `coarse`."""
        projected = self.project(coarse.movedim(1, -1) * dropout_mask[:, None, None, None])
        n, z, y, x, channels = projected.shape
        fine = skip.movedim(1, -1)
        summed = fine.reshape(len(fine), z, 2, y, 2, x, -1, channels) + projected.view(n, z, 1, y, 1, x, 1, channels)
        return self.conv(summed.reshape(n, *fine.shape[1:]).movedim(-1, 1), apply_relu=True)


class Generator(nn.Module):
    """The U-Net. Its attribute names are the weight keys of model files and checkpoints."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        w2, w4, w8, w16 = architecture.widths
        d2, d4, d8, d16 = architecture.depths
        self.down2 = EncoderStage(CellConv3d(w2), d2)
        self.down4 = EncoderStage(nn.Conv3d(w2, w4, 2, 2), d4)
        self.down8 = EncoderStage(nn.Conv3d(w4, w8, 2, 2), d8)
        # The last stage is sagittal: many scans are only a few centimetres wide.
        self.down16 = EncoderStage(nn.Conv3d(w8, w16, (2, 2, 1), (2, 2, 1)), d16, is_sagittal=True)
        self.rise8 = DecoderBlock(w16, w8, w8)
        self.rise4 = DecoderBlock(w8, w4, w4)
        self.rise2 = DecoderBlock(w4, w2, architecture.features)
        self.head = nn.Linear(architecture.features, (len(Anatomy) + len(MATERIAL_CENTRE_HU) + 1) * CELL_VOXELS)
        self.offset_head = nn.Linear(architecture.features, 3)
        self.level_head = nn.Linear(w8, LEVEL_CLASS_COUNT)

    def initialise_weights(self) -> "Generator":
        """Draw the weights that training starts from."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
                nn.init.zeros_(layer.get_parameter("bias"))
        for stage in (self.down2, self.down4, self.down8, self.down16):
            for layer in stage.convs:
                layer.get_parameter("weight").detach().div_(len(stage.convs) ** 0.5)
        for head in (self.head, self.offset_head, self.level_head):
            nn.init.zeros_(head.weight)
        return self

    def move_to_device(self, device: str) -> "Generator":
        """Move the weights to `device` in the channels-last layout, in which convolutions are fastest."""
        return self.to(device).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def sample_dropout_masks(self, count: int, random: torch.Generator) -> list[Tensor]:
        """Return `count` masks per decoder block, coarsest first, sampled on the CPU to be the same on every device."""
        keep_probability = 1 - self.architecture.dropout
        widths = self.architecture.widths[:0:-1]
        masks = copy_to_device(
            (torch.rand(count, sum(widths), generator=random) < keep_probability) / keep_probability, self.head.weight
        )
        return list(masks.split(list(widths), dim=1))

    def encode_fine(self, mr: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features at strides 2 and 4 of normalised `mr`. The square root adds contrast in dark marrow."""
        skip2 = self.down2(3 * mr.sqrt() - 1.5).contiguous(memory_format=torch.channels_last_3d)
        return skip2, self.down4(skip2)

    def encode_coarse(self, skip4: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features at strides 8 and 16."""
        skip8 = self.down8(skip4)
        return skip8, self.down16(skip8)

    def forward(self, mr: Tensor, masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (batch, z, y, x, channels) features per cell, and the context features at stride 8.

        `mr` is (batch, 1, z, y, x), and its size is a multiple of SIZE_MULTIPLE_ZYX.
        """
        skip2, skip4 = self.encode_fine(mr)
        skip8, bottleneck = self.encode_coarse(skip4)
        context = self.rise8(bottleneck, skip8, masks[0])
        return self.rise2(self.rise4(context, skip4, masks[1]), skip2, masks[2]).movedim(1, -1), context

    def predict_offsets_mm(self, features: Tensor) -> Tensor:
        """Return the (..., 3) zyx offset from each cell to the centre of its vertebral body."""
        return OFFSET_UNIT_MM * self.offset_head(features.float())

    def predict_level_logits(self, context: Tensor) -> Tensor:
        """Return (batch, z, y, x, LEVEL_CLASS_COUNT) logits at stride 8."""
        return self.level_head(context.movedim(1, -1).float())

    def predict_heads(self, features: Tensor) -> HeadOutputs:
        """Return the outputs for (cells, channels) `features`. Call it outside autocast: HU need float32."""
        outputs = torch.addmm(self.head.bias[:, None], self.head.weight, features.float().T)
        by_voxel = outputs.view(len(outputs) // CELL_VOXELS, CELL_VOXELS, len(features))
        logits, material, log_sigma = by_voxel.split([len(Anatomy), len(MATERIAL_CENTRE_HU), 1])
        centre, scale = copy_to_device([MATERIAL_CENTRE_HU, MATERIAL_SCALE_HU], outputs)[..., None, None]
        return HeadOutputs(logits, torch.addcmul(centre, material, scale), log_sigma)


def pad_to_fit(array: Array) -> Array:
    """Pad the upper ends of a zyx `array` with its edge values, to a multiple of SIZE_MULTIPLE_ZYX."""
    return np.pad(array, [(0, -size % step) for size, step in zip(array.shape, SIZE_MULTIPLE_ZYX, strict=True)], "edge")


def to_cells(voxels: Tensor) -> Tensor:
    """Reshape (z, y, x) voxels to (8, cells)."""
    z, y, x = (size // 2 for size in voxels.shape)
    return voxels.reshape(z, 2, y, 2, x, 2).permute(1, 3, 5, 0, 2, 4).reshape(CELL_VOXELS, -1)


def to_voxels(cells: Tensor, cells_zyx: Sequence[int]) -> Tensor:
    """Reshape (8, cells) values on a grid of `cells_zyx` to (z, y, x) voxels."""
    z, y, x = cells_zyx
    return cells.reshape(2, 2, 2, z, y, x).permute(3, 0, 4, 1, 5, 2).reshape(2 * z, 2 * y, 2 * x)
