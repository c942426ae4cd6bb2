"""Reopening of a result directory."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from string import Formatter
from typing import Any, cast

from SpineSynthLib.errors import InputError
from SpineSynthLib.pipeline import Result, ResultSource
from SpineSynthLib.reporting.output_directory import REPORT_FILE, read_report
from SpineSynthLib.reporting.report_schema import REPORT_HEADER, Report, RunMetadata, get_warnings, make_warning_fields
from SpineSynthLib.reporting.result_state import read_state, read_state_grids
from SpineSynthLib.results.annotations import extract_annotations
from SpineSynthLib.results.correction import restore_result
from SpineSynthLib.results.current_labels import has_state, read_current_labels
from SpineSynthLib.results.label_differences import list_labels, match_labels
from SpineSynthLib.results.label_results import LabelResult, load_label_result
from SpineSynthLib.results.remeasurement import PREPROCESSING_CODES
from SpineSynthLib.results.stateless import VOLUME_FILES, estimate_scan_grid, read_stateless_grids, rebuild_state
from SpineSynthLib.warning_codes import WARNING_TEMPLATES, ReportWarning, WarningCode

RUN_KEYS = ("scan", "model", "settings", "timing", "edited", "batch_key")
RUN_CODES = tuple(takewhile(lambda code: code != WarningCode.SMALL_COMPONENTS_REMOVED, WarningCode))[1:]
"""The codes about the input, inference and segmentation. Warnings with later codes are computed again."""
IDENTIFYING_WORD_COUNT = 5
UNCODED_DEVICE_PREFIX = "The GPU"


def load_result(directory: Path) -> Result | LabelResult:
    """Open the result in `directory` without changing it. Labels that were edited in another program are applied.

    Returns:
        A `LabelResult` if the directory holds only a measured label map.

    Raises:
        InputError: `directory` holds no result, or one of its files cannot be used.
    """
    report = read_valid_report(directory)
    report.update(make_warning_fields(map(_identify_warning, get_warnings(report))))
    source = ResultSource(directory.absolute(), report["checksum"])
    if not is_run_report(report):
        return load_label_result(directory, report, source)
    labels, run_metadata = read_current_labels(directory), _extract_run_metadata(report)
    if has_state(directory):
        grid, scan_grid = read_state_grids(directory)
        state = read_state(directory, grid)
    else:
        grid, scan_grid = read_stateless_grids(directory)
        if report["settings"].get("fine_grid"):  # The files do not show the slice thickness, which the intervals need.
            scan_grid = estimate_scan_grid(report["scan"], grid)
        state = rebuild_state(directory, labels.recorded, labels.edited_file is not None)
        if not report.get("edited"):
            state["labels"] = labels.recorded
    annotations = extract_annotations(report).rename(
        match_labels(labels.recorded.array, labels.fine.array), list_labels(labels.fine.array)
    )
    result = restore_result(state, run_metadata, labels.fine, annotations, scan_grid, get_warnings(report))
    return replace(result, source=source)


def read_valid_report(directory: Path) -> Report:
    """Return the content of report.json. Raise `InputError` if it lacks what `load_result` reads."""
    report = read_report(directory) if directory.is_dir() else cast("Report", {})
    match report:
        case {"format_version": 1, "files": dict(), "checksum": str(), "warnings": list()}:
            try:
                extract_annotations(report)
            except (AttributeError, KeyError, TypeError):
                raise InputError(f"The vertebrae or curves in {REPORT_FILE} are damaged.") from None
            return report
    raise InputError(f"The directory contains no result: {REPORT_FILE} is missing, damaged or of a later format.")


def is_run_report(report: Report) -> bool:
    """Return whether `report` is of a result with a synthetic CT."""
    return VOLUME_FILES["ct"] in report["files"] and all(key in report for key in ("scan", "model", "settings"))


def _extract_run_metadata(report: Report) -> RunMetadata:
    fields: dict[str, Any] = {"timing": {}} | {key: value for key, value in report.items() if key in RUN_KEYS}
    warnings = [warning for warning in get_warnings(report) if warning.code in RUN_CODES]
    return cast("RunMetadata", {**REPORT_HEADER, **make_warning_fields(warnings), **fields})


def _identify_warning(warning: ReportWarning) -> ReportWarning:
    """Give a warning that was stored without a code the one whose template starts like its text."""
    if warning.code != WarningCode.UNKNOWN:
        return warning
    if warning.text.startswith(UNCODED_DEVICE_PREFIX):
        return warning._replace(code=WarningCode.DEVICE_FALLBACK)
    for code in (*RUN_CODES, *PREPROCESSING_CODES):
        template = " ".join(WARNING_TEMPLATES[code].split()[:IDENTIFYING_WORD_COUNT])
        literals = [re.escape(literal) for literal, *_ in Formatter().parse(template)]
        if any(literals) and re.match(".+".join(literals), warning.text):
            return warning._replace(code=code)
    return warning
