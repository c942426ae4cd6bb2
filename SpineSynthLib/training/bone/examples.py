"""Training examples for the bone network: augmented blocks of labelled CT with simulated MR. Arrays are zyx at 1 mm."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional

from SpineSynthLib.anatomy.label_maps import to_verse_labels
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.anatomy.morphometry.spine_model import fit_spine_model
from SpineSynthLib.imaging.resampling import resample_labels, resample_to_working_grid
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box
from SpineSynthLib.synthesis.bone_features import MARGIN_VOXELS, compute_features, smooth_step, sum_binomial
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner, simulate_mr
from SpineSynthLib.training.augmentation.mr_signal import SEQUENCES
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.label_morphology import infer_spine_tissues
from SpineSynthLib.training.data.tissues import (
    FAT_HU,
    compute_dense_bone_fraction,
    compute_partial_volume_fraction,
    is_bone,
    sample_smooth_noise,
)

BLOCK_VOXELS = 2 * MARGIN_VOXELS + 40
VOXELS_PER_EXAMPLE = 4000
SCALE_RANGE = (0.55, 1.15)
ROTATION_SD_DEG = 14
YOUNG_MARROW_RANGE_HU = (230, 280)
UNIFORM_MARROW_RAMP_MM = (2, 4.5)
YOUNG_BODY_CONTRAST_HU = 420
YOUNG_ARCH_P95_HU = 1600
GAIN_RANGE = (0.8, 2.6)
MAX_BONE_HU = 1800
SHARPENING_GAIN = 0.7
SHARPENING_SD_MM = 1.2
SURFACE_HU = 190
FINE_SLICE_MM = 2.0
COARSE_SLICE_WEIGHT = 0.35


@dataclass(frozen=True)
class LabelledCt:
    """One subject.

    channels: (5, z, y, x): the CT, the CT with young bone, the soft bone mask, and the partial volume
    fractions of a generic cortex and of the CT's dense bone.
    classes: (3, z, y, x): `Tissue`, the nearest label, and whether it is body.
    centres_zyx: (n, 3) voxels of bone for blocks to centre on. weight: the relative sampling frequency.
    """

    channels: Array
    classes: Array
    centres_zyx: Array
    weight: float


@dataclass(frozen=True)
class BoneExample:
    """A random sample of a block's `BoneFeatures`, with the measured and the young HU of the same voxels."""

    context: Array
    indices_zyx: Array
    voxels: Array
    occupancy: Array
    measured_hu: Array
    young_hu: Array


def prepare_labelled_ct(scan: Volume, labels: Volume, rng: np.random.Generator) -> LabelledCt:
    """Resample a CT and its whole-vertebra labels to 1 mm, and derive all that `sample_example` needs."""
    is_fine = scan.grid.spacing_zyx_mm.max() <= FINE_SLICE_MM + 0.01
    scan = resample_to_working_grid(scan, 1.0)
    labels = resample_labels(to_verse_labels(labels), scan.grid)
    box = compute_bounding_box(labels.array > 0, MARGIN_VOXELS)
    ct, labels = scan.array[box], labels.crop(box)
    mask, tissue = labels.array > 0, infer_spine_tissues(labels.array, rng)
    body = fit_spine_model(labels, labels.with_array(np.ones_like(mask))).bodies.array > 0
    body |= labels.array == SACRUM
    nearest = tuple(ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True))

    # Annotators differ by a voxel in where they end the cortex. Moving the outline to one HU level aligns them.
    smooth_ct = ndimage.gaussian_filter(ct, 0.7)
    soft_mask = ndimage.gaussian_filter(mask.astype(np.float32), 1) + 0.3 * (smooth_ct / SURFACE_HU - 1).clip(-1, 1)
    soft_mask = ndimage.gaussian_filter(soft_mask, 0.6)

    generic = compute_partial_volume_fraction(tissue, (smooth_ct / FAT_HU).clip(0, 1))
    dense = np.where(is_bone(tissue), np.maximum(0.8 * generic, compute_dense_bone_fraction(smooth_ct)), generic)
    young = map_to_young_bone(ct, soft_mask > 0.5, body[nearest])
    channels = np.stack([ct, young, soft_mask, generic, dense], dtype=np.float32)
    classes = np.stack([tissue, labels.array[nearest], body[nearest]], dtype=np.float32)
    weight = np.sqrt(mask.sum()) * (1 if is_fine else COARSE_SLICE_WEIGHT)
    return LabelledCt(channels, classes, np.argwhere(mask)[::7], float(weight))


