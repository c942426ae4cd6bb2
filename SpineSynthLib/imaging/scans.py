"""Reading a scan from an image file, a DICOM study or a directory of stations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import get_file_stem, is_image_file, read_image_file
from SpineSynthLib.imaging.input_checks import MAX_FILES
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.mr_contrast import classify_contrast, find_dixon_partners
from SpineSynthLib.imaging.stitching import MAX_STATIONS, are_stations, make_stitched_grid, stitch_stations
from SpineSynthLib.imaging.volume import Volume

UNSUPPORTED_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".hdr", ".img", ".hdr.gz", ".img.gz"), "Analyze (or two-file NIfTI)"),
    **dict.fromkeys((".mgz", ".mgh"), "FreeSurfer MGZ or MGH"),
}
MULTIPLE_IMAGES_MESSAGE = (
    "The directory contains several images that are not stations of one spine. Specify one, or use spinesynth batch."
)


def read_scan(path: Path, series: str | None = None) -> Volume:
    """Return the volume of the scan at `path`. See `open_scan` for the parameters."""
    return open_scan(path, series).volume


def open_scan(path: Path, series: str | None = None) -> LoadedScan:
    """Read the scan at `path`, with its metadata. Raise `InputError` if it cannot be read.

    `path` is a NIfTI, NRRD or MHA file, a DICOM file, a DICOMDIR, a zip archive of DICOM files, or a directory that
    contains a DICOM study or one image file per station. A single-frame DICOM file stands for its series in the same
    directory. `series` selects images as `Settings.series` does.
    """
    if not path.exists():
        raise InputError("The scan does not exist: check its path.")
    if path.is_file() and path.name.upper() == "DICOMDIR":
        path = path.parent
    if path.is_dir():
        return open_files(sorted(islice(iterate_files(path), MAX_FILES + 1)), series)
    if is_image_file(path):
        return open_files([path], series)
    from SpineSynthLib.imaging.dicom.headers import find_series_files  # pydicom is slow to import.

    return open_files(find_series_files(path), series)


def is_zip_file(path: Path) -> bool:
    """Return whether `path` is an existing file with the suffix .zip, in any letter case."""
    return path.suffix.lower() == ".zip" and path.is_file()


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory`, except the AppleDouble files (`._*`) that macOS writes to shared drives."""
    return (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("._"))


def open_files(paths: Sequence[Path], series: str | None = None) -> LoadedScan:
    """Read the scan that consists of the files `paths`. If any is a DICOM image, the non-DICOM files are ignored."""
    if len(paths) > MAX_FILES:
        raise InputError(f"There are more than {MAX_FILES:,} files. Specify one study, or use spinesynth batch.")
    if len(paths) == 1 and is_zip_file(paths[0]):
        return _read_zip(paths[0], series)
    image_paths = [path for path in paths if is_image_file(path)]
    if other_paths := sorted(set(paths) - set(image_paths)):
        from SpineSynthLib.imaging.dicom import read_dicom  # pydicom is slow to import.

        if scan := read_dicom(other_paths, series):
            return scan
    if image_paths:
        min_depth = min(len(path.parts) for path in image_paths)  # Deeper files may be results of an earlier run.
        return _read_images([path for path in image_paths if len(path.parts) == min_depth], series)
    for suffix, format_name in UNSUPPORTED_FORMAT_BY_SUFFIX.items():
        if any(path.name.lower().endswith(suffix) for path in paths):
            raise InputError(f"The {format_name} format is not supported; convert the scan to .nii.gz or NRRD.")
    if len(paths) == 1:
        raise InputError("The file is not a NIfTI, NRRD, MHA or DICOM image.")
    raise InputError("The directory contains no DICOM images, and no NIfTI, NRRD or MHA file.")


def _read_zip(path: Path, series: str | None) -> LoadedScan:
    from SpineSynthLib.imaging.dicom import read_dicom  # pydicom is slow to import.
    from SpineSynthLib.imaging.dicom.archives import extract_dicom_files

    with extract_dicom_files(path) as paths:
        if scan := read_dicom(paths, series):
            return scan
    raise InputError("The zip archive contains no DICOM images; extract any other format first.")


def _read_images(paths: Sequence[Path], series: str | None) -> LoadedScan:
    """Read one image file, or stitch several as stations. Of a Dixon set, use only the water images."""
    if len(paths) == 1:
        return read_image_file(paths[0], series)
    partners = find_dixon_partners(paths)
    paths = [path for path in paths if path not in partners]
    if len(paths) > MAX_STATIONS or len({classify_contrast(get_file_stem(path)) for path in paths}) > 1:
        raise InputError(MULTIPLE_IMAGES_MESSAGE)
    volumes = [read_image_file(path, series).volume for path in paths]
    if len(volumes) == 1:
        return LoadedScan(volumes[0], "the water image")
    if not are_stations(grids := [volume.grid for volume in volumes]):
        raise InputError(MULTIPLE_IMAGES_MESSAGE)
    description = f"{len(paths)} {'water images' if partners else 'files'}, joined as stations"
    return replace(stitch_stations(volumes, make_stitched_grid(grids)), selection_description=description)
