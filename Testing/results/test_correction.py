import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.errors import InputError
from SpineSynthLib.reporting.edited_screws import EditedScrew, get_edited_screws
from SpineSynthLib.reporting.result_state import encode_state
from SpineSynthLib.results import Annotations, apply_corrections, restore_result
from SpineSynthLib.results.label_differences import rename_labels
from Testing.helpers import make_ball_mask
from Testing.results.helpers import erase_ball, get_ball_mean, get_largest_entry, get_measurements

VOLUME_NAMES = ("ct", "epistemic", "aleatoric", "bone")


def test_strokes_redraw_only_their_surroundings_and_undo_restores_everything(result):
    original, entry = result.spine.labels, get_largest_entry(result.report)
    labels, erased_lps = erase_ball(original, result.report)
    painted_lps = np.add(erased_lps, (0, -17, 0))
    is_painted = make_ball_mask(labels.grid, painted_lps, 6) & (original.array == 0)
    labels.array[is_painted] = entry["label"]

    corrected = apply_corrections(result, labels)

    assert get_ball_mean(corrected.ct, erased_lps) < 100 < 150 < get_ball_mean(result.ct, erased_lps)
    assert np.median(result.ct.array[is_painted]) < 100 < 200 < np.median(corrected.ct.array[is_painted])
    is_changed = labels.array != original.array
    np.testing.assert_array_equal(corrected.corrected.array, is_changed)
    assert corrected.review.array[is_changed].max() == corrected.epistemic.array[is_changed].max() == 0
    is_distant = ~ndimage.maximum_filter(is_changed, 7)
    for name in VOLUME_NAMES:
        np.testing.assert_array_equal(
            getattr(corrected, name).array[is_distant], getattr(result, name).array[is_distant]
        )
    assert corrected.report["edited"]
    assert get_largest_entry(corrected.report)["volume_ml"] != entry["volume_ml"]

    undone = apply_corrections(corrected, original)
    assert get_measurements(undone.report) == get_measurements(result.report)
    assert "edited" not in undone.report
    for name in VOLUME_NAMES:
        np.testing.assert_array_equal(getattr(undone, name).array, getattr(result, name).array)


def test_correction_copies_only_its_surroundings_and_equals_redrawing_the_whole_grid(result, monkeypatch):
    labels, _ = erase_ball(result.spine.labels, result.report)
    actual = apply_corrections(result, labels)
    assert not np.shares_memory(*(actual.ct.crop(np.s_[:1, :, :]).array for _ in range(2)))
    monkeypatch.setattr("SpineSynthLib.results.correction.REDRAW_CONTEXT_VOXELS", 10**4)
    expected = apply_corrections(result, labels)
    for name in VOLUME_NAMES:
        np.testing.assert_allclose(getattr(actual, name).array, getattr(expected, name).array, atol=0.01)


def test_restoring_an_erased_vertebra_restores_its_confidence_and_level_flag(result):
    labels, label = result.spine.labels, get_largest_entry(result.report)["label"]
    erased = apply_corrections(result, labels.with_array(labels.array * (labels.array != label)))
    assert erased.ct.array[labels.array == label].mean() < 100
    assert apply_corrections(erased, labels).report["vertebrae"] == result.report["vertebrae"]


def test_renumbering_keeps_the_ct_and_moves_the_annotations(result):
    entry = get_largest_entry(result.report)
    screw = EditedScrew(entry["label"], "left", np.add(entry["centre_lps"], (8, 25, 0)), entry["centre_lps"], 4)
    planned = apply_corrections(result, result.spine.labels, Annotations(edited_screws=[screw]))
    mapping = {label: label - 1 for label in result.spine.surfaces}

    renumbered = apply_corrections(planned, rename_labels(result.spine.labels, mapping))

    np.testing.assert_array_equal(renumbered.ct.array, result.ct.array)
    assert [screw.label for screw in get_edited_screws(renumbered.report)] == [entry["label"] - 1]
    for key in ("confidence", "level_certain"):
        assert get_largest_entry(renumbered.report)[key] == entry[key]


def test_restore_without_model_labels_redraws_earlier_corrections(result):
    state = encode_state(result, result.spine)
    del state["labels"], state["votes"], state["soft_tissue"]
    labels, erased_lps = erase_ball(result.spine.labels, result.report)
    restored = restore_result(state, {**result.run_metadata, "edited": True}, labels)
    assert restored.report["edited"]
    assert get_ball_mean(restored.ct, erased_lps) < 100


def test_labels_on_another_grid_raise_input_error(result):
    with pytest.raises(InputError, match="working grid"):
        apply_corrections(result, result.spine.labels.crop(np.s_[1:, :, :]))
