"""Cases for simulated MR from labelled CT. Arrays are zyx at 1 mm."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.imaging.volume import AIR_HU, Array, compute_bounding_box
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.label_morphology import (
    compute_centreline,
    infer_spine_tissues,
    mask_anterior,
    mask_posterior,
)
from SpineSynthLib.training.data.tissues import (
    CLASS_SET_BY_TISSUE,
    FAT_HU,
    TYPICAL_HU,
    Tissue,
    compute_cortex_fraction,
    compute_dense_bone_fraction,
    encode_class_set,
    is_bone,
)

END_MARGIN_MM = 35
MAX_MARROW_MM2 = 400
MAX_SOFT_TISSUE_HU, MAX_BONE_ADJACENT_HU = 90, 200
MAX_LUNG_HU, MAX_AIR_HU, MIN_LUNG_HU = -400, -930, -980


def make_ct_case(ct: Array, labels: Array, rng: np.random.Generator, *, as_image: bool = False) -> Case:
    """Return a case with real HU from `ct` and its VerSe `labels`. With `as_image`, its image is the normalised CT."""
    tissue = infer_spine_tissues(labels, rng)
    smooth_ct = ndimage.gaussian_filter(ct, 0.8)
    unassigned = tissue == Tissue.SOFT
    tissue[unassigned & (smooth_ct < MAX_LUNG_HU)] = Tissue.LUNG
    outside = unassigned & _mask_outside_patient(smooth_ct)
    tissue[outside | (unassigned & (smooth_ct < MAX_AIR_HU))] = Tissue.AIR
    unassigned &= ~outside
    dense = ndimage.binary_closing(smooth_ct > 190, iterations=2) & ~dilate_mask(labels > 0, 2)
    unlabelled_bone = unassigned & _fill_marrow(dense) & ~dilate_mask(labels > 0, 2)
    # Dense voxels anterior to the spine are mostly contrast agent.
    anterior = np.arange(ct.shape[1])[:, None] < compute_centreline(tissue == Tissue.BODY, 1) + 5
    tissue[unlabelled_bone] = Tissue.OTHER_BONE
    tissue[unlabelled_bone & anterior] = Tissue.VESSEL

    allowed = CLASS_SET_BY_TISSUE[tissue]
    any_bone = encode_class_set(Anatomy.BODY, Anatomy.ARCH, Anatomy.SACRUM, Anatomy.OTHER_BONE)
    near_unlabelled_bone = unassigned & dilate_mask(unlabelled_bone, 3) & ~dilate_mask(labels > 0, 2)
    allowed[near_unlabelled_bone] |= any_bone | encode_class_set(Anatomy.SOFT)
    allowed[unlabelled_bone & ~anterior] = any_bone
    # Crop to the labelled levels: beyond them, marrow and discs are indistinguishable from soft tissue.
    z_range = compute_bounding_box((tissue == Tissue.BODY) | (tissue == Tissue.SACRUM))[0]
    # Farther than END_MARGIN_MM from the ends, all vertebrae are labelled, so other bone is a rib or the pelvis.
    interior = slice(z_range.start + END_MARGIN_MM, max(z_range.stop - END_MARGIN_MM, 0))
    allowed[interior][unassigned[interior]] &= ~encode_class_set(Anatomy.BODY, Anatomy.ARCH, Anatomy.SACRUM)

    fat = ((TYPICAL_HU[Tissue.SOFT] - smooth_ct) / (TYPICAL_HU[Tissue.SOFT] - FAT_HU)).clip(0, 1)
    fat[dilate_mask(smooth_ct < -250, 2)] = 0
    cortex = np.maximum(0.8 * compute_cortex_fraction(tissue), compute_dense_bone_fraction(ct))
    fraction = np.where(is_bone(tissue), cortex, fat * (tissue == Tissue.SOFT))
    # MR does not show contrast agent or metal, so limit their HU. Next to bone, high HU are partial volume.
    max_hu = np.where(dilate_mask(is_bone(tissue), 1), np.float32(MAX_BONE_ADJACENT_HU), np.float32(MAX_SOFT_TISSUE_HU))
    hu = np.where(is_bone(tissue), ct.clip(80, 1300), np.minimum(ct, ct - smooth_ct + max_hu).clip(-1000))
    hu = np.where(np.isin(tissue, (Tissue.FLUID, Tissue.CORD)), TYPICAL_HU[tissue], hu)
    hu[outside & ~dilate_mask(~outside, 1)] = AIR_HU
    image = normalise_ct(ct) if as_image else fraction.astype(np.float32)
    return Case(*(array[z_range] for array in (image, tissue, allowed, hu.astype(np.int16), labels)))


def _fill_marrow(dense: Array) -> Array:
    """Add to a mask of cortex the holes in its axial and sagittal slices that are under MAX_MARROW_MM2."""
    filled = dense.copy()
    for axis in (0, 2):
        in_plane = ndimage.generate_binary_structure(3, 1).take([1], axis)
        background, _ = ndimage.label(~dense, np.pad(in_plane, [(int(index == axis),) * 2 for index in range(3)]))
        filled |= (np.bincount(background.ravel()) < MAX_MARROW_MM2)[background]
    return filled


def _mask_outside_patient(smooth_ct: Array) -> Array:
    """Return all voxels posterior to the skin, including the table, and the partial volume anterior to the skin."""
    solid = smooth_ct > MAX_LUNG_HU
    components, _ = ndimage.label(ndimage.minimum_filter(solid, 7))
    patient = solid & dilate_mask(components == np.bincount(components.ravel(), minlength=2)[1:].argmax() + 1, 5)
    anterior, posterior = mask_anterior(solid), mask_posterior(patient)
    open_air = ndimage.minimum_filter(anterior & (smooth_ct < MIN_LUNG_HU), 5)
    return posterior | (anterior & dilate_mask(open_air, 5))


def normalise_ct(ct: Array) -> Array:
    """Map `ct` from -200 HU upwards to the range of normalised MR, so that the generator can learn to segment it."""
    return ((ct + 200) / 1000).clip(0, Normalisation().ceiling).astype(np.float32)
