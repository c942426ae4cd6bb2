"""Tests of the sequence decoder on constructed evidence."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies

from SpineSynthLib.anatomy.segmentation.level_assignment import LevelDoubt, assign_levels
from SpineSynthLib.anatomy.segmentation.level_evidence import ColumnEvidence
from SpineSynthLib.anatomy.segmentation.lumbosacral_junction import JunctionEvidence

SACRUM_BELOW, NO_SACRUM = JunctionEvidence(sacrum_volume=0.7), JunctionEvidence()


def make_evidence(*samples, junction=SACRUM_BELOW, heights=None, steps=None):
    """Each of `samples` lists the level head's VerSe numbers, from caudal to cranial."""
    count = len(samples[0])
    probabilities = 0.004 + 0.9 * np.eye(25)[np.array(samples) - 1]
    heights = heights or [{1: 0, 2: 1.2}.get(level, 0.75) for level in samples[0]]
    return ColumnEvidence(
        probabilities, np.full(count, 30), np.array(steps or [1] * (count - 1)), np.array(heights), junction
    )


@given(strategies.integers(2, 24), strategies.booleans())
def test_assign_levels_is_certain_for_any_regular_column_from_sacrum_or_c2(count, from_sacrum):
    expected = list(range(24, 24 - count, -1) if from_sacrum else range(min(count + 1, 19), 0, -1))
    actual = assign_levels(make_evidence(expected, junction=SACRUM_BELOW if from_sacrum else NO_SACRUM))
    assert (actual.labels, actual.uncertainty_reason) == (expected, None)


def test_assign_levels_takes_vertebra_with_dens_for_c2_against_level_head():
    evidence = make_evidence([7, 6, 5, 4, 3, 3, 2], junction=NO_SACRUM, heights=[0.75] * 5 + [1.2, 0.3])
    assert assign_levels(evidence).labels == [7, 6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    "head_levels",
    [[24, 23, 22, 21, 20, 20], [24, 23, 22, 22, 21, 20, 19, 18], [24, 23, 21, 20, 19, 18, 17]],
    ids=["six without ribs", "six lumbar", "four lumbar"],
)
def test_assign_levels_marks_lumbar_variant_uncertain(head_levels):
    actual = assign_levels(make_evidence(head_levels))
    assert not actual.is_certain[0] or actual.labels[0] != 24
    assert actual.uncertainty_reason == LevelDoubt.VARIANT


@pytest.mark.parametrize(
    ("head_levels", "expected"),
    [
        ([24, 23, 22, 22, 21, 20, *range(19, 0, -1)], [25, 24, 23, 22, 21, 20, *range(19, 0, -1)]),
        ([24, 23, 22, 21, 20, 19, *range(19, 0, -1)], [24, 23, 22, 21, 20, 28, *range(19, 0, -1)]),
    ],
    ids=["L6", "T13"],
)
def test_assign_levels_names_additional_vertebra_of_whole_spine(head_levels, expected):
    assert assign_levels(make_evidence(head_levels)).labels == expected


def test_assign_levels_joins_first_sacral_segment_to_sacrum_and_marks_levels_uncertain():
    actual = assign_levels(make_evidence([24, 24, 23, 22, 21, 20, 19], junction=JunctionEvidence(0.7, 0.08)))
    assert actual.labels == [26, 24, 23, 22, 21, 20, 19]
    assert (any(actual.is_certain), actual.uncertainty_reason) == (False, LevelDoubt.TRANSITIONAL)


def test_assign_levels_counts_two_levels_for_fused_pair():
    evidence = make_evidence([8, 7, 6, 4, 3, 2], junction=NO_SACRUM, heights=[0.75, 0.75, 1.4, 0.75, 0.75, 1.2])
    assert assign_levels(evidence).labels[:2] == [8, 7]


def test_assign_levels_needs_margin_in_every_sample():
    usual, shifted = [24, 23, 22, 21, 20, 19, 18], [24, 23, 22, 22, 21, 20, 19]
    actual = assign_levels(make_evidence(usual, usual, usual, shifted))
    assert actual.labels == usual
    assert not any(actual.is_certain)


def test_assign_levels_needs_ribs_in_view_if_lowest_disc_is_small():
    junction = JunctionEvidence(sacrum_volume=0.7, lowest_disc=0.25)
    assert not any(assign_levels(make_evidence([24, 23, 22, 21], junction=junction)).is_certain)
    assert all(assign_levels(make_evidence([24, 23, 22, 21, 20, 19, 18], junction=junction)).is_certain)


def test_assign_levels_doubts_ambiguous_ribs_above_small_lowest_disc():
    samples = make_evidence([24, 23, 22, 21, 20, 19, 18, 17], [24, 23, 22, 22, 21, 20, 19, 18])
    evidence = replace(samples, level_probabilities=samples.level_probabilities.mean(axis=0, keepdims=True))
    assert all(assign_levels(evidence).is_certain)
    small_disc = JunctionEvidence(sacrum_volume=0.7, lowest_disc=0.25)
    assert not any(assign_levels(replace(evidence, junction=small_disc)).is_certain)
