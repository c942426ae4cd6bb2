from dataclasses import replace
from typing import get_type_hints

import numpy as np
import pytest
import torch
from scipy import ndimage

from SpineSynthLib import pipeline, runs
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.reporting.report_schema import Report, RunMetadata, merge_report
from SpineSynthLib.settings import Method, Settings
from SpineSynthLib.synthesis.model_file import SHIPPED_MODEL, load_model, save_model
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner, add_signal_void, simulate_acquisition
from SpineSynthLib.training.data.tissues import Tissue, sample_smooth_noise
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.warning_codes import WarningCode
from Testing.helpers import compute_dice_score, reorder_axes

FAST_SETTINGS = Settings(samples=2, device="cpu")


@pytest.fixture(scope="module")
def result(phantom_mr):
    return pipeline.process(phantom_mr, FAST_SETTINGS)


def get_vertebra_mask(result):
    labels = result.spine.labels.array
    return (labels > 0) & (labels != SACRUM)


def get_confidence(result, name):
    return next(entry["confidence"] for entry in result.report["vertebrae"] if entry["name"] == name)


def test_process_phantom_recovers_bone_masks_and_tissue_hu(phantom, result):
    tissue = phantom.case.tissue
    assert compute_dice_score(get_vertebra_mask(result), np.isin(tissue, (Tissue.BODY, Tissue.ARCH))) > 0.85
    assert compute_dice_score(result.spine.labels.array == SACRUM, tissue == Tissue.SACRUM) > 0.7
    for tissue_class, low, high in ((Tissue.BODY, 150, 450), (Tissue.NUCLEUS, 30, 130), (Tissue.FLUID, -20, 70)):
        assert low < np.median(result.ct.array[tissue == tissue_class]) < high
    assert np.median(result.ct.array[tissue == Tissue.AIR]) < -900
    assert (result.spine.labels.array[np.isin(tissue, (Tissue.NUCLEUS, Tissue.CORD, Tissue.BOWEL))] > 0).mean() < 0.01


def compute_error_contrast(uncertainty, predicted_mask, reference_mask):
    """Return the mean uncertainty of misclassified voxels divided by that of correct voxels at the same distance.

    The distance is the signed number of voxels to the predicted surface, so any function of it alone scores 1.
    """
    distance = ndimage.distance_transform_cdt(~predicted_mask) - ndimage.distance_transform_cdt(predicted_mask)
    is_error = predicted_mask != reference_mask
    distances, error_counts = np.unique(distance[is_error], return_counts=True)
    correct_means = ndimage.mean(uncertainty[~is_error], distance[~is_error], distances)
    return uncertainty[is_error].mean() / np.average(correct_means, weights=error_counts)


def test_uncertainty_predicts_errors_better_than_constant_band(phantom, result):
    masks = (result.spine.labels.array > 0, phantom.vertebrae.array > 0)
    band = ndimage.maximum_filter(masks[0], 5) & ~ndimage.minimum_filter(masks[0], 5)
    baseline = compute_error_contrast(band.astype(np.float32), *masks)
    assert baseline == pytest.approx(1)
    for name, minimum_gain in (("review", 1.3), ("epistemic", 1.2), ("aleatoric", 1.1)):
        assert compute_error_contrast(getattr(result, name).array, *masks) > minimum_gain * baseline, name


def test_report_joins_run_metadata_and_measurements_with_schema_keys(result):
    assert result.report == merge_report(result.run_metadata, result.spine.report)
    assert result.run_metadata.keys() == RunMetadata.__required_keys__
    schema = get_type_hints(Report)
    assert result.report.keys() <= schema.keys()
    for key in ("scan", "model", "settings", "timing", "sagittal"):
        assert schema[key].__required_keys__ <= result.report[key].keys() <= get_type_hints(schema[key]).keys()


def test_run_raises_input_error_for_model_with_other_spacing(phantom_file, tmp_path):
    model_path, output_directory = tmp_path / "model.safetensors", tmp_path / "output"
    save_model(replace(load_model(SHIPPED_MODEL), normalisation=Normalisation(spacing_mm=1.25)), model_path)
    with pytest.raises(InputError, match=r"spacing_mm=1\.25"):
        runs.run(phantom_file, output_directory, replace(FAST_SETTINGS, model=model_path))
    assert not output_directory.exists()


@pytest.mark.slow
def test_process_is_invariant_to_axis_order_gain_and_offset(phantom_mr, result):
    reordered = reorder_axes(phantom_mr.with_array(phantom_mr.array * 1000 - 50), (2, 0, 1), (True, False, True))
    actual = pipeline.process(reordered, FAST_SETTINGS)
    np.testing.assert_allclose(actual.spine.labels.ijk_to_lps, result.spine.labels.ijk_to_lps, atol=1e-6)
    assert compute_dice_score(get_vertebra_mask(actual), get_vertebra_mask(result)) > 0.995


