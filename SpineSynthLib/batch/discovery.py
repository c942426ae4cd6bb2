"""Discovery of the scans in a directory of image files, of DICOM studies, or in BIDS layout."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import get_file_stem, has_image_suffix
from SpineSynthLib.imaging.mr_contrast import find_dixon_partners
from SpineSynthLib.imaging.scans import is_zip_file
from SpineSynthLib.reporting.output_directory import REPORT_FILE

BIDS_NON_MR_PATTERN = re.compile(r"_part-(phase|imag)_|_(\w*mask|msk|\w*seg|ct|CT)$")
BIDS_CHUNK_PATTERN = re.compile(r"_chunk-[^_]+")
DIXON_SKIP_REASON = "The file name marks it as part of a Dixon set, whose water image is used."

type StudyLocation = tuple[tuple[str, str], str]
"""The result of `get_study_key`, and the top-level subdirectory of the input directory."""


@dataclass(frozen=True, repr=False)
class ScanSource:
    """The files of one scan. `name` is its path relative to the input directory; a `skip_reason` excludes it."""

    name: str
    paths: Sequence[Path]
    skip_reason: str = ""


def find_sources(input_directory: Path, output_directory: Path) -> list[ScanSource]:
    """Return the scans in `input_directory`, sorted by name, without hidden files and result directories."""
    if not input_directory.is_dir():
        raise InputError("A batch needs a directory that exists. For one file, use spinesynth run.")
    if input_directory == output_directory:
        raise InputError("The output directory must differ from the input directory.")
    is_bids = (input_directory / "dataset_description.json").exists() and any(input_directory.glob("sub-*"))
    image_paths: list[Path] = []
    other_paths: list[Path] = []
    for root in sorted(input_directory.glob("sub-*")) if is_bids else [input_directory]:
        for path in _walk_files(root, {output_directory}):
            (image_paths if has_image_suffix(path) else other_paths).append(path)
    if is_bids:
        sources = _find_bids_sources([path for path in image_paths if path.parent.name == "anat"], input_directory)
    else:
        partners = find_dixon_partners(image_paths)
        sources = [
            ScanSource(_get_scan_name(path, input_directory), [path], DIXON_SKIP_REASON if path in partners else "")
            for path in image_paths
        ]
        sources += [
            ScanSource(_get_scan_name(path, input_directory), [path]) for path in other_paths if _is_dicom_archive(path)
        ]
        sources += _find_dicom_sources(other_paths, input_directory)
    if not sources:
        raise InputError("The directory contains no NIfTI, NRRD, MHA or DICOM images.")
    return sorted(sources, key=lambda source: source.name)


def _walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files below `path`, following links but skipping the directories in `visited`, which it extends.

    An unreadable directory is yielded like a file, so that it gets a row with an error.
    """
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        yield path
    elif path.resolve() not in visited and not ((path / REPORT_FILE).exists() and (path / "vertebrae.nii.gz").exists()):
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk_files(child, visited)


def _get_scan_name(path: Path, input_directory: Path) -> str:
    return path.relative_to(input_directory).as_posix() if path != input_directory else input_directory.name


def _is_dicom_archive(path: Path) -> bool:
    """Return whether `path` is a zip archive of DICOM files, or an unreadable one, which gets a row with an error."""
    from SpineSynthLib.imaging.dicom.archives import contains_dicom  # pydicom is slow to import.

    try:
        return is_zip_file(path) and contains_dicom(path)
    except (InputError, OSError):
        return path.suffix.lower() == ".zip"


def _find_bids_sources(image_paths: Sequence[Path], input_directory: Path) -> list[ScanSource]:
    """Return one source per MR image. The `chunk-` files of an image are its stations."""
    chunks, partners = defaultdict(list), find_dixon_partners(image_paths)
    for path in image_paths:
        if not BIDS_NON_MR_PATTERN.search(get_file_stem(path)) and path not in partners:
            chunks[path.with_name(BIDS_CHUNK_PATTERN.sub("", path.name))].append(path)
    return [
        ScanSource(_get_scan_name(unchunked_path if len(paths) > 1 else paths[0], input_directory), paths)
        for unchunked_path, paths in chunks.items()
    ]


def _find_dicom_sources(paths: Sequence[Path], input_directory: Path) -> list[ScanSource]:
    """Return one source per study, which may span subdirectories.

    Copies of a study, and files without a study UID, are split by top-level subdirectory. An unreadable file joins
    the study in its directory, if there is one.
    """
    from SpineSynthLib.imaging.dicom.headers import get_study_key, read_header  # pydicom is slow to import.

    paths_by_location: dict[StudyLocation, list[Path]] = defaultdict(list)
    series_uids_by_location: dict[StudyLocation, set[str]] = defaultdict(set)
    unreadable_by_parent = defaultdict(list)
    for path in paths:
        try:
            if not (path.is_file() or path.is_dir()) or (header := read_header(path)) is None:
                continue
        except (InputError, OSError):
            unreadable_by_parent[path.parent].append(path)
            continue
        parent_parts = path.relative_to(input_directory).parent.parts
        location = get_study_key(header), parent_parts[0] if parent_parts else ""
        paths_by_location[location].append(path)
        series_uids_by_location[location].add(str(header.get("SeriesInstanceUID")))

    copy_counts = Counter((study, uid) for (study, _), uids in series_uids_by_location.items() for uid in uids)
    split_studies = {study for (study, _), copy_count in copy_counts.items() if copy_count > 1 or not study[1]}
    paths_by_scan: dict[StudyLocation, list[Path]] = defaultdict(list)
    for (study, subdirectory), study_paths in paths_by_location.items():
        paths_by_scan[study, subdirectory if study in split_studies else ""] += study_paths
    groups = list(paths_by_scan.values())
    for group in groups:
        for parent in {path.parent for path in group}:
            group += [path for path in unreadable_by_parent.pop(parent, []) if path.is_file()]
    groups += unreadable_by_parent.values()

    common_paths = [Path(os.path.commonpath(group)) for group in groups]
    group_counts = Counter(common_paths)
    return [
        ScanSource(_get_scan_name(common_path if group_counts[common_path] == 1 else group[0], input_directory), group)
        for common_path, group in zip(common_paths, groups, strict=True)
    ]
