"""Fit the coefficients of the vertebra confidence to true Dice scores on the `train` sweep.

python -m benchmarks.sweep_confidence CACHE_DIRECTORY [--data DIRECTORY] [--model FILE]
"""

import numpy as np
from scipy import optimize, special

from benchmarks.sweep_cases import SweepCase, fill_cache, parse_arguments, read_cached_cases
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.anatomy.segmentation.confidence import COEFFICIENTS
from SpineSynthLib.anatomy.segmentation.instance_segmentation import split_column
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.segmenting import compute_slice_voxels, crop_scanned_mask, find_spine_mask
from SpineSynthLib.settings import Settings

MIN_LABELLED_FRACTION = 0.1
"""A vertebra at an end of the column with less overlap than this is beyond the reference labels, and is not scored."""
ROBUST_ERROR_SCALE = 0.1
POOR_DICE, POOR_VERTEBRA_WEIGHT = 0.7, 10


def has_whole_vertebra_labels(row: dict[str, str]) -> bool:
    return row["label_kind"] == "whole" and row["source"] != "spider"


def compute_true_dice(vertebra_voxels: list[Array], reference: Array) -> Array:
    """Return the Dice score of each vertebra's (n, 3) indices, in column order, against the best reference vertebra."""
    sizes = np.bincount(reference.ravel(), minlength=256)
    overlaps = np.array([np.bincount(reference[tuple(voxels.T)], minlength=256) for voxels in vertebra_voxels])
    counts = overlaps.sum(axis=1, keepdims=True)
    overlaps[:, [0, *range(SACRUM, 256)]] = 0
    scores = (2 * overlaps / (counts + sizes)).max(axis=1)
    is_labelled = overlaps.sum(axis=1) > MIN_LABELLED_FRACTION * counts[:, 0]
    is_within = np.maximum.accumulate(is_labelled) & np.maximum.accumulate(is_labelled[::-1])[::-1]
    return np.where(is_within, scores, np.nan)


def compute_examples(case: SweepCase) -> tuple[Array, Array]:
    """Return the features and the true Dice score, or NaN, of each vertebra of `case`."""
    detail = case.synthesis.detail
    assert detail
    assert case.reference
    scanned = crop_scanned_mask(detail, case.scanned)
    spine = find_spine_mask(detail, scanned, Settings.smoothing_mm)
    column = split_column(spine, detail.anatomy, compute_slice_voxels(detail, case.scan_grid), scanned)
    reference = resample_labels(case.reference, detail.ct.grid).array * scanned
    return column.features, compute_true_dice([instance.voxels for instance in column.instances], reference)


def fit_coefficients(features: Array, dice: Array) -> Array:
    """Fit by robust least squares. The rare poor vertebrae, which matter most, have `POOR_VERTEBRA_WEIGHT`."""
    example_weights = np.where(dice < POOR_DICE, POOR_VERTEBRA_WEIGHT, 1) ** 0.5
    # Every feature after the first two describes a defect, so it cannot raise the confidence.
    upper_bounds = np.r_[np.inf, np.inf, np.zeros(features.shape[1] - 2)]
    return optimize.least_squares(
        lambda weights: example_weights * (special.expit(features @ weights) - dice),
        np.full(features.shape[1], -0.1),
        bounds=(-np.inf, upper_bounds),
        loss="soft_l1",
        f_scale=ROBUST_ERROR_SCALE,
    ).x


def main() -> None:
    args = parse_arguments(__doc__)
    fill_cache(args.data, "train", args.cache_directory, args.model)
    examples = []
    for spec, case in read_cached_cases(args.data, "train", args.cache_directory):
        if has_whole_vertebra_labels(spec.row):
            try:
                examples.append(compute_examples(case))
            except InputError as error:
                print(spec.name, error)
    features, dice = map(np.concatenate, zip(*examples, strict=True))
    features, dice = features[np.isfinite(dice)], dice[np.isfinite(dice)]
    weights = fit_coefficients(features, dice)
    print(dict(zip(COEFFICIENTS, weights.round(3).tolist(), strict=True)))
    print(f"{len(dice)} vertebrae, mean error {np.abs(special.expit(features @ weights) - dice).mean():.3f}")


if __name__ == "__main__":
    main()
