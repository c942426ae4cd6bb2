"""Reader for landmarks in 3D Slicer markups files and spreadsheet tables."""

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.levels import LEVEL_NAMES, parse_level
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import RAS_TO_LPS, Array
from SpineSynthLib.validation.landmark_csv import MM_PER_UNIT, LandmarkRows, parse_fcsv, parse_landmark_table

LANDMARK_SUFFIXES = (".mrk.json", ".json", ".fcsv", ".csv", ".tsv", ".txt")
MAX_BYTES = 20 * 2**20
MAX_COORDINATE_MM = 100_000


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Labelled points.

    Attributes:
        labels: One label per point, starting with its level, such as `T7-1`.
        points_lps: (n, 3) positions in mm.
        system_known: False if the source declared no coordinate system, so that `points_lps` may be RAS.
    """

    labels: tuple[str, ...]
    points_lps: Array
    system_known: bool = True

    @property
    def levels(self) -> Array:
        """The VerSe number of each point, or 0 if its label starts with no level."""
        return np.array([parse_landmark_level(label) or 0 for label in self.labels], int)


def parse_landmark_level(label: str) -> int | None:
    """Return the VerSe number that a label such as `T7-12`, `t7_1` or `Th07 1` starts with, or None."""
    match = re.match(r"\W*((?:TH|[CTDLS])\s?\d+|SACRUM)", unicodedata.normalize("NFKC", label).upper())
    return parse_level(match[1]) if match else None


def read_landmarks(path: Path, system: str | None = None) -> Landmarks:
    """Read a landmark file, or a directory with one file per vertebra.

    `system`, "RAS" or "LPS", applies to files that declare no coordinate system.
    """
    if not path.exists():
        raise InputError("The landmark file does not exist: check its path.")
    paths = sorted(filter(is_landmark_file, path.iterdir())) if path.is_dir() else [path]
    file_landmarks = [_read_landmark_file(file_path, system) for file_path in paths]
    if not any(landmarks.labels for landmarks in file_landmarks):
        raise InputError("No landmark was found: pass a .mrk.json, .fcsv or .csv file with placed points.")
    levels = [level for landmarks in file_landmarks for level in set(landmarks.levels) if level]
    if repeated := [level for level in levels if levels.count(level) > 1]:
        raise InputError(f"Several files contain landmarks of {LEVEL_NAMES[repeated[0]]}; keep one file per level.")
    if len({landmarks.system_known for landmarks in file_landmarks}) > 1:
        raise InputError("Only some of the landmark files declare RAS or LPS; pass --coordinates.")
    labels = tuple(label for landmarks in file_landmarks for label in landmarks.labels)
    return Landmarks(
        labels, np.concatenate([landmarks.points_lps for landmarks in file_landmarks]), file_landmarks[0].system_known
    )


def is_landmark_file(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(LANDMARK_SUFFIXES) and not path.name.startswith(".")


def _read_landmark_file(path: Path, system: str | None) -> Landmarks:
    if not path.name.lower().endswith(LANDMARK_SUFFIXES):
        raise InputError("Landmarks must be in a .mrk.json, .fcsv or .csv file; save a spreadsheet as CSV UTF-8.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"The landmark file exceeds the size limit of {MAX_BYTES // 2**20} MB.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError("The landmark file is not UTF-8 text; save it as UTF-8, or from a spreadsheet as CSV UTF-8.")
    parse = {".json": _parse_markups, ".fcsv": parse_fcsv}.get(path.suffix.lower(), parse_landmark_table)
    rows = parse(text)
    if system and rows.system and system != rows.system:
        raise InputError(f"The landmark file declares {rows.system}, but --coordinates is {system}; omit the option.")
    points = np.reshape(np.array(rows.points_mm, float), (-1, 3))
    if not (np.abs(points) < MAX_COORDINATE_MM).all():
        raise InputError("A landmark's position is not a finite number of millimetres within 100 m of the origin.")
    if "RAS" in (rows.system, system):
        points = points @ RAS_TO_LPS[:3, :3]
    labels = rows.labels
    if (level := parse_landmark_level(path.name)) and not any(map(parse_landmark_level, labels)):
        labels = [f"{LEVEL_NAMES[level]} {label}" for label in labels]
    return Landmarks(tuple(labels), points, bool(rows.system or system))


def _parse_markups(text: str) -> LandmarkRows:
    """Parse every point list of a .mrk.json file, converting each list's coordinate system and unit to LPS mm."""
    labels, points = [], []
    try:
        for markup in json.loads(text)["markups"]:
            unit = markup.get("coordinateUnits", "mm")  # a string, or a coded entry whose first item is the unit
            scale = MM_PER_UNIT[unit if isinstance(unit, str) else unit[0]]
            axis_signs = {"LPS": np.ones(3), "RAS": RAS_TO_LPS.diagonal()[:3]}[markup.get("coordinateSystem", "LPS")]
            for point in markup.get("controlPoints", []):
                if point.get("positionStatus") not in ("undefined", "preview", "missing"):
                    labels.append(str(point.get("label", "")))
                    points.append((scale * axis_signs * np.array(point["position"], float).reshape(3)).tolist())
    except json.JSONDecodeError as error:
        raise InputError(f"The landmark file is not valid JSON in line {error.lineno}; save it again.") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError):
        raise InputError("The JSON file has no Slicer markups, or an invalid position, system or unit.") from None
    return LandmarkRows(labels, points, "LPS")
