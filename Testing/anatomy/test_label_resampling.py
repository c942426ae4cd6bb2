import numpy as np
import pytest
from scipy import special

from SpineSynthLib.anatomy.label_resampling import resample_vertebra_labels
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.reporting.volume_encoding import decode_volumes, encode_volumes

WORKING_GRID = Grid((32, 32, 32), np.eye(4))
SCAN_GRID = Grid((44, 44, 9), np.diag([3.3, 0.7, 0.7, 1]))


def compute_depth_mm(grid, seed):
    """Return the signed distance to a random sphere, positive inside."""
    rng = np.random.default_rng(seed)
    points = grid.to_lps(np.moveaxis(np.indices(grid.shape_zyx), 0, -1))
    return rng.uniform(7, 11) - np.linalg.norm(points - rng.uniform(14, 17, 3), axis=-1)


def make_sphere(seed):
    probability = Volume(special.expit(compute_depth_mm(WORKING_GRID, seed)).astype(np.float32), np.eye(4))
    return probability.with_array((probability.array > 0.5) * np.uint8(20)), probability


@pytest.mark.parametrize("seed", range(4))
def test_probability_locates_outline_between_voxels(seed):
    labels, probability = make_sphere(seed)
    expected = (compute_depth_mm(SCAN_GRID, seed) > 0) * 20
    error_count = (resample_vertebra_labels(labels, probability, SCAN_GRID).array != expected).sum()
    assert error_count < 0.25 * (resample_labels(labels, SCAN_GRID).array != expected).sum()


@pytest.mark.parametrize("seed", range(4))
def test_probability_never_overrides_label_at_voxel_centre(seed):
    labels, probability = make_sphere(seed)
    random = probability.with_array(np.random.default_rng(seed).random(WORKING_GRID.shape_zyx, np.float32))
    actual = resample_vertebra_labels(labels, random, Grid((63, 63, 63), np.diag([0.5, 0.5, 0.5, 1])))
    np.testing.assert_array_equal(actual.array[::2, ::2, ::2], labels.array)


@pytest.mark.parametrize("value", [0, 1])
def test_labels_that_contradict_probability_keep_their_size(value):
    labels, probability = make_sphere(0)
    actual = resample_vertebra_labels(labels, probability.with_array(np.full_like(probability.array, value)), SCAN_GRID)
    assert (actual.array != resample_labels(labels, SCAN_GRID).array).sum() < 0.01 * np.count_nonzero(actual.array)


def test_stored_probability_gives_equal_labels():
    labels, probability = make_sphere(1)
    stored = decode_volumes(encode_volumes({"bone": probability}))["bone"]
    grid = Grid((100, 100, 100), np.diag([0.31, 0.31, 0.31, 1]))
    np.testing.assert_array_equal(*(resample_vertebra_labels(labels, p, grid).array for p in (probability, stored)))
