"""Unpaired patches of real MR and real CT, with the thesis's augmentations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.thesis_generator import UNIT_HU
from SpineSynthLib.training.augmentation.spatial import Shape, interpolate_knots, make_knots, sample_images

NOISE_SD = 0.01
ROTATION_SD_DEG = 7
ELASTIC_SD_MM = 1.5
CONTRAST_PROBABILITY = 0.2
MIN_BONE_HU, MAX_GAS_HU = 200, -400
ANCHOR_STRIDE, MAX_LATERAL_MM = 4, 30
GAS_WINDOW_MM, GAS_FRACTION_TOLERANCE = (48, 64, 32), 0.02
MIN_ANCHOR_COUNT = 10


@dataclass(frozen=True, eq=False)
class UnpairedScan:
    """A zyx image at 1 mm and the (n, 3) indices of candidate patch centres; None samples centres uniformly."""

    image: Array
    anchors: Array | None = None


@dataclass(frozen=True, eq=False)
class BoneCentredCt:
    """A CT whose patches are centred on bone near the midline and away from gas.

    The MR patches are centred on the spine and mostly lumbar, so lung would identify real CT to the discriminator.
    """

    image: Array

    @cached_property
    def anchors(self) -> Array | None:
        coarse = self.image[::ANCHOR_STRIDE, ::ANCHOR_STRIDE, ::ANCHOR_STRIDE]
        bone = np.argwhere(coarse > MIN_BONE_HU)
        if len(bone) <= MIN_ANCHOR_COUNT:
            return None
        midline_x = np.percentile(bone[:, 2], 50, method="lower")
        bone = bone[ANCHOR_STRIDE * np.abs(bone[:, 2] - midline_x) < MAX_LATERAL_MM]
        window = np.floor_divide(GAS_WINDOW_MM, ANCHOR_STRIDE)
        gas_fraction = ndimage.uniform_filter((coarse < MAX_GAS_HU).astype(np.float32), window)[*bone.T]
        return np.asarray(ANCHOR_STRIDE * bone[gas_fraction <= gas_fraction.min() + GAS_FRACTION_TOLERANCE])


def stretch_contrast(image: Array, rng: np.random.Generator) -> Array:
    """Map a random low and a random high percentile of `image` to 0 and 1."""
    low, high = np.percentile(image, (rng.uniform(0, 5), rng.uniform(95, 100)))
    return ((image - low) / max(high - low, 1e-3)).clip(0, 1).astype(np.float32)


def equalise_histogram(image: Array) -> Array:
    """Map each value of `image` to its quantile."""
    quantiles = np.linspace(0, 1, 65)
    return np.interp(image, np.quantile(image, quantiles), quantiles).astype(np.float32)


def sample_patch(scan: UnpairedScan | BoneCentredCt, shape: Shape, rng: np.random.Generator) -> Array:
    """Return a randomly rotated and elastically deformed patch of `scan`."""
    size = np.array(scan.image.shape)
    half_extent = np.minimum(np.array(shape) / 2, (size - 1) / 2)
    centre = rng.uniform(0, size) if scan.anchors is None else rng.choice(scan.anchors)
    knots = make_knots(shape, 24) @ Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEG, 3), degrees=True).as_matrix()
    knots += centre.clip(half_extent, size - 1 - half_extent) + rng.normal(0, ELASTIC_SD_MM, knots.shape)
    positions = interpolate_knots(torch.from_numpy(knots)[None], shape)
    return sample_images([torch.from_numpy(scan.image)], positions)[0].numpy()


class UnpairedDataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Per step: MR and CT patches, each (patches, 1, z, y, x) from -1 to 1.

    Contrast stretching and histogram equalisation apply only to MR, so that CT stays calibrated in HU.
    """

    def __init__(
        self,
        mr: Sequence[UnpairedScan],
        ct: Sequence[UnpairedScan | BoneCentredCt],
        shape: Shape,
        patch_count: int,
        seed: Sequence[int],
    ) -> None:
        if not (mr and ct):
            raise InputError("The CycleGAN needs both MR and CT scans: add the missing kind, or set cycle_steps = 0.")
        self.mr, self.ct, self.shape, self.patch_count, self.seed = mr, ct, shape, patch_count, seed

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng([*self.seed, step])
        mr, ct = [], []
        for _ in range(self.patch_count):
            patch = sample_patch(self.mr[int(rng.integers(len(self.mr)))], self.shape, rng).clip(0, 1)
            random_value = rng.random()
            if random_value < 2 * CONTRAST_PROBABILITY:
                patch = (
                    stretch_contrast(patch, rng) if random_value < CONTRAST_PROBABILITY else equalise_histogram(patch)
                )
            mr.append(2 * patch - 1)
            ct.append(sample_patch(self.ct[int(rng.integers(len(self.ct)))], self.shape, rng) / np.float32(UNIT_HU))
        images = np.array([mr, ct])
        images += NOISE_SD * rng.standard_normal(images.shape, np.float32)
        noisy_mr, noisy_ct = torch.from_numpy(images).clamp(-1, 1)[:, :, None]
        return noisy_mr, noisy_ct