def test_process_with_otsu_method_segments_bone(phantom, phantom_mr):
    actual = pipeline.process(phantom_mr, Settings(samples=2, method=Method.OTSU))
    assert actual.report["settings"]["method"] == "otsu"
    assert compute_dice_score(actual.spine.labels.array > 0, phantom.vertebrae.array > 0) > 0.75


def test_process_phantom_recovers_levels_and_cobb_angle(phantom, result):
    for level in range(20, 25):
        assert compute_dice_score(result.spine.labels.array == level, phantom.vertebrae.array == level) > 0.85
        assert compute_dice_score(result.spine.bodies.array == level, phantom.bodies.array == level) > 0.9
    assert all(entry["level_certain"] for entry in result.report["vertebrae"])
    curve = result.report["curves"][0]
    assert (curve["cobb_deg"], curve["side"]) == (pytest.approx(20, abs=3), "right")


@pytest.mark.slow
def test_process_without_sacrum_or_c2_marks_levels_uncertain():
    mr = make_phantom(PhantomSpec(cobb_deg=10, top=11, apex=15, scale=0.8, seed=101)).mr()
    actual = pipeline.process(mr.crop(np.s_[len(mr.array) - 150 : len(mr.array) - 30, :, :]), FAST_SETTINGS)
    assert len(actual.report["vertebrae"]) >= 6
    assert not any(entry["level_certain"] for entry in actual.report["vertebrae"])
    assert WarningCode.LEVEL_COUNT_UNCERTAIN in actual.run_metadata["warning_codes"]
    assert WarningCode.ALL_LEVELS_UNCERTAIN in actual.report["warning_codes"]


@pytest.mark.slow
def test_process_leaves_zero_padding_unlabelled_and_at_air_hu(phantom, phantom_mr):
    array, first_padding_index = phantom_mr.array.copy(), int(phantom.case.centres[21, 0])
    array[first_padding_index:] = 0
    actual = pipeline.process(phantom_mr.with_array(array), FAST_SETTINGS)
    assert not actual.spine.labels.array[first_padding_index:].any()
    assert (actual.ct.array[first_padding_index:] == -1000).all()
    assert actual.report["vertebrae"][0]["truncated"]


@pytest.mark.slow
def test_signal_void_lowers_confidence_of_affected_vertebra_only(phantom, phantom_mr, result):
    void_array = add_signal_void(torch.from_numpy(phantom_mr.array), phantom.case.centres[22] + (0, 10, 0), 15)
    void_result = pipeline.process(phantom_mr.with_array(void_array.numpy()), FAST_SETTINGS)
    assert get_confidence(void_result, "L3") < get_confidence(result, "L3") - 0.05
    assert get_confidence(void_result, "L1") == pytest.approx(get_confidence(result, "L1"), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("axis", range(3))
def test_process_with_5_mm_slices_assigns_every_level(phantom, axis):
    actual = pipeline.process(phantom.mr(scanner=Scanner(axis, 5)), FAST_SETTINGS)
    for level in range(20, 25):
        assert np.median(actual.spine.labels.array[phantom.bodies.array == level]) == level


def test_process_names_flipped_orientation_as_cause(phantom_mr):
    with pytest.raises(InputError, match="head and foot are swapped"):
        pipeline.process(phantom_mr.with_array(phantom_mr.array[::-1]), Settings(samples=2))


def test_process_raises_input_error_for_head_scan():
    z, y, x = np.mgrid[-80:80, -96:96, -40:40].astype(np.float32)
    radius = np.sqrt((z / 70) ** 2 + (y / 90) ** 2 + (x / 70) ** 2)
    folds = np.abs(sample_smooth_noise(radius.shape, 12, np.random.default_rng(0)))
    brain = np.interp(folds, (0.1, 0.3, 0.7), (1, 0.5, 0.35))
    head = np.select([radius < 0.2, radius < 0.85, radius < 0.93, radius < 1], [1, brain, 0.1, 0.8]).astype(np.float32)
    acquired = simulate_acquisition(torch.from_numpy(head)[None], [Scanner()], torch.Generator().manual_seed(0))[0]
    with pytest.raises(InputError, match="No spine"):
        pipeline.process(Volume(acquired.numpy(), np.eye(4)), FAST_SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [0, 2, 6])
@pytest.mark.parametrize("method", Method)
def test_process_raises_input_error_for_noise(sigma, method):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random((128, 128, 48), np.float32), sigma)
    with pytest.raises(InputError, match="No spine"):
        pipeline.process(Volume(noise, np.eye(4)), Settings(samples=2, method=method))
