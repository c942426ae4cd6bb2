"""Accuracy on MR simulated from the `dev` CT and masks: what real labels cannot show.

python -m benchmarks.simulated [--data DIRECTORY] [--model FILE]
"""

from collections import defaultdict

import numpy as np
import torch
from scipy import ndimage, stats
from scipy.spatial import KDTree

from benchmarks.bending import Bend
from benchmarks.dev_data import read_dev_rows
from SpineSynthLib import pipeline
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import compute_field_of_view, resample_labels
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box
from SpineSynthLib.synthesis.device import select_device
from SpineSynthLib.synthesis.model_file import SHIPPED_MODEL, load_model
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner, add_signal_void, add_speckle, simulate_mr
from SpineSynthLib.training.augmentation.spatial import CaseTensors, extract_patches, interpolate_knots, make_knots
from SpineSynthLib.training.bone.trainer import INTERVAL_HALF_WIDTH_SIGMAS
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.ct_pseudo_labels import pseudo_label_ct
from SpineSynthLib.training.data.preprocessing import CT_MARGIN_MM, load_working_image, prepare_case
from SpineSynthLib.training.data.sources import Source
from SpineSynthLib.training.data.tissues import ALL_CLASSES, Tissue

SCANNERS = {"t2": Scanner(), "t1": Scanner(slice_mm=3), "water": Scanner(slice_mm=2)}
BONE_BAND_MM = 3


