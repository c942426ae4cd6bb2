"""Transactional writes to an output directory: a result is complete or has no report, and edits are never lost.

The files of a result are written to a staging directory and then published together, so they do not use
`write_atomically`, which replaces a single path.
"""

import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from itertools import count
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

from filelock import FileLock

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.sitk_adapter import is_utf8_path
from SpineSynthLib.reporting.report_schema import Report, WarningFields, add_warnings
from SpineSynthLib.threads import map_in_threads
from SpineSynthLib.warning_codes import ReportWarning, WarningCode, make_warning

logger = logging.getLogger(__name__)

REPORT_FILE = "report.json"
REVIEW_FILE = "review.json"
PUBLISH_LOCK_FILE = ".publish.lock"
FLUSH_THREADS = 32
USER_FILES_KEY = "user_files"
MEASURED_PREFIX = "measured_"
"""Marks a result file whose own name is taken by the input of `measure`."""
STAGING_PREFIX = ".unfinished-"
JOURNAL_FILE = ".replaceable.json"
"""Maps file names to their replaceable SHA-256 digests. It exists only during publishing, so that the next run can
distinguish the files of an interrupted run from the user's."""
VALIDATION_FILE_PATTERNS = (
    "validation.json",
    "evaluation.json",
    "validation.csv",
    "evaluation.csv",
    "evaluation_vertebrae.csv",
    "validation/landmarks.csv",
    "validation/landmarks.mrk.json",
    "validation/transforms/*.tfm",
)
"""The outputs of `validate` and `evaluate`. Matched by name, because their reports may be edited or missing."""


class ResultOrigin(StrEnum):
    """The workflow that wrote a result. Only a result of the same origin replaces it, and none replaces `SAVED`."""

    RUN = "run"
    LABELS = "labels"
    SAVED = "saved"


class ResultState(Enum):
    """How the files in an output directory compare with the digests in its report."""

    UNFINISHED = auto()
    AS_WRITTEN = auto()
    EDITED = auto()


@dataclass(frozen=True)
class Revision:
    """Marks staged files as a new version of the result whose report has `checksum`.

    `user_files` are the staged files that another program wrote. No later result deletes them.
    """

    checksum: str
    user_files: Sequence[str] = ()


