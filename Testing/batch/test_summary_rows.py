import pytest

from SpineSynthLib.batch.summary_rows import Findings, extract_findings

CURVE = {"cobb_deg": 30, "upper": "T5", "apex": "T8", "lower": "T11", "side": "right"}
VERTEBRA = {"name": "L4", "level_certain": True, "confidence": 0.9}
REPORT = {
    "curves": [CURVE],
    "vertebrae": [
        VERTEBRA,
        {**VERTEBRA, "name": "L5", "confidence": None},
        {**VERTEBRA, "name": "Sacrum", "confidence": 0.5},
    ],
    "warnings": ["First.", "Second."],
}


def test_extract_findings_accepts_report_without_run_metadata():
    assert extract_findings(REPORT) == Findings(
        **CURVE,
        curves="30.0° right T5-T11",
        vertebrae=2,
        levels_certain=True,
        lowest_confidence=0.5,
        least_certain="Sacrum",
        warnings="First. Second.",
    )


@pytest.mark.parametrize(
    "edit",
    [
        {"curves": None},
        {"curves": [{**CURVE, "cobb_deg": "30"}]},
        {"curves": [{"cobb_deg": 30}]},
        {"vertebrae": [5]},
        {"vertebrae": [{**VERTEBRA, "confidence": "high"}]},
        {"warnings": [1]},
        {"timing": None},
        {"scan": []},
    ],
)
def test_extract_findings_is_empty_for_invalid_schema(edit):
    assert extract_findings({**REPORT, **edit}) == Findings()
