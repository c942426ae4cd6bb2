import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.morphometry.spine_model import fit_spine_model
from SpineSynthLib.anatomy.partition.network import SHIPPED_WEIGHTS
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from Testing.helpers import compute_dice_score


def fit_full_view_model(labels):
    return fit_spine_model(labels, labels.with_array(np.ones(labels.array.shape, bool)))


def compute_body_dice_scores(labels, reference):
    bodies = fit_full_view_model(labels).bodies.array
    return [compute_dice_score(bodies == label, reference == label) for label in np.unique(reference)[1:]]


def test_shipped_weights_are_under_3_mb():
    assert SHIPPED_WEIGHTS.stat().st_size < 3_000_000


def test_partition_recovers_bodies_of_small_phantom_with_severe_curve_and_rotation():
    child = make_phantom(PhantomSpec(90, 40, top=3, apex=17, half_span=4, scale=0.65, seed=200))
    scores = compute_body_dice_scores(child.vertebrae, child.bodies.array)
    assert np.mean(scores) > 0.99
    assert min(scores) > 0.98


def test_partition_preserves_bodies_without_arches(phantom):
    assert min(compute_body_dice_scores(phantom.bodies, phantom.bodies.array)) > 0.999


@pytest.mark.parametrize("width_mm", [12, 26])
def test_partition_recovers_bodies_in_thin_slab_with_disconnected_arches(phantom, width_mm):
    start_x = round(ndimage.center_of_mass(phantom.bodies.array > 0)[2]) - width_mm // 2
    slab = np.s_[:, :, start_x : start_x + width_mm]
    assert min(compute_body_dice_scores(phantom.vertebrae.crop(slab), phantom.bodies.array[slab])) > 0.98


def test_partition_finds_no_body_in_isolated_arch(phantom):
    labels = phantom.vertebrae.with_array(phantom.vertebrae.array * (phantom.bodies.array != 20))
    model = fit_full_view_model(labels)
    assert np.count_nonzero(model.bodies.array == 20) < 0.05 * np.count_nonzero(labels.array == 20)
    assert 20 not in model.vertebrae
