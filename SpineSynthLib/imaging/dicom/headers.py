"""Reading the headers of DICOM image files."""

import struct
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pydicom
from pydicom.errors import BytesLengthException, InvalidDicomError

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.input_checks import MAX_FILES
from SpineSynthLib.library_messages import suppress_dicom_warnings

MAGIC_OFFSET, MAGIC = 128, b"DICM"
FIRST_GROUPS, UID_ROOT, START_BYTES = (b"\x02\x00", b"\x08\x00"), b"1.2.840.10008.", 1024
"""A file without a preamble starts with one of `FIRST_GROUPS` and has `UID_ROOT` in its first `START_BYTES`."""
CORRUPT_DICOM_MESSAGE = "The DICOM data is cut off or damaged; copy or export it again."

PARSE_ERRORS = (
    *(AttributeError, IndexError, KeyError, TypeError, ValueError, EOFError, NotImplementedError, OSError),
    *(BytesLengthException, InvalidDicomError, struct.error, zlib.error),
)
"""The exceptions that pydicom raises for invalid data. It parses lazily, so any access to a tag may raise them."""


def has_dicom_signature(first_bytes: bytes) -> bool:
    """Return whether `first_bytes`, the first `START_BYTES` of a file, are those of a DICOM file."""
    is_without_preamble = first_bytes[:2] in FIRST_GROUPS and UID_ROOT in first_bytes
    return first_bytes[MAGIC_OFFSET:].startswith(MAGIC) or is_without_preamble


def get_study_key(header: pydicom.Dataset) -> tuple[str, str]:
    """Return the patient ID and study UID. The result identifies the patient, so use it only for grouping."""
    return str(header.get("PatientID", "")), str(header.get("StudyInstanceUID", ""))


def get_modality(header: pydicom.FileDataset) -> str:
    """Return the Modality tag or, if it is empty, the modality of the SOP class in the data set or the file meta."""
    if modality := header.get("Modality"):
        return str(modality)
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return next((name for name in ("MR", "CT") if f"{name} Image" in getattr(sop_class, "name", "")), "")


def read_header(path: Path) -> pydicom.FileDataset | None:
    """Return the header of `path`, or None if it is not a DICOM image. Raise `InputError` if it is corrupt."""
    with path.open("rb") as file:
        first_bytes = file.read(START_BYTES)
    if not has_dicom_signature(first_bytes):
        if path.suffix.lower() == ".dcm":
            raise InputError(CORRUPT_DICOM_MESSAGE)
        return None
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if header.get("Rows") and header.get("Columns"):
            # Force the parsing of these tags here, where `PARSE_ERRORS` are caught.
            get_study_key(header)
            header.get("SeriesInstanceUID")
            return header
        if "MR Image" not in getattr(header.file_meta.get("MediaStorageSOPClassUID"), "name", ""):
            return None
    except PARSE_ERRORS:
        pass
    raise InputError(CORRUPT_DICOM_MESSAGE)


def read_headers(paths: Sequence[Path]) -> tuple[list[pydicom.FileDataset], int]:
    """Return the headers of the DICOM images among `paths`, and the number of corrupt files."""
    headers, corrupt_count = [], 0
    for path in paths:
        try:
            headers.append(read_header(path))
        except InputError:
            corrupt_count += 1
    return [header for header in headers if header is not None], corrupt_count


def find_series_files(path: Path) -> list[Path]:
    """Return the files in the directory of `path` that belong to its series, or `[path]` if it is no single slice.

    Corrupt files are included, so that the reader reports them.
    """
    suppress_dicom_warnings()
    header = read_header(path)
    if header is None or "PerFrameFunctionalGroupsSequence" in header:
        return [path]
    siblings = (sibling for sibling in path.parent.iterdir() if sibling.is_file() and not sibling.name.startswith("._"))
    paths = list(islice((sibling for sibling in siblings if _may_share_series(sibling, header)), MAX_FILES + 1))
    return sorted({path, *paths})


def _may_share_series(path: Path, header: pydicom.FileDataset) -> bool:
    try:
        other = read_header(path)
    except (InputError, PermissionError) as error:
        return isinstance(error, InputError)
    return (
        other is not None
        and get_study_key(other) == get_study_key(header)
        and other.get("SeriesInstanceUID") == header.get("SeriesInstanceUID")
    )
