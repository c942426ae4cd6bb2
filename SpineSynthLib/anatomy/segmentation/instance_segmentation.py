"""Segmentation of the spine's bone mask into vertebrae with levels and confidence scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import L5, SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.anatomy.segmentation.centre_clustering import (
    MIN_BODY_MM3,
    VertebraInstance,
    find_instances,
)
from SpineSynthLib.anatomy.segmentation.confidence import (
    compute_confidence_features,
    compute_expected_dice,
    predict_dice,
)
from SpineSynthLib.anatomy.segmentation.level_assignment import assign_levels
from SpineSynthLib.anatomy.segmentation.level_evidence import ColumnEvidence, collect_column_evidence
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.mask_operations import find_mask_indices, select_rows
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.outputs import AnatomyMaps

MIN_VERTEBRAE = 2
MIN_RECOGNISED_CONFIDENCE = 0.65
SACRAL_BODY_MM = 25
SACRUM_SEARCH_RADIUS_MM = 90
SACRUM_RISE_MM = 25
"""The maximum height of the sacrum above the centre of L5, reached by the posterior part of a steep sacrum."""
NO_SPINE_MESSAGE = (
    "No spine was found in the scan. Check that it is an MR of the spine, with the correct spacing and orientation."
)


@dataclass(frozen=True)
class VertebraSegmentation:
    """A map of VerSe numbers, the confidence by label, the uncertain levels and the reason for them."""

    labels: Array
    confidence: dict[int, float]
    uncertain_levels: frozenset[int]
    uncertainty_reason: str | None


@dataclass(frozen=True)
class SpinalColumn:
    """The vertebrae before they are named, in caudal-to-cranial order.

    Attributes:
        instances: The vertebrae.
        sacrum: The (n, 3) zyx indices of the sacrum.
        evidence: The observations for their levels.
        features: The observations for their confidence, a row each.
        sacrum_confidence: The expected Dice score of the sacrum.
    """

    instances: list[VertebraInstance]
    sacrum: Array
    evidence: ColumnEvidence
    features: Array
    sacrum_confidence: float


def split_column(spine: Array, anatomy: AnatomyMaps, slice_mm: float, scanned: Array) -> SpinalColumn:
    """Split `spine`, a map of `UNKNOWN_LEVEL` and `SACRUM` on the grid of `anatomy`, into vertebrae.

    `slice_mm` is the largest voxel spacing of the scan as acquired, and `scanned` is the mask of its field of view.

    Raises:
        InputError: If fewer than `MIN_VERTEBRAE` instances have a body.
    """
    instances = find_instances(spine == UNKNOWN_LEVEL, anatomy.column > 0.5, anatomy.instance_maps, scanned)
    instances, sacrum = _resolve_sacrum_boundary(instances, find_mask_indices(spine == SACRUM))
    if sum(instance.body.any() for instance in instances) < MIN_VERTEBRAE:
        raise InputError(NO_SPINE_MESSAGE)
    bone = _paint_instances(spine.shape, instances, [UNKNOWN_LEVEL] * len(instances), sacrum)
    evidence = collect_column_evidence(instances, anatomy.instance_maps, anatomy.sacrum, anatomy.disc)
    features = compute_confidence_features(instances, evidence, anatomy.bone, bone, slice_mm)
    sacrum_confidence = compute_expected_dice(sacrum, anatomy.bone, bone) if len(sacrum) else 0
    return SpinalColumn(instances, sacrum, evidence, features, sacrum_confidence)


def label_vertebrae(spine: Array, anatomy: AnatomyMaps, slice_mm: float, scanned: Array) -> VertebraSegmentation:
    """Split `spine` into vertebrae and assign their levels. The arguments are those of `split_column`.

    Raises:
        InputError: If no two adjacent vertebrae have `MIN_RECOGNISED_CONFIDENCE`.
    """
    column = split_column(spine, anatomy, slice_mm, scanned)
    confidences = predict_dice(column.features)
    if np.minimum(confidences[1:], confidences[:-1]).max() < MIN_RECOGNISED_CONFIDENCE:
        raise InputError(NO_SPINE_MESSAGE)
    assignment = assign_levels(column.evidence, confidences)
    sacrum = column.sacrum if L5 - 2 <= assignment.labels[0] <= SACRUM else column.sacrum[:0]
    confidence = {SACRUM: column.sacrum_confidence} if len(sacrum) else {}
    for label, value in zip(assignment.labels, confidences.tolist(), strict=True):
        confidence[label] = min(value, confidence.get(label, 1))
    uncertain_levels = {
        label for label, is_certain in zip(assignment.labels, assignment.is_certain, strict=True) if not is_certain
    }
    labels = _paint_instances(spine.shape, column.instances, assignment.labels, sacrum)
    return VertebraSegmentation(labels, confidence, frozenset(uncertain_levels), assignment.uncertainty_reason)


def _paint_instances(
    shape: tuple[int, ...], instances: Sequence[VertebraInstance], values: Sequence[int], sacrum: Array
) -> Array:
    labels = np.zeros(shape, np.uint8)
    labels[tuple(sacrum.T)] = SACRUM
    for instance, value in zip(instances, values, strict=True):
        labels[tuple(instance.voxels.T)] = value
    return labels


def _resolve_sacrum_boundary(instances: list[VertebraInstance], sacrum: Array) -> tuple[list[VertebraInstance], Array]:
    """Return `instances` and the (n, 3) zyx `sacrum` indices, with all instances cranial to the sacrum.

    Where their z ranges overlap, the one with more voxels takes precedence.
    """
    if len(sacrum) and instances:
        sacrum_top_z = np.percentile(sacrum[:, 0], 75)
        low_instances = [instance for instance in instances if instance.centre[0] < sacrum_top_z]
        if sum(len(instance.voxels) for instance in low_instances) < len(sacrum):
            instances = instances[len(low_instances) :]
            merged_voxels = (
                instance.voxels
                for instance in low_instances
                if np.linalg.norm(sacrum[::5] - instance.centre, axis=1).min() < SACRAL_BODY_MM
            )
            sacrum = np.concatenate([sacrum, *merged_voxels])
    if instances:
        sacrum = select_rows(sacrum, sacrum[:, 0] < instances[0].centre[0] + SACRUM_RISE_MM)
    if instances and len(sacrum):
        sacrum = _select_sacrum_component(instances[0].centre, sacrum)
    if len(sacrum) < MIN_BODY_MM3:
        sacrum = sacrum[:0]
    return instances, sacrum


def _select_sacrum_component(centre: Array, sacrum: Array) -> Array:
    """Return the `sacrum` indices in the connected component that has the most voxels near `centre`.

    Connectivity is computed on 3 mm blocks, so that residual sacral discs do not split the component.
    """
    blocks = (sacrum - sacrum.min(axis=0)) // 3
    mask = np.zeros(blocks.max(axis=0) + 1, bool)
    mask[tuple(blocks.T)] = True
    component_ids = ndimage.label(mask, np.ones((3, 3, 3)))[0][tuple(blocks.T)]
    is_near = np.linalg.norm(sacrum - centre, axis=1) < SACRUM_SEARCH_RADIUS_MM
    return select_rows(sacrum, component_ids == np.bincount(component_ids[is_near], minlength=1).argmax())
