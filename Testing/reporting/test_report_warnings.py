import pytest

from SpineSynthLib.anatomy.levels import SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.imaging.volume import Grid
from SpineSynthLib.reporting.report_warnings import make_level_warnings, make_scan_warnings
from SpineSynthLib.warning_codes import WarningCode, make_warning
from Testing.helpers import make_matrix


def test_make_scan_warnings_reports_thick_slices_and_narrow_field_of_view():
    assert make_scan_warnings(Grid((15, 300, 300), make_matrix((1, 1, 5)))) == []
    thick, narrow = make_scan_warnings(Grid((5, 300, 300), make_matrix((1, 1, 7))))
    assert (thick.code, narrow.code) == (WarningCode.THICK_SLICES, WarningCode.NARROW_FIELD_OF_VIEW)
    assert "7.0 mm apart" in thick.text
    assert "35 mm across" in narrow.text


@pytest.mark.parametrize(
    ("present_labels", "uncertain_levels", "expected"),
    [
        ([23, 24, SACRUM], [], []),
        ([UNKNOWN_LEVEL], [], []),
        ([23, 24], [], [make_warning(WarningCode.NO_REFERENCE_LEVEL)]),
        ([23, 24], [23, 24], [make_warning(WarningCode.ALL_LEVELS_UNCERTAIN)]),
        ([23, 24], [22, 23], [make_warning(WarningCode.SOME_LEVELS_UNCERTAIN, levels="L4")]),
        ([21, 24, SACRUM], [], [make_warning(WarningCode.MISSING_LEVELS, levels="L3, L4")]),
        ([24, SACRUM, UNKNOWN_LEVEL], [], [make_warning(WarningCode.UNNUMBERED_BONE)]),
    ],
)
def test_make_level_warnings_reports_each_numbering_problem(present_labels, uncertain_levels, expected):
    assert make_level_warnings(present_labels, frozenset(uncertain_levels), from_label_map=True) == expected
