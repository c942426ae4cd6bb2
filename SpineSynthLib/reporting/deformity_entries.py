"""The builder of `deformity` in report.json, with the label maps of the discs and the canal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from SpineSynthLib.anatomy.deformity import alignment
from SpineSynthLib.anatomy.deformity.canal import extract_canal, measure_canal_section
from SpineSynthLib.anatomy.deformity.disc_spaces import DiscSpace
from SpineSynthLib.anatomy.deformity.discs import Disc, find_discs, make_disc_volume, measure_disc_wedge
from SpineSynthLib.anatomy.deformity.sacral_plate import SacralPlate, fit_sacral_plate
from SpineSynthLib.anatomy.levels import L1, LEVEL_NAMES, SACRUM, T12, get_disc_name
from SpineSynthLib.anatomy.morphometry.angle_intervals import SampleVotes, compute_interval_half_width_deg
from SpineSynthLib.anatomy.morphometry.end_plates import EndPlate
from SpineSynthLib.anatomy.morphometry.spinal_curves import AngleSpan, SpinalCurve
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel
from SpineSynthLib.anatomy.morphometry.tilt_profile import MIN_CONFIDENCE
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import compute_sagittal_slope_deg
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.reporting.deformity_schema import CanalEntry, CurveAlignmentEntry, DeformityEntry, DiscEntry
from SpineSynthLib.reporting.report_entries import round_for_json
from SpineSynthLib.threads import map_in_threads

T5, T10, L2 = 12, 17, 21


@dataclass(frozen=True)
class Deformity:
    """The report's entry, and the discs and the canal on the working grid, each None if there is none."""

    entry: DeformityEntry
    discs: Volume | None
    canal: Volume | None


def measure_deformity(
    spine_model: SpineModel,
    curves: Sequence[SpinalCurve],
    labels: Volume,
    scanned: Volume,
    soft_tissue: Volume | None,
    uncertain_levels: frozenset[int],
    votes: SampleVotes | None,
    patient_axes: Array,
    confidence: Mapping[int, float],
) -> Deformity:
    """Measure the discs, the canal and the alignment of a fitted spine.

    Args:
        spine_model: The fit of `labels`.
        curves: The coronal curves, largest first.
        labels: The vertebrae on the working grid.
        scanned: The field of view, on the same grid.
        soft_tissue: A map of `DISC_LABEL` and `CANAL_LABEL`, on any grid.
        uncertain_levels: The labels that may be misnumbered.
        votes: The Monte Carlo samples, for the intervals.
        patient_axes: The patient's left, posterior and superior unit vectors in LPS, as columns.
        confidence: The confidence of each label. Nothing is measured on a bone under `MIN_CONFIDENCE`.
    """
    doubtful_labels = {label for label, value in confidence.items() if value < MIN_CONFIDENCE}
    spine_model = _invalidate_vertebrae(spine_model, doubtful_labels)
    vertebrae, spaces = spine_model.vertebrae, spine_model.disc_spaces
    tissue_array = resample_labels(soft_tissue, labels.grid).array if soft_tissue else None
    discs = find_discs(labels, tissue_array, spine_model)
    canal = extract_canal(labels, tissue_array, spine_model) if tissue_array is not None else None

    sacral_plate = None if SACRUM in doubtful_labels else fit_sacral_plate(spine_model)
    line = None
    if sacral_plate and sacral_plate.has_full_width:
        line = alignment.SacralLine(sacral_plate.plate.centre_lps, patient_axes)

    def measure_angle(upper: int, lower: int, sign: int) -> tuple[float | None, float | None]:
        """Return the sagittal angle between two levels, times `sign`, and the half-width of its interval."""
        upper_plate = _get_plate(spine_model, sacral_plate, upper, 1)
        lower_plate = _get_plate(spine_model, sacral_plate, lower, 1 if lower == SACRUM else -1)
        if not (upper_plate and lower_plate) or uncertain_levels & {upper, lower}:
            return None, None

        def compute_slope_deg(normals: Array) -> Array:
            return compute_sagittal_slope_deg(normals @ patient_axes)

        span = AngleSpan(vertebrae[upper], vertebrae.get(lower, vertebrae[upper]), upper_plate, lower_plate)
        angle_deg = sign * float(compute_slope_deg(upper_plate.normal) - compute_slope_deg(lower_plate.normal))
        return round_for_json(angle_deg), compute_interval_half_width_deg(span, compute_slope_deg, votes)

    thoracic, junction, lumbar = measure_angle(T5, T12, 1), measure_angle(T10, L2, 1), measure_angle(L1, SACRUM, -1)
    entry: DeformityEntry = {
        "discs": [
            _describe_disc(label, disc, spaces.get(label), spine_model, sacral_plate, scanned)
            for label, disc in discs.items()
        ],
        "canal": _describe_canal(canal, scanned, spine_model) if canal else [],
        "curves": [_describe_curve_alignment(curve, spine_model, line, patient_axes) for curve in curves],
        "central_sacral_line_lps": _describe_sacral_line(line, spine_model) if line else None,
        "t5_t12_deg": thoracic[0],
        "t5_t12_interval_deg": _make_interval(*thoracic),
        "t10_l2_deg": junction[0],
        "t10_l2_interval_deg": _make_interval(*junction),
        "l1_s1_deg": lumbar[0],
        "l1_s1_interval_deg": _make_interval(*lumbar),
        "lumbar_modifier": None,
        "sagittal_modifier": None,
        "notes": [],
    }
    if line and not uncertain_levels:
        entry["lumbar_modifier"] = alignment.classify_lumbar_modifier(spine_model, curves, line)
    if thoracic[0] is not None:
        entry["sagittal_modifier"] = alignment.classify_sagittal_modifier(thoracic[0], thoracic[1] or 0)
    entry["notes"] = _make_notes(entry, bool(uncertain_levels))
    return Deformity(entry, make_disc_volume(labels, discs), canal)


