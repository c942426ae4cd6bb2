"""Conversion of partial MR labels to tissues and per-voxel sets of allowed classes.

Arrays are zyx at 1 mm: z increases superiorly, y posteriorly and x to the left.
"""

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import CANAL_LABEL, DISC_LABEL, L5, SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array, compute_bounding_box
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.label_morphology import compute_centreline, extract_body, infer_discs
from SpineSynthLib.training.data.tissues import (
    ALL_CLASSES,
    CLASS_SET_BY_TISSUE,
    Tissue,
    encode_class_set,
)

POSTERIOR_CLASSES = encode_class_set(Anatomy.SOFT, Anatomy.CANAL, Anatomy.ARCH, Anatomy.OTHER_BONE)
SACRAL_CLASSES = encode_class_set(Anatomy.SOFT, Anatomy.SACRUM, Anatomy.OTHER_BONE)


def allow_adjacent_labels(case: Case, adjacent: Array) -> None:
    """Add to `case.allowed` the classes of `adjacent`: the labels of the slice on one side of each voxel.

    Thick slices do not locate a boundary between their centres, so only CT-derived cases supervise it there.
    """
    is_spine = np.isin(case.tissue, (Tissue.BODY, Tissue.ARCH, Tissue.ANNULUS, Tissue.FLUID))
    is_vertebra = (case.tissue == Tissue.BODY) | (case.tissue == Tissue.ARCH)
    case.allowed[_mask_vertebrae(adjacent) & ~is_vertebra] |= encode_class_set(Anatomy.BODY, Anatomy.ARCH)
    case.allowed[adjacent == DISC_LABEL] |= encode_class_set(Anatomy.DISC)
    case.allowed[adjacent == CANAL_LABEL] |= encode_class_set(Anatomy.CANAL)
    case.allowed[(adjacent == 0) & is_spine] |= encode_class_set(Anatomy.SOFT)


def convert_spine_labels(labels: Array, tissue: Array) -> Array:
    """Fill `tissue` and return the allowed classes, for labels of vertebrae, discs and canal without ribs."""
    vertebra, disc, canal = _mask_vertebrae(labels), labels == DISC_LABEL, labels == CANAL_LABEL
    y = np.arange(labels.shape[1])[:, None]
    canal_offset_mm = y - compute_centreline(canal, 1)
    tissue[canal] = Tissue.FLUID
    tissue[disc] = Tissue.ANNULUS
    tissue[vertebra] = np.where(canal_offset_mm > 0, Tissue.ARCH, Tissue.BODY).repeat(labels.shape[2], axis=2)[vertebra]
    allowed = CLASS_SET_BY_TISSUE[tissue]
    allowed[vertebra & (np.abs(canal_offset_mm) < 5)] = encode_class_set(Anatomy.BODY, Anatomy.ARCH)
    if UNKNOWN_LEVEL not in labels:
        # Pedicles and transverse processes extend anterior to the canal's centre.
        bodies = np.any([extract_body(labels == level) for level in np.unique(labels[vertebra])], axis=0)
        allowed[vertebra & ~bodies] |= encode_class_set(Anatomy.ARCH)
        processes = vertebra & ~dilate_mask(bodies, 3) & (canal_offset_mm > -12) & dilate_mask(bodies, 45)
        tissue[processes], allowed[processes] = Tissue.ARCH, encode_class_set(Anatomy.ARCH)

    is_lateral = np.abs(np.arange(labels.shape[2]) - compute_centreline(canal, 2)) > 22
    allowed[(labels == 0) & is_lateral] |= encode_class_set(Anatomy.OTHER_BONE)

    components, _ = ndimage.label(disc)
    discs = [
        np.argwhere(components == component)
        for component in np.flatnonzero(np.bincount(components.ravel())[1:] > 300) + 1
    ]
    lowest = min(discs, key=lambda indices: indices[:, 0].mean())
    axes = np.linalg.eigh(np.cov(lowest[:, :2].T))[1]
    _mark_sacrum(lowest, np.arctan(axes[1, 0] / axes[0, 0]), labels == 0, tissue, allowed, gap_mm=1.5)
    tissue[labels == SACRUM], allowed[labels == SACRUM] = Tissue.SACRUM, encode_class_set(Anatomy.SACRUM)
    return allowed


def _mask_vertebrae(labels: Array) -> Array:
    return (labels > 0) & (labels <= UNKNOWN_LEVEL) & (labels != SACRUM)


def convert_vertebra_labels(labels: Array, tissue: Array) -> Array:
    """Fill `tissue` and return the allowed classes, for labels of vertebrae only, as in vertebrae.nii.gz."""
    vertebra, sacrum = _mask_vertebrae(labels), labels == SACRUM
    tissue[vertebra], tissue[sacrum] = Tissue.ARCH, Tissue.SACRUM
    for label in np.unique(labels[vertebra]):
        tissue[extract_body(labels == label)] = Tissue.BODY
    other_classes = encode_class_set(Anatomy.SOFT, Anatomy.DISC, Anatomy.CANAL, Anatomy.OTHER_BONE)
    if not sacrum.any():
        other_classes |= encode_class_set(Anatomy.SACRUM)
    return np.select(
        [vertebra, sacrum],
        [encode_class_set(Anatomy.BODY, Anatomy.ARCH), encode_class_set(Anatomy.SACRUM)],
        other_classes,
    )


