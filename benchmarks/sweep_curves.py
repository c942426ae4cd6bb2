"""Coronal curves of the perturbed cases against those that the same code gives on the reference labels.

python -m benchmarks.sweep_curves {train,dev} CACHE_DIRECTORY [--data DIRECTORY]
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.perturbations import Perturbation
from benchmarks.sweep_cases import SAMPLE_COUNT, CaseSpec, SweepCase, parse_arguments, read_cached_cases
from SpineSynthLib.anatomy.label_maps import make_measurement_grid, remove_small_components, to_verse_labels
from SpineSynthLib.anatomy.morphometry.curve_grading import MAX_ERROR_DEG, CoronalAnalysis, analyse_coronal_plane
from SpineSynthLib.anatomy.morphometry.patient_frame import PatientFrame, estimate_patient_frame
from SpineSynthLib.anatomy.morphometry.spinal_curves import SpinalCurve, find_curves
from SpineSynthLib.anatomy.morphometry.spine_model import fit_spine_model
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import VertebraGeometry
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import compute_field_of_view, resample_labels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.segmenting import Segmentation, segment_spine
from SpineSynthLib.settings import Settings

MAX_MATCH_DISTANCE_LEVELS = 0.4


@dataclass(frozen=True)
class FittedColumn:
    """The fitted vertebrae of a label map: all that its curves depend on."""

    vertebrae: list[VertebraGeometry]
    scan_grid: Grid
    confidence: Mapping[int, float]
    known_frame: PatientFrame | None = None

    def analyse_curves(self) -> CoronalAnalysis:
        patient_frame = self.known_frame or estimate_patient_frame(self.vertebrae)
        return analyse_coronal_plane(self.vertebrae, patient_frame, self.scan_grid, self.confidence)


@dataclass(frozen=True)
class CurveCase:
    """One case, with the columns from the network's labels and from the reference labels."""

    spec: CaseSpec
    predicted: FittedColumn
    reference: FittedColumn


@dataclass(frozen=True)
class CurveScore:
    """One reported curve, or a spine reported as straight, for which `interval_deg` is None."""

    cobb_deg: float
    reference_deg: float
    interval_deg: tuple[float, float] | None
    is_graded: bool
    lower_bound_deg: float | None = None

    @property
    def is_cut_off(self) -> bool:
        return self.lower_bound_deg is not None


def fit_curve_case(spec: CaseSpec, case: SweepCase, segmentation: Segmentation) -> CurveCase | None:
    """Fit both label maps of `case`. Return None without reference labels, or if they are only a mid-sagittal slab."""
    if case.reference is None or spec.row["source"] == "spider":
        return None
    grid = make_measurement_grid(reference := to_verse_labels(case.reference))
    reference_view = Volume(compute_field_of_view(reference.grid, grid), grid.ijk_to_lps)
    predicted = _fit_vertebrae(segmentation.labels, case.scanned)
    # Bodies without arches show a roll only roughly, so they are measured in the frame that the perturbation gives.
    known_frame = PatientFrame(-spec.perturbation.roll_deg) if spec.row["label_kind"] == "bodies" else None
    return CurveCase(
        spec,
        FittedColumn(predicted, case.scan_grid, segmentation.metadata.confidence),
        FittedColumn(_fit_vertebrae(resample_labels(reference, grid), reference_view), reference.grid, {}, known_frame),
    )


def _fit_vertebrae(labels: Volume, scanned: Volume) -> list[VertebraGeometry]:
    labels = labels.with_array(labels.array * scanned.array)
    remove_small_components(labels)
    return list(fit_spine_model(labels, scanned).vertebrae.values())


def read_curve_cases(data_directory: Path, split: str, cache_directory: Path) -> list[CurveCase]:
    """Return the cases of `split`. The fits are cached in `curves_<split>.pickle`; delete it to repeat them."""
    if not (path := cache_directory / f"curves_{split}.pickle").exists():
        cases = []
        for spec, case in read_cached_cases(data_directory, split, cache_directory):
            try:
                segmentation = segment_spine(case.synthesis, case.scanned, case.scan_grid, Settings(SAMPLE_COUNT))
                cases.append(fit_curve_case(spec, case, segmentation))
            except InputError as error:
                print(f"{spec.name} is refused: {error}")
        path.write_bytes(pickle.dumps([case for case in cases if case]))
    return pickle.loads(path.read_bytes())


def match_vertebrae(vertebrae: Sequence[VertebraGeometry], references: Sequence[VertebraGeometry]) -> dict[int, int]:
    """Map the labels of `vertebrae` to those of the `references` at the same position, whatever their names."""
    matches = {}
    for vertebra in vertebrae:
        for reference in references:
            offset = reference.body.frame.to_local(vertebra.body.frame.centre_lps) / reference.body.frame.size_mm
            if abs(offset[2]) < MAX_MATCH_DISTANCE_LEVELS and np.linalg.norm(offset) < 1:
                matches[vertebra.label] = reference.label
    return matches


