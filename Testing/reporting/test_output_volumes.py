import numpy as np
import pytest

from SpineSynthLib.imaging.resampling import reslice_volume
from SpineSynthLib.imaging.volume import AIR_HU, Grid, Volume
from SpineSynthLib.reporting.output_volumes import compute_padding_weights, iterate_hu_slabs, iterate_review_slabs
from SpineSynthLib.reporting.result_types import SynthesisVolumes
from SpineSynthLib.reporting.review_map import compute_review_values


def make_shifted_grid(shape, shift_x_mm):
    matrix = np.eye(4)
    matrix[0, 3] = shift_x_mm
    return Grid(shape, matrix)


@pytest.mark.parametrize(("role", "inside_hu", "outside_hu"), [("ct", 250, AIR_HU), ("aleatoric", 80, 0)])
def test_labelled_voxels_beside_padding_are_interpolated_without_it(monkeypatch, role, inside_hu, outside_hu):
    monkeypatch.setattr("SpineSynthLib.imaging.volume.SLAB_VOXELS", 2 * 8 * 10)
    scanned = Volume(np.broadcast_to(np.arange(10) < 6, (8, 8, 10)), np.eye(4))
    ct, sigma = (scanned.with_array(np.where(scanned.array, *np.float32(pair))) for pair in ((250, AIR_HU), (80, 0)))
    volumes = SynthesisVolumes(ct, ct, sigma, sigma, sigma, scanned)
    grid = make_shifted_grid((8, 8, 10), 0.4)
    labels = Volume(np.zeros(grid.shape_zyx, np.uint8), grid.ijk_to_lps)
    labels.array[3:7, 2:6, 2:7] = 20

    actual = np.concatenate(list(iterate_hu_slabs(volumes, role, grid, compute_padding_weights(volumes, labels))))
    assert (actual[3:7, 2:6, :6] == inside_hu).all()
    assert (actual[:3, :, 5] == round(0.6 * inside_hu + 0.4 * outside_hu)).all()
    assert (actual[..., 6:] == outside_hu).all()


def test_scanned_air_beside_a_label_is_not_padding():
    scanned = Volume(np.ones((8, 8, 10), bool), np.eye(4))
    ct = scanned.with_array(np.where(np.arange(10) < 6, 250, AIR_HU) * scanned.array.astype(np.float32))
    labels = Volume(np.full(ct.array.shape, 20, np.uint8), make_shifted_grid(ct.array.shape, 0.4).ijk_to_lps)
    assert not compute_padding_weights(SynthesisVolumes(ct, ct, ct, ct, ct, scanned), labels).weights.size


def test_review_slabs_equal_interpolation_of_whole_volume():
    bone = Volume(np.zeros((8, 8, 10), np.float32), np.eye(4))
    bone.array[2:5, :4, 3:6] = 0.5
    grid = make_shifted_grid((8, 8, 10), 0.25)
    labels = Volume(np.zeros(grid.shape_zyx, np.uint8), grid.ijk_to_lps)
    epistemic = bone.with_array(np.random.default_rng(0).uniform(0, 90, bone.array.shape).astype(np.float32))
    actual = np.concatenate(list(iterate_review_slabs(bone, epistemic, labels, labels)))
    expected = compute_review_values(labels.array, reslice_volume(bone, grid), reslice_volume(epistemic, grid))
    np.testing.assert_allclose(actual, expected, atol=1 / 2048)
