"""Self-training: confident predictions resolve the ambiguous voxels of real MR.

The labelled MR does not cover the sacrum, the neck, or lateral parts of the arches, so predictions there drift.
Pseudo-labels are predicted without augmentation, and then supervise those regions under every augmentation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from SpineSynthLib.anatomy.levels import T1
from SpineSynthLib.anatomy.segmentation.bone_mask import dilate_column, find_column
from SpineSynthLib.anatomy.segmentation.centre_clustering import find_instances
from SpineSynthLib.anatomy.segmentation.level_assignment import assign_levels
from SpineSynthLib.anatomy.segmentation.level_evidence import collect_column_evidence
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.synthesis.anatomy_classes import COLUMN_CLASSES, Anatomy
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.network import Generator, pad_to_fit, to_voxels
from SpineSynthLib.synthesis.outputs import InstanceMaps
from SpineSynthLib.training.data.case import FIRST_UNNAMED_LABEL, Case
from SpineSynthLib.training.data.label_morphology import find_label_contacts
from SpineSynthLib.training.data.tissues import (
    ANATOMY_BY_TISSUE,
    CLASS_SET_BY_TISSUE,
    Tissue,
    compute_cortex_fraction,
    encode_class_set,
    simulate_ct,
)
from SpineSynthLib.training.tensor_ops import blur_patches

SPINE_CONFIDENCE_THRESHOLD, CONFIDENCE_THRESHOLD, NO_GAS_CONFIDENCE_THRESHOLD = 0.58, 0.7, 0.9
"""Confidence thresholds for spine or gas; for excluding spine; and for excluding gas, ribs and pelvis.

