"""Per-slice metadata from single-frame and enhanced multi-frame DICOM headers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset, FileDataset

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.headers import PARSE_ERRORS, get_modality, get_study_key
from SpineSynthLib.imaging.mr_contrast import Contrast, classify_contrast
from SpineSynthLib.imaging.volume import Array

MODALITIES = ("CT", "CR", "DX", "PT", "NM", "US", "XA", "SEG")
REFORMATTED_IMAGE_TYPES = {"MPR", "REFORMATTED", "COMPOSED", "COMP_SP", "COMP_AD", "PASTED"}
COMPOSED_NAME_PATTERN = re.compile(r"mobiview|composed|pasted", re.IGNORECASE)
TYPE_KEYWORDS = ("ComplexImageComponent", "AcquisitionContrast", "ScanOptions")
REPEAT_KEYWORDS = ("StackID", "TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber")
FUNCTIONAL_GROUP_BY_KEYWORD = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "InversionTimes": "MRModifierSequence",
    "RepetitionTime": "MRTimingAndRelatedParametersSequence",
    **dict.fromkeys(("FrameType", "ComplexImageComponent", "AcquisitionContrast"), "MRImageFrameTypeSequence"),
    **dict.fromkeys(("StackID", "TemporalPositionIndex"), "FrameContentSequence"),
    **dict.fromkeys(("RescaleSlope", "RescaleIntercept"), "PixelValueTransformationSequence"),
}


@dataclass(frozen=True)
class StackKey:
    """The attributes that all slices of a stack share. `study` and the UIDs are for grouping and never displayed."""

    study: tuple[str, str]
    frame_of_reference_uid: str
    series_uid: str
    number: int
    contrast: Contrast
    reformatted: bool
    echo_ms: float
    echo_number: str
    shape_yx: tuple[int, int]
    pixel_yx_mm: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class DicomFrame:
    """One slice.

    Attributes:
        header: The header of the file that contains the slice.
        index: The frame index within that file.
        stack_key: The attributes that it shares with the other slices of its stack.
        position_lps: The centre of the first pixel, in mm.
        axes: The row and column direction cosines in LPS, with shape (2, 3).
        order: The instance number and `index`, which give the acquisition order.
        repeat_tags: The file name and the values of `REPEAT_KEYWORDS`, which may separate stacks with equal keys.
    """

    header: FileDataset
    index: int
    stack_key: StackKey
    position_lps: Array
    axes: Array
    order: tuple[int, int]
    repeat_tags: tuple[str, ...]


def extract_frames(headers: Sequence[FileDataset]) -> list[DicomFrame]:
    """Return the MR frames that have valid geometry, without duplicates. Raise `InputError` if there are none."""
    frames, modalities = {}, set()
    for header in headers:
        try:
            modalities.add(modality := get_modality(header))
            if modality != "MR":
                continue
            for frame in _iterate_frames(header):
                frames[frame.stack_key, str(header.get("SOPInstanceUID")), frame.order, *frame.position_lps] = frame
        except PARSE_ERRORS:
            continue
    if "MR" not in modalities:
        modality_names = ", ".join(sorted(modalities.intersection(MODALITIES))) or "other images"
        raise InputError(f"The DICOM data contains no MR series, only {modality_names}.")
    if not frames:
        raise InputError("The DICOM slices lack a valid position, orientation or pixel spacing.")
    return list(frames.values())


def get_tag_values(header: Dataset, index: int, keyword: str) -> list[Any]:
    """Return the values of the tag `keyword` for frame `index`, or an empty list if it is absent.

    In a multi-frame file, the per-frame functional group has priority, then the shared group, then the top level.
    """
    dataset = header
    if (group_keyword := FUNCTIONAL_GROUP_BY_KEYWORD.get(keyword)) and "PerFrameFunctionalGroupsSequence" in header:
        groups = (header.PerFrameFunctionalGroupsSequence[index], *header.get("SharedFunctionalGroupsSequence", []))
        dataset = next((group[group_keyword][0] for group in groups if group.get(group_keyword)), header)
    if keyword not in dataset or dataset[keyword].is_empty:
        return []
    return list(dataset[keyword].value) if dataset[keyword].VM > 1 else [dataset[keyword].value]


def _iterate_frames(header: FileDataset) -> Iterator[DicomFrame]:
    for index in range(len(header.get("PerFrameFunctionalGroupsSequence", [header]))):
        yield _parse_frame(header, index)


def _parse_frame(header: FileDataset, index: int) -> DicomFrame:
    """Parse frame `index` of `header`. Raise `ValueError` if it has no valid geometry, as in a screen capture."""

    def get_values(*keywords: str) -> list[Any]:
        return [value for keyword in keywords for value in get_tag_values(header, index, keyword)]

    def get_number(*keywords: str) -> float:
        return float(next(iter(get_values(*keywords)), 0))

    position = np.array(get_values("ImagePositionPatient"), float).reshape(3)
    axes = np.array(get_values("ImageOrientationPatient"), float).reshape(2, 3)
    pixel_mm = np.array(get_values("PixelSpacing"), float).reshape(2)
    if not (np.isfinite(position).all() and np.allclose(axes @ axes.T, np.eye(2), atol=0.1) and pixel_mm.min() > 0):
        raise ValueError("The position, orientation or pixel spacing is invalid.")
    types = {
        str(value).upper()
        for value in (get_values("FrameType") or get_values("ImageType")) + get_values(*TYPE_KEYWORDS)
    }
    times_ms = (
        get_number("EffectiveEchoTime", "EchoTime"),
        get_number("RepetitionTime"),
        get_number("InversionTimes", "InversionTime"),
    )
    name = str(header.get("SeriesDescription", ""))
    stack_key = StackKey(
        study=get_study_key(header),
        frame_of_reference_uid=str(header.get("FrameOfReferenceUID", "")),
        series_uid=str(header.get("SeriesInstanceUID", "")),
        number=int(get_number("SeriesNumber")),
        contrast=classify_contrast(name, types, *times_ms),
        reformatted=bool(types & REFORMATTED_IMAGE_TYPES or COMPOSED_NAME_PATTERN.search(name)),
        echo_ms=round(times_ms[0], 1),
        echo_number=str(get_values("EchoNumbers")),
        shape_yx=(header.Rows, header.Columns),
        pixel_yx_mm=tuple(pixel_mm.round(4).tolist()),
    )
    repeat_tags = (str(header.filename), *(str(get_values(keyword)) for keyword in REPEAT_KEYWORDS))
    return DicomFrame(header, index, stack_key, position, axes, (int(get_number("InstanceNumber")), index), repeat_tags)
