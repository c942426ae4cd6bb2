import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.segmentation.bone_mask import (
    find_column,
    remove_distant_components,
    segment_by_anatomy,
    segment_by_otsu,
    select_spinal_bone,
)
from SpineSynthLib.anatomy.segmentation.thresholding import apply_median_filter, threshold_bone
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Volume

REGIONS = {
    "sacrum": np.s_[2:20, 70:94, 8:32],
    "body": np.s_[26:50, 70:94, 8:32],
    "disc": np.s_[20:26, 70:94, 8:32],
    "process": np.s_[30:40, 106:118, 17:23],
    "bowel": np.s_[30:40, 4:14, 15:25],
    "rib": np.s_[54:60, 90:110, 2:10],
}


def make_region_volume(*names, value=1.0):
    array = np.zeros((64, 120, 40), np.float32)
    for name in names:
        array[REGIONS[name]] = value
    return Volume(array, np.eye(4))


def get_region_labels(labels):
    return {name: int(np.median(labels[box])) for name, box in REGIONS.items()}


def test_segment_by_anatomy_keeps_only_spine_where_otsu_keeps_all_dense_regions():
    thresholded = threshold_bone(make_region_volume(*REGIONS, value=300))
    column = find_column(make_region_volume("sacrum", "body", "disc", "bowel"))
    bone_probability = make_region_volume("sacrum", "body", "process", "bowel").array
    labels = segment_by_anatomy(thresholded, bone_probability, make_region_volume("sacrum").array, column, 3)
    assert get_region_labels(labels) == {"sacrum": 26, "body": 99, "disc": 0, "process": 99, "bowel": 0, "rib": 0}
    assert get_region_labels(segment_by_otsu(thresholded, 3)) == dict.fromkeys(REGIONS, 99)


def test_select_spinal_bone_keeps_thin_bridge_and_removes_thresholded_speck():
    probability = make_region_volume("body", "process").array
    probability[35, 94:106, 19:21] = probability[56, 80, 20] = 0.8
    thresholded = Volume(probability > 0.5, np.eye(4))
    assert ndimage.label(apply_median_filter(thresholded, 3).array)[1] == 2
    thresholded.array[34:37, 94:106, 18:22] = True  # the bridge's partial volume
    bone = select_spinal_bone(thresholded, probability, 3)
    assert ndimage.label(bone)[1] == 1
    assert bone[:, 94:106].sum() == 2 * 12


def test_remove_distant_components_keeps_only_large_components_near_column():
    bone = make_region_volume("body", "process", "bowel").array > 0
    bone[54:56, 80:82, 20:22] = True  # 8 mm3, near the column
    filtered = remove_distant_components(Volume(bone, np.eye(4)), make_region_volume("body").array > 0)
    np.testing.assert_array_equal(filtered, make_region_volume("body", "process").array > 0)


def test_find_column_raises_input_error_for_small_component():
    with pytest.raises(InputError, match="No spine"):
        find_column(make_region_volume("bowel"))
