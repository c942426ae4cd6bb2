import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from SpineSynthLib.training.augmentation.mr_acquisition import (
    Scanner,
    add_saturation_band,
    add_speckle,
    simulate_acquisition,
)
from SpineSynthLib.training.augmentation.mr_signal import add_dark_lines, sample_style, scale_marrow, transfer_contrast
from SpineSynthLib.training.data.tissues import Tissue
from SpineSynthLib.training.tensor_ops import blur_patches

NO_DEGRADATION = {"shading": 0, "noise": 0, "blur": 0}


def test_thick_slices_blur_only_each_patch_slice_axis_without_shift():
    signal = torch.zeros(4, 41, 41, 41)
    signal[:, 15:26, 15:26, 15:26] = 1
    scanners = [Scanner(axis, slice_mm=4, **NO_DEGRADATION) for axis in range(3)] + [Scanner(**NO_DEGRADATION)]
    *thick, thin = simulate_acquisition(signal, scanners, torch.Generator()).numpy()
    np.testing.assert_allclose(thin, signal[0], atol=1e-6)
    for axis, actual in enumerate(thick):
        assert ndimage.center_of_mass(actual) == pytest.approx((20, 20, 20), abs=0.25)
        assert [np.take(actual, 14, other).max() > 0.1 for other in range(3)] == [other == axis for other in range(3)]


@given(st.integers(0, 2), st.floats(1, 6), st.floats(0, 0.5), st.floats(-0.25, 0.25))
def test_acquisition_preserves_constant_signal_at_borders(axis, slice_mm, phase, blur):
    scanner = Scanner(axis, slice_mm, shading=0, noise=0, blur=blur, slice_phase=phase)
    np.testing.assert_allclose(
        simulate_acquisition(torch.ones(1, 8, 13, 21), [scanner], torch.Generator()), 1, atol=1e-5
    )


def test_blur_patches_matches_scipy():
    patches = torch.rand(1, 5, 6, 7, generator=torch.Generator().manual_seed(0))
    expected = patches[0].numpy()
    for axis in range(3):
        expected = ndimage.correlate1d(expected, [0.2, 0.6, 0.2], axis, mode="nearest")
    np.testing.assert_allclose(blur_patches(patches, 0.2)[0], expected, atol=1e-6)


def test_transfer_contrast_from_t2_to_t1_darkens_fluid(phantom, phantom_mr):
    tissue = phantom.case.tissue
    style = sample_style("t1", np.random.default_rng(0))
    t1 = transfer_contrast(torch.from_numpy(phantom_mr.array)[None], torch.from_numpy(tissue)[None], [style])[0].numpy()
    before, after = (
        np.median(mr[tissue == Tissue.FLUID]) / np.median(mr[tissue == Tissue.BODY]) for mr in (phantom_mr.array, t1)
    )
    assert after < 1 < before


def test_add_dark_lines_darkens_disc_adjacent_to_bone_and_shifts_water():
    column = [Tissue.BODY] * 3 + [Tissue.ANNULUS] * 5 + [Tissue.BODY] * 3
    tissue, mr = torch.tensor(column)[:, None, None].expand(-1, 3, 3), torch.ones(11, 3, 3)
    assert add_dark_lines(mr, tissue, 0.8, 0, 0)[:, 1, 1].tolist() == pytest.approx(
        [1, 1, 1, 0.2, 1, 1, 1, 0.2, 1, 1, 1]
    )
    assert add_dark_lines(mr, tissue, 0, 0, 0.5)[:, 1, 1].tolist() == pytest.approx(
        [1, 1, 1, 0.5, 1, 1, 1, 1, 1.5, 1, 1]
    )


def test_saturation_band_suppresses_slab_anterior_to_spine_and_spares_spine():
    spine = torch.zeros(4, 120, 4, dtype=torch.bool)
    spine[:2, 90:110], spine[2:, 80:100] = True, True
    mr = add_saturation_band(torch.ones(spine.shape), spine, gap_mm=10, width_mm=40, strength=0.8)
    np.testing.assert_allclose(mr[:, 36:65], 0.2, atol=1e-6)
    assert (mr[:, 70:] == 1).all()
    assert (mr[:, :31] == 1).all()


def test_scale_marrow_applies_each_patch_gain_to_bone_only():
    tissue = torch.full((2, 12, 12, 12), Tissue.ANNULUS)
    tissue[:, 3:9, 3:9, 3:9] = Tissue.BODY
    mr = scale_marrow(torch.ones(tissue.shape), tissue, [0.5, 1.25])
    assert mr[:, 6, 6, 6].tolist() == pytest.approx([0.5, 1.25])
    assert (mr[tissue != Tissue.BODY] == 1).all()


def test_add_speckle_adds_noise_only_within_sphere():
    change = add_speckle(torch.full((30, 30, 30), 2.0), (10, 15, 20), 8, 0.3, torch.Generator()).numpy() - 2
    assert np.linalg.norm(np.argwhere(change) - (10, 15, 20), axis=1).max() < 8
    assert change[change != 0].std() == pytest.approx(0.3, rel=0.1)