def _invalidate_vertebrae(spine_model: SpineModel, labels: set[int]) -> SpineModel:
    invalid = {
        label: replace(vertebra, is_sagittal_valid=False, is_coronal_valid=False, rotation_deg=None)
        for label, vertebra in spine_model.vertebrae.items()
        if label in labels
    }
    return replace(spine_model, vertebrae=spine_model.vertebrae | invalid)


def _get_plate(
    spine_model: SpineModel, sacral_plate: SacralPlate | None, label: int, outward_sign: int
) -> EndPlate | None:
    """Return the upper (`outward_sign` 1) or lower (-1) plate of `label`, or None unless its slope is valid."""
    if label == SACRUM:
        return sacral_plate.plate if sacral_plate else None
    vertebra = spine_model.vertebrae.get(label)
    if not (vertebra and vertebra.is_sagittal_valid):
        return None
    return vertebra.body.upper if outward_sign > 0 else vertebra.body.lower


def _make_interval(angle_deg: float | None, half_width_deg: float | None) -> list[float] | None:
    if angle_deg is None or half_width_deg is None:
        return None
    return round_for_json([angle_deg - half_width_deg, angle_deg + half_width_deg])


def _round_optional(value: float | None, decimals: int = 1) -> float | None:
    return None if value is None else round_for_json(value, decimals)


def _describe_disc(
    label: int,
    disc: Disc,
    space: DiscSpace | None,
    spine_model: SpineModel,
    sacral_plate: SacralPlate | None,
    scanned: Volume,
) -> DiscEntry:
    entry: DiscEntry = {
        "label": label,
        "name": get_disc_name(label, [space.lower_label] if space else []),
        "segmented": disc.is_segmented,
        "centre_lps": round_for_json(scanned.grid.to_lps(disc.indices_zyx.mean(axis=0)), 2),
        "volume_ml": None,
        "height_mm": None,
        "anterior_height_mm": None,
        "posterior_height_mm": None,
        "coronal_wedge_deg": None,
        "sagittal_wedge_deg": None,
    }
    if disc.is_segmented and not disc.is_truncated(scanned):
        entry["volume_ml"] = round_for_json(len(disc.indices_zyx) * scanned.grid.voxel_mm3 / 1000, 2)
    if not space:
        return entry
    top = _get_plate(spine_model, sacral_plate, label, -1)
    bottom = _get_plate(spine_model, sacral_plate, space.lower_label, 1)
    if top and bottom:
        upper = spine_model.vertebrae[label]
        wedge = measure_disc_wedge(upper, top, bottom)
        entry["height_mm"] = round_for_json(space.compute_height_mm())
        entry["anterior_height_mm"] = round_for_json(wedge.anterior_height_mm)
        entry["posterior_height_mm"] = round_for_json(wedge.posterior_height_mm)
        entry["sagittal_wedge_deg"] = round_for_json(wedge.sagittal_deg)
        if upper.is_coronal_valid and spine_model.vertebrae.get(space.lower_label, upper).is_coronal_valid:
            entry["coronal_wedge_deg"] = round_for_json(wedge.coronal_deg)
    return entry


