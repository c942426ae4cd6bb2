"""Parsers for landmark tables: Slicer's .fcsv and CSV files, and CSV exported by spreadsheets."""

import csv
import io
import re
import unicodedata
from typing import NamedTuple

from SpineSynthLib.errors import InputError

MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001}
DELIMITERS = ",;\t|"
AXES = {"lps": "LPS", "ras": "RAS", "xyz": None}
LABEL_HEADINGS = ("label", "name", "landmark", "fiducial", "marker", "point", "id")
LEVEL_HEADINGS = ("level", "vertebra")
FCSV_COLUMNS = ["id", "x", "y", "z", "ow", "ox", "oy", "oz", "vis", "sel", "lock", "label", "desc", "node", "status"]
FCSV_UNPLACED = ("0", "1", "3")
MISSING_VALUE_TOKENS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


class LandmarkRows(NamedTuple):
    """The points of one file. `system` is "RAS", "LPS", or None if the file declares no coordinate system."""

    labels: list[str]
    points_mm: list[list[float]]
    system: str | None


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Columns(NamedTuple):
    """The column indices of the label parts and of the three axes, with each axis's unit."""

    labels: list[int]
    axes: list[int]
    mm_per_unit: list[float]
    system: str | None


def parse_fcsv(text: str) -> LandmarkRows:
    """Parse a .fcsv file as Slicer does: ignore the header's column list, and default to RAS."""
    status_column, label_column = FCSV_COLUMNS.index("status"), FCSV_COLUMNS.index("label")
    tables = (
        [line for line in _split_lines(text, delimiter) if not line.get_cell(0).startswith("#")]
        for delimiter in DELIMITERS
    )
    lines = max(tables, key=lambda table: sum(len(line.cells) > 3 for line in table))
    if truncated_lines := [line.number for line in lines if len(line.cells) < label_column]:
        raise InputError(f"Line {truncated_lines[0]} of the landmark file is truncated; save it again from Slicer.")
    placed_lines = [line for line in lines if line.get_cell(status_column)[:1] not in FCSV_UNPLACED]
    return _parse_rows(
        placed_lines, _Columns([label_column], [1, 2, 3], [1.0] * 3, _parse_system_comment(text) or "RAS")
    )


def parse_landmark_table(text: str) -> LandmarkRows:
    """Parse a table with a heading row, which title rows may precede, or headerless rows of label, x, y and z."""
    tables = [_split_lines(text, delimiter) for delimiter in DELIMITERS]
    for lines in tables:
        for index, line in enumerate(lines):
            if columns := _find_columns(line.cells):
                data_lines = _select_data_lines(line, lines[index + 1 :])
                return _parse_rows(data_lines, columns._replace(system=columns.system or _parse_system_comment(text)))
    for lines in tables:
        data_lines = [line for line in lines if not line.get_cell(0).startswith("#")]
        if data_lines and all(len(line.cells) == 4 and re.search(r"\d", line.get_cell(3)) for line in data_lines):
            return _parse_rows(data_lines, _Columns([0], [1, 2, 3], [1.0] * 3, _parse_system_comment(text)))
    raise InputError("The landmark table needs the headings label,l,p,s or label,r,a,s or label,x,y,z.")


def _split_lines(text: str, delimiter: str) -> list[_Line]:
    """Return the non-empty rows of `text`, without trailing empty cells."""
    reader, lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if nonempty_columns := [column for column, cell in enumerate(cells) if cell]:
                lines.append(_Line(reader.line_num, cells[: nonempty_columns[-1] + 1]))
    except csv.Error:
        raise InputError(f"Line {reader.line_num} of the landmark file is not valid CSV.") from None
    return lines


def _parse_system_comment(text: str) -> str | None:
    """Return the coordinate system that a `CoordinateSystem = ...` comment declares, or None."""
    if not (match := re.search(r"coordinate[ _]?system[\s=:,;\"]*(\w+)", text, re.IGNORECASE)):
        return None
    if match[1].upper() in ("2", "IJK"):
        raise InputError("The landmarks are voxel indices; save them in RAS or LPS millimetres.")
    return {"0": "RAS", "RAS": "RAS", "1": "LPS", "LPS": "LPS"}.get(match[1].upper())


