"""Cases from unlabelled CT that the generator segments. They add real HU and more bone shapes."""

from dataclasses import replace

import numpy as np

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.anatomy.segmentation.centre_clustering import find_instances
from SpineSynthLib.anatomy.segmentation.level_assignment import assign_levels
from SpineSynthLib.anatomy.segmentation.level_evidence import collect_column_evidence
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.training.data.case import FIRST_UNNAMED_LABEL, Case
from SpineSynthLib.training.data.ct_cases import make_ct_case, normalise_ct
from SpineSynthLib.training.data.mr_pseudo_labels import Prediction, predict_anatomy
from SpineSynthLib.training.data.preprocessing import load_working_image
from SpineSynthLib.training.data.sources import Source
from SpineSynthLib.training.data.tissues import ALL_CLASSES

MAX_SLICE_MM = 2.6
MIN_BODY_AND_ARCH_MM3 = 1500
MIN_WHOLE_VERTEBRAE = 3
MIN_SACRUM_MM3, MAX_SACRUM_DISTANCE_MM = 5000, 60


def pseudo_label_ct(source: Source, generator: Generator, device: Device) -> Case | None:
    """Return a pseudo-labelled case, or None if slices exceed MAX_SLICE_MM or too few vertebrae are found."""
    assert source.image
    if read_volume(source.image).grid.spacing_zyx_mm.max() > MAX_SLICE_MM:
        return None
    ct = load_working_image(source).array
    return make_pseudo_labelled_case(
        ct, predict_anatomy(generator, normalise_ct(ct), np.full(ct.shape, ALL_CLASSES), device, cervical_arch_odds=1)
    )


def make_pseudo_labelled_case(ct: Array, prediction: Prediction) -> Case | None:
    """Return a case without level targets, or None with fewer than MIN_WHOLE_VERTEBRAE whole vertebrae."""
    classes, instance_maps = prediction.classes, prediction.instance_maps
    instances = find_instances(np.isin(classes, (Anatomy.BODY, Anatomy.ARCH)), classes == Anatomy.BODY, instance_maps)
    whole_count = sum(
        min(instance.body.sum(), (~instance.body).sum()) > MIN_BODY_AND_ARCH_MM3 for instance in instances
    )
    if whole_count < MIN_WHOLE_VERTEBRAE:
        return None
    sacrum = classes == Anatomy.SACRUM
    near_lowest = np.linalg.norm(np.argwhere(sacrum) - instances[0].centre, axis=1) < MAX_SACRUM_DISTANCE_MM
    sacrum &= np.count_nonzero(near_lowest) > MIN_SACRUM_MM3
    labels = np.where(sacrum, np.uint8(SACRUM), np.uint8(0))
    evidence = collect_column_evidence(instances, instance_maps, sacrum, classes == Anatomy.DISC)
    for instance, label in zip(instances, assign_levels(evidence).labels, strict=True):
        labels[tuple(instance.voxels.T)] = label
    case = make_ct_case(ct, labels, np.random.default_rng(0))
    is_vertebra = (case.vertebrae > 0) & (case.vertebrae != SACRUM)
    return replace(
        case, vertebrae=np.where(is_vertebra, case.vertebrae + np.uint8(FIRST_UNNAMED_LABEL), case.vertebrae)
    )
