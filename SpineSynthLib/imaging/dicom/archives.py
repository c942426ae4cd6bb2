"""Reading DICOM files from a zip archive."""

import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.headers import START_BYTES, has_dicom_signature
from SpineSynthLib.imaging.input_checks import MAX_FILES

MAX_EXTRACTED_BYTES = 4 * 10**9


@contextmanager
def extract_dicom_files(path: Path) -> Iterator[list[Path]]:
    """Yield temporary copies of the DICOM files in the zip archive `path`, and delete them on exit.

    The copies are named by index, because a member's name may identify the patient or leave the directory.
    """
    with TemporaryDirectory() as temporary_directory:
        paths = []
        with _open_archive(path) as archive:
            for index, member in enumerate(_iterate_dicom_members(archive)):
                paths.append(Path(temporary_directory, f"{index}.dcm"))
                with archive.open(member) as source, paths[-1].open("wb") as target:
                    shutil.copyfileobj(source, target)
        yield paths


def contains_dicom(path: Path) -> bool:
    """Return whether the zip archive `path` contains a DICOM file. Raise `InputError` if it cannot be read."""
    with _open_archive(path) as archive:
        return any(_iterate_dicom_members(archive))


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open `path` and check its limits. `zipfile` never reads more than a member's declared size."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_EXTRACTED_BYTES:
                raise InputError(
                    f"The zip archive exceeds {MAX_FILES:,} files or {MAX_EXTRACTED_BYTES / 10**9:g} GB uncompressed; "
                    "extract it and specify one study."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError):
        raise InputError("The zip archive is cut off or damaged; copy or export it again.") from None
    except RuntimeError:
        raise InputError("The zip archive is encrypted or uses an unsupported compression; extract it first.") from None


def _iterate_dicom_members(archive: zipfile.ZipFile) -> Iterator[zipfile.ZipInfo]:
    for member in archive.infolist():
        with archive.open(member) as file:
            first_bytes = file.read(START_BYTES)
        name = Path(member.filename).name.lower()
        if has_dicom_signature(first_bytes) or (name.endswith(".dcm") and not name.startswith("._")):
            yield member
