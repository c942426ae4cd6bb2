import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.errors import InputError
from SpineSynthLib.validation.landmark_csv import parse_landmark_table
from SpineSynthLib.validation.landmarks import parse_landmark_level, read_landmarks
from Testing.helpers import triple_strategy

EXPECTED_LPS = [[1.5, -2.25, 1234.5], [-4, 5, 6]]
FCSV_HEADER = (
    "# Markups fiducial file version = 5.12\n{}# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,node\n"
)
FCSV_LPS = '1,1.5,-2.25,1234.5,0,0,0,1,1,1,0,"T7-1, ""a""",,,2,0\n2,-4,5,6,0,0,0,1,1,1,0,L1-1,,,2,0\n'
FCSV_RAS = "a,-1.5,2.25,1234.5,0,0,0,1,1,1,0,T7-1,,\nb,4,-5,6,0,0,0,1,1,1,0,L1-1,,\n"


def make_markups_json(*lists):
    return json.dumps({"markups": [{"type": "Fiducial", **item} for item in lists]})


def make_control_point(label, position, **fields):
    return {"label": label, "position": position, **fields}


EQUIVALENT_FILES = {
    "slicer.csv": "label,l,p,s,defined,description\nT7-1,1.5,-2.25,1234.5,1,\nT7-2,0,0,0,0,\nL1-1,-4,5,6,1,\n",
    "ras.csv": "Label,R,A,S\nt7_1,-1.5,2.25,1234.5\nl1_1,4,-5,6\n",
    "german.csv": "\ufeffsep=;\r\nPunkte;;;\r\n\r\nName;L;P;S;\r\nTh7 1;1,5;-2,25;1.234,5;\r\n;;;\r\nL1 1;-4;5;6;\r\n",
    "grouped.csv": 'name,l,p,s\nT07-1,1.5,\N{MINUS SIGN}2.25,"1,234.5"\nT7-2,,,\nL1-1, -4 ,5,6e0\n',
    "columns.TSV": "Patient ID\tZ (RAS) [cm]\tx_cm\ty_cm\tVertebra\tPoint\n"
    "7\t123.45\t-.15\t.225\tT7\t1\n7\t.6\t.4\t-.5\tL1\t1",
    "comment.csv": "# CoordinateSystem = RAS,,,\nT7-1,-1.5,2.25,1234.5\nL1-1,4,-5,6\n",
    "pandas.csv": ",landmark,x_lps,y_lps,z_lps\n0,T7-1,1.5,-2.25,1234.5\n1,L1-1,-4,5,6\n",
    "lps.fcsv": FCSV_HEADER.format("# CoordinateSystem = LPS\n") + FCSV_LPS + "3,0,0,0,0,0,0,1,1,1,0,T7-3,,,0,0\n",
    "one.fcsv": FCSV_HEADER.format("# CoordinateSystem = 1\n") + FCSV_LPS,
    "zero.fcsv": FCSV_HEADER.format("# CoordinateSystem = 0\n") + FCSV_RAS,
    "undeclared.fcsv": FCSV_HEADER.format("") + FCSV_RAS,
    "lists.mrk.json": make_markups_json(
        {"coordinateSystem": "RAS", "controlPoints": [make_control_point("T7-1", [-1.5, 2.25, 1234.5])]},
        {
            "coordinateUnits": ["um", "UCUM", "micrometer"],
            "controlPoints": [make_control_point("L1-1", [-4000, 5000, 6000])],
        },
        {"controlPoints": [make_control_point("L1-2", "", positionStatus="undefined")]},
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_read_landmarks_returns_same_points_for_every_format(tmp_path, name):
    (tmp_path / name).write_bytes(EQUIVALENT_FILES[name].encode())
    landmarks = read_landmarks(tmp_path / name)
    assert landmarks.levels.tolist() == [14, 20]
    assert landmarks.points_lps == pytest.approx(np.array(EXPECTED_LPS))
    assert landmarks.system_known


def test_read_landmarks_keeps_coordinates_of_cp1252_file(tmp_path):
    (tmp_path / "a.csv").write_bytes("label,l,p,s\nT7-épineuse,1,2,3\n".encode("cp1252"))
    assert read_landmarks(tmp_path / "a.csv").points_lps.tolist() == [[1, 2, 3]]


def test_read_landmarks_applies_system_only_if_file_declares_none(tmp_path):
    (path := tmp_path / "a.csv").write_text("label,x,y,z\nT7-1,1,2,3\n")
    assert not read_landmarks(path).system_known
    assert read_landmarks(path, "RAS").points_lps.tolist() == [[-1, -2, 3]]
    path.write_text("label,l,p,s\nT7-1,1,2,3\n")
    with pytest.raises(InputError, match="declares LPS"):
        read_landmarks(path, "RAS")


def test_read_landmarks_merges_directory_and_rejects_repeated_level(tmp_path):
    for name in ("T7", "L1_points"):
        (tmp_path / f"{name}.mrk.json").write_text(
            make_markups_json({"controlPoints": [make_control_point("F-1", [1, 2, 3])]})
        )
    assert read_landmarks(tmp_path).levels.tolist() == [20, 14]
    (tmp_path / "copy.csv").write_text("label,l,p,s\nT7-1,1,2,3\n")
    with pytest.raises(InputError, match=r"Several files .* T7"):
        read_landmarks(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "label,l,p,s\nT7-1,1,2,3\nT7-2,1,,3\n", "Line 3, column 3"),
        ("a.csv", "label,l,p,s\nT7-1,1,2,inf\n", "Line 2, column 4"),
        ("a.csv", "label,l,p,s\nT7-1,1,5,2,5,3,5\n", "more numbers than there are headings"),
        ("a.csv", "label;l;p;s\nT7-1;1.5;2.5;1,234\n", "Line 2, column 4"),
        ("a.csv", "label,i,j,k\nT7-1,1,2,3\n", "needs the headings"),
        ("a.csv", "label,x,y,z,x,y,z\nT7-1,1,2,3,4,5,6\n", "several sets"),
        ("a.csv", "patient,label,l,p,s\nDoe,T7-1,1,2,3\nRoe,T7-1,1,2,3\n", "several patients"),
        ("a.csv", "label,l,p,s\n", "No landmark"),
        ("a.csv", "label,l,p,s\nT7-1,1,2,1e30\n", "within 100 m"),
        ("a.csv", "l\0a\0b\0e\0l\0", "not UTF-8"),
        ("a.fcsv", FCSV_HEADER.format("# CoordinateSystem = IJK\n") + FCSV_LPS, "voxel indices"),
        ("a.fcsv", FCSV_HEADER.format("") + FCSV_RAS + "c,4,-5,6,0,0", "Line 5"),
        ("a.mrk.json", '{"markups": [', "not valid JSON"),
        ("a.mrk.json", make_markups_json({"controlPoints": [make_control_point("T7-1", [1, 2])]}), "position"),
        (
            "a.mrk.json",
            make_markups_json({"coordinateSystem": "IJK", "controlPoints": [make_control_point("T7", [1, 2, 3])]}),
            "system",
        ),
        ("a.xlsx", "PK", "save a spreadsheet as CSV"),
    ],
)
def test_read_landmarks_raises_input_error_for_ambiguous_or_malformed_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message) as error_info:
        read_landmarks(tmp_path / name)
    assert "Doe" not in str(error_info.value)


def test_parse_landmark_level_reads_label_prefix():
    levels = {"T7-12": 14, "t7_1": 14, "Th7 1": 14, "T07-1": 14, "D7a": 14, " T 7.1": 14, "T1-1": 8, "T11": 18}
    levels |= {"T13-1": 28, "S1-2": 26, "sacrum 4": 26, "F-1": None, "L-1": None, "T71": None, "tip T7": None, "": None}
    assert {label: parse_landmark_level(label) for label in levels} == levels


@given(
    st.lists(triple_strategy(-2000, 2000), min_size=1, max_size=5), st.sampled_from([",.", ";,", ";.", "\t,", "\t."])
)
def test_parse_landmark_table_round_trips_any_delimiter_and_decimal_mark(points, separators):
    rows = [["label", "x", "y", "z"], *(["T7-1", *map(repr, item)] for item in points)]
    text = "\n".join(separators[0].join(row) for row in rows).replace(".", separators[1])
    assert parse_landmark_table(text).points_mm == list(map(list, points))