def convert_body_labels(labels: Array, tissue: Array, loose_outlines: bool) -> Array:
    """Fill `tissue` and return the allowed classes, for labels of some bodies. Arches and other levels may exist."""
    bodies = (labels > 0) & (labels != SACRUM)
    levels = np.unique(labels[bodies])
    z, y, x = np.ogrid[tuple(slice(size) for size in labels.shape)]
    posterior_mm, lateral_mm = y - compute_centreline(bodies, 1), np.abs(x - compute_centreline(bodies, 2))
    top_z = np.argwhere(labels == levels[0])[:, 0].mean()

    allowed = CLASS_SET_BY_TISSUE[tissue]
    allowed[(posterior_mm > 8) & (posterior_mm < 85) & (lateral_mm < 50)] = POSTERIOR_CLASSES
    allowed[(posterior_mm > -20) & (posterior_mm < 70) & (lateral_mm >= 22)] |= encode_class_set(Anatomy.OTHER_BONE)
    above_labels = (z > top_z) & (posterior_mm > -30 - (z - top_z) / 2) & (posterior_mm < 95) & (lateral_mm < 50)
    allowed[above_labels] = ALL_CLASSES & ~encode_class_set(Anatomy.GAS, Anatomy.SACRUM)
    box = compute_bounding_box(bodies, 8)
    disc = np.zeros_like(bodies)
    disc[box] = infer_discs([labels[box] == level for level in levels])
    allowed[dilate_mask(disc, 3)] |= encode_class_set(Anatomy.DISC)
    tissue[disc] = Tissue.ANNULUS
    allowed[disc & ~dilate_mask(~(disc | bodies), 2)] = encode_class_set(Anatomy.DISC)
    if levels[-1] == L5:
        l5_indices = np.argwhere(labels == L5)
        delta_z, delta_y, _ = np.argwhere(labels == L5 - 1).mean(axis=0) - l5_indices.mean(axis=0)
        _mark_sacrum(l5_indices, np.arctan(delta_y / delta_z) - np.radians(18), ~bodies, tissue, allowed, gap_mm=10)

    tissue[bodies] = Tissue.BODY
    allowed[bodies] = encode_class_set(Anatomy.BODY)
    allowed[bodies & (posterior_mm > 10) & (lateral_mm > 8)] |= encode_class_set(Anatomy.ARCH)
    if loose_outlines:
        rim = ndimage.binary_dilation(bodies) & ~bodies
        tissue[rim] = Tissue.BODY
        allowed[rim] |= encode_class_set(Anatomy.BODY)
        allowed[bodies & ~ndimage.binary_erosion(bodies, np.ones((1, 1, 9)))] |= encode_class_set(Anatomy.SOFT)
    return allowed


def _mark_sacrum(
    lowest_indices: Array, tilt_rad: float, unlabelled: Array, tissue: Array, allowed: Array, gap_mm: float
) -> None:
    """Allow the sacrum inferior and posterior to the lowest labelled structure, and label the core of S1, in place.

    `lowest_indices` are the voxels of the lowest disc or body; S1 begins within `gap_mm` of its inferior surface.
    `tilt_rad` is the posterior tilt of the spine there.
    """
    centre = lowest_indices.mean(axis=0)
    superior, posterior = np.array([[np.cos(tilt_rad), np.sin(tilt_rad)], [-np.sin(tilt_rad), np.cos(tilt_rad)]])
    z, y, x = np.ogrid[
        tuple(slice(-origin, size - origin - 0.5) for origin, size in zip(centre, unlabelled.shape, strict=True))
    ]
    inferior_mm, posterior_mm = -(z * superior[0] + y * superior[1]), z * posterior[0] + y * posterior[1]
    surface_mm = -np.percentile((lowest_indices[:, :2] - centre[:2]) @ superior, 5)

    region = (
        unlabelled
        & (inferior_mm > -6 - 0.15 * posterior_mm.clip(0))
        & (posterior_mm > -24 - 0.5 * (inferior_mm - 50).clip(0))
        & (inferior_mm < 150)
        & (posterior_mm < 110)
    )
    allowed[region] |= SACRAL_CLASSES
    allowed[
        unlabelled
        & (inferior_mm > -6)
        & (inferior_mm < 90)
        & (np.abs(x) > 25)
        & (posterior_mm > -30)
        & (posterior_mm < 90)
    ] |= SACRAL_CLASSES
    allowed[region & (posterior_mm < 8)] &= ~encode_class_set(Anatomy.CANAL, Anatomy.ARCH)
    allowed[region & (inferior_mm < surface_mm + gap_mm + 4) & (posterior_mm < 24)] |= encode_class_set(Anatomy.DISC)
    depth_mm = inferior_mm - surface_mm - gap_mm
    allowed[region & (depth_mm > 25)] &= ~encode_class_set(Anatomy.ARCH)
    allowed[region & (depth_mm > 55)] &= ~encode_class_set(Anatomy.CANAL)
    core = (
        unlabelled & (depth_mm > 0) & (depth_mm < 14) & (np.abs(posterior_mm) < 11 - 0.4 * depth_mm) & (np.abs(x) < 14)
    )
    tissue[core] = Tissue.SACRUM
    allowed[core] = encode_class_set(Anatomy.SACRUM)
