from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import normalise_scan
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.synthesis import sampling
from SpineSynthLib.synthesis.anatomy_classes import COLUMN_CLASSES, Anatomy
from SpineSynthLib.synthesis.device import Device, select_device
from SpineSynthLib.synthesis.filters import downsample_by_mean, remove_checkerboard, upsample_linearly
from SpineSynthLib.synthesis.model_file import load_model
from SpineSynthLib.synthesis.network import CellConv3d, to_cells, to_voxels
from SpineSynthLib.synthesis.sampling import draw_sample_masks, synthesize_ct
from SpineSynthLib.synthesis.tiling import make_tiles
from Testing.helpers import compute_dice_score
from Testing.synthesis.helpers import draw_independent_masks

CPU = Device("cpu")


def make_random_mr(*shape):
    return Volume(np.random.default_rng(0).random(shape, np.float32), np.eye(4))


def test_running_moments_equal_moments_of_forward_passes(generator, monkeypatch):
    monkeypatch.setattr(sampling, "MIN_UNDECIDED_PROBABILITY", -1)
    mr = make_random_mr(32, 48, 64)
    actual = synthesize_ct(generator, mr, samples=5, seed=3, device=CPU)
    with torch.no_grad():
        masks = draw_sample_masks(generator, 5, 3)
        for coarse_masks in masks[:2]:
            coarse_masks[3:] = coarse_masks[:2]  # later samples reuse the first samples' coarse stages
        passes, contexts = generator(torch.from_numpy(mr.array).expand(5, 1, -1, -1, -1), masks)
        heads = [generator.predict_heads(features.flatten(0, 2)) for features in passes]
        probabilities = torch.stack([outputs.logits.softmax(dim=0) for outputs in heads])
        hu = torch.stack(
            [outputs.compute_hu(probability) for outputs, probability in zip(heads, probabilities, strict=True)]
        )
        sigma = torch.stack([outputs.compute_sigma_hu() for outputs in heads])
    for volume, cells in (
        (actual.ct.array, hu.mean(dim=0)),
        (actual.epistemic.array, hu.std(dim=0)),
        (actual.aleatoric.array, sigma.square().mean(dim=0).sqrt()),
        (actual.anatomy.vertebra, (probabilities[:, Anatomy.BODY] + probabilities[:, Anatomy.ARCH]).mean(dim=0)),
        (actual.anatomy.column, probabilities[:, COLUMN_CLASSES].sum(dim=1).mean(dim=0)),
        (actual.anatomy.disc, probabilities[:, Anatomy.DISC].mean(dim=0)),
        (actual.anatomy.canal, probabilities[:, Anatomy.CANAL].mean(dim=0)),
        (actual.anatomy.sacrum, probabilities[:, Anatomy.SACRUM].mean(dim=0)),
    ):
        expected = remove_checkerboard(to_voxels(cells, (16, 24, 32))).numpy()
        np.testing.assert_allclose(volume, expected, atol=1e-4 * np.abs(expected).max())
    third_vote = to_voxels(probabilities[2, Anatomy.BODY] + probabilities[2, Anatomy.ARCH], (16, 24, 32)).numpy() > 0.5
    assert third_vote.any()
    assert np.mean((actual.anatomy.votes >> 2 & 1) == third_vote) > 0.9999
    with torch.no_grad():
        offsets = generator.predict_offsets_mm(passes[:3]).mean(dim=0)
        levels = generator.predict_level_logits(contexts[:3]).softmax(dim=-1)
    np.testing.assert_allclose(actual.anatomy.instance_maps.offsets, offsets, atol=1e-2)
    np.testing.assert_allclose(actual.anatomy.instance_maps.levels, levels, atol=1e-4)


