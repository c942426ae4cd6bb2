import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from SpineSynthLib import DISCLAIMER
from SpineSynthLib.anatomy.planning.stock import PLANNING_DISCLAIMER
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.reporting.html_report import write_html_report
from SpineSynthLib.reporting.report_files import write_report_files


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def get_attribute_values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]

    def get_image_urls(self):
        return [attrs.get("href") or attrs["src"] for tag, attrs in self.tags if tag in ("image", "img")]


@pytest.fixture(scope="module")
def spine(phantom):
    return measure_spine(
        phantom.vertebrae, SegmentationMetadata(confidence=dict.fromkeys(range(27), 0.87), uncertain_levels={20})
    )


def count_pedicle_frames(spine):
    return sum(bool(entry.get("pedicle_frame")) for entry in spine.report["vertebrae"])


def write_and_parse_report(directory, spine, volumes=None, **overrides):
    write_html_report(directory / "report.html", {**spine.report, **overrides}, spine.labels, spine.surfaces, volumes)
    return ParsedPage(directory / "report.html")


def test_html_report_with_volumes_embeds_all_measurements_and_images(spine, phantom, tmp_path):
    volumes = dict.fromkeys(("mr", "ct", "epistemic", "aleatoric", "review"), phantom.ct)
    curve = {
        **spine.report["curves"][0],
        "cobb_deg": 21.5,
        "severity": "mild",
        "lower_bound_deg": None,
        "interval_deg": [19.0, 24.0],
    }
    page = write_and_parse_report(tmp_path, spine, volumes, curves=[curve])
    for text in (DISCLAIMER, "(19.0 to 24.0)", "0.87", "L1?", "level uncertain", "Sacrum", *spine.report["warnings"]):
        assert text in page.texts
    assert (page.texts.count("21.5°"), page.get_attribute_values("class").count("plates")) == (3, 2)
    assert len(page.get_image_urls()) == 11 + 2 * count_pedicle_frames(spine)
    for data_url in page.get_image_urls():
        jpeg = base64.b64decode(data_url.removeprefix("data:image/jpeg;base64,"), validate=True)
        assert Image.open(io.BytesIO(jpeg)).convert("L").getextrema()[1] > 100
    assert "url(" not in "".join(page.texts)


def test_html_report_without_volumes_or_curves_omits_sections_and_angle(spine, tmp_path):
    vertebrae = [{**entry, "confidence": None, "tilt_deg": None} for entry in spine.report["vertebrae"]]
    page = write_and_parse_report(tmp_path, spine, vertebrae=vertebrae, curves=[])
    assert len(page.get_image_urls()) == 3 + count_pedicle_frames(spine)
    assert "No curve was measured." in page.texts
    assert not {"Confidence", "None", "Synthetic CT"} & set(page.texts)


TIMES = "\N{MULTIPLICATION SIGN}"
SCREW = {
    "entry_lps": [10, 20, 100],
    "tip_lps": [5, -15, 100],
    "diameter_mm": 5.5,
    "length_mm": 35,
    "clearance_mm": 0.4,
    "canal_clearance_mm": 1.3,
    "front_clearance_mm": 6.1,
}


def test_html_report_lists_screws_and_reasons_and_flags_breach_of_edited_screw(spine, tmp_path):
    entry = spine.report["vertebrae"][2]
    pedicle = {"width_mm": 7.7, "width_interval_mm": [6.9, 8.5], "screw": SCREW}
    axes = {"left_lps": [1, 0, 0], "posterior_lps": [0, 1, 0], "superior_lps": [0, 0, 1]}
    entry = {**entry, "pedicle_frame": {"origin_lps": entry["centre_lps"], "size_mm": 30, **axes}}
    notes = {"left": None, "right": "The pedicle is cut off."}
    entry = {**entry, "pedicles": {"left": pedicle, "right": None}, "pedicle_notes": notes}
    page = write_and_parse_report(tmp_path, spine, vertebrae=[entry])
    for text in (
        PLANNING_DISCLAIMER,
        "7.7",
        "(6.9 to 8.5)",
        f"5.5 {TIMES} 35",
        "6.1",
        notes["right"],
        f"L 5.5 {TIMES} 35",
    ):
        assert text in page.texts
    assert "R not measured" in page.texts
    assert page.get_attribute_values("class").count("screw") == 1

    edited_screws = {"right": {**SCREW, "diameter_mm": 7.0, "clearance_mm": -1.2}}
    page = write_and_parse_report(tmp_path, spine, vertebrae=[{**entry, "edited_screws": edited_screws}])
    assert {f"R 7.0 {TIMES} 35, edited", "placed by the user", "breach of 1.2 mm"} <= set(page.texts)
    assert page.get_attribute_values("class").count("screw") == 2


def test_html_report_lists_alignment_discs_and_canal(spine, tmp_path):
    deformity = spine.report["deformity"]
    deformity = deformity | {
        "curves": [deformity["curves"][0] | {"apical_translation_mm": -31.2}],
        "discs": [deformity["discs"][0] | {"name": "L1-L2", "height_mm": 77.7}],
        "canal": [{"name": "L1", "area_mm2": 201.2, "depth_mm": None, "width_mm": 66.6}],
        "l1_s1_deg": 45.6,
        "sagittal_modifier": "N",
    }
    page = write_and_parse_report(tmp_path, spine, deformity=deformity)
    assert {"31.2 right", "L1-L2", "77.7", "201", "66.6", "45.6°", "Normal (N)"} <= set(page.texts)
    assert "None" not in page.texts


def test_html_report_marks_ungraded_curve(spine, tmp_path):
    curve = {**spine.report["curves"][0], "cobb_deg": 21.5, "severity": None, "lower_bound_deg": None}
    assert {"Cobb angle, not graded", "21.5°?"} <= set(write_and_parse_report(tmp_path, spine, curves=[curve]).texts)
    curve |= {"lower_bound_deg": 18.7, "ungraded_reason": "It is cut off."}
    texts = write_and_parse_report(tmp_path, spine, curves=[curve]).texts
    assert (texts.count("at least 18°"), texts.count("It is cut off.")) == (2, 1)


@pytest.mark.parametrize("edited", [False, True])
def test_html_report_states_whether_labels_were_edited(spine, tmp_path, edited):
    page = write_and_parse_report(tmp_path, spine, edited=edited)
    assert any(text.startswith("The labels were edited") for text in page.texts) == edited


def test_write_report_files_accepts_released_report(spine, tmp_path):
    report = json.loads((Path(__file__).parents[1] / "compatibility/data/measured_report.json").read_bytes())
    write_report_files(tmp_path, report, spine, None)
    expected_names = {"report.html", "radiograph_frontal.png", "radiograph_lateral.png"}
    assert {path.name for path in tmp_path.iterdir()} == expected_names
    page = ParsedPage(tmp_path / "report.html")
    assert len(page.get_image_urls()) == 3 + 2
    assert report["vertebrae"][0]["name"] in page.texts
    assert "Pedicles and screws" not in page.texts


def test_html_report_escapes_markup_and_omits_series_description(spine, tmp_path):
    scan = {"size": [1, 2, 3], "spacing_mm": [1.0, 1.0, 4.0], "chosen": "Doe"}
    page = write_and_parse_report(tmp_path, spine, warnings=["<script>alert(1)</script>"], scan=scan)
    assert "<script>alert(1)</script>" in page.texts
    assert "script" not in dict(page.tags)
    assert "Doe" not in "".join(page.texts)
