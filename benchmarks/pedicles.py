"""Accuracy of pedicle widths and safety of screws: on phantoms, on simulated MR, and against reference labels.

python -m benchmarks.pedicles [--data DIRECTORY] [--model FILE] [--samples COUNT]
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from benchmarks.dev_data import read_dev_rows
from benchmarks.simulated import bend_case, simulate_volume
from SpineSynthLib import pipeline
from SpineSynthLib.anatomy.label_resampling import resample_vertebra_labels
from SpineSynthLib.anatomy.levels import L5, T1
from SpineSynthLib.anatomy.mask_sampling import find_surface_corners_lps, sample_nearest
from SpineSynthLib.anatomy.planning.screw_search import Screw, make_cylinder_points_lps
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Array, Grid, Volume
from SpineSynthLib.label_measuring import measure_label_map
from SpineSynthLib.reporting.pedicle_schema import PedicleEntry, ScrewEntry
from SpineSynthLib.reporting.report_schema import VertebraEntry
from SpineSynthLib.training.data.case import FIRST_UNNAMED_LABEL
from SpineSynthLib.training.data.preprocessing import prepare_case
from SpineSynthLib.training.data.sources import Source
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.training.phantom_shapes import VertebraDimensions

PHANTOMS = ((0.6, 0), (0.6, 80), (0.7, -60), (0.8, 40), (0.9, -20), (1.0, 0), (1.0, -80))
"""The scale and the Cobb angle of each phantom."""
REFERENCE_SLICES_MM = (3.3, 4.4)
"""The slice spacings of the full-width scans' reference labels."""
MAX_PAIR_DISTANCE_MM = 10
BREACH_TOLERANCE_MM = 2

type Figures = dict[str, list[float]]


def list_pedicles(vertebrae: Sequence[VertebraEntry]) -> list[tuple[int, PedicleEntry]]:
    """Return the label and the entry of each measured pedicle."""
    return [(entry["label"], pedicle) for entry in vertebrae for pedicle in entry["pedicles"].values() if pedicle]


def make_screw_points_lps(screw: ScrewEntry) -> Array:
    return make_cylinder_points_lps(
        Screw(np.array(screw["entry_lps"]), np.array(screw["tip_lps"]), screw["diameter_mm"])
    )


def score_width(figures: Figures, pedicle: PedicleEntry, expected_mm: float) -> None:
    low_mm, high_mm = pedicle["width_interval_mm"]
    figures["width minus reference, mm"].append(pedicle["width_mm"] - expected_mm)
    figures["absolute width error, mm"].append(abs(pedicle["width_mm"] - expected_mm))
    figures["width within 0.5 mm"].append(abs(pedicle["width_mm"] - expected_mm) <= 0.5)
    figures["reference inside the interval"].append(low_mm <= expected_mm <= high_mm)
    figures["reference below the interval"].append(expected_mm < low_mm)


def score_containment(figures: Figures, vertebrae: Sequence[VertebraEntry], label_maps: Sequence[Volume]) -> None:
    """Record whether each pedicle has a screw, and whether all of it is in its own label in each of `label_maps`."""
    for label, pedicle in list_pedicles(vertebrae):
        figures["pedicle has a screw"].append(pedicle["screw"] is not None)
        if pedicle["screw"]:
            points_lps = make_screw_points_lps(pedicle["screw"])
            is_inside = all((sample_nearest(labels, points_lps) == label).all() for labels in label_maps)
            figures["screw is inside its own labels"].append(is_inside)


def score_against_reference(
    figures: Figures, vertebrae: Sequence[VertebraEntry], reference_vertebrae: Sequence[VertebraEntry], bone: Volume
) -> None:
    """Compare the pedicles with the nearest ones of `reference_vertebrae`, and their screws with the mask `bone`."""
    pedicles = [pedicle for _, pedicle in list_pedicles(vertebrae)]
    centres = KDTree(np.reshape([pedicle["centre_lps"] for pedicle in pedicles], (-1, 3)))
    surface = KDTree(find_surface_corners_lps(bone))
    for _, reference in list_pedicles(reference_vertebrae):
        distance_mm, index = centres.query(reference["centre_lps"])
        figures["reference pedicle is measured"].append(distance_mm < MAX_PAIR_DISTANCE_MM)
        if distance_mm >= MAX_PAIR_DISTANCE_MM:
            continue
        pedicle = pedicles[index]
        score_width(figures, pedicle, reference["width_mm"])
        for key in ("height_mm", "transverse_angle_deg", "sagittal_angle_deg", "chord_length_mm"):
            figures[f"absolute error of {key}"].append(abs(pedicle[key] - reference[key]))
        if pedicle["screw"]:
            points_lps = make_screw_points_lps(pedicle["screw"])
            breach_mm = surface.query(points_lps[~sample_nearest(bone, points_lps)])[0].max(initial=0)
            figures["screw's breach of the reference bone, mm"].append(breach_mm)
            figures["screw within 2 mm of the reference bone"].append(breach_mm <= BREACH_TOLERANCE_MM)


