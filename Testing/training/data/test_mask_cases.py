import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.training.data.mask_cases import ORGAN_MUSCLES, make_spine_mask_case, make_trunk_mask_case
from SpineSynthLib.training.data.tissues import Tissue, compute_cortex_fraction

pytestmark = pytest.mark.slow

HIP_LABEL = 77


@pytest.fixture(scope="module")
def organs(phantom):
    """The phantom's vertebrae in TotalSegmentator's numbers, with muscle around them and a hip bone 2 mm away."""
    labels = np.pad(phantom.vertebrae.array, ((0, 0), (0, 40), (0, 0)))
    organs = np.where((labels > 0) & (labels < 25), 51 - labels, 0).astype(np.uint8)
    organs[ndimage.maximum_filter(labels > 0, 31) & (labels == 0)] = ORGAN_MUSCLES[0]
    z, y, x = np.argwhere(labels == 24).mean(axis=0).astype(int)
    hip = np.zeros(labels.shape, bool)
    hip[z - 20 : z + 20, y - 25 : y + 10, x + 15 : x + 50] = True
    organs[hip & ~ndimage.maximum_filter(labels > 0, 5)] = HIP_LABEL
    return organs


@pytest.fixture(scope="module")
def trunk(organs):
    return make_trunk_mask_case(organs, np.random.default_rng(0))


def test_labelled_trunk_muscle_has_less_fat_than_generated_muscle(organs, trunk):
    paraspinal = make_spine_mask_case(trunk.vertebrae, np.random.default_rng(0))
    core = ndimage.minimum_filter(organs == ORGAN_MUSCLES[0], 7) & (trunk.tissue == Tissue.SOFT)
    assert np.mean(trunk.image[core] > 0.4) < 0.7 * np.mean(paraspinal.image[core] > 0.4)


def test_pelvis_has_thicker_cortex_than_vertebral_body_and_keeps_its_marrow(organs, trunk):
    hip = organs == HIP_LABEL
    assert trunk.image[hip].sum() > 2 * compute_cortex_fraction(trunk.tissue)[hip].sum()
    assert np.median(trunk.hu[hip & ~ndimage.binary_erosion(hip)]) > 800
    assert trunk.hu[ndimage.binary_erosion(hip, iterations=6)].max() < 260


def test_joint_between_pelvis_and_spine_has_no_fat(organs, trunk):
    gap = ndimage.binary_dilation(organs == HIP_LABEL) & ndimage.binary_dilation(trunk.vertebrae > 0, iterations=2)
    assert np.mean(trunk.tissue[gap] == Tissue.SOFT) == 0


def test_trunk_has_thicker_subcutaneous_fat_than_spine_mask(organs, trunk):
    distance_mm = ndimage.distance_transform_edt(organs == 0)
    is_fat = (trunk.tissue == Tissue.SOFT) & (trunk.image > 0.9)
    assert distance_mm[is_fat].max() > 35
