"""Sampling of the position and warp of a training patch. `patch_builder` applies the parameters."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.network import COARSE_SPACING_MM
from SpineSynthLib.training.augmentation.intensity_parameters import (
    IntensityAugmentation,
    sample_intensity_augmentation,
    sample_mild_augmentation,
)
from SpineSynthLib.training.augmentation.scoliosis import Scoliosis
from SpineSynthLib.training.augmentation.spatial import Shape, Warp, invert_warp, make_knots
from SpineSynthLib.training.augmentation.weighted_choice import sample_weighted
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.preprocessing import Pool
from SpineSynthLib.training.data.tissues import Tissue

ANCHOR_WEIGHTS = {Tissue.BODY: 0.23, Tissue.ARCH: 0.54, Tissue.SACRUM: 0.07, Tissue.OTHER_BONE: 0.07, Tissue.SOFT: 0.09}
COARSE_ANCHOR_WEIGHTS = {Tissue.BODY: 0.2, Tissue.SACRUM: 0.1, Tissue.OTHER_BONE: 0.45, Tissue.SOFT: 0.25}
CURVE_PROBABILITY, MAX_COBB_DEG = 0.4, 100
CHILD_PROBABILITY, MIN_SCALE = 0.2, 0.55
COARSE_PROBABILITY = 0.14
"""The fraction of patches of full-width cases at COARSE_SPACING_MM, the spacing of the pass that locates the spine."""
MAX_SLAB_WIDTH_MM = 40
MIN_TRUNK_WIDTH_MM, TRUNK_COARSE_PROBABILITY = 240, 0.65
"""Only cases of this width show the whole pelvis and rib cage, which the coarse pass renders."""
KNOT_SPACING_MM = 18
ARCH_EXTENT_MM = 70
UNWARPED_PROBABILITIES = {Pool.WHOLE_MR: 0.65, Pool.BODIES_MR: 0.55, Pool.WATER_MR: 0.3}
"""The fraction of patches that are only cropped and mirrored. A warp blurs the image and moves each label by up to
half a voxel, so these patches are the only ones with the sharpness of a real scan and its labels."""


@dataclass(frozen=True)
class PatchParameters:
    """One patch of the case `case_index` in `pool`.

    knots: the case's indices at the patch's `make_knots` lattice.
    centres: the (256, 3) centres of the case's vertebral bodies in the patch's indices; NaN if absent or distant.
    """

    pool: Pool
    case_index: int
    knots: Array
    centres: Array
    intensity: IntensityAugmentation


def sample_patch_parameters(
    pool: Pool, case_index: int, case: Case, shape: Shape, rng: np.random.Generator
) -> PatchParameters:
    """Return random parameters for one patch of `shape` from `case`."""
    if rng.random() < UNWARPED_PROBABILITIES.get(pool, 0):
        return _sample_unwarped_patch(pool, case_index, case, shape, rng)
    width_mm = case.tissue.shape[2]
    coarse_probability = TRUNK_COARSE_PROBABILITY if width_mm >= MIN_TRUNK_WIDTH_MM else COARSE_PROBABILITY
    is_coarse = width_mm >= MAX_SLAB_WIDTH_MM and rng.random() < coarse_probability
    spacing_mm = COARSE_SPACING_MM if is_coarse else 1
    warp, lattice = _sample_warp(case, shape, spacing_mm, rng), make_knots(shape, KNOT_SPACING_MM)
    knots = warp(lattice)
    corners = knots.min(axis=(0, 1, 2)), knots.max(axis=(0, 1, 2))
    near = np.linalg.norm(case.centres - case.centres.clip(*corners), axis=1) < ARCH_EXTENT_MM
    centres = np.full((256, 3), np.nan, np.float32)
    centres[near] = invert_warp(warp, case.centres[near], lattice[::2, ::2, ::2]) + (np.array(shape) - 1) / 2
    knots += spacing_mm * rng.uniform(0.3, 1.7) * rng.normal(0, (1, 1, 0.5), knots.shape)
    intensity = sample_intensity_augmentation(pool, Tissue.ARCH in case.anchors, shape, rng)
    scanner = replace(intensity.scanner, slice_mm=max(intensity.scanner.slice_mm / spacing_mm, 1))
    return PatchParameters(pool, case_index, knots.astype(np.float32), centres, replace(intensity, scanner=scanner))


def _sample_unwarped_patch(
    pool: Pool, case_index: int, case: Case, shape: Shape, rng: np.random.Generator
) -> PatchParameters:
    """Return the parameters of a patch whose voxels coincide with those of `case`."""
    patch_centre = (np.array(shape) - 1) / 2
    start = np.rint(_clip_centre(_sample_centre(case, shape, 1, rng), case, np.array(shape)) - patch_centre)
    signs = np.array([1, 1, rng.choice((-1, 1))])
    knots = make_knots(shape, KNOT_SPACING_MM) * signs + start + patch_centre
    centres = (case.centres - start - patch_centre) * signs + patch_centre
    return PatchParameters(
        pool, case_index, knots.astype(np.float32), centres.astype(np.float32), sample_mild_augmentation(pool, rng)
    )


def _sample_centre(case: Case, shape: Shape, spacing_mm: float, rng: np.random.Generator) -> Array:
    """Return a random index of `case`, usually near a bone."""
    bone_type = sample_weighted(ANCHOR_WEIGHTS if spacing_mm == 1 else COARSE_ANCHOR_WEIGHTS, rng)
    shift = rng.normal(0, 0.13, 3) * np.minimum(shape, (200, 130, 70))
    if bone_type in (Tissue.SACRUM, Tissue.OTHER_BONE) and bone_type not in case.anchors:
        bone_type = Tissue.ARCH
    if bone_type is Tissue.ARCH and bone_type not in case.anchors:
        bone_type, shift = Tissue.BODY, shift + np.array([0, 25, 0])
    if bone_type in case.anchors:
        return np.asarray(rng.choice(case.anchors[bone_type]) + shift)
    return np.asarray(rng.uniform(0, case.tissue.shape))


def _clip_centre(centre: Array, case: Case, extent: Array) -> Array:
    """Return the index nearest to `centre` at which most of a patch of `extent` voxels is inside `case`."""
    last_index = np.subtract(case.tissue.shape, 1)
    half_extent = np.minimum(0.92 * extent, last_index) / 2
    return np.asarray(centre.clip(half_extent, last_index - half_extent))


def _sample_warp(case: Case, shape: Shape, spacing_mm: float, rng: np.random.Generator) -> Warp:
    """Return a warp centred near a bone, with a random rotation, mirroring, patient size and scoliotic curve."""
    centre = _sample_centre(case, shape, spacing_mm, rng)
    # Rotations about z, y and x: axial, coronal and sagittal. A slab is too narrow for large values of the first two.
    is_slab = case.tissue.shape[2] < MAX_SLAB_WIDTH_MM
    angles_deg = rng.normal(0, (2, 2, 10) if is_slab else (rng.choice((5, 5, 5, 16)), 5, 10))
    rotation = Rotation.from_rotvec(angles_deg, degrees=True).as_matrix()
    scale = (rng.uniform(MIN_SCALE, 0.9) if rng.random() < CHILD_PROBABILITY else 1) / spacing_mm
    zoom = rng.lognormal(0, 0.08) * rng.lognormal(0, 0.06, 3) * (1, 1, rng.choice((-1, 1))) / scale
    curve = _sample_scoliosis(not is_slab and rng.random() < CURVE_PROBABILITY, scale, rng)
    centre = _clip_centre(centre, case, np.abs(zoom) * shape)
    return lambda points: curve.straighten(points @ rotation.T) * zoom + centre


def _sample_scoliosis(is_curved: bool, scale: float, rng: np.random.Generator) -> Scoliosis:
    """Return a curve for a patient of relative size `scale`. Its Cobb angle is 0 unless `is_curved`."""
    cobb_deg = MAX_COBB_DEG * rng.beta(1.2, 2) * rng.choice((-1, 1))
    if not is_curved:
        cobb_deg = 0.0
    rotation_deg = cobb_deg * rng.uniform(0.1, 0.45)
    length_mm, phase = rng.uniform(140, 230) * scale, rng.uniform(0, 2 * np.pi)
    kyphosis_deg = rng.normal(0, 22)
    if rng.random() >= 0.35:
        kyphosis_deg = 0.0
    return Scoliosis(cobb_deg, rotation_deg, length_mm, phase, kyphosis_deg, sagittal_phase=rng.uniform(0, 2 * np.pi))
