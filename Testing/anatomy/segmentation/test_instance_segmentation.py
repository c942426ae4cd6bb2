"""Tests of instances, levels and confidence on a column of cuboids with simulated generator outputs."""

import numpy as np
import pytest

from SpineSynthLib.anatomy.segmentation.instance_segmentation import label_vertebrae
from SpineSynthLib.errors import InputError
from SpineSynthLib.synthesis.outputs import AnatomyMaps, InstanceMaps

PITCH_MM = 32


class BlockSpine:
    """Cuboid bodies in caudal-to-cranial order, each with an arch that extends behind the body below.

    `predicted_levels` are the level head's VerSe numbers; 0 omits the vertebra.
    """

    def __init__(self, predicted_levels, sacrum=True, lateral_step_mm=0):
        shape = (PITCH_MM * (len(predicted_levels) + 2), 80, 48 + lateral_step_mm * len(predicted_levels))
        self.instance_ids, self.body = np.zeros(shape, np.uint8), np.zeros(shape, bool)
        self.levels = np.full((*(size // 8 for size in shape), 25), 0.004)
        self.centres, self.disc = np.zeros((256, 3)), np.zeros(shape)
        if sacrum:
            self.instance_ids[4:28, 8:36, 8:40] = 26
            self.disc[28:36, 8:36, 8:40] = 1
        for index, predicted_level in enumerate(predicted_levels):
            z, x = PITCH_MM * (index + 1) + 4, 8 + lateral_step_mm * index
            if predicted_level:
                self.add_body(index + 1, np.s_[z : z + 24, 8:36, x : x + 32])
                self.instance_ids[z - 20 : z + 12, 52:72, x + 12 : x + 20] = index + 1
                self.levels[z // 8 : z // 8 + 4, ..., predicted_level - 1] = 0.9
        self.scanned = np.ones(shape, bool)
        self.bone = np.where(self.instance_ids > 0, 0.98, 0.0)

    def add_body(self, instance_id, box):
        self.instance_ids[box], self.body[box] = instance_id, True
        self.centres[instance_id] = [(axis.start + axis.stop - 1) / 2 for axis in box]

    def segment(self, noise_mm=2):
        indices = np.stack(np.indices(self.instance_ids.shape), axis=-1)
        offsets = (self.centres[self.instance_ids] - indices)[::2, ::2, ::2] - 0.5
        offsets += np.random.default_rng(0).normal(0, noise_mm, offsets.shape)
        bone_labels = np.select([self.instance_ids == 26, self.instance_ids > 0], [26, 99]).astype(np.uint8)
        sacrum = self.bone * (self.instance_ids == 26)
        instance_maps = InstanceMaps(offsets, self.levels[None] / self.levels.sum(axis=-1, keepdims=True))
        anatomy = AnatomyMaps(self.bone - sacrum, sacrum, self.body, self.disc, self.disc * 0, None, instance_maps)
        return label_vertebrae(bone_labels, anatomy, slice_mm=1, scanned=self.scanned)

    def get_instance_labels(self, segmentation):
        """Return the unique label of each instance, in caudal-to-cranial order."""
        return [
            np.unique(segmentation.labels[self.instance_ids == instance_id]).item()
            for instance_id in np.setdiff1d(self.instance_ids, (0, 26))
        ]


@pytest.mark.parametrize("lateral_step_mm", [0, 24])
def test_label_vertebrae_assigns_arches_to_bodies_and_counts_from_sacrum(lateral_step_mm):
    spine = BlockSpine([24, 22, 22, 21], lateral_step_mm=lateral_step_mm)
    segmentation = spine.segment()
    assert (spine.get_instance_labels(segmentation), segmentation.uncertainty_reason) == ([24, 23, 22, 21], None)


def test_label_vertebrae_marks_levels_uncertain_for_disc_below_first_sacral_segment():
    spine = BlockSpine([24, 23, 22, 21])
    spine.disc[60:68, 8:36, 8:40] = 1
    assert not spine.segment().uncertain_levels
    spine.disc[:6, 8:36, 8:40] = 1
    segmentation = spine.segment()
    assert segmentation.uncertain_levels == {21, 22, 23, 24}
    assert "transitional" in segmentation.uncertainty_reason


def test_label_vertebrae_removes_sacrum_that_is_not_below_lumbar_vertebra():
    spine = BlockSpine([0, 0, 17, 16, 15])
    assert np.unique(spine.segment().labels).tolist() == [0, 15, 16, 17]


def test_label_vertebrae_returns_most_likely_uncertain_levels_without_sacrum_or_c2():
    spine = BlockSpine([17, 16, 14, 14, 13, 12], sacrum=False)
    segmentation = spine.segment()
    assert spine.get_instance_labels(segmentation) == [17, 16, 15, 14, 13, 12]
    assert "neither the sacrum nor C2" in segmentation.uncertainty_reason


def test_label_vertebrae_skips_level_of_missing_vertebra():
    spine = BlockSpine([24, 23, 0, 21, 20, 19])
    assert spine.get_instance_labels(spine.segment()) == [24, 23, 21, 20, 19]


def test_label_vertebrae_keeps_levels_with_lateral_false_positive_body():
    spine = BlockSpine([24, 23, 22, 21])
    spine.add_body(9, np.s_[60:70, 0:7, 0:10])
    assert spine.get_instance_labels(spine.segment())[:4] == [24, 23, 22, 21]


def test_label_vertebrae_separates_sliver_of_body_at_edge_of_field_of_view_inside_grid():
    spine = BlockSpine([24, 23, 22])
    spine.add_body(9, np.s_[132:136, 8:36, 8:40])
    spine.bone[spine.instance_ids == 9], spine.scanned[136:] = 0.98, False
    assert spine.get_instance_labels(spine.segment()) == [24, 23, 22, 21]
    spine.scanned[:] = True
    assert 21 not in spine.segment().labels


def test_label_vertebrae_raises_input_error_for_single_instance():
    with pytest.raises(InputError, match="No spine"):
        BlockSpine([24]).segment()


def test_label_vertebrae_raises_input_error_if_no_vertebra_is_recognised():
    spine = BlockSpine([24, 23, 22])
    spine.bone[:] = 0.5
    with pytest.raises(InputError, match="No spine"):
        spine.segment()


def test_confidence_decreases_with_low_probability_and_fused_bodies_but_not_with_tilt():
    spine = BlockSpine([24, 23, 22, 21, 20])
    spine.bone[spine.instance_ids == 1] = 0.6
    spine.add_body(3, np.s_[92:132, 8:36, 8:40])
    confidence = spine.segment().confidence
    assert confidence[20] > 0.95
    assert confidence[24] < 0.8
    assert confidence[22] < confidence[20] - 0.05
    assert BlockSpine([24, 23, 22, 21], lateral_step_mm=24).segment().confidence[22] > 0.95


@pytest.mark.parametrize(
    ("centre_z", "width", "is_labelled"),
    [(142, 4, False), (142, 36, True), (162, 4, True)],
    ids=["fragment with centre in view", "atlas", "fragment with centre out of view"],
)
def test_label_vertebrae_labels_cranial_arch_without_body_unless_it_is_fragment_in_view(centre_z, width, is_labelled):
    spine = BlockSpine([24, 23, 22])
    arch = np.s_[130:140, 52:68, 12 : 12 + width]
    spine.instance_ids[arch], spine.bone[arch], spine.centres[9] = 9, 0.98, (centre_z, 22, 24)
    assert (
        0 < np.unique(spine.segment().labels[arch]).item() < 22
        if is_labelled
        else not spine.segment().labels[arch].any()
    )
