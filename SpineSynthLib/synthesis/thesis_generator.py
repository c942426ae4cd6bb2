"""The thesis's generator: a full-resolution U-Net with instance norm, from an image to an image and its log sigma."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.progress import ProgressCallback, ignore_progress
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.outputs import SynthesisOutput
from SpineSynthLib.synthesis.tiling import make_tiles

SIZE_MULTIPLE = 16
UNIT_HU = 1000.0
"""CycleGAN images range from -1 to 1, which is -UNIT_HU to UNIT_HU for CT and 0 to 1 for normalised MR."""
SIGMA_PER_OUTPUT = 2**-0.5
"""The aleatoric cycle loss is minimal at sigma = 2b, for a Laplace scale b whose standard deviation is b * sqrt(2)."""
TILE_VOXELS, OVERLAP_VOXELS = 128, 16


@dataclass(frozen=True)
class ThesisArchitecture:
    """`width` doubles at each of four levels. Without `uncertainty` there is no dropout and sigma is not trained."""

    width: int = 35
    dropout: float = 0.2
    uncertainty: bool = True


class ThesisGenerator(nn.Module):
    """The thesis's U-Net. Training adds spectral norm to its convolutions; model files store normalised weights."""

    def __init__(self, architecture: ThesisArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        widths = [architecture.width * 2**level for level in range(4)]

        def make_layer(in_channels: int, out_channels: int, activation: nn.Module, stride: int = 1) -> nn.Sequential:
            return nn.Sequential(
                nn.Conv3d(in_channels, out_channels, 3, stride, 1), nn.InstanceNorm3d(out_channels), activation
            )

        relu, leaky = nn.ReLU(inplace=True), nn.LeakyReLU(0.2, inplace=True)
        self.downs = nn.ModuleList(
            nn.Sequential(make_layer(a, b, relu), make_layer(b, b, relu, 2)) for a, b in pairwise([1, *widths])
        )
        decoder_widths = list(pairwise([*widths[::-1], widths[0]]))
        self.enlarges = nn.ModuleList(make_layer(a, b, leaky) for a, b in decoder_widths)
        # Each block but the last concatenates a skip connection, which restores its input width.
        self.ups = nn.ModuleList(
            nn.Sequential(make_layer(a, b, leaky), make_layer(b, b, leaky)) for a, b in decoder_widths
        )
        self.head = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the translation of (batch, 1, z, y, x) `x` and its log sigma. Channel dropout is always active."""
        keep_probability = 1 - self.architecture.dropout if self.architecture.uncertainty else 1.0

        def apply_dropout(features: Tensor) -> Tensor:
            mask = torch.rand(*features.shape[:2], 1, 1, 1, generator=random) < keep_probability
            return features * (mask.to(features) / keep_probability)

        skips = []
        for down in self.downs:
            x = apply_dropout(down(x))
            skips.append(x)
        skips.pop()
        for upsample_layer, up in zip(self.enlarges, self.ups, strict=True):
            x = upsample_layer(functional.interpolate(x, scale_factor=2))
            x = apply_dropout(up(torch.cat([x, skips.pop()], dim=1))) if skips else up(x)
        image, log_sigma = self.head(x).float().split(1, dim=1)
        return image.tanh(), log_sigma


@torch.inference_mode()
def synthesize_with_thesis_generator(
    generator: ThesisGenerator,
    mr: Volume,
    *,
    samples: int,
    seed: int,
    device: Device,
    progress: ProgressCallback = ignore_progress,
) -> SynthesisOutput:
    """Return the moments of `samples` samples. Overlapping tiles are blended, since instance norm differs per tile."""
    generator.to(device.name)
    shape = mr.array.shape
    padding = [side for size in shape[::-1] for side in (0, -size % SIZE_MULTIPLE)]
    image = functional.pad(torch.from_numpy(mr.array)[None], padding, "replicate")[0].clamp(0, 1) * 2 - 1
    sums = torch.zeros(4, *image.shape)  # of the weight, the CT, its square and the variance
    tiles = make_tiles(image.shape, min(TILE_VOXELS, device.tile_voxels), OVERLAP_VOXELS, SIZE_MULTIPLE)
    for index, tile in enumerate(tiles):
        tile_image = image[tile.padded][None, None].to(device.name)
        z, y, x = (
            torch.arange(1, size + 1).minimum(torch.arange(size, 0, -1)).clamp(max=2 * OVERLAP_VOXELS)
            for size in tile_image.shape[2:]
        )
        weight = z[:, None, None] * y[:, None] * x
        random = torch.Generator().manual_seed(seed)
        for sample_index in range(samples):
            progress("Synthesizing", (index + sample_index / samples) / len(tiles))
            with device.autocast():
                ct, log_sigma = (output[0, 0].cpu() for output in generator(tile_image, random))
            sums[(slice(None), *tile.padded)] += weight * torch.stack(
                [torch.ones_like(ct), ct, ct**2, (2 * log_sigma).exp()]
            )
    mean, mean_square, variance = (sums[1:] / sums[0])[:, : shape[0], : shape[1], : shape[2]]
    aleatoric = SIGMA_PER_OUTPUT * variance.sqrt() if generator.architecture.uncertainty else torch.zeros_like(variance)
    volumes = (mean, (mean_square - mean**2).clamp(min=0).sqrt(), aleatoric)
    ct_hu, epistemic_hu, aleatoric_hu = (mr.with_array((UNIT_HU * volume).numpy()) for volume in volumes)
    return SynthesisOutput(ct_hu, epistemic_hu, aleatoric_hu)
