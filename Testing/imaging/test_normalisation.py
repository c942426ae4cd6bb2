import numpy as np
import pytest

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.normalisation import Normalisation, normalise_scan
from SpineSynthLib.imaging.resampling import resample_to_working_grid
from SpineSynthLib.imaging.volume import Volume
from Testing.helpers import make_matrix

RAMP = Volume(np.arange(101.0).repeat(400).reshape(101, 20, 20), np.eye(4))
EXPECTED = ((RAMP.array - 1) / 98).clip(0)


@pytest.mark.parametrize(
    ("gain", "offset", "dtype"),
    [(1, 0, np.uint8), (600, -30000, np.int16), (1000, 0, np.int32), (0.001, 0, np.float32), (1e-6, 5, np.float64)],
)
def test_normalise_scan_is_invariant_to_gain_offset_and_dtype(gain, offset, dtype):
    actual = normalise_scan(RAMP.with_array((RAMP.array * gain + offset).astype(dtype)), Normalisation()).array
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, EXPECTED, atol=1e-5)


def test_outliers_do_not_affect_other_voxels():
    array = RAMP.array.copy()
    array[50, 0, :3] = np.nan, np.inf, 1e9
    actual = normalise_scan(RAMP.with_array(array), Normalisation()).array
    assert actual[50, 0, :3].tolist() == [0, 0, 1.5]
    np.testing.assert_allclose(actual[:, 1:], EXPECTED[:, 1:], atol=1e-5)


def test_constant_border_does_not_affect_percentiles():
    array = RAMP.array.copy()
    array[..., 0] = 255
    np.testing.assert_allclose(
        normalise_scan(RAMP.with_array(array), Normalisation()).array[..., 1:], EXPECTED[..., 1:], atol=1e-5
    )


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_blank_image_raises_input_error(value):
    with pytest.raises(InputError, match="blank"):
        normalise_scan(RAMP.with_array(np.full((9, 9, 9), value)), Normalisation())


@pytest.mark.parametrize("angles_deg", [(0, 0, 0), (100, 15, 70)])
def test_normalise_scan_in_parts_equals_resampling_of_whole_scan(monkeypatch, angles_deg):
    array = np.random.default_rng(0).random((60, 50, 40), np.float32)
    scan = Volume(array, make_matrix((0.4, 1.5, 0.6), angles_deg))
    expected = resample_to_working_grid(scan, 1.0).array
    monkeypatch.setattr("SpineSynthLib.imaging.normalisation.PART_VOXELS", 10_000)
    actual = normalise_scan(scan, Normalisation(low_percentile=0, high_percentile=100)).array
    np.testing.assert_allclose(actual, expected, atol=1e-4)