def _find_columns(headings: list[str]) -> _Columns | None:
    """Identify the columns from headings such as `R`, `x_mm`, `X (LPS) [cm]` and `Landmark name`, or return None."""
    words = [set(re.findall(r"[a-z]+", heading.lower().replace("µ", "u"))) for heading in headings]
    axis_words = [
        heading_words - {*MM_PER_UNIT, *AXES, "position", "pos", "coordinate", "coord", "in"} for heading_words in words
    ]
    for letters, system in AXES.items():
        counts = [axis_words.count({letter}) for letter in letters]
        if not all(counts):
            continue
        if max(counts) > 1:
            raise InputError("The landmark table has several sets of coordinate columns; keep one.")
        axes = [axis_words.index({letter}) for letter in letters]
        declared_systems = [name for key, name in AXES.items() if name and any(key in words[axis] for axis in axes)]
        units = [min(words[axis] & set(MM_PER_UNIT), default="mm") for axis in axes]
        labels = [*_find_first_column(words, LEVEL_HEADINGS), *_find_first_column(words, LABEL_HEADINGS)]
        other_columns = [column for column, heading in enumerate(headings) if column not in axes and heading]
        return _Columns(
            list(dict.fromkeys(labels)) or other_columns[:1] or [0],
            axes,
            [MM_PER_UNIT[unit] for unit in units],
            system or next(iter(declared_systems), None),
        )
    return None


def _find_first_column(words: list[set[str]], keywords: tuple[str, ...]) -> list[int]:
    """Return a list of at most one column index, for the earliest of `keywords` in a non-patient heading."""
    point_words = [
        set() if heading_words & {"patient", "subject", "scan", "case"} else heading_words for heading_words in words
    ]
    return [column for name in keywords for column, heading_words in enumerate(point_words) if name in heading_words][
        :1
    ]


def _select_data_lines(headings: _Line, lines: list[_Line]) -> list[_Line]:
    """Return the rows of placed points. Slicer's CSV marks unplaced points with `defined` = 0."""
    names = [heading.lower() for heading in headings.cells]
    lines = [line for line in lines if line.cells != headings.cells and not line.get_cell(0).startswith("#")]
    for line in lines:
        if any(re.fullmatch(r"[-+]?[\d.]+", cell) for cell in line.cells[len(names) :]):
            raise InputError(f"Line {line.number} of the landmark file has more numbers than there are headings.")
    for column, name in enumerate(names):
        if re.match("patient|subject|scan|case", name) and len({line.get_cell(column) for line in lines} - {""}) > 1:
            raise InputError("The landmark table contains several patients; save one file per patient.")
    defined = names.index("defined") if "defined" in names else None
    return [line for line in lines if defined is None or line.get_cell(defined).lower() not in ("0", "false")]


def _parse_rows(lines: list[_Line], columns: _Columns) -> LandmarkRows:
    lines = [
        line for line in lines if not all(line.get_cell(axis).lower() in MISSING_VALUE_TOKENS for axis in columns.axes)
    ]
    cells = [line.get_cell(axis) for line in lines for axis in columns.axes]
    # In each cell, the last separator is the decimal mark. The most frequent one applies to the whole file.
    marks = [max(".,", key=cell.rfind) for cell in cells if "." in cell or "," in cell]
    decimal_mark = max(".,", key=marks.count)
    labels = [" ".join(filter(None, map(line.get_cell, columns.labels))) for line in lines]
    points = [
        [
            scale * _parse_number(line, axis, decimal_mark)
            for axis, scale in zip(columns.axes, columns.mm_per_unit, strict=True)
        ]
        for line in lines
    ]
    return LandmarkRows(labels, points, columns.system)


def _parse_number(line: _Line, column: int, decimal_mark: str) -> float:
    """Parse one cell. A thousands separator needs a decimal part after it, because `1,234` alone is ambiguous."""
    cell = re.sub(r"\s|^'", "", unicodedata.normalize("NFKC", line.get_cell(column))).replace("\N{MINUS SIGN}", "-")
    point = re.escape(decimal_mark)
    group = re.escape("." if decimal_mark == "," else ",")
    grouped = rf"\d{{1,3}}({group}\d{{3}})+{point}\d+"
    if not re.fullmatch(rf"[-+]?({grouped}|\d+({point}\d*)?|{point}\d+)([eE][-+]?\d{{1,3}})?", cell):
        raise InputError(
            f"Line {line.number}, column {column + 1} of the landmark file is not a number like 12{decimal_mark}5."
        )
    return float(re.sub(group, "", cell).replace(",", "."))