def score_curves(case: CurveCase) -> list[CurveScore] | None:
    """Return the scores of `case`: empty if it gives no angle, and None if the reference labels give none.

    A curve is compared with the reference curve on the same side that it overlaps most, even if the scan shows only
    part of that. A curve that extends beyond the reference labels is measured again within them. A spine without a
    curve is compared with the largest reference curve among the vertebrae that the scan shows.
    """
    predicted, reference = case.predicted.analyse_curves(), case.reference.analyse_curves()
    if not reference.has_angle:
        return None
    matches = match_vertebrae(case.predicted.vertebrae, [item.vertebra for item in reference.profile.values()])
    if predicted.has_angle and not predicted.curves:
        in_view = find_curves({label: item for label, item in reference.profile.items() if label in matches.values()})
        return [CurveScore(0, in_view[0].cobb_deg if in_view else 0, None, True)]
    reference_labels, scores = list(reference.profile), []
    for curve, grade in zip(predicted.curves, predicted.grades, strict=True):
        labels = [label for label in _get_span_labels(curve, list(predicted.profile)) if label in matches]
        if len(labels) < 3:
            continue
        sign = 1 if curve.side == "right" else -1
        cobb_deg = sign * (predicted.profile[labels[0]].tilts_deg[0] - predicted.profile[labels[-1]].tilts_deg[1])
        upper, lower = reference.profile[matches[labels[0]]], reference.profile[matches[labels[-1]]]
        reference_deg, best_overlap = sign * (upper.tilts_deg[0] - lower.tilts_deg[1]), 1
        for other in reference.curves:
            overlap = len({matches[label] for label in labels} & set(_get_span_labels(other, reference_labels)))
            if other.side == curve.side and overlap > best_overlap:
                reference_deg, best_overlap = other.cobb_deg, overlap
        low_deg, high_deg = np.add(grade.interval_deg, cobb_deg - curve.cobb_deg)
        bound_deg = None if grade.lower_bound_deg is None else grade.lower_bound_deg + cobb_deg - curve.cobb_deg
        scores.append(CurveScore(cobb_deg, reference_deg, (low_deg, high_deg), bool(grade.severity), bound_deg))
    return scores


def _get_span_labels(curve: SpinalCurve, labels: list[int]) -> list[int]:
    return labels[labels.index(curve.span.upper.label) : labels.index(curve.span.lower.label) + 1]


def _list_groups(case: CurveCase) -> Iterator[str]:
    perturbation = case.spec.perturbation
    yield "all"
    values = {
        "crop": perturbation.z_range != (0, 1),
        "scale": perturbation.scale != 1,
        "width": perturbation.width_mm,
        "roll": perturbation.roll_deg,
        "bend": perturbation.bend_deg,
        perturbation.plane: perturbation.slice_mm,
    }
    yield from (name for name, value in values.items() if value)


def summarise_curves(cases: Sequence[CurveCase]) -> dict[str, dict[str, float]]:
    """Return the errors of graded curves, the share of declined cases and the coverage, by kind of perturbation."""
    groups = defaultdict(list)
    for case in cases:
        if (scores := score_curves(case)) is not None:
            predicted = case.predicted.analyse_curves()
            is_declined = not predicted.has_angle or any(grade.severity is None for grade in predicted.grades[:1])
            for group in _list_groups(case):
                groups[group].append((scores, is_declined))
    summary = {}
    for group, results in groups.items():
        scores = [score for case_scores, _ in results for score in case_scores]
        errors_deg = [abs(s.cobb_deg - s.reference_deg) for s in scores if s.is_graded and s.interval_deg]
        is_covered = [
            s.interval_deg[0] <= s.reference_deg <= s.interval_deg[1]
            for s in scores
            if s.interval_deg and not s.is_cut_off
        ]
        summary[group] = {
            "cases": len(results),
            "declined": np.mean([is_declined for _, is_declined in results]),
            "graded_curves": len(errors_deg),
            "mean_error_deg": np.mean(errors_deg or np.nan),
            "max_error_deg": max(errors_deg, default=np.nan),
            "over_5_deg": sum(error > MAX_ERROR_DEG for error in errors_deg),
            "coverage": np.mean(is_covered or np.nan),
            "missed_scoliosis": sum(s.interval_deg is None and s.reference_deg >= 10 for s in scores),
            "lower_bounds": sum(s.is_cut_off for s in scores),
            "wrong_lower_bounds": sum(s.is_cut_off and s.lower_bound_deg > s.reference_deg for s in scores),
        }
    return summary


def compute_sequence_differences(cases: Sequence[CurveCase]) -> dict[str, float]:
    """Return the difference in degrees between the largest curves of each person's two unaltered scans, T1 and T2."""
    angles_deg = defaultdict(list)
    for case in cases:
        if case.spec.perturbation == Perturbation():
            curves = case.predicted.analyse_curves().curves
            angles_deg[case.spec.row["subject"]].append(curves[0].cobb_deg if curves else 0)
    return {subject: abs(angles[0] - angles[1]) for subject, angles in angles_deg.items() if len(angles) == 2}


def print_curve_summary(cases: Sequence[CurveCase]) -> None:
    for group, figures in summarise_curves(cases).items():
        print(f"{group:8}", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    if differences_deg := list(compute_sequence_differences(cases).values()):
        print(f"T1 against T2: mean {np.mean(differences_deg):.1f} degrees, of {np.round(differences_deg, 1)}")


if __name__ == "__main__":
    from benchmarks import sweep_curves  # Pickles must name this module, not __main__.

    arguments = parse_arguments(__doc__, with_split=True)
    print_curve_summary(sweep_curves.read_curve_cases(arguments.data, arguments.split, arguments.cache_directory))
