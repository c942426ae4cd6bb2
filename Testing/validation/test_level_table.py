import pytest

from SpineSynthLib.validation.level_table import make_level_table

THESIS_DISTANCES_MM = {
    "Patient1": (10, [5.15, 4.02, 4.23, 4.64, 4.28, 5.05, 3.37, 3.23, 4.33, 5.66]),
    "Patient3": (11, [2.31, 1.79, 1.88, 1.96, 1.96, 1.37, 1.40, 1.56]),
    "Patient11": (9, [5.42, 3.17, 2.72, 3.65, 2.49, 2.15, 2.29, 2.89, 2.31, 3.10, 3.63]),
    "Patient12": (10, [2.60, 2.96, 3.43, 3.09, 3.0, 3.37, 2.76, 2.69, 3.63]),
    "Patient4": (14, [2.25, 2.65, 3.82, 3.67, 3.29, 2.99, 3.42, 4.20]),
}
"""Table 4.1 of the thesis: each patient's first level and distances."""


def test_level_table_reproduces_thesis_statistics():
    table = make_level_table(
        {name: dict(enumerate(values, first_level)) for name, (first_level, values) in THESIS_DISTANCES_MM.items()}
    )
    rows = {row["level"]: row for row in table}
    assert list(rows) == [*(f"T{number}" for number in range(2, 13)), "L1", "L2", "Mean", "SD", "Vertebrae"]
    assert [rows["Mean"][name] for name in THESIS_DISTANCES_MM] == pytest.approx(
        [4.40, 1.78, 3.07, 3.06, 3.29], abs=0.011
    )
    assert [rows["SD"][name] for name in THESIS_DISTANCES_MM] == pytest.approx([0.72, 0.3, 0.89, 0.34, 0.6], abs=0.011)
    assert [rows["Mean"][key] for key in ("mean_mm", "sd_mm", "vertebrae")] == pytest.approx(
        [3.17, 1.04, 46], abs=0.011
    )
    assert (rows["T7"]["mean_mm"], rows["T12"]["mean_mm"], rows["T2"]["Patient1"]) == (2.73, 4.09, None)


def test_level_table_keeps_scan_named_like_summary_column():
    row = make_level_table({"level": {20: 1.0}, "mean_mm": {20: 3.0}})[0]
    assert list(row.values()) == ["L1", 1.0, 3.0, 2.0, 1.0, 2]
