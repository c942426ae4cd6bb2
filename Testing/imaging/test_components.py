import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.imaging.components import label_components


@pytest.mark.parametrize("is_fully_connected", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_label_components_equals_scipy(seed, is_fully_connected):
    random = np.random.default_rng(seed)
    mask = (random.random(random.integers(1, 12, 3)) < random.choice([0, 0.05, 0.2, 0.4, 1]))[::-1, :, ::2]
    expected_ids, expected_count = ndimage.label(mask, np.ones((3, 3, 3)) if is_fully_connected else None)
    ids, count = label_components(mask, is_fully_connected=is_fully_connected)
    assert count == expected_count
    np.testing.assert_array_equal(ids, expected_ids)