def _describe_canal(canal: Volume, scanned: Volume, spine_model: SpineModel) -> list[CanalEntry]:
    vertebrae = {label: vertebra for label, vertebra in spine_model.vertebrae.items() if vertebra.is_sagittal_valid}
    sections = map_in_threads(lambda label: measure_canal_section(canal, scanned, vertebrae[label]), vertebrae)
    return [
        {
            "label": label,
            "name": LEVEL_NAMES[label],
            "centre_lps": round_for_json(section.centre_lps, 2),
            "area_mm2": _round_optional(section.area_mm2, 0),
            "depth_mm": _round_optional(section.depth_mm),
            "width_mm": _round_optional(section.width_mm),
        }
        for label, section in sections.items()
        if section
    ]


def _describe_sacral_line(line: alignment.SacralLine, spine_model: SpineModel) -> list[list[float]]:
    """Return the points of `line` at S1 and half a level above the centre of the most cranial body."""
    top = next(iter(spine_model.vertebrae.values())).body.frame
    return round_for_json([line.origin_lps, line.project_point(top.centre_lps + top.up * top.size_mm / 2)], 2)


def _describe_curve_alignment(
    curve: SpinalCurve, spine_model: SpineModel, line: alignment.SacralLine | None, patient_axes: Array
) -> CurveAlignmentEntry:
    span, vertebrae = curve.span, spine_model.vertebrae
    neutral = alignment.find_neutral_vertebra(curve.apex.label, vertebrae, patient_axes)
    plane_deg, cobb_deg = alignment.find_max_curvature_plane(
        span.upper_plate.normal, span.lower_plate.normal, patient_axes
    )
    entry: CurveAlignmentEntry = {
        "upper": LEVEL_NAMES[span.upper.label],
        "lower": LEVEL_NAMES[span.lower.label],
        "apical_translation_mm": None,
        "apical_line_lps": None,
        "stable_vertebra": None,
        "neutral_vertebra": LEVEL_NAMES[neutral] if neutral else None,
        "max_plane_deg": round_for_json(plane_deg),
        "max_plane_cobb_deg": round_for_json(cobb_deg),
    }
    if line:
        apex_lps = curve.apex.body.frame.centre_lps
        offset_mm = line.compute_offsets_mm(apex_lps)
        entry["apical_translation_mm"] = round_for_json(offset_mm)
        entry["apical_line_lps"] = round_for_json([apex_lps - offset_mm * patient_axes[:, 0], apex_lps], 2)
        if stable := alignment.find_stable_vertebra(span.lower.label, vertebrae, line):
            entry["stable_vertebra"] = LEVEL_NAMES[stable]
    return entry


def _make_notes(entry: DeformityEntry, has_uncertain_levels: bool) -> list[str]:
    """Return the reasons for the values of `entry` that are None."""
    angles = {"T5-T12": entry["t5_t12_deg"], "T10-L2": entry["t10_l2_deg"], "L1-S1": entry["l1_s1_deg"]}
    missing_angles = ", ".join(name for name, angle_deg in angles.items() if angle_deg is None)
    has_line = entry["central_sacral_line_lps"] is not None
    conditions = {
        "The levels are uncertain, so the angles between named levels and the Lenke modifiers are omitted.": (
            has_uncertain_levels
        ),
        f"No angle for {missing_angles}: an end plate is out of view or unreliable.": (
            missing_angles and not has_uncertain_levels
        ),
        "No central sacral line, apical translation, stable vertebra or lumbar modifier: they need the full width of "
        "the upper plate of S1.": not has_line,
        "No lumbar modifier: it needs L1 to L5 in full width, with their pedicles.": (
            has_line and not has_uncertain_levels and entry["lumbar_modifier"] is None
        ),
        "No sagittal modifier: the interval of T5-T12 includes a class limit (10 or 40 degrees).": (
            entry["t5_t12_deg"] is not None and entry["sagittal_modifier"] is None
        ),
        "No canal measures: the labels include no spinal canal beside a measured vertebra.": not entry["canal"],
    }
    return [note for note, applies in conditions.items() if applies]
