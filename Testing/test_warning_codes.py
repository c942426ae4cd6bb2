import re
from pathlib import Path

from SpineSynthLib.warning_codes import WARNING_TEMPLATES, WarningCode, make_warning


def test_every_code_has_template():
    assert WARNING_TEMPLATES.keys() == set(WarningCode)


def test_formats_page_lists_exactly_the_codes():
    page = (Path(__file__).parents[1] / "docs" / "formats.md").read_text(encoding="utf-8")
    section = page.partition("### Warning codes")[2].partition("\n#")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(WarningCode)


def test_make_warning_formats_template_with_values():
    warning = make_warning(WarningCode.STATION_GAP, gap_mm=3.2)
    assert warning.code == WarningCode.STATION_GAP
    assert "gap of 3 mm" in warning.text
