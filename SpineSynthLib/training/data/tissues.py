"""The tissue types of training cases, and their typical HU."""

from enum import IntEnum

import numpy as np
import torch
from scipy import ndimage

from SpineSynthLib.imaging.volume import Array, compute_bounding_box
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.tensor_ops import make_smooth_noise


class Tissue(IntEnum):
    """Subdivisions of `Anatomy` that differ in MR signal. SOFT is any mixture of muscle and fat."""

    AIR = 0
    LUNG = 1
    SOFT = 2
    ORGAN = 3
    BOWEL = 4
    VESSEL = 5
    LIGAMENT = 6
    ANNULUS = 7
    NUCLEUS = 8
    FLUID = 9
    CORD = 10
    BODY = 11
    ARCH = 12
    SACRUM = 13
    OTHER_BONE = 14


_CLASS_AND_HU = {
    Tissue.AIR: (Anatomy.GAS, -1000),
    Tissue.LUNG: (Anatomy.GAS, -800),
    Tissue.SOFT: (Anatomy.SOFT, 45),
    Tissue.ORGAN: (Anatomy.SOFT, 50),
    Tissue.BOWEL: (Anatomy.SOFT, 20),
    Tissue.VESSEL: (Anatomy.SOFT, 45),
    Tissue.LIGAMENT: (Anatomy.SOFT, 65),
    Tissue.ANNULUS: (Anatomy.DISC, 85),
    Tissue.NUCLEUS: (Anatomy.DISC, 65),
    Tissue.FLUID: (Anatomy.CANAL, 12),
    Tissue.CORD: (Anatomy.CANAL, 35),
    Tissue.BODY: (Anatomy.BODY, 200),
    Tissue.ARCH: (Anatomy.ARCH, 300),
    Tissue.SACRUM: (Anatomy.SACRUM, 190),
    Tissue.OTHER_BONE: (Anatomy.OTHER_BONE, 240),
}
ANATOMY_BY_TISSUE = np.array([_CLASS_AND_HU[tissue][0] for tissue in Tissue], np.uint8)
TYPICAL_HU = np.array([_CLASS_AND_HU[tissue][1] for tissue in Tissue], np.float32)
FAT_HU = -100
CORTEX_HU = 850


def encode_class_set(*classes: Anatomy) -> np.uint8:
    """Return `classes` as a one-byte bit mask, the encoding of `Case.allowed`."""
    return np.uint8(sum(1 << member for member in classes))


ALL_CLASSES = encode_class_set(*Anatomy)
CLASS_SET_BY_TISSUE = np.array([encode_class_set(member) for member in ANATOMY_BY_TISSUE], np.uint8)


def is_bone(tissue: Array) -> Array:
    return tissue >= Tissue.BODY


def sample_smooth_noise(
    shape: tuple[int, ...], correlation_voxels: float | tuple[float, ...], rng: np.random.Generator
) -> Array:
    """Return smooth noise of a zyx `shape`; see `make_smooth_noise`."""
    patches = make_smooth_noise(
        lambda grid_shape: torch.from_numpy(rng.standard_normal(grid_shape, np.float32))[None],
        shape,
        correlation_voxels,
    )
    return patches[0].numpy()


def compute_cortex_fraction(tissue: Array) -> Array:
    """Return the cortex fraction (0-1) of each 1 mm bone voxel. Arches have a thicker cortex than bodies."""
    bone = is_bone(tissue)
    fraction = np.zeros(tissue.shape, np.float32)
    if bone.any():
        box = compute_bounding_box(bone, 3)
        outside = ndimage.gaussian_filter((~bone[box]).astype(np.float32), 0.9, mode="nearest", truncate=2.5)
        fraction[box] = (outside * np.where(tissue[box] == Tissue.ARCH, 3.0, 1.9)).clip(0, 1) * bone[box]
    return fraction


def compute_dense_bone_fraction[Values: (Array, torch.Tensor)](hu: Values) -> Values:
    """Return the fraction (0-1) of each CT bone voxel that is too dense to give MR signal."""
    return ((hu - 300) / 500).clip(0, 1)


def compute_partial_volume_fraction(tissue: Array, fat: Array) -> Array:
    """Return the admixture fraction (0-1) per voxel: fat in soft tissue, and cortex in bone."""
    return compute_cortex_fraction(tissue) + fat * (tissue == Tissue.SOFT)


def simulate_ct(tissue: Array, fraction: Array) -> Array:
    """Return typical int16 HU for a `tissue` map and its `compute_partial_volume_fraction`."""
    typical_hu = TYPICAL_HU[tissue]
    admixture_hu = np.where(is_bone(tissue), np.float32(CORTEX_HU), np.float32(FAT_HU))
    return (typical_hu + fraction * (admixture_hu - typical_hu)).astype(np.int16)
