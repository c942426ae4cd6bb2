"""Reading and writing NIfTI, NRRD and MetaImage files.

NIfTI goes through ITK, with the workarounds below, and not through nibabel. nibabel 5.5 accepts a wrong gzip
checksum, converts scaled integers to float64, and writes .nii.gz about six times as slowly as `write_nifti`. Where
the qform and sform differ, it can also select another one than ITK, and so than 3D Slicer.
"""

import errno
import os
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from isal import igzip, igzip_lib

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.allocation_errors import is_allocation_error
from SpineSynthLib.imaging.input_checks import check_grid, check_voxel_count
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.nifti_header import convert_to_nifti1, get_byte_order, is_qform_left_handed
from SpineSynthLib.imaging.nifti_writer import write_nifti
from SpineSynthLib.imaging.orientation_checks import check_header_orientation
from SpineSynthLib.imaging.sitk_adapter import get_ijk_to_lps, open_utf8_path, to_sitk_image, use_c_numeric_locale
from SpineSynthLib.imaging.volume import RAS_TO_LPS, Array, Grid, NiftiSform, Volume

IMAGE_IO_BY_SUFFIX = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
NIFTI_SUFFIXES = (".nii", ".nii.gz")
COMPOUND_SUFFIXES = (".nii.gz", ".mrk.json", ".seg.nrrd")
CHUNK_BYTES = 2**20
FLOAT_TYPE_BY_NIFTI_CODE = {"16": "f4", "64": "f8"}
SCANNER_SFORM_CODE = 1
GZIP_MAGIC = b"\x1f\x8b"
DIRECTION_COSINE_TOLERANCE = 2e-3
TRUNCATED_FILE_MESSAGE = "The image file is cut off or damaged; copy or export it again."


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an existing file with a NIfTI, NRRD or MetaImage suffix."""
    return path.is_file() and has_image_suffix(path)


def has_image_suffix(path: Path) -> bool:
    """Return whether `path` has a NIfTI, NRRD or MetaImage suffix, in any letter case."""
    return path.name.lower().endswith((*NIFTI_SUFFIXES, *IMAGE_IO_BY_SUFFIX))


def get_file_stem(path: Path) -> str:
    """Return the file name without its suffix, or without both parts of one of `COMPOUND_SUFFIXES`."""
    return Path(path.stem).stem if path.name.lower().endswith(COMPOUND_SUFFIXES) else path.stem


def read_volume(path: Path) -> Volume:
    """Read the single 3D image in `path`, which must satisfy `is_image_file`."""
    return read_image_file(path, None).volume


def read_image_file(path: Path, series: str | None) -> LoadedScan:
    """Read a 3D image from `path`. If the file contains different volumes, `series` is the 1-based number of one."""
    if path.name.lower().endswith(NIFTI_SUFFIXES):
        return _read_nifti(path, series)
    with open_utf8_path(path) as utf8_path, use_c_numeric_locale():
        return _read_voxels(*_read_header(utf8_path, IMAGE_IO_BY_SUFFIX[path.suffix.lower()]), series)


def _read_nifti(path: Path, series: str | None) -> LoadedScan:
    """Read a NIfTI file through a decompressed temporary copy.

    On the original file, ITK fills truncated data with zeros, rejects a mixed-case suffix and NIfTI-2, and reads the
    voxels of `a.nii.gz` from an `a.nii` in the same directory.
    """
    os.environ["ITK_NIFTI_SFORM_PERMISSIVE"] = "1"  # Otherwise ITK rejects rounded direction cosines.
    with path.open("rb") as file:
        is_compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    with TemporaryDirectory() as temporary_directory:
        copy_path = Path(temporary_directory, "scan.nii")
        try:
            with igzip.open(path) if is_compressed else path.open("rb") as source:
                copy_path.write_bytes(convert_to_nifti1(source.read(CHUNK_BYTES)))
                reader, grid = _read_header(copy_path, "NiftiImageIO")
                voxel_count = prod(
                    int(reader.GetMetaData(f"dim[{axis + 1}]")) for axis in range(_get_dimension_count(reader))
                )
                expected_bytes = (
                    float(reader.GetMetaData("vox_offset")) + voxel_count * int(reader.GetMetaData("bitpix")) // 8
                )
                with copy_path.open("ab") as target:  # Read just past the last voxel, to verify the gzip checksum.
                    while target.tell() <= expected_bytes and target.write(source.read(CHUNK_BYTES)):
                        pass
        except (EOFError, igzip.BadGzipFile, igzip_lib.IsalError):  # type: ignore[misc]  # isal types it wrongly
            raise InputError(TRUNCATED_FILE_MESSAGE) from None
        if copy_path.stat().st_size < expected_bytes:
            raise InputError(TRUNCATED_FILE_MESSAGE)
        scan = _read_voxels(reader, grid, series)
        if float_type := FLOAT_TYPE_BY_NIFTI_CODE.get(reader.GetMetaData("datatype")):
            volume_index = int(series) - 1 if scan.selection_description and series else 0
            skipped_voxels = volume_index * scan.volume.array.size
            _restore_nan(
                scan.volume, copy_path, float_type, int(float(reader.GetMetaData("vox_offset"))), skipped_voxels
            )
        return scan


def _restore_nan(volume: Volume, path: Path, float_type: str, header_bytes: int, skipped_voxels: int) -> None:
    """Set the voxels that are not finite in the file to NaN, in place. ITK reads them as 0, a valid intensity."""
    with path.open("rb") as file:
        dtype = np.dtype(get_byte_order(file.read(4)) + float_type)
        file.seek(header_bytes + skipped_voxels * dtype.itemsize)
        for plane in volume.array:
            plane[~np.isfinite(np.fromfile(file, dtype, plane.size).reshape(plane.shape))] = np.nan


def _get_dimension_count(header: sitk.ImageFileReader) -> int:
    return int(header.GetMetaData("dim[0]"))


def _read_header(path: Path, image_io: str) -> tuple[sitk.ImageFileReader, Grid]:
    """Read and validate the header of `path` with the ITK reader named `image_io`, without reading voxels."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    try:
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    except RuntimeError:  # ITK's message contains the path, which may identify the patient.
        raise InputError("The file is not a readable NIfTI, NRRD or MHA image.") from None
    size = reader.GetSize()
    if len(size) < 3:
        raise InputError("The image is a single slice, but a 3D scan is needed.")
    grid = _get_nifti_grid(reader) if image_io == "NiftiImageIO" else Grid(size[2::-1], get_ijk_to_lps(reader))
    check_grid(grid)
    check_voxel_count(prod(size) * reader.GetNumberOfComponents())
    if image_io != "NiftiImageIO":
        check_header_orientation(path, image_io)
    return reader, grid


