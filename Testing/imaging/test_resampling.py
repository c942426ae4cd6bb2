import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import example, given
from scipy import ndimage

from SpineSynthLib.imaging.resampling import (
    compute_field_of_view,
    make_working_grid,
    resample_labels,
    resample_to_working_grid,
    resample_volume,
    reslice_volume,
)
from SpineSynthLib.imaging.volume import Grid, Volume, compute_bounding_box
from Testing.helpers import (
    AXIS_ORDERS,
    compute_centroid,
    get_voxel_positions,
    make_matrix,
    make_noise_volume,
    matrix_strategy,
    reorder_axes,
)


@given(matrix_strategy())
def test_working_grid_round_trip_preserves_centroid(ijk_to_lps):
    offsets = np.moveaxis(np.indices((24, 26, 28)), 0, -1) - (11.3, 13.6, 12.2)
    marker = Volume(np.exp(-(offsets**2).sum(axis=-1) / 12).astype(np.float32), ijk_to_lps)
    working_volume = resample_to_working_grid(marker, 1.0)
    assert compute_centroid(working_volume) == pytest.approx(compute_centroid(marker), abs=0.05)
    assert compute_centroid(resample_volume(working_volume, marker.grid)) == pytest.approx(
        compute_centroid(marker), abs=0.05
    )


@given(matrix_strategy())
def test_reslice_volume_reproduces_linear_field_across_slabs(ijk_to_lps):
    scan = Grid((9, 11, 13), ijk_to_lps)
    working_grid = make_working_grid(scan, 1.0)
    source = Volume(get_voxel_positions(working_grid) @ (1, -2, 3), working_grid.ijk_to_lps)
    actual = np.concatenate([reslice_volume(source, scan.crop(np.s_[z : z + 4, :, :]), np.nan) for z in (0, 4, 8)])
    assert np.isfinite(actual).all()
    inner = np.s_[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(actual[inner], (get_voxel_positions(scan) @ (1, -2, 3))[inner], atol=0.01)


def test_resample_to_working_grid_is_invariant_to_axis_order():
    scan = make_noise_volume(ijk_to_lps=make_matrix((0.5, 0.9, 3), origin=(3, 4, 5)))
    scan = scan.with_array(scan.array.astype(np.float32))
    expected = resample_to_working_grid(scan, 1.0)
    assert len(AXIS_ORDERS) == 48
    for order, flips in AXIS_ORDERS:
        actual = resample_to_working_grid(reorder_axes(scan, order, flips), 1.0)
        np.testing.assert_allclose(actual.ijk_to_lps, expected.ijk_to_lps, atol=1e-9)
        np.testing.assert_allclose(actual.array, expected.array, atol=1e-3)


@given(matrix_strategy())
def test_field_of_view_has_volume_of_scan(ijk_to_lps):
    scan = Grid((20, 22, 24), ijk_to_lps)
    inside = compute_field_of_view(scan, make_working_grid(scan, 1.0))
    assert inside.sum() == pytest.approx(20 * 22 * 24 * scan.voxel_mm3, rel=0.2)


@given(matrix_strategy())
@example(np.diag([1.25, -2.0, 0.5, 1]))
def test_field_of_view_equals_resampled_mask(ijk_to_lps):
    scan = Volume(np.ones((11, 9, 14), np.uint8), ijk_to_lps)
    working_grid = make_working_grid(scan.grid, 0.83)
    padded_matrix = working_grid.ijk_to_lps.copy()
    padded_matrix[:3, 3] -= np.pi
    grid = Grid(tuple(size + 8 for size in working_grid.shape_zyx), padded_matrix)
    expected = resample_volume(scan, grid, sitk.sitkNearestNeighbor, outside=0).array > 0
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(compute_field_of_view(scan.grid, grid), expected)


@given(matrix_strategy())
def test_resample_labels_preserves_values_and_centroids(ijk_to_lps):
    array = np.zeros((20, 20, 20), np.uint8)
    array[4:10, 4:16, 4:16], array[10:16, 4:16, 4:16] = 20, 99
    labels = Volume(array, ijk_to_lps)
    resampled = resample_labels(labels, make_working_grid(labels.grid, 0.7))
    assert set(np.unique(resampled.array)) == {0, 20, 99}
    for label in (20, 99):
        expected = compute_centroid(labels.with_array(array == label))
        assert compute_centroid(resampled.with_array(resampled.array == label)) == pytest.approx(expected, abs=0.4)


@given(matrix_strategy())
def test_crop_preserves_voxel_positions(ijk_to_lps):
    volume = make_noise_volume(ijk_to_lps=ijk_to_lps)
    mask = np.zeros(volume.array.shape, bool)
    mask[1, 5, 7] = mask[4, 6, 13] = True
    box = compute_bounding_box(mask, 2)
    assert box == np.s_[0:7, 3:9, 5:14]
    np.testing.assert_allclose(
        get_voxel_positions(volume.crop(box).grid), get_voxel_positions(volume.grid)[box], atol=1e-9
    )


def test_resample_to_working_grid_blurs_fine_axes_like_scipy():
    array = np.random.default_rng(0).random((24, 26, 28), np.float32)
    scan = Volume(array, make_matrix((0.25, 0.5, 0.4)))
    sigma_zyx = np.sqrt(np.array([2.5, 2, 4]) ** 2 - 1) / 2.355
    blurred = scan.with_array(ndimage.gaussian_filter(array, sigma_zyx, mode="nearest", truncate=2.5))
    actual = resample_to_working_grid(scan, 1.0)
    np.testing.assert_allclose(actual.array, resample_volume(blurred, actual.grid).array, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_resample_to_working_grid_returns_float32_and_preserves_input(dtype):
    array = np.random.default_rng(0).integers(-1000, 1000, (12, 12, 12)).astype(dtype)
    scan = Volume(array.copy(), make_matrix((0.5, 0.5, 0.5)))
    actual = resample_to_working_grid(scan, 1.0).array
    assert actual.dtype == np.float32
    assert actual.std() < 0.5 * array.std()
    np.testing.assert_array_equal(scan.array, array)


def test_resample_labels_is_independent_of_slab_size(monkeypatch):
    array = np.zeros((20, 20, 20), np.uint8)
    array[4:10, 4:16, 4:16], array[10:16, 6:14, 4:16] = 20, 21
    labels = Volume(array, make_matrix(angles_deg=(20, 30, 10)))
    grid = make_working_grid(labels.grid, 0.7)
    expected = resample_labels(labels, grid).array
    monkeypatch.setattr("SpineSynthLib.imaging.resampling.LABEL_SLAB_VOXELS", 3000)
    np.testing.assert_array_equal(resample_labels(labels, grid).array, expected)
