"""The result of reading a scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.warning_codes import ReportWarning

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True)
class LoadedScan:
    """A scan's volume with the reader's metadata.

    Attributes:
        volume: The voxels and their geometry.
        selection_description: The selected images, if the input offered a choice. Contains no patient identifier.
        warnings: The reader's warnings. They contain no patient identifier.
        headers: The headers of the selected DICOM files. They identify the patient: use them only for DICOM export.
    """

    volume: Volume
    selection_description: str | None = None
    warnings: tuple[ReportWarning, ...] = ()
    headers: "Sequence[Dataset] | None" = None