def bend_case(case: Case, cobb_deg: float, rotation_deg: float, span_mm: float = 170) -> Case:
    """The case with a curve about its middle, whose end planes are `span_mm` apart and `cobb_deg` from each other."""
    middle = np.argwhere(case.tissue[::2, ::2, ::2] == Tissue.BODY).mean(axis=0) * 2
    along, line, left = Bend(cobb_deg, 0, span_mm / 2, -span_mm / 2).compute_centreline()
    line -= line[len(line) // 2]
    rotation = np.radians(rotation_deg) * np.cos((np.pi * along / span_mm).clip(-np.pi / 2, np.pi / 2)) ** 2
    lateral_shift_mm = np.interp([-middle[0], len(case.tissue) - middle[0]], along, line[:, 0]).max()
    shape = (len(case.tissue), case.tissue.shape[1], min(case.tissue.shape[2], 130) + int(lateral_shift_mm))
    knots = make_knots(shape, 5) + np.array(
        [(shape[0] - 1) / 2 - middle[0], (shape[1] - 1) / 2 - middle[1], lateral_shift_mm / 2]
    )
    at = KDTree(line).query(knots[..., ::-2])[1]
    side, back = np.sum((knots[..., ::-2] - line[at]) * left[at], axis=-1), knots[..., 1]
    cos, sin = np.cos(rotation[at]), np.sin(rotation[at])
    source = np.stack([along[at], back * cos - side * sin, back * sin + side * cos], axis=-1) + middle
    positions = interpolate_knots(torch.from_numpy(source)[None], shape)
    return Case(*(part[0].numpy() for part in extract_patches([CaseTensors.from_case(case)], positions)))


def simulate_volume(case: Case, sequence: str) -> Volume:
    return Volume(simulate_mr(case, sequence, SCANNERS[sequence], seed=0, spread=0.1), np.eye(4))


def score_vertebrae(case: Case, result: pipeline.Result) -> list[tuple[float, float]]:
    """Dice and confidence of each whole true vertebra, against the instance that overlaps it most."""
    predicted = result.spine.labels.array * (case.allowed != ALL_CLASSES)
    confidence = {entry["label"]: entry["confidence"] or 0 for entry in result.report["vertebrae"]}
    pairs = []
    for label in np.flatnonzero(np.isfinite(case.centres[:SACRUM, 0])):
        reference = case.vertebrae == label
        overlap = np.bincount(predicted[reference], minlength=2)[1:]
        match = int(overlap.argmax()) + 1
        dice = 2 * overlap.max() / (np.count_nonzero(reference) + np.count_nonzero(predicted == match))
        pairs.append((dice, confidence.get(match, 0)))
    return pairs


def read_reference_ct(source: Source, case: Case) -> tuple[Array, Array]:
    """The CT as it was scanned, on the case's voxels, and its field of view. The case's own HU are clipped."""
    assert source.image
    scan, box = load_working_image(source), np.s_[:]
    if source.labels:
        box = compute_bounding_box(resample_labels(read_volume(source.labels), scan.grid).array > 0, CT_MARGIN_MM)
    ct = scan.array[box]
    start = int(np.abs(ct - case.hu[0]).mean(axis=(1, 2)).argmin())
    rows = slice(start, start + len(case.tissue))
    return ct[rows], compute_field_of_view(read_volume(source.image).grid, scan.grid)[box][rows]


def compute_hu_figures(source: Source, case: Case, result: pipeline.Result) -> dict[str, float]:
    ct, scanned = read_reference_ct(source, case) if source.image else (case.hu, True)
    body = ndimage.binary_fill_holes(case.tissue != Tissue.AIR) & scanned
    error = np.abs(result.ct.array - ct)[body]
    sigma_hu = np.hypot(result.aleatoric.array, result.epistemic.array)[body]
    # The MR is made from these alone, so it says no more about a voxel than they do.
    composition = np.unique(case.tissue * 100.0 + np.rint(20 * case.image), return_inverse=True)[1].reshape(ct.shape)[
        body
    ]
    best = np.asarray(ndimage.median(ct[body], composition, np.arange(composition.max() + 1)))[composition]
    in_band = (ndimage.distance_transform_edt(result.spine.labels.array == 0) <= BONE_BAND_MM)[body]
    covered = error < INTERVAL_HALF_WIDTH_SIGMAS * sigma_hu
    return {
        "mean absolute error in the body, HU": error.mean(),
        "the same, knowing each voxel's true tissue and this CT's median for it": np.abs(best - ct[body]).mean(),
        "fraction inside the 90% interval": covered.mean(),
        "mean absolute error in the bone band, HU": error[in_band].mean(),
        "fraction of the bone band inside the 90% interval": covered[in_band].mean(),
    }


def make_corrupted_scans(case: Case, mr: Volume) -> dict[str, tuple[Volume, Array]]:
    """The scan with a metal void, and with strong noise, in a ball beside a middle body; and that ball."""
    centres = case.centres[np.isfinite(case.centres[:, 0])]
    centre = centres[len(centres) // 2] + (0, 8, 0)
    ball = sum((index - at) ** 2 for index, at in zip(np.indices(mr.array.shape, sparse=True), centre, strict=True))
    signal = torch.from_numpy(mr.array)
    return {
        "void": (mr.with_array(add_signal_void(signal, centre, 15).numpy()), ball < 15**2),
        "noise": (mr.with_array(add_speckle(signal, centre, 25, 0.4, torch.Generator()).numpy()), ball < 25**2),
    }


def main() -> None:
    data, rows, settings = read_dev_rows(__doc__)
    figures, pairs = defaultdict(list), []
    generator, device = load_model(settings.model or SHIPPED_MODEL).generator, select_device()
    for row in rows:
        if row["modality"] == "MR":
            continue
        image, labels = (data / row[column] if row[column] else None for column in ("image", "labels"))
        source = Source(row["subject"], "CT", image, labels, row["label_kind"])
        case = (
            prepare_case(source) if labels else pseudo_label_ct(source, generator.move_to_device(device.name), device)
        )
        assert case
        name = f"{row['subject']} ({'painted' if not image else 'real' if labels else 'real, model-labelled'} CT)"
        curved = bend_case(case, 60, 20) if labels else None
        for sequence in SCANNERS:
            result = pipeline.process(mr := simulate_volume(case, sequence), settings)
            for figure, value in compute_hu_figures(source, case, result).items():
                figures[f"{name}: {figure}"].append(value)
            if not curved:
                continue
            curved_result = pipeline.process(simulate_volume(curved, sequence), settings)
            for cobb_deg, scored_case, predicted in ((0, case, result), (60, curved, curved_result)):
                pairs += (scored := score_vertebrae(scored_case, predicted))
                figures[f"whole-vertebra Dice, curve of {cobb_deg} degrees"] += [dice for dice, _ in scored]
            for kind, (corrupted_mr, ball) in make_corrupted_scans(case, mr).items() if sequence == "t2" else ():
                corrupted_result = pipeline.process(corrupted_mr, settings)
                pairs += score_vertebrae(case, corrupted_result)
                rise = corrupted_result.epistemic.array[ball].mean() / result.epistemic.array[ball].mean()
                figures[f"epistemic in {kind}, times the clean scan's"].append(rise)
    for name, values in figures.items():
        print(f"{name}: {np.mean(values):.3f} (n = {len(values)}, {min(values):.3f} to {max(values):.3f})")
    ordered = np.array(sorted(pairs, key=lambda pair: pair[1]))
    print(f"confidence against Dice: Spearman {stats.spearmanr(*ordered.T)[0]:.2f} over {len(ordered)} vertebrae")
    for quarter in np.array_split(ordered, 4):
        print(f"  confidence {quarter[:, 1].mean():.2f}: Dice {quarter[:, 0].mean():.3f}")


if __name__ == "__main__":
    main()
