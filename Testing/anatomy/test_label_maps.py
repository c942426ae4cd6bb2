import numpy as np
import pytest

from SpineSynthLib.anatomy.label_maps import find_truncated_labels, remove_small_components, to_verse_labels
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Volume


def convert_values(values):
    return to_verse_labels(Volume(np.array(values).reshape(1, 1, -1), np.eye(4))).array.ravel().tolist()


def test_to_verse_labels_rounds_floats_and_removes_non_vertebra_labels():
    assert convert_values([0, 21.999999, 28, 26, 27, 100, 101, np.nan]) == [0, 22, 28, 26, 0, 0, 0, 0]


@pytest.mark.parametrize("values", [[0, 1], [0, 255], [False, True]])
def test_to_verse_labels_maps_binary_mask_to_unknown_level(values):
    assert convert_values(values) == [0, 99]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 0], "no vertebra"),
        ([0, 100, 101], "no vertebra"),
        ([0, 0.4, 1], "fractional"),
        ([-1000, 0, 22], "from -1000"),
        ([0, 22, 278], "to 278"),
        ([0, 22, 49, 50], "such as 49"),
    ],
)
def test_to_verse_labels_raises_input_error_for_invalid_values(values, message):
    with pytest.raises(InputError, match=message):
        convert_values(values)


def test_remove_small_components_removes_outliers_and_keeps_near_or_large_components():
    expected = np.zeros((130, 60, 30), np.uint8)
    expected[:20, :20, :20] = expected[:6, 40:50, :4] = 22
    expected[30:50, :20, :20] = expected[110:125, :15, :15] = 21
    labels = Volume(expected.copy(), np.eye(4))
    labels.array[90:95, :5, :5], labels.array[70:72, 40:42, :5], labels.array[25, 25, 25] = 22, 8, 21
    assert remove_small_components(labels) == (2, [21])
    assert np.array_equal(labels.array, expected)


@pytest.mark.parametrize("spacing_mm", [0.5, 1])
@pytest.mark.parametrize(("gap_mm", "expected"), [(0, {20}), (1, {20}), (2, set())])
def test_find_truncated_labels_applies_margin_in_mm_on_any_grid(spacing_mm, gap_mm, expected):
    array = np.zeros((40, 30, 30), np.uint8)
    array[gap_mm:12, 8:20, 8:20], array[20:30, 8:20, 8:20] = 20, 21
    array = np.kron(array, np.ones([round(1 / spacing_mm)] * 3, np.uint8))
    assert find_truncated_labels(Volume(array, np.diag([spacing_mm] * 3 + [1.0]))) == expected


def test_find_truncated_labels_uses_edge_of_scanned_mask():
    labels = Volume(np.zeros((40, 30, 30), np.uint8), np.eye(4))
    labels.array[5:12, 8:20, 8:20], labels.array[20:30, 8:20, 8:20] = 20, 21
    scanned = labels.with_array(np.ones(labels.array.shape, bool))
    assert find_truncated_labels(labels, scanned) == set()
    scanned.array[31:] = False
    assert find_truncated_labels(labels, scanned) == {21}
