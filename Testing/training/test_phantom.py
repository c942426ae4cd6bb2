import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.errors import InputError
from SpineSynthLib.training.data.label_morphology import infer_spine_tissues
from SpineSynthLib.training.data.tissues import ANATOMY_BY_TISSUE, Tissue
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from Testing.helpers import compute_dice_score


def compute_body_tilt_deg(phantom, label):
    """Return the coronal tilt of the principal axis of the body `label`."""
    body = phantom.bodies.array == label
    centre = np.argwhere(body).mean(axis=0)
    axes = np.linalg.eigh(np.cov((np.argwhere(body) - centre).T))[1]
    principal_axis = axes[:, -1] * np.sign(axes[2, -1])
    return np.degrees(np.arctan2(principal_axis[0], principal_axis[2]))


@pytest.mark.parametrize("cobb_deg", [0, 35, -80])
def test_phantom_has_specified_cobb_angle_side_and_rotation(cobb_deg):
    phantom = make_phantom(PhantomSpec(cobb_deg, rotation_deg=cobb_deg / 4, top=17, apex=20, half_span=3, scale=0.7))
    landmarks = phantom.landmarks
    upper, lower = (
        landmarks["T10-upper_left"] - landmarks["T10-upper_right"],
        landmarks["L4-lower_left"] - landmarks["L4-lower_right"],
    )
    assert np.degrees(np.arctan2(lower[2], lower[0]) - np.arctan2(upper[2], upper[0])) == pytest.approx(cobb_deg)
    assert compute_body_tilt_deg(phantom, 23) - compute_body_tilt_deg(phantom, 17) == pytest.approx(cobb_deg, abs=3)
    apex_offset_x = (
        landmarks["L1-upper_centre"][0] - (landmarks["T10-upper_centre"][0] + landmarks["L4-upper_centre"][0]) / 2
    )
    assert np.sign(round(apex_offset_x)) == -np.sign(cobb_deg)
    pedicle_axis = landmarks["L1-pedicle_left"] - landmarks["L1-pedicle_right"]
    assert np.degrees(np.arcsin(-pedicle_axis[1] / np.linalg.norm(pedicle_axis))) == pytest.approx(cobb_deg / 4, abs=1)
    assert set(np.unique(phantom.case.tissue)) >= {Tissue.OTHER_BONE, Tissue.CORD, Tissue.AIR, Tissue.SACRUM}


def test_phantom_vertebrae_are_connected_and_contain_their_landmarks(phantom):
    labels = phantom.vertebrae
    assert np.unique(labels.array).tolist() == [0, 20, 21, 22, 23, 24, 26]
    for level in range(1, 6):
        assert ndimage.label(labels.array == 19 + level, np.ones((3, 3, 3)))[1] == 1
        for name in ("pedicle_left", "pedicle_right", "transverse_left", "transverse_right", "spinous"):
            index = labels.grid.to_index(phantom.landmarks[f"L{level}-{name}"]).round().astype(int)
            assert labels.array[tuple(index)] == 19 + level


def test_phantom_ct_t1_and_t2_have_expected_tissue_contrast(phantom):
    def compute_median(volume, tissue):
        return np.median(volume.array[phantom.case.tissue == tissue])

    assert compute_median(phantom.ct, Tissue.AIR) == -1000
    assert (
        compute_median(phantom.ct, Tissue.FLUID)
        < compute_median(phantom.ct, Tissue.ANNULUS)
        < 150
        < compute_median(phantom.ct, Tissue.BODY)
    )
    t1, t2 = phantom.mr("t1"), phantom.mr("t2")
    assert compute_median(t1, Tissue.FLUID) < compute_median(t1, Tissue.BODY)
    assert compute_median(t2, Tissue.FLUID) > 2 * compute_median(t2, Tissue.BODY)


def test_infer_spine_tissues_recovers_bodies_discs_and_canal(phantom):
    predicted = ANATOMY_BY_TISSUE[infer_spine_tissues(phantom.vertebrae.array, np.random.default_rng(0))]
    reference = ANATOMY_BY_TISSUE[phantom.case.tissue]
    for tissue, min_dice in ((Tissue.BODY, 0.95), (Tissue.ANNULUS, 0.8), (Tissue.FLUID, 0.6)):
        assert (
            compute_dice_score(predicted == ANATOMY_BY_TISSUE[tissue], reference == ANATOMY_BY_TISSUE[tissue])
            > min_dice
        )


def test_infer_spine_tissues_labels_arch_of_truncated_vertebra_as_arch(phantom):
    below_l1 = np.argwhere(phantom.bodies.array == 20)[:, 0].min() + 1
    labels = phantom.vertebrae.array[:below_l1]
    arch = (labels == 20) & (phantom.case.tissue[:below_l1] == Tissue.ARCH)
    assert arch.sum() > 600
    assert (infer_spine_tissues(labels, np.random.default_rng(0))[arch] == Tissue.ARCH).mean() > 0.95


def test_infer_spine_tissues_separates_adjacent_bodies_by_disc(phantom):
    labels = phantom.vertebrae.array
    is_disc = np.isin(phantom.case.tissue, (Tissue.ANNULUS, Tissue.NUCLEUS))
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    tissue = infer_spine_tissues(np.where(is_disc, labels[tuple(nearest)], labels), np.random.default_rng(0))
    assert ndimage.label(tissue == Tissue.BODY)[1] == 5


def test_phantom_spec_raises_input_error_for_cobb_angle_over_90():
    with pytest.raises(InputError, match=r"at most 90.*cobb_deg=200"):
        PhantomSpec(cobb_deg=200)
