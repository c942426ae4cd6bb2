import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.imaging.mask_operations import (
    compute_squared_depths,
    dilate_mask,
    find_mask_indices,
    select_rows,
    sum_neighbourhoods,
)

MASK = np.random.default_rng(0).random((9, 14, 11)) < 0.02


def test_find_mask_indices_equals_argwhere_for_transposed_view():
    np.testing.assert_array_equal(find_mask_indices(MASK.T), np.argwhere(MASK.T))


def test_select_rows_equals_boolean_indexing():
    rows = np.argwhere(MASK)
    np.testing.assert_array_equal(select_rows(rows, rows[:, 1] > 5), rows[rows[:, 1] > 5])


@pytest.mark.parametrize("radii", [(1, 1, 1), (0, 2, 3), (12, 1, 0)])
def test_sum_neighbourhoods_equals_correlation_with_ones(radii):
    values = MASK.astype(np.int16)
    expected = ndimage.correlate(values, np.ones(2 * np.array(radii) + 1), mode="constant")
    np.testing.assert_array_equal(sum_neighbourhoods(values, radii), expected)


@pytest.mark.parametrize("radius", [1, 2])
def test_dilate_mask_equals_maximum_filter(radius):
    np.testing.assert_array_equal(dilate_mask(MASK, radius), ndimage.maximum_filter(MASK, 2 * radius + 1))


@pytest.mark.parametrize("mask", [~MASK, np.ones((40, 35, 51), bool), np.ones((1, 1, 1), bool), ~dilate_mask(MASK, 1)])
def test_compute_squared_depths_equals_squared_distance_transform(mask):
    expected = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1, 1:-1] ** 2
    np.testing.assert_allclose(compute_squared_depths(mask), expected)
