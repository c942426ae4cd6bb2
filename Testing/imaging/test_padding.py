from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.imaging import padding
from SpineSynthLib.imaging.volume import Volume


@given(st.lists(st.tuples(*[st.sampled_from([0, 7, 10, 13])] * 2), min_size=3, max_size=3), st.integers(1, 10**5))
def test_find_padding_marks_margins_but_not_enclosed_zeros(margins, slab_voxels):
    image = np.ones((30, 31, 33), np.float32)
    image[10:20, 10:20, 10:20] = 0
    mr = Volume(np.pad(image, margins), np.eye(4))
    with patch.object(padding, "SLAB_VOXELS", slab_voxels):
        actual = padding.find_padding(mr)
    np.testing.assert_array_equal(actual.array, np.pad(image < 0, margins, constant_values=True))
