"""The confidence of a vertebra: its predicted Dice score. `benchmarks/sweep_confidence.py` fits the coefficients."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from SpineSynthLib.anatomy.segmentation.centre_clustering import VertebraInstance
from SpineSynthLib.anatomy.segmentation.level_evidence import ColumnEvidence
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array

HALO_VOXELS = 3
OUTLIER_VOTE_FRACTION = 0.35
"""A vote is an outlier if its residual exceeds this fraction of the pitch."""
USUAL_BODY_HEIGHT = 0.75
COEFFICIENTS = {
    "constant": 0.342,
    "expected_dice_logit": 0.946,
    "outlier_vote_fraction": -0.272,
    "excess_height": -1.225,
    "missing_height": -0.834,
    "log_volume_deficit": -0.143,
    "slice_thickness": -1.092,
}
"""The weights of a logistic regression, in the order of the columns of `compute_confidence_features`."""


def predict_dice(features: Array) -> Array:
    """Return the confidence, from 0 to 1, for each row of `features`."""
    return special.expit(features @ list(COEFFICIENTS.values()))


def compute_confidence_features(
    instances: Sequence[VertebraInstance],
    evidence: ColumnEvidence,
    bone_probability: Array,
    bone: Array,
    slice_mm: float,
) -> Array:
    """Return one row of features per instance. Lengths are relative to the local pitch.

    Args:
        instances: In caudal-to-cranial order.
        evidence: Their geometry.
        bone_probability: The probability of vertebra or sacrum.
        bone: The mask of all instances and the sacrum, on the same grid.
        slice_mm: The largest voxel spacing of the scan as acquired.
    """
    volumes = np.array([len(instance.voxels) for instance in instances]) / evidence.pitches_mm**3
    c2_probabilities = evidence.level_probabilities[..., 1].mean(axis=0)
    has_body = 1 - evidence.level_probabilities[..., 0].mean(axis=0)
    height_errors = evidence.body_heights - USUAL_BODY_HEIGHT
    columns = [
        np.ones(len(instances)),
        special.logit(
            np.clip(
                [compute_expected_dice(instance.voxels, bone_probability, bone) for instance in instances], 0.01, 0.99
            )
        ),
        [
            np.mean(instance.vote_residuals > OUTLIER_VOTE_FRACTION * pitch_mm)
            for instance, pitch_mm in zip(instances, evidence.pitches_mm, strict=True)
        ],
        (height_errors - 0.1).clip(0, 1) * (1 - c2_probabilities),
        (-height_errors - 0.1).clip(0) * has_body,
        np.log(np.median(volumes) / volumes).clip(0, 4),
        slice_mm / evidence.pitches_mm,
    ]
    return np.column_stack(columns)


def compute_expected_dice(voxels: Array, bone_probability: Array, labels: Array) -> float:
    """Return the expected Dice score of the (n, 3) `voxels` against a reference drawn from `bone_probability`.

    False negatives are counted in the unlabelled voxels within `HALO_VOXELS`.
    """
    start = (voxels.min(axis=0) - HALO_VOXELS).clip(0)
    box = tuple(map(slice, start, voxels.max(axis=0) + HALO_VOXELS + 1))
    mask = np.zeros(labels[box].shape, bool)
    mask[tuple((voxels - start).T)] = True
    true_positives = bone_probability[box][mask].sum()
    halo = dilate_mask(mask, HALO_VOXELS) & (labels[box] == 0)
    false_negatives = bone_probability[box][halo].sum()
    return float(2 * true_positives / (len(voxels) + true_positives + false_negatives))
