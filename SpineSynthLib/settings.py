"""The user's options for a run. Imports only the standard library."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from SpineSynthLib.errors import InputError

MAX_SAMPLES = 200
MAX_SMOOTHING_MM = 10
MAX_SEED = 2**31 - 1


class Method(StrEnum):
    """The bone segmentation method. OTSU is a threshold and a median filter; ANATOMY also uses the network's labels."""

    ANATOMY = "anatomy"
    OTSU = "otsu"


@dataclass(frozen=True)
class Settings:
    """Options for a run. The field names are stored in scenes and are part of a batch's cache key.

    Attributes:
        samples: The number of Monte Carlo dropout samples, 2 to `MAX_SAMPLES`.
        seed: The seed of the dropout masks, 0 to `MAX_SEED`.
        device: "auto", "cuda", "mps" or "cpu".
        model: The path of a model file, or None for the shipped model.
        method: The bone segmentation method.
        smoothing_mm: The size of the median filter, 0 to `MAX_SMOOTHING_MM`.
        fine_grid: Write volumes on the working grid instead of the scan's grid.
        series: The images to select from a DICOM study or a 4D file: "5", "5.2", "3,4,5", or a word such as "water".
        seg_nrrd: Also write the labels as a 3D Slicer segmentation.
        dicom: Also write the results as DICOM.

    Raises:
        InputError: If a number is out of range or `method` is unknown.
    """

    samples: int = 20
    seed: int = 0
    device: str = "auto"
    model: Path | None = None
    method: Method = Method.ANATOMY
    smoothing_mm: float = 3.0
    fine_grid: bool = False
    series: str | None = None
    seg_nrrd: bool = False
    dicom: bool = False

    def __post_init__(self) -> None:
        for name, value, minimum, maximum in (
            ("number of samples", self.samples, 2, MAX_SAMPLES),
            ("seed", self.seed, 0, MAX_SEED),
            ("smoothing in mm", self.smoothing_mm, 0, MAX_SMOOTHING_MM),
        ):
            if not minimum <= value <= maximum:
                raise InputError(f"The {name} must be from {minimum} to {maximum}, not {value}.")
        if self.method not in list(Method):
            raise InputError(f"The method must be one of: {', '.join(Method)}; got {str(self.method)!r}.")