@contextmanager
def open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory inside `output_directory`, and delete it on exit.

    If nothing was published, the directories that had to be created for `output_directory` are deleted too.
    """
    if not is_utf8_path(output_directory.absolute()):
        raise InputError("The path of the output directory is not valid UTF-8; choose another directory.")
    created_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    # On Windows, `tempfile` directories have an owner-only ACL, which their files keep when they are moved.
    staging_directory = output_directory / f"{STAGING_PREFIX}{uuid4().hex[:8]}"
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory
    except (FileExistsError, NotADirectoryError):
        raise InputError("The output directory cannot be created: a file is in its way.") from None
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        for path in created_directories:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


def check_output_directory(output_directory: Path) -> None:
    """Raise `InputError` or `OSError` if `output_directory` is not writable. Nothing is left on disk."""
    with open_staging_directory(output_directory):
        pass


def remove_staging_directories(output_directory: Path) -> None:
    """Delete the staging directories of interrupted runs. No other process may be writing to `output_directory`."""
    for path in output_directory.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def publish_results(
    staging_directory: Path,
    output_directory: Path,
    report: WarningFields,
    origin: ResultOrigin = ResultOrigin.LABELS,
    record: str = REPORT_FILE,
    revision: Revision | None = None,
) -> None:
    """Move the staged files to `output_directory`. The report is moved last, so it marks a complete result.

    The files of an earlier result are deleted if they are unedited and `origin` may replace them. Any other file
    with a conflicting name is moved to `kept-N`. A new report.json also moves the files that match
    `VALIDATION_FILE_PATTERNS` there, because they describe the earlier labels, and so is the review mark.
    Concurrent calls for one directory take turns.

    Args:
        staging_directory: The value of `open_staging_directory(output_directory)`.
        output_directory: The destination.
        report: Updated in place with `origin`, `files`, `checksum` and a warning for each move to `kept-N`.
        origin: The workflow that wrote the staged files.
        record: The file name of the report.
        revision: If the directory still holds that result, its unedited files are replaced whatever their origin,
            and its review mark stays.
    """
    lock_path = output_directory / PUBLISH_LOCK_FILE
    with FileLock(lock_path):
        try:
            _publish_locked(staging_directory, output_directory, report, origin, record, revision)
        finally:
            with suppress(OSError):  # On Windows the file is open, and the release deletes it.
                lock_path.unlink()


def _publish_locked(
    staging_directory: Path,
    output_directory: Path,
    report: WarningFields,
    origin: ResultOrigin,
    record: str,
    revision: Revision | None,
) -> None:
    names = _list_files(staging_directory)
    with ThreadPoolExecutor(FLUSH_THREADS) as executor:
        flushes = executor.map(_flush_file, (staging_directory / name for name in names))
        new_digests = map_in_threads(lambda name: compute_file_sha256(staging_directory / name), names)
        list(flushes)
    previous_report = read_json_object(output_directory / record)
    previous_digests = _filter_contained_paths(output_directory, previous_report.get("files"))
    journal = _filter_contained_paths(output_directory, read_json_object(output_directory / JOURNAL_FILE))
    is_revision = revision is not None and revision.checksum == previous_report.get("checksum")
    affected_names = [record, *new_digests, *previous_digests, *journal]
    if record == REPORT_FILE and not is_revision:
        affected_names.append(REVIEW_FILE)
    _check_destinations(output_directory, [record, *new_digests])
    _check_files_movable(output_directory, affected_names)
    archive_directory = _find_next_archive_directory(output_directory)
    has_same_volumes = is_revision and all(
        digest == previous_digests.get(name) for name, digest in new_digests.items() if name.endswith(".nii.gz")
    )
    warnings = _move_validation_files(output_directory) if record == REPORT_FILE and not has_same_volumes else []

    existing_digests = {
        name: compute_file_sha256(output_directory / name)
        for name in affected_names
        if (output_directory / name).is_file()
    }
    has_same_origin = origin != ResultOrigin.SAVED and previous_report.get("origin") == origin
    may_replace = is_revision or (has_same_origin and REVIEW_FILE not in existing_digests)
    user_files = read_user_files(output_directory)
    replaceable_digests = {}
    for name, digest in existing_digests.items():
        is_unedited = _has_valid_checksum(previous_report) if name == record else digest == previous_digests.get(name)
        is_identical = is_revision and digest == new_digests.get(name)
        if is_identical or digest in journal.get(name, []) or (may_replace and is_unedited and name not in user_files):
            replaceable_digests[name] = digest
    archived_count = len(existing_digests) - len(replaceable_digests)
    logger.debug("Publishing: replacing %d files and archiving %d", len(replaceable_digests), archived_count)
    if archived_count:
        warnings.append(make_warning(WarningCode.FILES_ARCHIVED, directory_name=archive_directory.name))

    add_warnings(report, warnings)
    content = cast("dict[str, Any]", report)
    content.pop(USER_FILES_KEY, None)
    if revision and revision.user_files:
        content[USER_FILES_KEY] = list(revision.user_files)
    _write_report(staging_directory / record, content, origin, new_digests)
    journal_digests = ({}, {}) if origin == ResultOrigin.SAVED else (replaceable_digests, new_digests)
    _write_journal(staging_directory / JOURNAL_FILE, *journal_digests)
    _flush_file(staging_directory / record)

    _move_file(staging_directory / JOURNAL_FILE, output_directory / JOURNAL_FILE)
    for name in existing_digests:
        if name not in replaceable_digests:
            _move_file(output_directory / name, archive_directory / name)
        elif not (is_revision and name in (*new_digests, record)):  # An interrupted revision must not lose labels.
            (output_directory / name).unlink()
    for name in (*new_digests, record):
        _move_file(staging_directory / name, output_directory / name)
    (output_directory / JOURNAL_FILE).unlink()


def archive_validation_files(output_directory: Path) -> list[str]:
    """Move the files that match `VALIDATION_FILE_PATTERNS` to the next `kept-N`, and return the warning texts."""
    return [warning.text for warning in _move_validation_files(output_directory)]


def read_report(output_directory: Path) -> Report:
    """Return the content of report.json, or an empty dict if the file is missing or is not a JSON object.

    The content is not validated. It is known to match `Report` only if `get_result_state` returns `AS_WRITTEN`.
    """
    return cast("Report", read_json_object(output_directory / REPORT_FILE))


def read_user_files(output_directory: Path) -> list[str]:
    """Return the names of the result's files that another program wrote."""
    report = read_json_object(output_directory / REPORT_FILE)
    names, digests = report.get(USER_FILES_KEY), _filter_contained_paths(output_directory, report.get("files"))
    inputs = [name for name in digests if MEASURED_PREFIX + name in digests]
    return [name for name in digests if name in inputs or (isinstance(names, list) and name in names)]


