"""Levels, confidence and curves over all perturbed `dev` cases.

python -m benchmarks.sweep CACHE_DIRECTORY [--data DIRECTORY] [--model FILE]
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from benchmarks.sweep_cases import SAMPLE_COUNT, CaseSpec, SweepCase, fill_cache, parse_arguments, read_cached_cases
from benchmarks.sweep_confidence import POOR_DICE, compute_true_dice, has_whole_vertebra_labels
from benchmarks.sweep_curves import fit_curve_case, print_curve_summary
from SpineSynthLib.anatomy.levels import LEVELS, SACRUM
from SpineSynthLib.anatomy.segmentation.metadata import LOW_CONFIDENCE
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.segmenting import Segmentation, segment_spine
from SpineSynthLib.settings import Settings

MIN_OVERLAP_FRACTION = 0.3
"""A vertebra matches a reference one that shares this fraction of the smaller of the two."""


@dataclass(frozen=True)
class LevelScore:
    """One case: its numbers of vertebrae by outcome, and the confidence and true Dice score of each."""

    spec: CaseSpec
    counts: Counter[str]
    confidence_and_dice: list[tuple[float, float]]


def score_levels(spec: CaseSpec, case: SweepCase, segmentation: Segmentation, reference: Volume) -> LevelScore:
    expected, metadata = resample_labels(reference, case.mr.grid).array * case.scanned.array, segmentation.metadata
    indices = np.argwhere(segmentation.labels.array)
    values = segmentation.labels.array[tuple(indices.T)]
    voxels = {label: indices[values == label] for label in LEVELS if label in values}
    sizes, counts = np.bincount(expected.ravel(), minlength=256), Counter[str]()
    for label, label_voxels in voxels.items():
        certainty = "uncertain" if label in metadata.uncertain_levels else "certain"
        overlaps = np.bincount(expected[tuple(label_voxels.T)], minlength=256)
        match = int(overlaps[1 : SACRUM + 1].argmax()) + 1
        counts[certainty] += 1
        if overlaps[match] > MIN_OVERLAP_FRACTION * min(sizes[match], len(label_voxels)):
            counts[f"{certainty} and {'right' if match == label else 'wrong'}"] += 1
    pairs = []
    if has_whole_vertebra_labels(spec.row):
        scores = compute_true_dice(list(voxels.values()), expected)
        pairs = [(metadata.confidence[label], dice) for label, dice in zip(voxels, scores, strict=True) if dice >= 0]
    return LevelScore(spec, counts, pairs)


def print_level_summary(scores: list[LevelScore]) -> None:
    groups = defaultdict(list)
    for score in scores:
        is_cropped = score.spec.perturbation.z_range != (0, 1)
        groups["unaltered" if score.spec.index == 0 else "cropped" if is_cropped else "otherwise altered"].append(score)
        if score.counts["certain and wrong"]:
            print("Wrong and certain:", score.spec.name)
    for name, group in groups.items():
        certain_count = sum(not score.counts["uncertain"] for score in group)
        counts = dict(sum((score.counts for score in group), Counter[str]()))
        print(f"{name}: all levels certain in {certain_count} of {len(group)} cases; vertebrae: {counts}")
    confidence, dice = np.array([pair for score in scores for pair in score.confidence_and_dice]).T
    is_flagged, is_poor = confidence < LOW_CONFIDENCE, dice < POOR_DICE
    print(
        f"Confidence of {len(dice)} vertebrae: mean error {np.abs(confidence - dice).mean():.3f}, "
        f"against {np.abs(np.median(dice) - dice).mean():.3f} for a constant; flagged are "
        f"{is_flagged[is_poor].sum()} of {is_poor.sum()} poor ones and {is_flagged[~is_poor].sum()} others"
    )


def main() -> None:
    args = parse_arguments(__doc__)
    fill_cache(args.data, "dev", args.cache_directory, args.model)
    level_scores, curve_cases, unaltered_labels = [], [], None
    for spec, case in read_cached_cases(args.data, "dev", args.cache_directory):
        try:
            segmentation = segment_spine(case.synthesis, case.scanned, case.scan_grid, Settings(SAMPLE_COUNT))
            curve_cases.append(fit_curve_case(spec, case, segmentation))
        except InputError as error:
            print(f"{spec.name} is refused: {error}")
            continue
        if spec.index == 0:
            unaltered_labels = segmentation.labels
        # An unlabelled scan is compared with its own unaltered result, unless it is bent.
        if reference := case.reference:
            level_scores.append(score_levels(spec, case, segmentation, reference))
        elif unaltered_labels and not spec.perturbation.bend_deg:
            reference = Volume(unaltered_labels.array, spec.perturbation.matrix @ unaltered_labels.ijk_to_lps)
            level_scores.append(score_levels(spec, case, segmentation, reference))
    for path in args.cache_directory.glob("*.refused"):
        print(f"{path.stem} is refused: {path.read_text()}")
    print_level_summary(level_scores)
    print_curve_summary([case for case in curve_cases if case])


if __name__ == "__main__":
    main()
