"""The generators of the `spinesynth` preset as CycleGAN translators, from an image to an image and its log sigma."""

import torch
from torch import Tensor, nn

from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.network import CELL_VOXELS, Architecture, Generator, to_voxels
from SpineSynthLib.synthesis.thesis_generator import UNIT_HU
from SpineSynthLib.training.tensor_ops import blur_patches

SMALL_ARCHITECTURE = Architecture(widths=(16, 32, 32, 32), features=16, depths=(1, 2, 2, 2))
SOFT_TISSUE_WINDOW_HU = 200
"""The CycleGAN operates on tanh(HU / this), which emphasises soft tissue; the bone network renders bone."""
MIN_INTENSITY = 1e-3  # the generator takes a square root, whose derivative at 0 is infinite


def _compute_features(generator: Generator, device: Device, random: torch.Generator, image: Tensor) -> Tensor:
    normalised = ((image + 1) / 2).clamp(min=MIN_INTENSITY)
    with device.autocast():
        return generator(normalised, generator.sample_dropout_masks(len(image), random))[0]


def _unfold_cells(cells: Tensor, features: Tensor) -> Tensor:
    """Reshape (8, cells) to (batch, 1, z, y, x) and blur as inference does, to hide cells from the discriminators."""
    count, z, y, x, _ = features.shape
    return blur_patches(to_voxels(cells, (count * z, y, x)).view(count, 2 * z, 2 * y, 2 * x), 0.25)[:, None]


def translate_to_ct(generator: Generator, device: Device, random: torch.Generator, mr: Tensor) -> tuple[Tensor, Tensor]:
    """Return windowed CT and its log sigma. Only the HU outputs get gradients; labels train anatomy and sigma."""
    features = _compute_features(generator, device, random, mr)
    heads = generator.predict_heads(features.flatten(0, 3))
    hu = _unfold_cells(heads.compute_hu(heads.logits.detach().softmax(dim=0)), features)
    sigma_hu = _unfold_cells(heads.compute_sigma_hu().detach(), features)
    return (hu / SOFT_TISSUE_WINDOW_HU).tanh(), (sigma_hu / SOFT_TISSUE_WINDOW_HU).log()


def apply_soft_tissue_window(ct: Tensor) -> Tensor:
    """Apply the blur and the window of `translate_to_ct` to real `ct`, in units of UNIT_HU."""
    return (blur_patches(ct[:, 0], 0.25)[:, None] * UNIT_HU / SOFT_TISSUE_WINDOW_HU).tanh()


class MrGenerator(nn.Module):
    """The CT-to-MR generator: a small U-Net that is used only in training."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.trunk = Generator(SMALL_ARCHITECTURE).initialise_weights().move_to_device(device.name)
        self.head = nn.Linear(SMALL_ARCHITECTURE.features, 2 * CELL_VOXELS).to(device.name)

    def forward(self, random: torch.Generator, ct: Tensor) -> tuple[Tensor, Tensor]:
        features = _compute_features(self.trunk, self.device, random, ct)
        image, log_sigma = self.head(features.flatten(0, 3).float()).T.split(CELL_VOXELS)
        return _unfold_cells(image, features).tanh(), _unfold_cells(log_sigma, features)
