import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.levels import SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import reslice_volume
from SpineSynthLib.reporting.review_map import compute_error_probability, compute_review_values
from SpineSynthLib.runs import run
from SpineSynthLib.settings import Settings


@pytest.mark.parametrize("epistemic_hu", [0, 20, 500])
def test_certain_and_undecided_voxels_keep_their_error_probability(epistemic_hu):
    labels, probability = np.array([20, 0, 20, 0, 20]), np.array([1, 0, 0.5, 1, 0])
    assert compute_review_values(labels, probability, np.full(5, epistemic_hu)) == pytest.approx([0, 0, 0.5, 1, 1])


def test_written_review_map_ranks_errors_on_real_scan_better_than_bone_probability(data, tmp_path):
    result = run(data / "mr/spidert2_008.nii.gz", tmp_path, Settings(device="cpu"))
    labels, review = (read_volume(tmp_path / f"{name}.nii.gz") for name in ("vertebrae", "review"))
    reference = read_volume(data / "mr/spidert2_008_labels.nii.gz").array
    is_reference_vertebra = (reference > 0) & (reference <= UNKNOWN_LEVEL)
    near = ndimage.distance_transform_edt(~is_reference_vertebra, labels.grid.spacing_zyx_mm) <= 6
    is_wrong = (((labels.array > 0) & (labels.array != SACRUM)) != is_reference_vertebra)[near]

    baseline = compute_error_probability(labels.array, reslice_volume(result.bone, labels.grid))
    review_count, baseline_count = (
        is_wrong[np.argsort(-values[near])[: len(is_wrong) // 10]].sum() for values in (review.array, baseline)
    )
    assert review_count > 1.005 * baseline_count


def test_error_probability_is_complement_of_bone_probability_in_foreground():
    probabilities = compute_error_probability(np.array([99, 26, 0, 0]), np.array([0.9, 0.6, 0.1, 0.8]))
    assert probabilities == pytest.approx([0.1, 0.4, 0.1, 0.8])
