import pytest

from SpineSynthLib.reporting.report_schema import (
    REPORT_HEADER,
    add_warnings,
    get_warnings,
    make_warning_fields,
    merge_report,
)
from SpineSynthLib.warning_codes import ReportWarning, WarningCode, make_warning

SCAN_WARNING = make_warning(WarningCode.STATION_MISMATCH)
LEVEL_WARNING = ReportWarning(WarningCode.LEVEL_COUNT_UNCERTAIN, "Any text.")
MEASUREMENT_WARNING = make_warning(WarningCode.SUPINE_POSITION)


def make_measurements(*level_certainty):
    vertebrae = [{"level_certain": is_certain} for is_certain in level_certainty]
    return {"vertebrae": vertebrae, **make_warning_fields([MEASUREMENT_WARNING])}


@pytest.mark.parametrize(
    ("level_certainty", "expected"),
    [
        ((True, False), [SCAN_WARNING, LEVEL_WARNING, MEASUREMENT_WARNING]),
        ((True, True), [SCAN_WARNING, MEASUREMENT_WARNING]),
    ],
)
def test_merge_report_drops_level_count_warning_only_if_all_levels_are_certain(level_certainty, expected):
    run_metadata = make_warning_fields([SCAN_WARNING, LEVEL_WARNING])
    assert get_warnings(merge_report(run_metadata, make_measurements(*level_certainty))) == expected


def test_merge_report_without_run_metadata_adds_only_header():
    measurements = make_measurements(True)
    assert merge_report(None, measurements) == {**REPORT_HEADER, **measurements}


def test_merge_report_shares_no_mutable_state_with_arguments():
    run_metadata, measurements = {"timing": {"total_s": 1}}, make_measurements(True)
    report = merge_report(run_metadata, measurements)
    report["timing"]["total_s"] = 2
    report["vertebrae"][0]["level_certain"] = False
    assert (run_metadata, measurements) == ({"timing": {"total_s": 1}}, make_measurements(True))


def test_get_warnings_infers_codes_for_report_without_codes():
    report = {"warnings": ["Other text.", "Levels could not be counted safely: no sacrum."]}
    assert [warning.code for warning in get_warnings(report)] == [
        WarningCode.UNKNOWN,
        WarningCode.LEVEL_COUNT_UNCERTAIN,
    ]


def test_get_warnings_maps_unrecognised_code_to_unknown():
    report = {"warnings": ["Text."], "warning_codes": ["code_of_later_version"]}
    assert get_warnings(report) == [ReportWarning(WarningCode.UNKNOWN, "Text.")]


def test_add_warnings_keeps_lists_aligned_and_leaves_shallow_copy_unchanged():
    original = {"warnings": ["Other text."]}
    report = dict(original)
    add_warnings(report, [SCAN_WARNING])
    assert report == {"warnings": ["Other text.", SCAN_WARNING.text], "warning_codes": ["unknown", "station_mismatch"]}
    assert original == {"warnings": ["Other text."]}
