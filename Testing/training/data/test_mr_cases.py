import numpy as np
import pytest
import torch
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.augmentation.spatial import CaseTensors, extract_patches
from SpineSynthLib.training.data.label_morphology import find_label_contacts
from SpineSynthLib.training.data.mr_cases import make_mr_case
from SpineSynthLib.training.data.mr_pseudo_labels import Prediction, pseudo_label_case
from SpineSynthLib.training.data.preprocessing import prepare_case
from SpineSynthLib.training.data.sources import Source
from SpineSynthLib.training.data.tissues import (
    ALL_CLASSES,
    ANATOMY_BY_TISSUE,
    CLASS_SET_BY_TISSUE,
    Tissue,
    encode_class_set,
)
from Testing.training.helpers import make_exact_instance_maps


@pytest.fixture(scope="module")
def case(phantom, phantom_mr):
    return make_mr_case(
        phantom_mr.array, phantom.bodies.array, bodies_only=True, fat_is_dark=False, loose_outlines=False
    )


def test_body_labels_allow_reference_class_of_unlabelled_tissues(phantom, case):
    reference = phantom.case.tissue
    for tissue in (Tissue.BODY, Tissue.ARCH, Tissue.SACRUM, Tissue.NUCLEUS, Tissue.CORD, Tissue.AIR):
        assert (case.allowed[reference == tissue] & CLASS_SET_BY_TISSUE[tissue] > 0).mean() > 0.9, tissue.name
    assert (case.allowed[reference == Tissue.BOWEL] & encode_class_set(Anatomy.BODY, Anatomy.ARCH) == 0).mean() > 0.9
    assert (case.allowed[reference == Tissue.AIR] == encode_class_set(Anatomy.GAS)).mean() > 0.8


@pytest.mark.parametrize(("slice_mm", "is_ambiguous"), [(5, True), (1, False)])
def test_labels_are_ambiguous_between_thick_slices_and_exact_at_their_centres(
    phantom, phantom_mr, tmp_path, slice_mm, is_ambiguous
):
    vertebrae = np.where(phantom.vertebrae.array == SACRUM, 0, phantom.vertebrae.array)
    labels = Volume(vertebrae[..., ::slice_mm].copy(), phantom_mr.ijk_to_lps @ np.diag([slice_mm, 1, 1, 1]))
    write_volume(phantom_mr, tmp_path / "mr.nii")
    write_volume(labels, tmp_path / "labels.nii")
    allowed = prepare_case(Source("1", "MR", tmp_path / "mr.nii", tmp_path / "labels.nii", "whole")).allowed
    allows_vertebra = allowed & encode_class_set(Anatomy.BODY, Anatomy.ARCH) > 0
    allows_both = allows_vertebra & (allowed & encode_class_set(Anatomy.SOFT) > 0)

    centres = np.arange(0, vertebrae.shape[2] - 5, 5)
    before, after = vertebrae[..., centres] > 0, vertebrae[..., centres + 5] > 0
    crosses_boundary = before != after
    assert crosses_boundary.sum() > 1000
    assert allows_both[..., centres + 2][crosses_boundary].mean() == pytest.approx(int(is_ambiguous), abs=0.15)
    assert allows_both[..., centres][crosses_boundary].mean() < 0.15
    assert (allows_vertebra[..., centres] == before)[crosses_boundary].mean() > 0.85


def test_pseudo_labels_resolve_only_ambiguous_confident_voxels(phantom, case):
    classes, arch = ANATOMY_BY_TISSUE[phantom.case.tissue], phantom.case.tissue == Tissue.ARCH
    known = case.allowed == CLASS_SET_BY_TISSUE[case.tissue]
    instance_maps = make_exact_instance_maps(phantom)
    confident, unconfident = (
        pseudo_label_case(case, Prediction(classes, np.full(arch.shape, probability, np.float32), instance_maps))
        for probability in (0.99, 0.5)
    )
    assigned = arch & (confident.vertebrae > 0)
    assert assigned.sum() > 0.6 * arch.sum()
    assert (confident.vertebrae[assigned] == phantom.vertebrae.array[assigned]).mean() > 0.97
    assert (confident.allowed[arch] == encode_class_set(Anatomy.ARCH)).mean() > 0.9
    assert np.median(confident.hu[arch]) > 250
    np.testing.assert_array_equal(confident.allowed[known], case.allowed[known])
    without_contact = arch & ~find_label_contacts(phantom.vertebrae.array)
    np.testing.assert_array_equal(unconfident.allowed[without_contact], case.allowed[without_contact])
    assert (confident.allowed[classes == Anatomy.SOFT] & encode_class_set(Anatomy.ARCH) == 0).mean() > 0.95


def test_pseudo_labels_separate_fused_bodies(phantom, phantom_mr):
    unlabelled = make_mr_case(phantom_mr.array, None, bodies_only=False, fat_is_dark=False, loose_outlines=False)
    classes = ANATOMY_BY_TISSUE[phantom.case.tissue]
    classes[classes == Anatomy.DISC] = Anatomy.BODY
    actual = pseudo_label_case(
        unlabelled, Prediction(classes, np.ones(classes.shape, np.float32), make_exact_instance_maps(phantom))
    )
    components, _ = ndimage.label(actual.allowed == encode_class_set(Anatomy.BODY))
    assert (np.bincount(components.ravel())[1:] > 1000).sum() == 5


def test_extract_patches_aligns_labels_and_allows_all_classes_outside_case(case):
    positions = torch.from_numpy(np.mgrid[100:120, 50:80, -4:60].astype(np.float32))
    patch = CaseTensors(*(part[0].numpy() for part in extract_patches([CaseTensors.from_case(case)], positions[None])))
    np.testing.assert_allclose(patch.image[..., 4:], case.image[100:120, 50:80, :60], atol=1e-4)
    np.testing.assert_array_equal(patch.allowed[..., 4:], case.allowed[100:120, 50:80, :60])
    assert (patch.allowed[..., :4] == ALL_CLASSES).all()


@pytest.mark.parametrize(("probability", "is_resolved"), [(0.95, True), (0.5, False)])
def test_pseudo_labels_distinguish_gas_from_dark_tissue_near_spine(phantom, phantom_mr, probability, is_resolved):
    classes, mr = ANATOMY_BY_TISSUE[phantom.case.tissue], phantom_mr.array.copy()
    z, y, x = phantom.case.centres[22].astype(int)
    lung, muscle = (np.s_[z - 5 : z + 5, y - 5 : y + 5, x + side - 4 : x + side + 4] for side in (35, -35))
    mr[lung], mr[muscle], classes[lung] = 0, 0, Anatomy.GAS
    unlabelled = make_mr_case(mr, None, bodies_only=False, fat_is_dark=False, loose_outlines=False)
    actual = pseudo_label_case(
        unlabelled, Prediction(classes, np.full(mr.shape, probability, np.float32), make_exact_instance_maps(phantom))
    )
    assert actual.allowed[z, y, x + 35] == (encode_class_set(Anatomy.GAS) if is_resolved else ALL_CLASSES)
    assert actual.allowed[z, y, x - 35] == (encode_class_set(Anatomy.SOFT) if is_resolved else ALL_CLASSES)
    assert (actual.hu[z, y, x + 35] < -500) == is_resolved
