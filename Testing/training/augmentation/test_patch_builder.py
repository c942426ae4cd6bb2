import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.augmentation.batch_parameters import BatchParameters
from SpineSynthLib.training.augmentation.intensity_parameters import IntensityAugmentation
from SpineSynthLib.training.augmentation.patch_builder import PatchBuilder, make_batch
from SpineSynthLib.training.augmentation.patch_parameters import UNWARPED_PROBABILITIES, sample_patch_parameters
from SpineSynthLib.training.augmentation.spatial import CaseTensors, extract_patches, interpolate_knots
from SpineSynthLib.training.data.preprocessing import Pool
from SpineSynthLib.training.data.tissues import Tissue, encode_class_set
from SpineSynthLib.training.tensor_ops import find_skeleton

SHAPE = (96, 96, 48)


@pytest.fixture(scope="module")
def pools(phantom):
    return {Pool.PHANTOM: [phantom.case], Pool.CT: [phantom.case]}


def sample_batch_parameters(pools, pool, count):
    rng = np.random.default_rng(0)
    return BatchParameters(
        SHAPE, [sample_patch_parameters(pool, 0, pools[pool][0], SHAPE, rng) for _ in range(count)], seed=0
    )


def test_offsets_point_to_body_of_same_vertebra(pools):
    parameters, random = sample_batch_parameters(pools, Pool.PHANTOM, 6), torch.Generator()
    patches = PatchBuilder(pools, "cpu", math.inf).render_patches(parameters.patches, parameters, random)
    batch = make_batch(patches, parameters.patches, random)
    has_target = batch.offsets[:, 0].isfinite()
    patch_indices, *cell = np.unravel_index(batch.cells[has_target].numpy(), (6, *np.array(SHAPE) // 2))
    starts = 2 * np.stack(cell, axis=1)
    ends = np.rint(starts + 0.5 + batch.offsets[has_target].numpy()).astype(int)
    tissue, vertebrae = patches.tissue.numpy(), patches.vertebrae.numpy()
    labels = vertebrae[patch_indices, *starts.T]
    is_inside = ((ends >= 0) & (ends < SHAPE)).all(axis=1) & (labels > 0)
    targets = (patch_indices[is_inside], *ends[is_inside].T)
    assert is_inside.sum() > 1000
    assert np.mean((tissue[targets] == Tissue.BODY) & (vertebrae[targets] == labels[is_inside])) > 0.99


def test_skeleton_has_one_voxel_per_section_of_thick_and_thin_rods():
    masks = torch.zeros(2, 20, 30, 20, dtype=torch.bool)
    masks[0, 6:13, 4:26, 6:13], masks[1, 9:11, 4:26, 9:11] = True, True
    sections = find_skeleton(masks)[:, :, 9:21]
    assert (sections.sum(dim=(1, 3)) == 1).all()
    assert sections[0, 9, :, 9].all()


def test_batch_skeleton_is_small_part_of_arches(pools):
    batch = PatchBuilder(pools, "cpu", math.inf).build_batch(sample_batch_parameters(pools, Pool.PHANTOM, 2))
    is_arch = batch.allowed == int(encode_class_set(Anatomy.ARCH))
    assert is_arch[batch.is_arch_skeleton].all()
    assert 0.02 < batch.is_arch_skeleton.sum() / is_arch.sum() < 0.2


def render_ct_patch(pools, **intensity_changes):
    """Return one seeded patch without artefacts, with `intensity_changes` applied to its parameters."""
    parameters = sample_batch_parameters(pools, Pool.CT, 1)
    (patch,) = parameters.patches
    intensity = IntensityAugmentation(patch.intensity.scanner, patch.intensity.contrast, **intensity_changes)
    builder = PatchBuilder(pools, "cpu", math.inf)
    return builder.render_patches([replace(patch, intensity=intensity)], parameters, torch.Generator())


def test_marrow_gain_and_saturation_band_reach_rendered_patch(pools):
    baseline = render_ct_patch(pools)
    bone, soft = baseline.tissue >= Tissue.BODY, baseline.tissue == Tissue.SOFT
    assert render_ct_patch(pools, marrow_gain=0.4).image[bone].mean() < 0.8 * baseline.image[bone].mean()
    saturated = render_ct_patch(pools, band=(1, 150, 1)).image
    assert (saturated[soft] < 0.5 * baseline.image[soft]).sum() > 1000
    assert saturated[bone].mean().item() == pytest.approx(baseline.image[bone].mean().item(), rel=0.01)


def test_density_increases_bone_hu_and_reduces_bone_signal(pools):
    baseline, dense = (render_ct_patch(pools, density=density) for density in (1, 2))
    bone = baseline.tissue >= Tissue.BODY
    torch.testing.assert_close(dense.hu, torch.where(bone, 2 * baseline.hu, baseline.hu))
    assert dense.image[bone].mean() < 0.9 * baseline.image[bone].mean()


def test_batch_is_identical_with_and_without_case_cache(pools):
    parameters = sample_batch_parameters(pools, Pool.CT, 2)
    cached, uncached = PatchBuilder(pools, "cpu", math.inf), PatchBuilder(pools, "cpu", 0)
    torch.testing.assert_close(
        cached.build_batch(parameters), uncached.build_batch(parameters), rtol=0, atol=0, equal_nan=True
    )
    assert (len(cached.cache), len(uncached.cache)) == (1, 0)


def test_unwarped_patches_are_exact_crops_with_their_body_centres(phantom, monkeypatch):
    monkeypatch.setitem(UNWARPED_PROBABILITIES, Pool.WHOLE_MR, 1)
    noise = np.random.default_rng(0).random(phantom.case.tissue.shape, np.float32)
    case, rng = replace(phantom.case, image=noise, hu=noise), np.random.default_rng(0)
    parameters = [sample_patch_parameters(Pool.WHOLE_MR, 0, case, SHAPE, rng) for _ in range(12)]
    knots = torch.from_numpy(np.stack([patch.knots for patch in parameters]))
    patches = extract_patches([CaseTensors.from_case(case)] * len(parameters), interpolate_knots(knots, SHAPE))
    np.testing.assert_allclose(patches.image, patches.hu, atol=1e-3)  # Linear and nearest interpolation agree.
    assert {np.sign(patch.knots[0, 0, 1, 2] - patch.knots[0, 0, 0, 2]) for patch in parameters} == {-1, 1}
    labels = [
        (label, int(vertebrae[*np.rint(centre).astype(int)]))
        for patch, vertebrae in zip(parameters, patches.vertebrae, strict=True)
        for label, centre in enumerate(patch.centres)
        if ((centre >= 0) & (centre < np.subtract(SHAPE, 1))).all()
    ]
    assert len(labels) > 6
    assert all(expected == actual for expected, actual in labels)