def map_to_young_bone(ct: Array, mask: Array, body_mask: Array) -> Array:
    """Return `ct` sharpened and mapped linearly to the density of young bone. It is valid in and at `mask` only.

    The offset sets the marrow. The gain sets the contrast of the cortex in bodies, and the 95th percentile in arches.
    Deep marrow becomes uniform: a network that imitates its pattern draws streaks that resemble fractures.
    """
    ct = ct + SHARPENING_GAIN * (ct - ndimage.gaussian_filter(ct, SHARPENING_SD_MM))
    depth_mm = ndimage.distance_transform_edt(mask)
    marrow_hu = ct[body_mask & (depth_mm > 4)].mean()
    young_marrow_hu = np.clip(marrow_hu, *YOUNG_MARROW_RANGE_HU)
    body_gain = YOUNG_BODY_CONTRAST_HU / max(ct[body_mask & mask & (depth_mm <= 2)].mean() - marrow_hu, 1)
    arch_gain = (YOUNG_ARCH_P95_HU - young_marrow_hu) / (np.percentile(ct[mask & ~body_mask], 95) - marrow_hu)
    gain = ndimage.gaussian_filter(np.where(body_mask, body_gain, arch_gain).clip(*GAIN_RANGE), 2)
    gain *= 1 - body_mask * smooth_step(depth_mm, *UNIFORM_MARROW_RAMP_MM)
    return (young_marrow_hu + gain * (ct - marrow_hu)).clip(max=MAX_BONE_HU)


def sample_example(subject: LabelledCt, rng: np.random.Generator) -> BoneExample:
    """Cut a scaled, rotated and mirrored block, perturb its outline and simulate its MR."""
    grid = _sample_grid(subject, rng)
    ct, young, soft_mask, generic, dense = _resample_channels(subject.channels, grid, "bilinear")
    tissue, nearest_label, is_body = _resample_channels(subject.classes, grid, "nearest").astype(np.uint8)
    mask = soft_mask + rng.uniform(0, 0.06) * sample_smooth_noise(ct.shape, rng.uniform(3, 8), rng) > 0.5
    if rng.random() < 0.5:
        mask = sum_binomial(mask.view(np.uint8)) > 31

    # Real MR shows dense bone less reliably than a simulation from the CT would, so part of the cortex is generic.
    share = generic + rng.uniform(-0.5, 0.8, 1).clip(0).astype(np.float32) * (dense - generic)
    scanner = Scanner(
        slice_axis=int(rng.choice([0, 1, 2], p=[0.2, 0.1, 0.7])),
        slice_mm=rng.uniform(1, 5.5),
        shading=rng.uniform(0, 0.3),
        noise=rng.uniform(0.005, 0.05),
    )
    case = Case(share, tissue, tissue, ct, nearest_label)
    mr = simulate_mr(case, str(rng.choice(list(SEQUENCES))), scanner, int(rng.integers(2**31)), 0.3)
    mr = np.roll(mr * np.float32(rng.lognormal(0, 0.3)), rng.integers(-1, 2, 3), (0, 1, 2)).clip(0, 1.5)

    features = compute_features(nearest_label * mask, mask & (is_body > 0), mr)
    block_indices = tuple(features.indices_zyx.T + MARGIN_VOXELS)
    in_scan = (np.abs(grid[0].numpy()[block_indices]) <= 1).all(axis=1)
    chosen = rng.permutation(np.flatnonzero(in_scan))[:VOXELS_PER_EXAMPLE]
    per_voxel = (features.indices_zyx, features.voxels, features.occupancy, ct[block_indices], young[block_indices])
    return BoneExample(features.context, *(array[chosen] for array in per_voxel))


def _sample_grid(subject: LabelledCt, rng: np.random.Generator) -> torch.Tensor:
    """Return the `grid_sample` coordinates of a random block."""
    scale = rng.triangular(SCALE_RANGE[0], 1, SCALE_RANGE[1]) * rng.lognormal(0, 0.05, 3) * (1, 1, rng.choice([-1, 1]))
    matrix = Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEG, 3), degrees=True).as_matrix() / scale
    centre = subject.centres_zyx[rng.integers(len(subject.centres_zyx))] + rng.normal(0, 4, 3) + (0, 5, 0)
    half_size = (np.array(subject.channels.shape[1:]) - 1) / 2
    affine = np.c_[matrix[::-1, ::-1] * (BLOCK_VOXELS - 1) / 2, (centre - half_size)[::-1]] / half_size[::-1, None]
    return functional.affine_grid(torch.from_numpy(affine).float()[None], [1, 1, *[BLOCK_VOXELS] * 3], True)


def _resample_channels(channels: Array, grid: torch.Tensor, mode: str) -> Array:
    return functional.grid_sample(torch.from_numpy(channels)[None], grid, mode, "border", True)[0].numpy()