def test_tiled_synthesis_equals_untiled_synthesis(generator):
    mr = make_random_mr(70, 61, 43)
    whole, tiled = (
        synthesize_ct(generator, mr, samples=6, seed=0, device=device)
        for device in (CPU, replace(CPU, tile_voxels=32, chunk_blocks=500))
    )
    assert whole.ct.array.shape == (70, 61, 43)
    for field in ("ct.array", "epistemic.array", "aleatoric.array", "anatomy.column", "anatomy.instance_maps.offsets"):
        expected = attrgetter(field)(whole)
        np.testing.assert_allclose(attrgetter(field)(tiled), expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def spine_mr(phantom_mr):
    mr = normalise_scan(phantom_mr, load_model().normalisation).crop(np.s_[100:164, :, 30:90])
    return mr.with_array(np.pad(mr.array, ((0, 0), (0, 32), (0, 0)), "edge"))


def synthesize_spine(mr, samples, **options):
    return synthesize_ct(load_model().generator, mr, samples=samples, seed=0, device=CPU, **options)


def test_later_samples_cover_only_undecided_cells_and_approximate_full_sampling(spine_mr, monkeypatch):
    few, adaptive = (synthesize_spine(spine_mr, samples) for samples in (3, 14))
    monkeypatch.setattr(sampling, "MIN_UNDECIDED_PROBABILITY", -1)
    full = synthesize_spine(spine_mr, 14)
    assert (few.ct.array != adaptive.ct.array).mean() < 0.5
    is_undecided = np.abs(full.anatomy.vertebra - 0.5) < 0.3
    few_error, adaptive_error = (
        np.abs(output.epistemic.array - full.epistemic.array)[is_undecided].mean() for output in (few, adaptive)
    )
    assert adaptive_error < 0.2 * few_error
    assert compute_dice_score(adaptive.anatomy.votes >> 13 > 0, full.anatomy.votes >> 13 > 0) > 0.995


def test_moment_matching_reduces_effect_of_seed_on_mean_and_keeps_uncertainty(spine_mr, monkeypatch):
    def measure_seeds():
        outputs = [synthesize_ct(load_model().generator, spine_mr, samples=3, seed=seed, device=CPU) for seed in (0, 1)]
        return np.abs(outputs[0].ct.array - outputs[1].ct.array).mean(), outputs[0].epistemic.array.mean()

    matched_difference, matched_uncertainty = measure_seeds()
    monkeypatch.setattr(sampling, "draw_sample_masks", draw_independent_masks)
    difference, uncertainty = measure_seeds()
    assert matched_difference < 0.7 * difference
    assert matched_uncertainty == pytest.approx(uncertainty, rel=0.1)


def test_region_grows_from_one_voxel_along_spine_and_equals_whole_volume_there(spine_mr):
    whole = synthesize_spine(spine_mr, 2)
    is_spine = whole.anatomy.column > 0.9
    region = synthesize_spine(spine_mr, 2, spine_indices=np.argwhere(is_spine)[:1])
    assert (region.coverage[is_spine] == 1).all()
    assert (region.coverage == 0).mean() > 0.1
    is_covered = region.coverage > 0
    np.testing.assert_allclose(region.ct.array[is_covered], whole.ct.array[is_covered], atol=0.1)


def test_synthesis_is_determined_by_seed(generator):
    first, again, other = (
        synthesize_ct(generator, make_random_mr(20, 20, 9), samples=3, seed=seed, device=CPU) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first.ct.array, again.ct.array)
    np.testing.assert_array_equal(first.epistemic.array, again.epistemic.array)
    assert np.abs(first.ct.array - other.ct.array).mean() > 1


@given(st.tuples(*[st.integers(1, 12)] * 3), st.integers(8, 100))
def test_tile_cores_partition_volume_within_size_limit(block_counts, max_edge):
    covered = np.zeros(np.multiply(block_counts, 8), int)
    for tile in make_tiles(covered.shape, max_edge, 12):
        covered[tile.padded][tile.inner] += 1
        assert max(covered[tile.padded].shape) <= max_edge + 8 + 24
    assert (covered == 1).all()


def test_to_cells_groups_adjacent_voxels_and_to_voxels_inverts_it():
    voxels = torch.arange(4 * 6 * 8).view(4, 6, 8)
    assert to_cells(voxels)[:, 1].tolist() == voxels[:2, :2, 2:4].flatten().tolist()
    assert torch.equal(to_voxels(to_cells(voxels), (2, 3, 4)), voxels)


def test_cell_convolution_equals_strided_convolution_in_output_and_gradient():
    torch.manual_seed(0)
    layer, image = CellConv3d(5), torch.randn(2, 1, 6, 8, 10)
    actual, expected = layer(image), torch.conv3d(image, layer.weight, layer.bias, stride=2, padding=1)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.square().mean(), layer.weight) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_remove_checkerboard_cancels_alternation_and_preserves_ramp():
    z, y, x = np.indices((8, 8, 8), np.float32)
    ramp = z + 2 * y + 3 * x
    actual = remove_checkerboard(torch.from_numpy(ramp + 50 * (-1) ** x + 20 * (-1) ** (y + z))).numpy()
    np.testing.assert_allclose(actual[1:-1, 1:-1, 1:-1], ramp[1:-1, 1:-1, 1:-1], atol=1e-4)
    assert (remove_checkerboard(torch.full((3, 4, 1), 7.0)) == 7).all()


@given(st.tuples(*[st.integers(1, 7)] * 3))
def test_separable_resampling_equals_general_torch_operations(shape):
    volume = torch.from_numpy(make_random_mr(*shape).array)
    expected = torch.nn.functional.interpolate(volume[None, None], scale_factor=2, mode="trilinear")[0, 0]
    torch.testing.assert_close(upsample_linearly(volume), expected)
    box = np.s_[1:, :-1, :-1]
    torch.testing.assert_close(upsample_linearly(volume, box), expected[box])
    padded = torch.from_numpy(np.pad(volume, [(0, size % 2) for size in shape], "edge"))
    torch.testing.assert_close(downsample_by_mean(volume), torch.nn.functional.avg_pool3d(padded[None], 2)[0])


def test_bfloat16_and_selected_device_match_float32(phantom_mr, monkeypatch):
    model = load_model()
    mr = normalise_scan(phantom_mr, model.normalisation).crop(np.s_[110:158, 40:120, 35:83])
    expected = synthesize_ct(model.generator, mr, samples=2, seed=0, device=CPU)
    on_best_device = synthesize_ct(model.generator, mr, samples=2, seed=0, device=select_device())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN rejects bfloat16 on a CPU with AVX2 alone
    in_bfloat16 = synthesize_ct(model.generator, mr, samples=2, seed=0, device=Device("cpu", torch.bfloat16))
    for actual in (on_best_device, in_bfloat16):
        assert np.abs(actual.ct.array - expected.ct.array).mean() < 3
        assert compute_dice_score(actual.anatomy.vertebra > 0.5, expected.anatomy.vertebra > 0.5) > 0.99


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float32)])
def test_select_device_prefers_cuda_with_supported_precision(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert (select_device().name, select_device().dtype) == ("cuda", dtype)
    assert select_device("cpu").name == "cpu"


@pytest.mark.parametrize(("is_supported", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_select_device_uses_bfloat16_only_on_cpu_with_native_support(monkeypatch, is_supported, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_supported}, raising=False)
    assert select_device("cpu") == Device("cpu", dtype)


def test_select_device_raises_input_error_for_unavailable_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="'cuda' is not available"):
        select_device("cuda")
