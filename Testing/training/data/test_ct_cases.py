import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.ct_cases import make_ct_case
from SpineSynthLib.training.data.label_morphology import infer_spine_tissues
from SpineSynthLib.training.data.tissues import Tissue, encode_class_set


def test_ct_case_replaces_table_with_air_and_preserves_patient(phantom):
    without_table, labels = (
        np.pad(volume.array, ((0, 0), (0, 20), (0, 0)), constant_values=fill_value)
        for volume, fill_value in ((phantom.ct, -1000), (phantom.vertebrae, 0))
    )
    with_table = without_table.copy()
    with_table[:, -19:-8], with_table[:, -8:-5] = -800, 300
    expected, actual = (
        make_ct_case(ct.astype(np.float32), labels, np.random.default_rng(0)) for ct in (without_table, with_table)
    )
    assert (actual.tissue[:, -18:] == Tissue.AIR).all()
    assert (actual.hu[:, -18:] == -1000).all()
    np.testing.assert_array_equal(actual.tissue[:, :-22], expected.tissue[:, :-22])
    z_indices = np.flatnonzero((labels > 0).any(axis=(1, 2)))
    assert np.mean(actual.tissue > Tissue.LUNG) > 0.95 * np.mean(without_table[z_indices] > -400)


def test_dural_sac_is_wider_at_cervical_levels_and_disjoint_from_bone(phantom):
    lumbar = np.where(phantom.vertebrae.array < SACRUM, phantom.vertebrae.array, 0)
    widths = []
    for shift in (lumbar.max() - 16, lumbar.max() - 8):
        labels = np.where(lumbar > 0, lumbar - shift, 0)
        tissue = infer_spine_tissues(labels, np.random.default_rng(0))
        sac = np.isin(tissue, (Tissue.FLUID, Tissue.CORD))
        assert not (sac & ndimage.binary_dilation(labels > 0)).any()
        widths.append(np.median(sac.any(axis=1).sum(axis=1)[sac.any(axis=(1, 2))]))
    assert widths[1] > 1.2 * widths[0]


@pytest.fixture(scope="module")
def rib_case(phantom):
    """Return a case with unlabelled cortical tubes posterior to three vertebrae, and each tube's centre by label."""
    padding = ((0, 0), (0, 40), (0, 0))
    ct = np.pad(phantom.ct.array, padding).clip(40).astype(np.float32)
    labels, tube_y = np.pad(phantom.vertebrae.array, padding), ct.shape[1] - 22
    z, y = np.ogrid[: ct.shape[0], : ct.shape[1]]
    for label, marrow_radius_mm in ((20, 6), (22, 6), (24, 14)):
        radius_mm = np.hypot(z - phantom.case.centres[label, 0], y - tube_y)
        ct[(radius_mm > marrow_radius_mm) & (radius_mm < marrow_radius_mm + 3), 20:60] = 800
    case = make_ct_case(ct, labels, np.random.default_rng(0))
    cropped_slices = phantom.case.centres[22, 0] - case.centres[22, 0]
    return case, {label: (round(phantom.case.centres[label, 0] - cropped_slices), tube_y, 40) for label in (20, 22, 24)}


def test_ct_case_fills_marrow_of_rib_but_not_larger_cavity(rib_case):
    case, centres = rib_case
    assert case.tissue[centres[22]] == Tissue.OTHER_BONE
    assert case.tissue[centres[24]] == Tissue.SOFT


def test_ct_case_allows_unlabelled_bone_to_be_vertebra_only_near_end_of_labels(rib_case):
    case, centres = rib_case
    assert case.allowed[centres[22]] == encode_class_set(Anatomy.OTHER_BONE)
    assert case.allowed[centres[20]] == encode_class_set(Anatomy.BODY, Anatomy.ARCH, Anatomy.SACRUM, Anatomy.OTHER_BONE)
    assert Tissue.OTHER_BONE in case.anchors
