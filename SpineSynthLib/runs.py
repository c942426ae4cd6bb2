"""The `run` workflow: read one scan, process it, and write its results to an output directory."""

import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from SpineSynthLib.heap import release_free_memory
from SpineSynthLib.imaging.image_io import orthogonalise_grid
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.scans import open_scan
from SpineSynthLib.imaging.volume import Grid
from SpineSynthLib.pipeline import Result, ResultSource, process
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.reporting.output_directory import ResultOrigin, check_output_directory
from SpineSynthLib.reporting.report_schema import Report, add_warnings, get_warnings, make_warning_fields, merge_report
from SpineSynthLib.settings import Settings
from SpineSynthLib.warning_codes import WarningCode, make_warning

if TYPE_CHECKING:
    from pydicom import Dataset


def run(
    scan_path: Path,
    folder: Path,
    settings: Settings,
    progress: ProgressCallback = ignore_progress,
    *,
    end_vertebrae: Sequence[tuple[int, int]] = (),
) -> Result:
    """Read a scan, process it and write its results. On any failure, the earlier results in `folder` stay complete.

    Args:
        scan_path: An image file, a DICOM file or a DICOM directory.
        folder: The output directory. It is created if it does not exist.
        settings: The series selection, and the processing and output options.
        progress: Called with the name of the stage and the completed fraction, from 0 to 1.
        end_vertebrae: The upper and lower label of each curve to measure. Empty finds the curves.

    Returns:
        The result, whose `report` equals the content of report.json.

    Raises:
        InputError: The scan, the model or `folder` cannot be used.
    """
    start_time = time.perf_counter()
    progress("Reading", 0)
    scans = [open_scan(scan_path, settings.series)]  # Popped below, so that the voxels are freed after synthesis.
    grid, headers = scans[0].volume.grid, scans[0].headers
    check_output_directory(folder)
    read_s = time.perf_counter() - start_time
    result = process_loaded_scan(scans.pop(), settings, read_s, scale_progress(progress, 0.02, 0.92), end_vertebrae)
    release_free_memory(prod(result.mr.grid.shape_zyx))
    progress("Writing", 0.92)
    report = save(result, folder, grid, settings, headers, origin=ResultOrigin.RUN)
    progress("Done", 1)
    result.run_metadata["settings"]["fine_grid"] = report["settings"]["fine_grid"]
    return replace(result, report=report, source=ResultSource(folder.absolute(), report["checksum"]))


def process_loaded_scan(
    scan: LoadedScan,
    settings: Settings,
    read_s: float,
    progress: ProgressCallback = ignore_progress,
    end_vertebrae: Sequence[tuple[int, int]] = (),
) -> Result:
    """Call `process`, and add the series selection, the warnings of `scan` and the duration `read_s` to the report."""
    start_time = time.perf_counter()
    volumes, selection_description, warnings = [scan.volume], scan.selection_description, scan.warnings
    del scan  # `process` gets the only reference to the voxels, unless the caller has one.
    result = process(volumes.pop(), settings, progress, end_vertebrae=end_vertebrae)
    total_s = read_s + time.perf_counter() - start_time
    run_metadata = deepcopy(result.run_metadata)
    run_metadata["scan"]["chosen"] = selection_description
    run_metadata.update(make_warning_fields([*warnings, *get_warnings(run_metadata)]))
    run_metadata["timing"].update({"read_s": round(read_s, 2), "total_s": round(total_s, 2)})
    return replace(result, report=merge_report(run_metadata, result.spine.report), run_metadata=run_metadata)


def save(
    result: Result,
    folder: Path,
    grid: Grid | None = None,
    settings: Settings | None = None,
    headers: "Sequence[Dataset] | None" = None,
    *,
    origin: ResultOrigin = ResultOrigin.SAVED,
) -> Report:
    """Write all output files of `result`, or none of them. `result` is not modified.

    Args:
        result: The return value of `process`.
        folder: The output directory. It is created if it does not exist.
        grid: The grid of the written volumes, usually the scan's. None selects the working grid.
        settings: Only `fine_grid`, `seg_nrrd` and `dicom` are used.
        headers: The DICOM headers of the MR, for `settings.dicom`.
        origin: With the default, a later result moves these files to `kept-N` and never deletes them, because they
            may contain corrections.

    Returns:
        The content of report.json.
    """
    from SpineSynthLib.reporting.spine_writer import write_results  # `process` imports it in the background.

    settings = settings or Settings()
    report = deepcopy(result.report)
    output_grid = None
    if grid is not None and not settings.fine_grid:
        output_grid = orthogonalise_grid(grid)
        if output_grid is None:
            add_warnings(report, [make_warning(WarningCode.SHEARED_SCAN_GRID)])
    report.setdefault("settings", {})["fine_grid"] = output_grid is None
    write_results(
        result.spine,
        report,
        folder,
        output_grid,
        origin,
        volumes=result,
        seg_nrrd=settings.seg_nrrd,
        dicom=settings.dicom,
        dicom_headers=headers,
        scan_grid=grid,
    )
    return report
