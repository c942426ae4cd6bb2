"""Cases for simulated MR from masks without a scan. Arrays are zyx at 1 mm, unless they are named coarse."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.label_morphology import infer_spine_tissues, mask_anterior, mask_posterior
from SpineSynthLib.training.data.tissues import (
    CLASS_SET_BY_TISSUE,
    Tissue,
    compute_partial_volume_fraction,
    sample_smooth_noise,
    simulate_ct,
)

COARSE_MM = 3
COARSE = np.s_[::COARSE_MM, ::COARSE_MM, ::COARSE_MM]
STREAKINESS = 0.5
"""Paraspinal muscle has streaks of fat."""
TRUNK_STREAKINESS_RANGE = (0.03, 0.5)
"""Pelvic muscle ranges from uniform to marbled. If it were always one of these, the other would mean bone."""
SPINE_FAT_RANGE_MM, TRUNK_FAT_RANGE_MM = (5, 22), (4, 48)
"""The thickness of the subcutaneous fat."""
CORTEX_SIGMA_MM, CORTEX_GAIN_RANGE = 1.5, (2.5, 7)
"""The cortex of ribs and pelvis is 1 to 2.5 mm thick. Its dark line is what separates fatty marrow from fat."""
JOINT_SPACE_MM = 3
# TotalSegmentator v2 `total` numbers.
ORGAN_TISSUES = {
    Tissue.ORGAN: [1, 2, 3, 5, 7, 8, 9, 17, 21, 22, 23, 24, 90],
    Tissue.BOWEL: [4, 6, 15, 18, 19, 20],
    Tissue.LUNG: [10, 11, 12, 13, 14, 16],
    Tissue.VESSEL: range(51, 69),
    Tissue.OTHER_BONE: [*range(69, 79), *range(91, 117)],
}
ORGAN_MUSCLES, FEMORA = range(80, 90), (75, 76)
ORGAN_LEVELS = {25: SACRUM, 26: SACRUM, **{number: 51 - number for number in range(27, 51)}}


def make_spine_mask_case(labels: Array, rng: np.random.Generator) -> Case:
    """Return a case with label-derived HU from VerSe `labels`, surrounded by random muscle, fat and skin."""
    tissue = infer_spine_tissues(labels, rng)
    muscle = _generate_paraspinal_muscle(tissue, rng)
    is_labelled = labels[COARSE] > 0
    outside_mm = _compute_outside_distance_mm(dilate_mask(~mask_posterior(is_labelled), 8), is_labelled, labels.shape)
    skin_mm = rng.uniform(*SPINE_FAT_RANGE_MM)
    tissue[(outside_mm > skin_mm) & (tissue == Tissue.SOFT)] = Tissue.AIR
    fat = generate_fat_fraction(_upsample(muscle, labels.shape), rng)
    fat = np.where(outside_mm > 2, outside_mm < skin_mm - 1.5, fat)
    return make_synthetic_case(tissue, compute_partial_volume_fraction(tissue, fat), labels)


def make_trunk_mask_case(organs: Array, rng: np.random.Generator) -> Case:
    """Return a case like `make_spine_mask_case` from the TotalSegmentator labels `organs`, with ribs and pelvis.

    There are few such masks, so the fat, the marbling and the cortex vary within one case.
    """
    labels, shape = convert_organ_labels(organs), organs.shape
    lookup = np.full(256, Tissue.SOFT, np.uint8)
    for tissue_type, organ_labels in ORGAN_TISSUES.items():
        lookup[list(organ_labels)] = tissue_type
    tissue = infer_spine_tissues(labels, rng)
    tissue = np.where(tissue == Tissue.SOFT, lookup[organs], tissue)
    is_other_bone, is_femur = tissue == Tissue.OTHER_BONE, np.isin(organs, FEMORA)
    is_joint = dilate_mask(is_other_bone & ~is_femur, JOINT_SPACE_MM)
    is_joint &= dilate_mask((labels > 0) | is_femur, JOINT_SPACE_MM)
    tissue[is_joint & (tissue == Tissue.SOFT)] = Tissue.LIGAMENT

    def sample_field(value_range: tuple[float, float], correlation_mm: float) -> Array:
        low, high = value_range
        return low + (high - low) * (0.5 + 0.4 * sample_smooth_noise(shape, correlation_mm, rng)).clip(0, 1)

    is_labelled = organs[COARSE] > 0
    is_between = ~mask_posterior(is_labelled) & ~mask_anterior(is_labelled)
    outside_mm = _compute_outside_distance_mm(dilate_mask(is_between, 4), is_labelled, shape)
    skin_mm = sample_field(TRUNK_FAT_RANGE_MM, 170)
    tissue[(outside_mm > skin_mm) & (tissue == Tissue.SOFT)] = Tissue.AIR

    muscle = _generate_paraspinal_muscle(tissue, rng) | np.isin(organs[COARSE], ORGAN_MUSCLES)
    coarse_shape = muscle.shape
    muscle |= sample_smooth_noise(coarse_shape, (14, 7, 7), rng) + 0.2 * sample_smooth_noise(coarse_shape, 2, rng) > 0.3
    fat = generate_fat_fraction(_upsample(muscle, shape), rng, sample_field(TRUNK_STREAKINESS_RANGE, 70))
    septa = (1 - np.abs(sample_smooth_noise(shape, 16, rng)) / 0.1).clip(0) * sample_field((-0.6, 0.7), 60).clip(0)
    fat = np.where(outside_mm > 2, (outside_mm < skin_mm - 1.5) * (1 - septa), fat)
    fat *= 1 - (8 * (sample_smooth_noise(shape, 70, rng) - 1.1)).clip(0, 1)  # Large uniform masses, such as tumours.

    non_bone = ndimage.gaussian_filter((~is_other_bone).astype(np.float32), CORTEX_SIGMA_MM, mode="nearest")
    cortex = (non_bone * sample_field(CORTEX_GAIN_RANGE, 40)).clip(max=1)
    fraction = np.where(is_other_bone, cortex, compute_partial_volume_fraction(tissue, fat))
    return make_synthetic_case(tissue, fraction, labels)


def convert_organ_labels(organs: Array) -> Array:
    """Return the VerSe numbers of the vertebrae in a TotalSegmentator label map."""
    lookup = np.zeros(256, np.uint8)
    lookup[list(ORGAN_LEVELS)] = list(ORGAN_LEVELS.values())
    return lookup[organs]


def generate_fat_fraction(muscle: Array, rng: np.random.Generator, streakiness: Array | float = STREAKINESS) -> Array:
    """Return a random fat fraction (0-1): streaks within `muscle` (0-1), and mostly fat outside it."""
    streaks = sample_smooth_noise(muscle.shape, (22, 4, 3), rng) + 0.7 * sample_smooth_noise(muscle.shape, 14, rng)
    return (streakiness * streaks + 1.0 - rng.uniform(1.0, 1.5) * muscle).clip(0, 1).astype(np.float32)


def make_synthetic_case(tissue: Array, fraction: Array, vertebrae: Array) -> Case:
    """Return a fully labelled case whose HU are derived from `tissue` and its partial volume `fraction`."""
    fraction = fraction.astype(np.float32)
    return Case(fraction, tissue, CLASS_SET_BY_TISSUE[tissue], simulate_ct(tissue, fraction), vertebrae)


def _generate_paraspinal_muscle(tissue: Array, rng: np.random.Generator) -> Array:
    """Return a random coarse mask of muscle around the arches."""
    muscle = dilate_mask(tissue[COARSE] == Tissue.ARCH, 4)
    leanness = 1.2 * sample_smooth_noise(muscle.shape, 25, rng) + 1
    return muscle & (sample_smooth_noise(muscle.shape, 5, rng) + leanness > 0)


def _compute_outside_distance_mm(coarse_trunk: Array, coarse_labelled: Array, shape: tuple[int, ...]) -> Array:
    """Return, in `shape`, the distance to the smoothed mask `coarse_trunk` or to the mask `coarse_labelled`."""
    is_inside = (ndimage.gaussian_filter(coarse_trunk.astype(np.float32), 3) > 0.8) | coarse_labelled
    return _upsample(ndimage.distance_transform_edt(~is_inside, COARSE_MM), shape)


def _upsample(coarse: Array, shape: tuple[int, ...]) -> Array:
    """Upsample `coarse` by COARSE_MM per axis, smooth it, and crop it to `shape`."""
    fine = coarse.astype(np.float32).repeat(COARSE_MM, 0).repeat(COARSE_MM, 1).repeat(COARSE_MM, 2)
    return ndimage.uniform_filter(fine, COARSE_MM)[: shape[0], : shape[1], : shape[2]]
