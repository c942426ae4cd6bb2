"""The `measure` workflow for a user's label map: measure it, renumber its levels and write the result."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.label_resampling import transfer_level_labels
from SpineSynthLib.anatomy.levels import compute_renumbering
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import orthogonalise_grid
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.reporting.output_directory import ResultOrigin
from SpineSynthLib.reporting.report_schema import Report, add_warnings, merge_report
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.warning_codes import WarningCode, make_warning


def measure_label_map(
    labels: Volume, renumbering: tuple[int, int] | None = None, end_vertebrae: Sequence[tuple[int, int]] = ()
) -> MeasuredSpine:
    """Measure a label map that the user supplied.

    Args:
        labels: VerSe numbers or a binary mask, on any grid.
        renumbering: A label and its new value. All levels are shifted by the same offset.
        end_vertebrae: The (upper, lower) labels of the curves, after renumbering. Empty to find the curves.

    Raises:
        InputError: `labels` contains no vertebral body with two end plates, or `renumbering` or `end_vertebrae` is not
            applicable.
    """
    spine = measure_spine(labels, SegmentationMetadata(), end_vertebrae=() if renumbering else end_vertebrae)
    if all(entry["slope_deg"] is None for entry in spine.report["vertebrae"]):
        raise InputError("No vertebral body with two end plates was found. Check that this is a map of vertebrae.")
    if renumbering is None:
        return spine
    return measure_spine(_renumber_spine_labels(spine, *renumbering), spine.metadata, end_vertebrae=end_vertebrae)


def _renumber_spine_labels(spine: MeasuredSpine, label: int, new_label: int) -> Volume:
    """Return the labels of `spine` on their input grid, with all levels shifted so that `label` becomes `new_label`."""
    lookup_table = np.arange(256, dtype=np.uint8)
    for old_value, new_value in compute_renumbering(spine.surfaces, label, new_label).items():
        lookup_table[old_value] = new_value
    labels = transfer_level_labels(spine.input_labels, spine.labels) if spine.input_labels else spine.labels
    return labels.with_array(lookup_table[labels.array])


def save_measured_spine(
    spine: MeasuredSpine, output_directory: Path, source: Path | None = None, seg_nrrd: bool = False
) -> Report:
    """Write `spine` to `output_directory` on the grid of its input, and return the content of report.json.

    `source` is the file of the label map; if it is in `output_directory`, it is preserved byte for byte. Unless
    `source` is outside `output_directory`, the origin is `ResultOrigin.SAVED`, so no later result deletes the files.
    `seg_nrrd` adds vertebrae.seg.nrrd.
    """
    from SpineSynthLib.reporting.spine_writer import write_results  # Slow to import, and not needed for measuring.

    report = merge_report(None, spine.report)
    grid = None
    if spine.input_labels:
        grid = orthogonalise_grid(spine.input_labels.grid)
        if grid is None:
            add_warnings(report, [make_warning(WarningCode.SHEARED_LABEL_GRID)])
    has_external_source = source is not None and not source.resolve().is_relative_to(output_directory.resolve())
    origin = ResultOrigin.LABELS if has_external_source else ResultOrigin.SAVED
    write_results(spine, report, output_directory, grid, origin, seg_nrrd=seg_nrrd, input_path=source)
    return report