def _get_nifti_grid(header: sitk.ImageFileReader) -> Grid:
    """Return the grid with the matrix that ITK selects, or with the sform if it has shear, which ITK discards."""
    shape_zyx, ijk_to_lps = header.GetSize()[2::-1], get_ijk_to_lps(header)
    if sform_code := int(header.GetMetaData("sform_code")):
        sform = np.array([*(header.GetMetaData(f"srow_{axis}").split() for axis in "xyz"), [0, 0, 0, 1]], float)
        if header.GetMetaData("qform_code") != "0":
            _check_handedness(Path(header.GetFileName()), sform)
        gram_matrix = sform[:3, :3].T @ sform[:3, :3]
        if np.abs(np.triu(gram_matrix, 1)).max() > 2e-5 * gram_matrix.max():
            return Grid(shape_zyx, RAS_TO_LPS @ sform)
        if sform_code != SCANNER_SFORM_CODE and not np.allclose(RAS_TO_LPS @ sform, ijk_to_lps, atol=1e-3):
            return Grid(shape_zyx, ijk_to_lps, NiftiSform(sform_code, sform))
    elif header.GetMetaData("qform_code") == "0":
        raise InputError("The NIfTI file has no orientation, so left and right are unknown; export it again.")
    return Grid(shape_zyx, ijk_to_lps)


def _check_handedness(path: Path, sform: Array) -> None:
    """Raise `InputError` if `sform` and the qform of the NIfTI-1 file `path` have determinants of opposite sign."""
    determinant = np.linalg.det(sform)
    if determinant and (determinant < 0) != is_qform_left_handed(path.read_bytes()):
        raise InputError(
            "The NIfTI file's qform and sform mirror each other, so left and right are unknown; export it again."
        )


def _read_voxels(reader: sitk.ImageFileReader, grid: Grid, series: str | None) -> LoadedScan:
    """Read the voxels and select one volume. Equal frames or channels count as one; complex values give magnitudes."""
    try:
        array = sitk.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:
        raise (MemoryError() if is_allocation_error(error) else InputError(TRUNCATED_FILE_MESSAGE)) from None
    frames = array.reshape(prod(reader.GetSize()[3:]), *grid.shape_zyx, -1)
    volumes = [channel for frame in frames for channel in np.moveaxis(frame, -1, 0)]
    if frames.shape[-1] == 4 and array.dtype == np.uint8 and np.array_equal(volumes[0], volumes[2]):
        del volumes[3]  # The alpha channel of a greyscale RGBA image.
    number, description = 1, None
    if not all(np.array_equal(volume, volumes[0], equal_nan=True) for volume in volumes[1:]):
        if series not in [str(index + 1) for index in range(len(volumes))]:
            raise InputError(
                f"The file contains {len(volumes)} unlabelled volumes (echoes, Dixon images, time points or colours); "
                f"choose with --series 1 to {len(volumes)}."
            )
        number, description = int(series or 1), f"volume {series} of {len(volumes)}"
    array = np.abs(volumes[number - 1]) if np.iscomplexobj(array) else volumes[number - 1]
    return LoadedScan(Volume(array.copy() if len(volumes) > 1 else array, grid.ijk_to_lps, grid.sform), description)


def orthogonalise_grid(grid: Grid) -> Grid | None:
    """Return `grid` with exactly orthogonal axes, which ITK needs to write NIfTI, or None if it has real shear."""
    spacing = grid.spacing_zyx_mm[::-1]
    left, singular_values, right = np.linalg.svd(grid.ijk_to_lps[:3, :3] / spacing)
    if np.abs(singular_values - 1).max() > DIRECTION_COSINE_TOLERANCE:
        return None
    matrix = grid.ijk_to_lps.copy()
    matrix[:3, :3] = left @ right * spacing
    return Grid(grid.shape_zyx, matrix, grid.sform)


def write_volume(volume: Volume, path: Path) -> None:
    """Write `volume` in the format that the suffix of `path` names. Raise `OSError` on failure."""
    try:
        if path.name.endswith(".nii.gz"):
            slabs = (volume.crop(box).array for box in volume.grid.split_into_slabs())
            write_nifti(slabs, volume.grid, volume.dtype, path)
        else:
            with use_c_numeric_locale():
                sitk.WriteImage(to_sitk_image(volume), path, useCompression=True, compressionLevel=1)
    except RuntimeError:
        raise OSError(errno.EIO, "the image could not be written") from None
