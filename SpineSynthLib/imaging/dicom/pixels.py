"""Decoding the pixel data of a DICOM stack, with SimpleITK's GDCM reader."""

from math import prod
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.pixels.utils import get_expected_length

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.frames import DicomFrame, get_tag_values
from SpineSynthLib.imaging.dicom.headers import PARSE_ERRORS
from SpineSynthLib.imaging.dicom.stacks import SliceStack, group_by
from SpineSynthLib.imaging.input_checks import check_voxel_count
from SpineSynthLib.imaging.sitk_adapter import open_utf8_path
from SpineSynthLib.imaging.volume import Volume


def read_stack(stack: SliceStack) -> Volume:
    """Return the rescaled float32 voxels of `stack`. Raise `InputError` if a file is truncated or corrupt."""
    array = np.empty(stack.grid.shape_zyx, np.float32)
    for indexed_frames in group_by(list(enumerate(stack.frames)), lambda pair: id(pair[1].header)):
        header = indexed_frames[0][1].header
        try:
            check_voxel_count(int(header.get("NumberOfFrames") or 1) * prod(array.shape[1:]))
            _check_pixel_data_length(header)
            with open_utf8_path(Path(str(header.filename))) as utf8_path:
                image = sitk.ReadImage(utf8_path, sitk.sitkFloat32, "GDCMImageIO")
            slices = sitk.GetArrayViewFromImage(image).reshape(-1, *array.shape[1:])
            for slice_index, frame in indexed_frames:
                array[slice_index] = slices[frame.index]
                # GDCM applies the first frame's rescale to all frames of a file.
                slope, intercept = _get_rescale(frame, frame.index)
                first_slope, first_intercept = _get_rescale(frame, 0)
                if (slope, intercept) != (first_slope, first_intercept):
                    array[slice_index] = (array[slice_index] - first_intercept) * (slope / first_slope) + intercept
        except (RuntimeError, *PARSE_ERRORS):  # The message contains the path, which may identify the patient.
            raise InputError(f"A slice of series {stack.name} is cut off or damaged; export it again.") from None
    return Volume(array, stack.grid.ijk_to_lps)


def _check_pixel_data_length(header: pydicom.FileDataset) -> None:
    """Raise one of `PARSE_ERRORS` if the pixel data is truncated.

    GDCM returns arbitrary values for missing pixels, and allocates gigabytes for a truncated JPEG before it fails.
    """
    pixels = pydicom.dcmread(str(header.filename), specific_tags=["PixelData"], force=True)["PixelData"]
    if not pixels.is_undefined_length and len(pixels.value) < get_expected_length(header):
        raise EOFError


def _get_rescale(frame: DicomFrame, index: int) -> tuple[float, float]:
    """Return the rescale slope and intercept of frame `index` in the file of `frame`; the default is (1, 0)."""
    slope, intercept = (
        get_tag_values(frame.header, index, keyword) for keyword in ("RescaleSlope", "RescaleIntercept")
    )
    return float(sum(slope)) or 1.0, float(sum(intercept))