def score_phantom(figures: Figures, vertebrae: Sequence[VertebraEntry], scale: float) -> None:
    pedicles = list_pedicles(vertebrae)
    figures["reference pedicle is measured"] += [index < len(pedicles) for index in range(2 * (L5 - T1 + 1))]
    for label, pedicle in pedicles:
        score_width(figures, pedicle, scale * VertebraDimensions.for_level(label).pedicle_width)


def resample_to_sagittal_slices(labels: Volume, slice_mm: float) -> Volume:
    shape_zyx = (*labels.array.shape[:2], int(labels.array.shape[2] / slice_mm))
    return resample_labels(labels, Grid(shape_zyx, labels.ijk_to_lps @ np.diag([slice_mm, 1, 1, 1])))


def print_figures(title: str, figures: Figures) -> None:
    print(title)
    for name, values in figures.items():
        print(
            f"  {name}: {np.mean(values):.3f} (n = {len(values)}, {min(values):.2f} to {max(values):.2f})", flush=True
        )


def main() -> None:
    data, rows, settings = read_dev_rows(__doc__)
    phantom, simulated, sliced, real = (defaultdict(list) for _ in range(4))
    for scale, cobb_deg in PHANTOMS:
        labels = make_phantom(PhantomSpec(cobb_deg, 0.4 * cobb_deg, T1, 16, 4, scale)).vertebrae
        vertebrae = measure_label_map(labels).report["vertebrae"]
        score_phantom(phantom, vertebrae, scale)
        score_containment(phantom, vertebrae, [labels])
    print_figures("Phantoms", phantom)

    for row in rows:
        if row["modality"] == "CT" and row["label_kind"] == "whole":
            image = data / row["image"] if row["image"] else None
            straight = prepare_case(Source(row["subject"], "CT", image, data / row["labels"], "whole"))
            assert straight
            for case in (straight, bend_case(straight, 60, 20)):
                spine = pipeline.process(mr := simulate_volume(case, "t2"), settings).spine
                reference = mr.with_array(np.where(case.vertebrae < FIRST_UNNAMED_LABEL, case.vertebrae, 0))
                expected = measure_label_map(reference).report["vertebrae"]
                bone = mr.with_array(case.vertebrae > 0)
                score_against_reference(simulated, spine.report["vertebrae"], expected, bone)
                score_containment(simulated, spine.report["vertebrae"], [spine.labels])
                for slice_mm in REFERENCE_SLICES_MM:
                    labels = resample_to_sagittal_slices(reference, slice_mm)
                    vertebrae = measure_label_map(labels).report["vertebrae"]
                    score_against_reference(sliced, vertebrae, expected, bone)
                    score_containment(sliced, vertebrae, [labels])
    print_figures("Simulated 1 mm T2 of the CT masks, straight and bent by 60 degrees", simulated)
    print_figures("The same masks in thick sagittal slices, without the network", sliced)

    for row in rows:
        if row["source"] in ("spidert1", "spidert2"):
            scan, reference = read_volume(data / row["image"]), read_volume(data / row["labels"])
            result, expected_spine = pipeline.process(scan, settings), measure_label_map(reference)
            spine = result.spine
            vertebrae, bone = spine.report["vertebrae"], expected_spine.labels
            score_against_reference(
                real, vertebrae, expected_spine.report["vertebrae"], bone.with_array(bone.array > 0)
            )
            score_containment(
                real, vertebrae, [spine.labels, resample_vertebra_labels(spine.labels, result.bone, scan.grid)]
            )
    print_figures("Full-width scans against their reference labels", real)


if __name__ == "__main__":
    main()
