import numpy as np
import pytest
from hypothesis import given

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.validation.metrics import compute_agreement, compute_hu_error
from Testing.helpers import make_matrix, matrix_strategy


def make_slab(stop):
    """Return a mask that fills the image below z = `stop`, so that its only boundary is one plane."""
    return np.broadcast_to((np.arange(20) < stop)[:, None, None], (20, 6, 7))


@given(matrix_strategy(shear=0))
def test_surface_distances_equal_gap_between_parallel_planes(ijk_to_lps):
    predicted = Volume(make_slab(8), ijk_to_lps)
    result, gap_mm = compute_agreement(predicted, make_slab(11)), 3 * predicted.grid.spacing_zyx_mm[0]
    assert result.dice == pytest.approx(16 / 19)
    assert (result.surface_mm, result.hausdorff95_mm, result.hausdorff_mm) == pytest.approx((gap_mm,) * 3)


def test_outlier_voxel_affects_hausdorff_but_not_95th_percentile():
    predicted = make_slab(8).copy()
    predicted[17, 3, 3] = True
    result = compute_agreement(Volume(predicted, make_matrix((1, 1, 2))), make_slab(8))
    assert (result.hausdorff_mm, result.hausdorff95_mm, result.surface_mm) == pytest.approx((20, 0, 20 / 85))


def test_agreement_ignores_voxels_outside_field_of_view():
    inside = np.broadcast_to(np.arange(7) < 4, (20, 6, 7))
    result = compute_agreement(Volume(make_slab(8) & inside, make_matrix()), make_slab(9), inside)
    assert (result.dice, result.surface_mm) == pytest.approx((16 / 17, 1))


def test_agreement_has_no_distances_for_empty_prediction():
    result = compute_agreement(Volume(make_slab(0), make_matrix()), make_slab(8))
    assert (result.dice, result.surface_mm, result.hausdorff_mm) == (0, None, None)


def test_coverage_is_90_percent_for_calibrated_laplace_errors():
    rng = np.random.default_rng(0)
    scale = rng.uniform(10, 90, 200_000)
    result = compute_hu_error(rng.laplace(0, scale), np.zeros(len(scale)), scale * np.sqrt(2))
    assert (result.mae_hu, result.bias_hu) == pytest.approx((50, 0), abs=0.5)
    assert result.coverage_90 == pytest.approx(0.9, abs=0.003)
