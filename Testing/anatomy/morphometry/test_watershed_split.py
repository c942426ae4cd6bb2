import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.anatomy.morphometry.watershed_split import split_bone
from Testing.helpers import compute_dice_score

LUMBAR_LABELS = range(20, 25)


def remove_levels(labels, sacrum_label=SACRUM):
    lookup = np.full(256, UNKNOWN_LEVEL, np.uint8)
    lookup[0], lookup[SACRUM] = 0, sacrum_label
    return labels.with_array(lookup[labels.array])


@pytest.mark.parametrize(("sacrum_label", "expected_is_counted"), [(SACRUM, True), (UNKNOWN_LEVEL, False), (0, False)])
def test_split_bone_recovers_vertebrae_and_counts_only_from_labelled_sacrum(phantom, sacrum_label, expected_is_counted):
    split = split_bone(remove_levels(phantom.vertebrae, sacrum_label))
    assert split.is_counted_from_sacrum == expected_is_counted
    for label in (*LUMBAR_LABELS, SACRUM) if sacrum_label else LUMBAR_LABELS:
        assert compute_dice_score(split.labels.array == label, phantom.vertebrae.array == label) > 0.97


def test_split_bone_separates_vertebrae_connected_at_joints(phantom):
    dilated = phantom.vertebrae.with_array(ndimage.maximum_filter(phantom.vertebrae.array, 3))
    assert ndimage.label(np.isin(dilated.array, LUMBAR_LABELS))[1] < 5
    split = split_bone(remove_levels(dilated)).labels.array
    assert min(compute_dice_score(split == label, dilated.array == label) for label in LUMBAR_LABELS) > 0.96


def test_split_bone_is_not_counted_from_sacrum_with_missing_vertebra(phantom):
    bone = remove_levels(phantom.vertebrae)
    bone.array[phantom.vertebrae.array == 22] = 0
    assert not split_bone(bone).is_counted_from_sacrum


def test_split_bone_leaves_distant_bone_unnumbered(phantom):
    bone = remove_levels(phantom.vertebrae)
    bone = bone.with_array(np.pad(bone.array, ((0, 0), (0, 0), (0, 60))))
    rib = np.s_[-60:-54, 20:80, -16:-10]
    bone.array[rib] = UNKNOWN_LEVEL
    assert (split_bone(bone).labels.array[rib] == UNKNOWN_LEVEL).all()