Thin or faint structures have low probabilities, and do not recover once they are labelled as absent.
"""
CERVICAL_ARCH_ODDS = 4
"""Multiplies the arch's probability in the neck. On MR, a lamina there is as dark as the muscle behind it, so its
probability is low, and thresholding it would teach the network to leave a gap."""
MAX_VOTE_RESIDUAL_MM = 10
EPSILON = 1e-12
CHUNK_CELLS = 2**18
TISSUE_BY_CLASS = np.array([np.argmax(member == ANATOMY_BY_TISSUE) for member in Anatomy], np.uint8)


@dataclass(frozen=True)
class Prediction:
    """Per voxel, the most probable allowed class and its probability among the allowed classes."""

    classes: Array
    probability: Array
    instance_maps: InstanceMaps


@torch.inference_mode()
def predict_anatomy(
    generator: Generator, image: Array, allowed: Array, device: Device, cervical_arch_odds: float = CERVICAL_ARCH_ODDS
) -> Prediction:
    """Return the mean prediction for `image` and its left-right mirror image, without dropout."""
    padded = torch.from_numpy(pad_to_fit(image)).to(device.name)
    masks = [torch.ones_like(mask) for mask in generator.sample_dropout_masks(2, torch.Generator())]
    with device.autocast():
        features, context = generator(torch.stack([padded, padded.flip(2)])[:, None], masks)
    unmirrored, mirrored = (_compute_class_probabilities(generator, image_features) for image_features in features)
    unpadded, allowed_sets = tuple(slice(size) for size in image.shape), torch.from_numpy(allowed).to(device.name)
    classes = torch.zeros_like(allowed_sets)
    best, total = padded.new_zeros(2, *image.shape)
    levels = generator.predict_level_logits(context)[:1].softmax(dim=-1)
    is_cervical = levels[0, ..., : T1 - 1].sum(dim=-1) > 0.5
    is_cervical = is_cervical.repeat_interleave(8, 0).repeat_interleave(8, 1).repeat_interleave(8, 2)[unpadded]
    for member in Anatomy:
        cells_zyx = features.shape[1:4]
        voxels = to_voxels(unmirrored[member], cells_zyx) + to_voxels(mirrored[member], cells_zyx).flip(2)
        is_allowed = (allowed_sets & int(encode_class_set(member))) > 0
        probability = (blur_patches(voxels[unpadded][None], 0.25)[0] + EPSILON) * is_allowed
        if member is Anatomy.ARCH:
            probability = torch.where(is_cervical, cervical_arch_odds * probability, probability)
        classes.masked_fill_(probability > best, member)
        best, total = best.maximum(probability), total + probability
    instance_maps = InstanceMaps(generator.predict_offsets_mm(features[0]).cpu().numpy(), levels.cpu().numpy())
    return Prediction(classes.cpu().numpy(), (best / total).cpu().numpy(), instance_maps)


def _compute_class_probabilities(generator: Generator, features: Tensor) -> Tensor:
    """Return class probabilities, shaped (classes, 8 voxels, cells)."""
    chunks = features.flatten(0, 2).split(CHUNK_CELLS)
    return torch.cat([generator.predict_heads(cells).logits.softmax(dim=0) for cells in chunks], dim=2)


def pseudo_label_case(case: Case, prediction: Prediction) -> Case:
    """Return `case` with its ambiguous voxels resolved where `prediction` is confident. Existing labels are kept.

    Spine classes far from the column become soft tissue. Where no spine is predicted, spine classes are excluded, since
    bone would otherwise grow into adjacent ambiguous voxels. Gas is distinguished from soft tissue only near the
    column, since low signal elsewhere may be a saturation band. Touching vertebrae are separated, so that repeated
    pseudo-labelling does not fuse them.
    """
    classes, is_ambiguous = prediction.classes, case.allowed != CLASS_SET_BY_TISSUE[case.tissue]
    try:
        column = find_column(Volume(np.isin(classes, COLUMN_CLASSES), np.eye(4)))
    except InputError:
        return case
    near = dilate_column(column, 1.0, reach_mm=50).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    near = near[tuple(slice(size) for size in classes.shape)]
    false_positive = ~near & (case.allowed & encode_class_set(Anatomy.SOFT) > 0) & (classes > Anatomy.SOFT)
    classes = np.where(false_positive, np.uint8(Anatomy.SOFT), classes)

    is_predicted = is_ambiguous & (classes > Anatomy.SOFT)
    tissue = np.where(is_predicted, TISSUE_BY_CLASS[classes], case.tissue)
    # The rim of a loosely outlined body stays ambiguous, so that the network's error there is not reinforced.
    is_rim = (case.tissue == Tissue.BODY) & (case.allowed & encode_class_set(Anatomy.SOFT) > 0)
    confidence = np.where(is_ambiguous & ~is_rim, prediction.probability, 0)
    allowed = np.where(
        is_predicted & (confidence > SPINE_CONFIDENCE_THRESHOLD), CLASS_SET_BY_TISSUE[tissue], case.allowed
    )
    not_spine = false_positive | (~is_predicted & (confidence > CONFIDENCE_THRESHOLD))
    allowed[not_spine] &= encode_class_set(Anatomy.GAS, Anatomy.SOFT, Anatomy.OTHER_BONE)
    allowed[~is_predicted & (confidence > NO_GAS_CONFIDENCE_THRESHOLD)] &= encode_class_set(Anatomy.GAS, Anatomy.SOFT)
    inner = near & ~dilate_mask(case.tissue == Tissue.AIR, 3)
    lung = inner & (classes == Anatomy.GAS) & (confidence > SPINE_CONFIDENCE_THRESHOLD)
    tissue[lung], allowed[lung] = Tissue.LUNG, encode_class_set(Anatomy.GAS)
    soft = inner & (prediction.classes == Anatomy.SOFT) & (confidence > NO_GAS_CONFIDENCE_THRESHOLD)
    allowed[soft] = encode_class_set(Anatomy.SOFT)
    vertebrae = _fill_vertebrae(case.vertebrae, tissue, prediction.instance_maps)
    contacts = is_predicted & find_label_contacts(vertebrae)
    for bone, gap in ((Tissue.BODY, Tissue.ANNULUS), (Tissue.ARCH, Tissue.SOFT)):
        separated = contacts & (tissue == bone) & (case.allowed & CLASS_SET_BY_TISSUE[gap] > 0)
        tissue[separated], allowed[separated], vertebrae[separated] = gap, CLASS_SET_BY_TISSUE[gap], 0
    hu = np.where(tissue == Tissue.SOFT, case.hu, simulate_ct(tissue, compute_cortex_fraction(tissue)))
    return Case(case.image, tissue, allowed, hu, vertebrae)


def _fill_vertebrae(known_labels: Array, tissue: Array, instance_maps: InstanceMaps) -> Array:
    """Return vertebra labels for arches and unlabelled bodies too, counting levels from the known labels if any."""
    instances = find_instances(np.isin(tissue, (Tissue.BODY, Tissue.ARCH)), tissue == Tissue.BODY, instance_maps)
    if len(instances) < 2:
        return known_labels
    disc = ANATOMY_BY_TISSUE[tissue] == Anatomy.DISC
    assignment = assign_levels(collect_column_evidence(instances, instance_maps, tissue == Tissue.SACRUM, disc))
    instance_labels = [
        int(np.median(known_labels[tuple(instance.voxels[instance.body].T)])) if instance.body.any() else 0
        for instance in instances
    ]
    shifts = {
        label - predicted_label
        for label, predicted_label in zip(instance_labels, assignment.labels, strict=True)
        if label
    }
    shift = None
    if len(shifts) == 1:
        shift = shifts.pop()
    elif not shifts and not assignment.uncertainty_reason:
        shift = 0
    filled = np.zeros_like(known_labels)
    for index, (instance, label, predicted_label) in enumerate(
        zip(instances, instance_labels, assignment.labels, strict=True)
    ):
        inferred_label = FIRST_UNNAMED_LABEL + index
        if shift is not None and 0 < predicted_label + shift < 25:
            inferred_label = predicted_label + shift
        is_reliable = instance.body | (instance.vote_residuals < MAX_VOTE_RESIDUAL_MM)
        filled[tuple(instance.voxels[is_reliable].T)] = label or inferred_label
    return np.where(known_labels > 0, known_labels, filled)
