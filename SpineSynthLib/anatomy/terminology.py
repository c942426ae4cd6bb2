"""The SNOMED CT codes that DICOM and 3D Slicer use for vertebrae."""

from typing import NamedTuple

from SpineSynthLib.anatomy.levels import LEVEL_NAMES, SACRUM


class CodedTerm(NamedTuple):
    """A DICOM coded entry: code value, coding scheme designator and code meaning."""

    value: str
    scheme: str
    meaning: str


MASTER_LIST = "DICOM master list"
TERMINOLOGY_NAME = "Segmentation category and type - SpineSynth"
"""The name in Resources/SpineSynth.term.json. Slicer's own terminologies have no codes for single levels."""
CATEGORY = CodedTerm("91723000", "SCT", "Anatomical Structure")
SLICER_CATEGORY = CATEGORY._replace(value="123037004")  # Slicer's lists keep an older code.
VERTEBRA = CodedTerm("51282000", "SCT", "Vertebra")

_CERVICAL_CODES = (14806007, 39976000, 113205007, 5329002, 36978003, 36054005, 87391001)
_UPPER_THORACIC_CODES = (64864005, 53733008, 1626008, 73071006, 56401006, 45296009)
_LOWER_THORACIC_CODES = (62487009, 11068009, 82687006, 7610001, 12989004, 23215003)
_LUMBAR_CODES = (66794005, 14293000, 36470004, 11994002, 49668003)
_TERMS_BY_LABEL = {
    label: CodedTerm(str(code), "SCT", f"{LEVEL_NAMES[label]} vertebra")
    for label, code in enumerate(
        (*_CERVICAL_CODES, *_UPPER_THORACIC_CODES, *_LOWER_THORACIC_CODES, *_LUMBAR_CODES), start=1
    )
} | {SACRUM: CodedTerm("54735007", "SCT", "Sacrum")}


def get_level_term(label: int) -> CodedTerm:
    """Return the term for `label`. T13, L6 and unknown levels have no DICOM code and map to `VERTEBRA`."""
    return _TERMS_BY_LABEL.get(label, VERTEBRA)


def format_terminology_entry(label: int) -> str:
    """Return a segment's `TerminologyEntry` tag: terminology, category, type, modifier, then the region's fields."""
    category, segment_type = (
        f"{term.scheme}^{term.value}^{term.meaning}" for term in (SLICER_CATEGORY, get_level_term(label))
    )
    return f"{TERMINOLOGY_NAME}~{category}~{segment_type}~^^~Anatomic codes - {MASTER_LIST}~^^~^^"
