import numpy as np
import pytest

from SpineSynthLib.training.augmentation.batch_parameters import BatchParameterDataset
from SpineSynthLib.training.augmentation.patch_parameters import (
    KNOT_SPACING_MM,
    UNWARPED_PROBABILITIES,
    sample_patch_parameters,
)
from SpineSynthLib.training.augmentation.spatial import make_knots
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.preprocessing import Pool
from SpineSynthLib.training.distributed import ProcessGroup

SLAB_CASE, WIDE_CASE = (Case(*[np.zeros((60, 60, width_mm), np.uint8)] * 5) for width_mm in (30, 100))


def fit_affine_warps(case, shape, count):
    """Return the (count, 3, 3) linear parts of sampled warps, and the (count, 3) RMS residuals of the fits in mm."""
    rng, lattice = np.random.default_rng(0), make_knots(shape, KNOT_SPACING_MM).reshape(-1, 3)
    design = np.column_stack([lattice, np.ones(len(lattice))])
    matrices, residuals_mm = [], []
    for _ in range(count):
        knots = sample_patch_parameters(Pool.CT, 0, case, shape, rng).knots.reshape(-1, 3)
        affine, squared_error, *_ = np.linalg.lstsq(design, knots, rcond=None)
        matrices.append(affine[:3])
        residuals_mm.append(np.sqrt(squared_error / len(knots)))
    return np.array(matrices), np.array(residuals_mm)


def test_patch_scales_range_from_small_child_to_adult():
    matrices, _ = fit_affine_warps(SLAB_CASE, (48, 48, 32), 300)
    scales = np.abs(np.linalg.det(matrices)) ** (-1 / 3)
    assert np.percentile(scales, 1) == pytest.approx(0.55, abs=0.05)
    assert np.median(scales) == pytest.approx(1, abs=0.07)


def test_only_wide_cases_are_curved_laterally():
    slab_mm, wide_mm = (fit_affine_warps(case, (176, 32, 16), 100)[1][:, 2] for case in (SLAB_CASE, WIDE_CASE))
    assert slab_mm.max() < 2
    assert np.mean(wide_mm > 3) > 0.1


def test_slabs_are_excluded_from_wide_batches_but_not_from_thin_batches():
    pools = {Pool.WHOLE_MR: [SLAB_CASE], Pool.CT: [SLAB_CASE, WIDE_CASE]}
    thin_batch, wide_batch = BatchParameterDataset(pools, 60, 0.5, 0, ProcessGroup())[0]
    assert {(patch.pool, patch.case_index) for patch in wide_batch.patches} == {(Pool.CT, 1)}
    assert np.mean([pools[patch.pool][patch.case_index] is SLAB_CASE for patch in thin_batch.patches]) > 0.7


def test_every_step_has_wide_batch_and_every_third_has_thin_batch():
    dataset = BatchParameterDataset({Pool.CT: [WIDE_CASE]}, 1, 1, 0, ProcessGroup())
    is_wide = [[batch.shape[2] >= 32 for batch in dataset[step]] for step in range(6)]
    assert is_wide == 2 * [[False, True], [True], [True]]


def test_patch_scale_gives_valid_shapes_and_preserves_width_of_thin_patches():
    for step in range(0, 30, 3):
        small, large = (
            BatchParameterDataset({Pool.CT: [WIDE_CASE]}, 1, scale, 0, ProcessGroup())[step] for scale in (1, 1.7)
        )
        assert small[0].shape[2] == large[0].shape[2]
        for before, after in zip(small, large, strict=True):
            assert after.shape[0] == pytest.approx(1.7 * before.shape[0], abs=8)
            assert not np.mod(after.shape, (16, 16, 8)).any()


def test_most_patches_of_trunk_case_are_coarse():
    trunk_case = Case(*[np.zeros((60, 60, 260), np.uint8)] * 5)
    wide_fraction, trunk_fraction = (
        np.mean(np.abs(np.linalg.det(fit_affine_warps(case, (48, 48, 32), 100)[0])) > 5.5)
        for case in (WIDE_CASE, trunk_case)
    )
    assert wide_fraction < 0.3 < 0.5 < trunk_fraction


def test_only_body_labelled_mr_gets_thick_axial_slices_without_warp(monkeypatch):
    rng, axial_fractions = np.random.default_rng(0), {}
    for pool in (Pool.BODIES_MR, Pool.WHOLE_MR):
        monkeypatch.setitem(UNWARPED_PROBABILITIES, pool, 1)
        scanners = [
            sample_patch_parameters(pool, 0, WIDE_CASE, (32, 32, 32), rng).intensity.scanner for _ in range(100)
        ]
        axial_fractions[pool] = np.mean([scanner.slice_axis == 0 and scanner.slice_mm >= 3 for scanner in scanners])
    assert 0.4 < axial_fractions[Pool.BODIES_MR] < 0.8
    assert axial_fractions[Pool.WHOLE_MR] == 0
