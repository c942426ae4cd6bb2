"""Thresholding bone again under existing labels."""

import numpy as np
import pytest

from SpineSynthLib.anatomy.levels import UNKNOWN_LEVEL
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.scene.worker.label_merging import rethreshold_labels
from SpineSynthLib.settings import Method, Settings

VERTEBRA_BOX = np.s_[10:20, 10:20, 10:20]
SMALL_COMPONENT_BOX = np.s_[24:26, 14:16, 14:16]
"""8 mm³, and close enough to the vertebra to get its label."""


@pytest.mark.parametrize(("initial_label", "expected_label"), [(22, 22), (0, UNKNOWN_LEVEL)])
@pytest.mark.parametrize(("method", "keeps_small_component"), [(Method.ANATOMY, False), (Method.OTSU, True)])
def test_rethreshold_labels_removes_small_components_only_with_anatomy_method(
    method, keeps_small_component, initial_label, expected_label
):
    labels = Volume(np.zeros((40, 30, 30), np.uint8), np.eye(4))
    labels.array[VERTEBRA_BOX] = initial_label
    bone_probability = np.zeros(labels.array.shape, np.float32)
    bone_probability[VERTEBRA_BOX] = bone_probability[SMALL_COMPONENT_BOX] = 1
    expected = np.zeros_like(labels.array)
    expected[VERTEBRA_BOX] = expected_label
    if keeps_small_component:
        expected[SMALL_COMPONENT_BOX] = expected_label

    ct = labels.with_array(400 * bone_probability)
    settings = Settings(method=method, smoothing_mm=0)
    assert np.array_equal(rethreshold_labels(labels, ct, labels.with_array(bone_probability), settings).array, expected)
