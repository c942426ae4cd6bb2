"""The accuracy of the disc, canal and sacral measures, and of `compare`, on the full-width T1 and T2 scans.

python -m benchmarks.deformity {train,dev} CACHE_DIRECTORY [--data DIRECTORY]

`benchmarks.sweep_cases` fills the cache. Case 0 of each scan is used, which is unaltered in `dev`.
"""

import pickle
from collections import Counter, defaultdict
from itertools import product

import numpy as np
from isal import igzip
from scipy import ndimage

from benchmarks.bending import Bend
from benchmarks.sweep_cases import SAMPLE_COUNT, SweepCase, list_cases, parse_arguments
from SpineSynthLib.anatomy.levels import L5, SACRUM
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.comparing import ComparisonInput, compare_results
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.segmenting import segment_spine
from SpineSynthLib.settings import Settings

KEYS = {
    "discs": ("height_mm", "coronal_wedge_deg", "sagittal_wedge_deg"),
    "canal": ("area_mm2", "depth_mm", "width_mm"),
}
BEND_DEG = 10
OTHER_SUBJECT_COUNT = 2


def measure_reference(case: SweepCase) -> MeasuredSpine:
    """Measure the reference labels. They have no sacrum, so the space under the L5-S1 disc stands in for it."""
    labels = resample_labels(case.reference, case.mr.grid)
    metadata = SegmentationMetadata(case.scanned)
    if discs := measure_spine(labels, metadata).discs:
        is_below = ndimage.maximum_filter1d(discs.array == L5, 13, axis=0, origin=-6)
        labels.array[is_below & (labels.array == 0)] = SACRUM
    return measure_spine(labels, metadata)


def add_differences(differences: dict[str, list[float]], actual: MeasuredSpine, expected: MeasuredSpine) -> None:
    """Append each measure of `actual` minus that of `expected`, where both have one, and two Dice scores."""
    first, second = actual.report["deformity"], expected.report["deformity"]
    pairs = [("l1_s1_deg", first["l1_s1_deg"], second["l1_s1_deg"])]
    if (line := first["central_sacral_line_lps"]) and (expected_line := second["central_sacral_line_lps"]):
        pairs.append(("central_sacral_line_mm", line[0][0], expected_line[0][0]))
    for table, keys in KEYS.items():
        for row, expected_row, key in product(first[table], second[table], keys):
            if row["label"] == expected_row["label"]:
                pairs.append((f"{table} {key}", row[key], expected_row[key]))
        masks = [getattr(spine, table).array > 0 for spine in (actual, expected)]
        is_common = masks[0].any(axis=(1, 2)) & masks[1].any(axis=(1, 2)) if table == "canal" else slice(None)
        overlap, total = (masks[0] & masks[1])[is_common].sum(), sum(mask[is_common].sum() for mask in masks)
        differences[f"{table} Dice"].append(2 * overlap / total)
    for name, value, expected_value in pairs:
        if value is not None and expected_value is not None:
            differences[name].append(value - expected_value)


def bend_spine(spine: MeasuredSpine) -> MeasuredSpine:
    """Return `spine` with a curve of `BEND_DEG` added, convex to the left, from its first tilted body to its fifth."""
    centres = [entry["centre_lps"] for entry in spine.report["vertebrae"] if entry["tilt_deg"] is not None]
    bend = Bend(-BEND_DEG, centres[0][0], centres[0][2], centres[:5][-1][2])
    return measure_spine(bend.transform_labels(spine.labels), SegmentationMetadata())


def main() -> None:
    arguments = parse_arguments(__doc__, with_split=True)
    differences, inputs, bent_inputs = defaultdict(list), defaultdict(dict), {}
    for spec in list_cases(arguments.data, arguments.split):
        if spec.index or spec.row["source"] not in ("spidert1", "spidert2"):
            continue
        case = pickle.loads(igzip.decompress((arguments.cache_directory / f"{spec.name}.pickle.gz").read_bytes()))
        segmentation = segment_spine(case.synthesis, case.scanned, case.scan_grid, Settings(SAMPLE_COUNT))
        spine = measure_spine(segmentation.labels, segmentation.metadata)
        source, subject = spec.scan_name.split("_")
        inputs[source][subject] = ComparisonInput(spine.report, spine.surfaces)
        if arguments.split == "dev":
            add_differences(differences, spine, measure_reference(case))
            if source == "spidert2":
                bent = bend_spine(spine)
                bent_inputs[subject] = ComparisonInput(bent.report, bent.surfaces)
    for name, values in differences.items():
        mean, mean_absolute, maximum = np.mean(values), np.abs(values).mean(), np.abs(values).max()
        print(f"{name}: n={len(values)}, mean {mean:.2f}, mean absolute {mean_absolute:.2f}, maximum {maximum:.2f}")

    identities, subjects = Counter(), list(inputs["spidert1"])
    for (index, subject), offset in product(enumerate(subjects), range(1 + OTHER_SUBJECT_COUNT)):
        other_subject = subjects[(index + offset) % len(subjects)]
        earlier, later = inputs["spidert1"][subject], inputs["spidert2"][other_subject]
        try:
            comparison = compare_results(earlier, later)
        except InputError:
            continue
        identities[subject == other_subject, comparison["same_person"]] += 1
        if subject in bent_inputs and subject == other_subject:
            growth_mm = max(abs(entry["growth_mm"] or 0) for entry in comparison["vertebrae"])
            print(f"{subject} T1 to T2: growth at most {growth_mm} mm, curves {comparison['curves']}")
            print(f"{subject} T1 to bent T2: {compare_results(earlier, bent_inputs[subject])['curves']}")
    print("Pairs by (one person, same_person):", dict(identities))


if __name__ == "__main__":
    main()
