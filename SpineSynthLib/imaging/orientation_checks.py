"""Validation of the orientation in NRRD and MetaImage headers. Where it is absent, ITK assumes LPS."""

import re
from pathlib import Path

from SpineSynthLib.errors import InputError

MAX_HEADER_BYTES = 2**20
NRRD_SPACE_PATTERN = re.compile(
    rb"^space: *(RAS|LAS|LPS|(right|left).anterior.superior|left.posterior.superior)\s*$|^space ?dimension: *4",
    re.IGNORECASE | re.MULTILINE,
)
"""The anatomical spaces that ITK converts to LPS, or the unnamed LPS space in which it writes a 4D image."""
METAIMAGE_ORIENTATION_PATTERN = re.compile(
    rb"^\s*((TransformMatrix|Orientation|Rotation)\s*[=:]|AnatomicalOrientation\s*[=:]\s*RAI)", re.MULTILINE
)
"""A direction matrix, or the only `AnatomicalOrientation` that equals ITK's default. ITK ignores the others."""


def check_header_orientation(path: Path, image_io: str) -> None:
    """Raise `InputError` unless the header of `path`, for the ITK reader `image_io`, defines the patient's axes."""
    with path.open("rb") as file:
        content = file.read(MAX_HEADER_BYTES)
    if image_io == "NrrdImageIO":
        pattern, format_name, field = NRRD_SPACE_PATTERN, "NRRD", "'space' of RAS, LAS or LPS"
    else:
        pattern, format_name, field = METAIMAGE_ORIENTATION_PATTERN, "MHA", "'TransformMatrix'"
    if not pattern.search(content):
        raise InputError(
            f"The {format_name} file has no orientation (no {field}), so left and right are unknown; export it again."
        )
