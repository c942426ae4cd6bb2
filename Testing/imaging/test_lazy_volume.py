import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.imaging.lazy_volume import LazyVolume, SparseVolume
from SpineSynthLib.imaging.volume import Volume, compute_bounding_box

SHAPE = (7, 6, 5)
BOXES = st.tuples(
    *(st.builds(lambda start, size: slice(start, start + size), st.integers(0, 7), st.integers(1, 8)) for _ in SHAPE)
)


def make_volumes(stored_box):
    """Return a dense volume, the equal lazy volume, and the list of the boxes that the lazy one has computed."""
    values = np.random.default_rng(0).random(SHAPE)
    dense, computed_boxes = Volume(values.copy(), np.diag([1.0, 2, 3, 1])), []

    def compute_voxels(box):
        computed_boxes.append(box)
        return values[box].copy()

    return dense, LazyVolume(dense.grid, stored_box, compute_voxels), computed_boxes


@given(BOXES, BOXES)
def test_crop_and_array_equal_dense_volume_after_updates_and_edits(stored_box, box):
    dense, lazy, _ = make_volumes(stored_box)
    offsets = np.random.default_rng(1).random(SHAPE)
    for volume in (dense, lazy):
        volume.update_voxels(lambda values, region: np.add(values, offsets[region], out=values))
        volume.crop(stored_box).array[:] -= 5
        volume.update_voxels(lambda values, _: np.square(values, out=values))

    np.testing.assert_array_equal(lazy.crop(box).array, dense.crop(box).array)
    np.testing.assert_array_equal(lazy.crop(box).ijk_to_lps, dense.crop(box).ijk_to_lps)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(lazy)).array, dense.array)


@given(BOXES, BOXES, st.integers(0, 2))
def test_sparse_volume_equals_dense_volume_after_a_write_outside_its_box(stored_box, written_box, margin):
    dense = Volume(np.zeros(SHAPE), np.eye(4))
    dense.array[stored_box] = np.random.default_rng(0).random(SHAPE)[stored_box] > 0.8
    sparse = SparseVolume(dense.array[stored_box].copy(), stored_box, dense.grid)
    for volume in (dense, sparse):
        expected_box = compute_bounding_box(dense.array, margin) if dense.array.any() else None
        assert volume.find_nonzero_box(margin) == expected_box
    for volume in (dense, sparse):
        volume.crop_for_writing(written_box).array[:] += 2
    assert sparse.crop(sparse.support_box).array.sum() == dense.array.sum()
    np.testing.assert_array_equal(sparse.array, dense.array)


def test_only_requested_voxels_are_computed_and_array_is_computed_once():
    _, lazy, computed_boxes = make_volumes(np.s_[2:4, 2:4, 2:4])
    assert lazy.grid.shape_zyx == SHAPE
    lazy.crop(np.s_[2:3, 2:4, 3:4])
    lazy.crop(np.s_[:1, :, :])
    assert computed_boxes == [np.s_[2:4, 2:4, 2:4], np.s_[0:1, 0:6, 0:5]]

    lazy.array[0, 0, 0] = -1
    assert lazy.array[0, 0, 0] == lazy.crop(np.s_[:1, :1, :1]).array.item() == -1
    assert len(computed_boxes) == 3