def get_result_state(output_directory: Path) -> ResultState:
    """Compare the files with their recorded digests. `EDITED` takes precedence if other files are missing."""
    if not (output_directory / REPORT_FILE).is_file():
        return ResultState.UNFINISHED
    report = read_report(output_directory)
    digests = _filter_contained_paths(output_directory, report.get("files"))
    existing_names = [name for name in digests if (output_directory / name).is_file()]
    if not _has_valid_checksum(report) or any(
        compute_file_sha256(output_directory / name) != digests[name] for name in existing_names
    ):
        return ResultState.EDITED
    return ResultState.AS_WRITTEN if len(existing_names) == len(digests) else ResultState.UNFINISHED


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush_file(path: Path) -> None:
    """Force `path` to disk. Otherwise a power failure could leave a report next to empty files."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _write_report(path: Path, report: dict[str, Any], origin: ResultOrigin, digests: dict[str, str]) -> None:
    """Add `origin`, `files` and `checksum` to `report`, and write it as JSON."""
    report.update(origin=origin, files=digests)
    report["checksum"] = _compute_checksum(report)
    path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _write_journal(path: Path, old_digests: dict[str, str], new_digests: dict[str, str]) -> None:
    """Record for each file name the old and the new digest that the next run may delete; null if there is none."""
    path.write_text(
        json.dumps({name: [old_digests.get(name), new_digests.get(name)] for name in old_digests | new_digests})
    )


def _move_validation_files(output_directory: Path) -> list[ReportWarning]:
    """Move the files that match `VALIDATION_FILE_PATTERNS` to the next `kept-N`. Return a warning if there are any."""
    archive_directory = _find_next_archive_directory(output_directory)
    relative_paths = [
        path.relative_to(output_directory)
        for pattern in VALIDATION_FILE_PATTERNS
        for path in output_directory.glob(pattern)
        if path.is_file()
    ]
    if not relative_paths:
        return []
    _check_files_movable(output_directory, relative_paths)
    for relative_path in relative_paths:
        _move_file(output_directory / relative_path, archive_directory / relative_path)
        for parent in relative_path.parents[:-1]:
            with suppress(OSError):  # The directory is not empty.
                (output_directory / parent).rmdir()
    return [make_warning(WarningCode.VALIDATION_ARCHIVED, directory_name=archive_directory.name)]


def _check_destinations(directory: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if one of the files `names` is a directory, or if one of its parents is a file."""
    for name in names:
        if (directory / name).is_dir():
            raise InputError(f"The output directory has a directory named {name}; rename or move it.")
        for parent in Path(name).parents:
            if (directory / parent).is_file():
                raise InputError(f"The output directory has a file named {parent.as_posix()}; rename or move it.")


def _check_files_movable(directory: Path, names: Iterable[str | Path]) -> None:
    """Raise `PermissionError` if one of the files is locked, so that the caller moves either all of them or none.

    Renaming a file to its own name changes nothing, but fails on Windows while a program such as Excel has it open.
    """
    for name in names:
        if (path := directory / name).is_file():
            try:
                path.rename(path)
            except PermissionError:
                message = f"{path.name} is open in another program or write-protected; close it and try again"
                raise PermissionError(errno.EACCES, message) from None


def _find_next_archive_directory(output_directory: Path) -> Path:
    """Return the path `kept-N` with the lowest N that does not exist."""
    candidates = (output_directory / f"kept-{number}" for number in count(1))
    return next(path for path in candidates if not path.exists())


def _compute_checksum(report: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps({**report, "checksum": None}).encode()).hexdigest()


def _has_valid_checksum(report: Mapping[str, Any]) -> bool:
    return report.get("checksum") == _compute_checksum(report)


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file is missing or has other content."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _filter_contained_paths(directory: Path, entries: object) -> dict[str, Any]:
    """Return the items of the untrusted JSON value `entries` whose keys are paths inside `directory`."""
    if not isinstance(entries, dict):
        return {}
    root = directory.resolve()
    return {name: value for name, value in entries.items() if (directory / name).resolve().is_relative_to(root)}


def _list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of all files below `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
