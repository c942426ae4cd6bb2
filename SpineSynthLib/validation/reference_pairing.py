"""Pairing of results with references by name, and cohort statistics."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.label_io import LABELS_FILE
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import get_file_stem, is_image_file
from SpineSynthLib.progress import ProgressCallback

SINGLE_SCAN_NAME = "this scan"
"""Placeholder for the name of a single scan, because its file name may identify the patient."""


def is_single_result(path: Path) -> bool:
    """Return True for a label map or a results directory, and False for a directory that contains several."""
    return not path.is_dir() or (path / LABELS_FILE).is_file()


def find_results(directory: Path) -> dict[str, Path]:
    """Return the label maps and results directories in `directory`, by name."""
    results = index_by_name(directory, lambda path: is_image_file(path) or (path / LABELS_FILE).is_file())
    if not results:
        raise InputError(f"The directory contains no {LABELS_FILE}, results directory or label map.")
    return results


def index_by_name(directory: Path, predicate: Callable[[Path], bool]) -> dict[str, Path]:
    """Return the entries of `directory` that satisfy `predicate`, keyed by NFC-normalised name without suffix."""
    if not directory.is_dir():
        raise InputError("A cohort needs a directory of references, each with the name of its result.")
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        if not path.name.startswith(".") and predicate(path):
            name = path.name if path.is_dir() else get_file_stem(path)
            if paths.setdefault(unicodedata.normalize("NFC", name), path) != path:
                raise InputError("Two file names in one directory differ only in their suffixes; remove one file.")
    return paths


def process_pairs[Outcome](
    results: Mapping[str, Path],
    references: Iterable[str],
    process_pair: Callable[[str], Outcome],
    progress: ProgressCallback,
) -> tuple[dict[str, Outcome], dict[str, str]]:
    """Call `process_pair` with each name that has both a result and a reference.

    Return the outcomes by name, and the reason for each skipped reference: no matching result, or an `InputError`.
    """
    references = list(references)
    paired_names = [name for name in results if name in references]
    if not paired_names:
        raise InputError("No reference has the name of a result. Use matching names, such as case1/ and case1.csv.")
    skipped = {name: "No result has this name." for name in references if name not in paired_names}
    outcomes = {}
    for index, name in enumerate(paired_names):
        progress(f"Scan {index + 1} of {len(paired_names)}", index / len(paired_names))
        try:
            outcomes[name] = process_pair(name)
        except InputError as error:
            skipped[name] = str(error)
    if not outcomes:
        raise InputError(f"Every scan was skipped. The first error: {skipped[paired_names[0]]}")
    return outcomes, skipped


def compute_mean_and_sd(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and the population SD (divisor n, as in the thesis) to four decimals, ignoring None."""
    present = [value for value in values if value is not None]
    return (round(float(np.mean(present)), 4), round(float(np.std(present)), 4)) if present else (None, None)
