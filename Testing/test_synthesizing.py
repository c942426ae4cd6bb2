import numpy as np
import pytest

from SpineSynthLib import synthesizing
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import normalise_scan
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.segmenting import segment_spine
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis import coarse_pass
from SpineSynthLib.synthesis.inference import run_inference
from SpineSynthLib.synthesis.model_file import SHIPPED_MODEL, load_model
from SpineSynthLib.synthesizing import synthesize_scan
from Testing.helpers import compute_dice_score

SETTINGS = Settings(samples=2, device="cpu")


def synthesize(scan, **options):
    model = load_model(SHIPPED_MODEL)
    mr = normalise_scan(scan, model.normalisation)
    with synthesize_scan(model, scan, mr, SETTINGS, ignore_progress, **options) as result:
        return result.synthesis


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda array: array[::-1], "head and foot are swapped"),
        (lambda array: array[:, ::-1], "front and back are swapped"),
        (lambda array: -array, "contrast is inverted"),
    ],
    ids=["head to foot", "front to back", "inverted"],
)
def test_synthesize_scan_raises_input_error_that_names_contradiction(phantom_mr, alter, message):
    with pytest.raises(InputError, match=message):
        synthesize(phantom_mr.with_array(alter(phantom_mr.array)))


@pytest.fixture(scope="module")
def wide_scan(phantom_mr):
    """The phantom in a field of view that is 80 mm deeper."""
    return phantom_mr.with_array(np.pad(phantom_mr.array, ((0, 0), (0, 80), (0, 0)), "edge")).crop(np.s_[70:190, :, :])


@pytest.fixture(scope="module")
def single_pass(wide_scan):
    model = load_model(SHIPPED_MODEL)
    return run_inference(model, normalise_scan(wide_scan, model.normalisation), SETTINGS, ignore_progress)[0]


def get_bone_mask(synthesis):
    mask = np.zeros(synthesis.ct.array.shape, bool)
    mask[synthesis.detail.box] = synthesis.detail.anatomy.bone > 0.5
    return mask


def test_fine_pass_covers_only_spine_and_matches_single_pass(wide_scan, single_pass):
    previews = []
    actual, expected_bone = synthesize(wide_scan, preview=previews.append), single_pass.anatomy.bone > 0.5
    assert actual.detail.ct.array.size < 0.7 * expected_bone.size
    assert compute_dice_score(get_bone_mask(actual), expected_bone) > 0.97
    assert compute_dice_score(actual.ct.array > -500, single_pass.ct.array > -500) > 0.97
    (preview,) = previews
    coarse_ct, coarse_bone = (resample_volume(volume, actual.ct.grid).array for volume in (preview.ct, preview.bone))
    assert compute_dice_score(coarse_bone > 0.5, expected_bone) > 0.7
    coarse_box = actual.ct.grid.get_covering_box(preview.ct.grid.get_corners_lps())
    coarse_only = np.s_[:, actual.detail.box[1].stop : coarse_box[1].stop - 3]
    assert coarse_ct[coarse_only].size
    np.testing.assert_allclose(actual.ct.array[coarse_only], coarse_ct[coarse_only], atol=0.1)
    error_hu, coarse_error_hu = (
        np.abs(ct - single_pass.ct.array)[expected_bone].mean() for ct in (actual.ct.array, coarse_ct)
    )
    assert error_hu < 0.3 * coarse_error_hu


@pytest.mark.parametrize(
    "select_points", [lambda points: points[: len(points) // 5], lambda _: None], ids=["part", "none"]
)
def test_fine_pass_finds_spine_that_coarse_pass_misses(wide_scan, single_pass, monkeypatch, select_points):
    find_points = synthesizing.find_spine_points
    monkeypatch.setattr(
        synthesizing, "find_spine_points", lambda *args, **options: select_points(find_points(*args, **options))
    )
    assert compute_dice_score(get_bone_mask(synthesize(wide_scan)), single_pass.anatomy.bone > 0.5) > 0.97


def test_fine_pass_is_not_repeated_for_end_vertebra_that_coarse_pass_misses(wide_scan, monkeypatch):
    find_points, spacings_mm = synthesizing.find_spine_points, []

    def find_lower_points(*args, **options):
        points = find_points(*args, **options)
        return points[points[:, 2] < points[:, 2].max() - 40]

    def record_pass(model, mr, *args):
        spacings_mm.append(mr.grid.spacing_zyx_mm[0])
        return run_inference(model, mr, *args)

    monkeypatch.setattr(synthesizing, "find_spine_points", find_lower_points)
    monkeypatch.setattr(synthesizing, "run_inference", record_pass)
    synthesize(wide_scan)
    assert spacings_mm == [2, 1]


def test_coarse_pass_omits_distant_air_and_matches_pass_over_whole_scan(wide_scan, monkeypatch):
    scan, previews = wide_scan.with_array(np.pad(wide_scan.array, ((0, 0), (75, 0), (0, 0)))), []
    actual = synthesize(scan, preview=previews.append).ct.array
    monkeypatch.setattr(coarse_pass, "MIN_SIGNAL", -1)
    expected = synthesize(scan, preview=previews.append).ct.array
    assert previews[0].ct.array.size < 0.85 * previews[1].ct.array.size
    assert actual[:, :50].max() < -800
    assert compute_dice_score(actual > -500, expected > -500) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "must_be_certain"), [(0.6, False), (0.7, True)])
def test_synthesize_scan_segments_small_spine_better_with_magnification(
    phantom, phantom_mr, monkeypatch, scale, must_be_certain
):
    # The phantom has 0.8 of adult size. At 0.48, the level head takes its L1 for T12, so the levels are uncertain.
    matrix = np.diag([scale, scale, scale, 1]) @ phantom_mr.ijk_to_lps
    scan = Volume(phantom_mr.array, matrix)
    magnified = synthesize(scan)
    monkeypatch.setattr(synthesizing, "MAX_MAGNIFIED_SPACING_MM", 0)
    expected = resample_labels(Volume(phantom.vertebrae.array, matrix), magnified.ct.grid).array
    baseline, actual = (
        segment_spine(synthesis, magnified.ct.with_array(np.ones(expected.shape, bool)), scan.grid, SETTINGS)
        for synthesis in (synthesize(scan), magnified)
    )
    baseline_dice, actual_dice = (
        np.mean([compute_dice_score(result.labels.array == level, expected == level) for level in range(20, 25)])
        for result in (baseline, actual)
    )
    assert actual_dice > max(baseline_dice + 0.02, 0.85)
    assert not (must_be_certain and actual.metadata.uncertain_levels)
