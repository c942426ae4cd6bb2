import csv

import pytest

from SpineSynthLib.reporting.csv_writer import write_csv


def write_and_read_csv(directory, rows):
    write_csv(directory / "table.csv", rows)
    with (directory / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1+1"])
def test_write_csv_escapes_formulas_in_cells_and_header(tmp_path, text):
    assert write_and_read_csv(tmp_path, [{text: text}]) == [[f"'{text}"], [f"'{text}"]]


def test_write_csv_keeps_numbers_and_leaves_missing_values_empty(tmp_path):
    rows = [{"scan": 'Müller, "脊柱"', "tilt": -3.5}, {"scan": None, "note": "two\nlines"}]
    assert write_and_read_csv(tmp_path, rows) == [
        ["scan", "tilt", "note"],
        ['Müller, "脊柱"', "-3.5", ""],
        ["", "", "two\nlines"],
    ]
