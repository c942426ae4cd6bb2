"""Partition and geometric fit of every vertebra in a label map on the 1 mm working grid."""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.deformity.disc_spaces import DiscSpace, find_disc_spaces
from SpineSynthLib.anatomy.label_maps import (
    TRUNCATION_MARGIN_VOXELS,
    extract_label_masks,
    find_boundary_voxels,
    find_label_boxes,
)
from SpineSynthLib.anatomy.levels import C1, LEVELS, SACRUM
from SpineSynthLib.anatomy.local_frames import BodyCore, LocalFrame, estimate_local_frames, find_body_core
from SpineSynthLib.anatomy.morphometry.patient_frame import PatientFrame, estimate_patient_frame
from SpineSynthLib.anatomy.morphometry.plausibility import check_spine_plausibility, is_too_large_for_levels
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import (
    VertebraGeometry,
    fit_vertebra,
    invalidate_undersized_bodies,
)
from SpineSynthLib.anatomy.partition.cut_surface import CutSurface, extract_body_mask, predict_cut_surfaces
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.threads import map_in_threads

MASK_MARGIN_VOXELS = 2


@dataclass(frozen=True)
class VertebraFit:
    """What is computed from one vertebra's mask, its initial frame `cut.frame` and its crop `scanned` of the view."""

    cut: CutSurface
    body_mask: Volume
    scanned: Volume
    geometry: VertebraGeometry | None


@dataclass(frozen=True)
class SpineModel:
    """The fitted spine. Dictionaries are keyed by label, in cranial-to-caudal order.

    Attributes:
        masks: Each label's cropped mask. The sacrum, the atlas and unnumbered bone have no cut or body.
        truncated: The labels at the edge of the field of view.
        cuts: The surfaces between body and posterior elements.
        body_masks: The vertebral bodies, on the grids of `masks`.
        bodies: The label map of all vertebral bodies.
        vertebrae: The geometry of the vertebrae that have a measurable body.
        is_misnumbered: Whether the vertebrae are too large for their levels.
        patient_frame: The patient's roll.
        body_frames: The frame of each body: the fitted one if it has an end plate, else the initial estimate.
        disc_spaces: The space below each body that faces the next body or the sacrum.
        cores: The body cores, which a later fit can reuse.
        fits: The per-vertebra results, which a later fit can reuse.
    """

    masks: dict[int, Volume]
    truncated: frozenset[int]
    cuts: dict[int, CutSurface]
    body_masks: dict[int, Volume]
    bodies: Volume
    vertebrae: dict[int, VertebraGeometry]
    is_misnumbered: bool
    patient_frame: PatientFrame
    body_frames: dict[int, LocalFrame]
    disc_spaces: dict[int, DiscSpace]
    cores: dict[int, BodyCore]
    fits: dict[int, VertebraFit]

    @property
    def patient_axes(self) -> Array:
        """The patient's left, posterior and superior unit vectors in LPS, as columns."""
        return self.patient_frame.axes

    def shares_fit(self, other: "SpineModel", label: int) -> bool:
        """Return whether the fit of `label` was reused from `other` and has the same validity."""
        own, others = self.vertebrae.get(label), other.vertebrae.get(label)
        if own is None or others is None or self.fits[label] is not other.fits[label]:
            return False
        return (own.is_sagittal_valid, own.is_coronal_valid) == (others.is_sagittal_valid, others.is_coronal_valid)


def fit_spine_model(
    labels: Volume, scanned: Volume, partition_weights: Path | None = None, previous: SpineModel | None = None
) -> SpineModel:
    """Partition and fit each vertebra of `labels`.

    Args:
        labels: A map of VerSe numbers on the 1 mm working grid.
        scanned: The field of view, as a boolean mask on the same grid.
        partition_weights: The weights of the partition network. Defaults to the shipped ones.
        previous: An earlier fit with the same weights. Its masks and fits are shared where their inputs are unchanged.

    Raises:
        InputError: If the size, pitch or order of the labels is implausible for a spine.
    """
    boxes = find_label_boxes(labels.array, MASK_MARGIN_VOXELS)
    masks = extract_label_masks(labels, boxes)
    scanned_crops = {label: scanned.crop(box) for label, box in boxes.items()}
    cores: dict[int, BodyCore] = {}
    if previous:
        masks |= {label: old for label, old in previous.masks.items() if _are_volumes_equal(old, masks.get(label))}
        cores = {label: core for label, core in previous.cores.items() if masks.get(label) is previous.masks[label]}
    levels = [label for label in masks if label in LEVELS]
    cores = map_in_threads(lambda label: cores.get(label) or find_body_core(masks[label]), levels)
    frames = estimate_local_frames(cores) if cores else {}
    if frames:
        check_spine_plausibility(cores, frames)

    fits = {
        label: fit
        for label, fit in (previous.fits.items() if previous else ())
        if previous
        and masks.get(label) is previous.masks[label]
        and _are_frames_equal(fit.cut.frame, frames[label])
        and _are_volumes_equal(fit.scanned, scanned_crops[label])
    }
    if masks_to_cut := {label: masks[label] for label in frames if label != C1 and label not in fits}:
        cuts = predict_cut_surfaces(masks_to_cut, frames, partition_weights)
        fits |= map_in_threads(lambda label: _fit_label(label, masks[label], cuts[label], scanned_crops[label]), cuts)
    fits = {label: fits[label] for label in masks if label in fits}

    bodies = labels.with_array(np.zeros(labels.array.shape, np.uint8))
    for label, fit in fits.items():
        bodies.array[boxes[label]][fit.body_mask.array] = label
    geometries = invalidate_undersized_bodies([fit.geometry for fit in fits.values() if fit.geometry])
    body_masks = {label: fit.body_mask for label, fit in fits.items()}
    body_frames = {label: fit.cut.frame for label, fit in fits.items()}
    body_frames |= {vertebra.label: vertebra.body.frame for vertebra in geometries if vertebra.plates}
    bones = body_masks | ({SACRUM: masks[SACRUM]} if SACRUM in masks else {})
    return SpineModel(
        masks=masks,
        truncated=frozenset(
            label
            for label, mask in masks.items()
            if find_boundary_voxels(mask, scanned_crops[label], TRUNCATION_MARGIN_VOXELS).any()
        ),
        cuts={label: fit.cut for label, fit in fits.items()},
        body_masks=body_masks,
        bodies=bodies,
        vertebrae={vertebra.label: vertebra for vertebra in geometries},
        is_misnumbered=is_too_large_for_levels(frames),
        patient_frame=estimate_patient_frame(geometries),
        body_frames=body_frames,
        disc_spaces=find_disc_spaces(bones, body_frames, previous.disc_spaces if previous else {}),
        cores=cores,
        fits=fits,
    )


def _fit_label(label: int, mask: Volume, cut: CutSurface, scanned: Volume) -> VertebraFit:
    body = extract_body_mask(mask, cut)
    return VertebraFit(cut, body, scanned, fit_vertebra(label, mask, body, scanned, cut.frame))


def _are_volumes_equal(first: Volume, second: Volume | None) -> bool:
    if second is None:
        return False
    return np.array_equal(first.ijk_to_lps, second.ijk_to_lps) and np.array_equal(first.array, second.array)


def _are_frames_equal(first: LocalFrame, second: LocalFrame) -> bool:
    return all(map(np.array_equal, astuple(first), astuple(second)))
