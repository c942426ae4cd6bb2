"""Runs the Python examples of the manual on a small scan of the phantom."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.label_measuring import measure_label_map, save_measured_spine
from SpineSynthLib.settings import Settings
from SpineSynthLib.training import phantom as phantom_module
from Testing.helpers import make_small_scan, write_series

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
API_PAGE = DOCS_DIRECTORY / "api.md"


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_examples(page, namespace):
    for number, example in enumerate(extract_examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)
    return namespace


# Testing/scene/test_logic.py runs the examples of slicer.md.
OTHER_PAGES = [
    page
    for page in sorted(DOCS_DIRECTORY.glob("*.md"))
    if page != API_PAGE and not page.name.startswith("slicer") and extract_examples(page)
]


@pytest.fixture
def example_inputs(phantom_mr, tmp_path, monkeypatch):
    """Create the input files that the examples name in the working directory, and limit sampling to 2 samples."""
    monkeypatch.chdir(tmp_path)
    scan = make_small_scan(phantom_mr)
    Path("scans").mkdir()
    write_volume(scan, Path("scan.nii.gz"))
    write_volume(scan, Path("scans/scan.nii.gz"))
    write_series(scan, Path("study"), 1, "t2")
    check_settings = Settings.__post_init__

    def check_and_limit_samples(settings):
        check_settings(settings)
        object.__setattr__(settings, "samples", 2)

    monkeypatch.setattr(Settings, "__post_init__", check_and_limit_samples)


def test_every_name_in_api_table_exists_and_is_used_in_an_example():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| \[.*\(#.*\) \|$", API_PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert len(rows) >= 13
    examples = "\n".join(extract_examples(API_PAGE))
    for module_name, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert callable(getattr(import_module(f"SpineSynthLib.{module_name}"), name))
            assert re.search(rf"\b{name}\(|except {name}\b", examples), name


@pytest.mark.slow
def test_api_examples_run_in_order_and_produce_their_outputs(example_inputs, phantom, monkeypatch, capsys):
    monkeypatch.setattr(phantom_module, "make_phantom", lambda spec: phantom)  # The example's spec is the fixture's.
    namespace = run_examples(API_PAGE, {})
    assert "does not exist" in capsys.readouterr().out
    assert len(namespace["report"]["vertebrae"]) >= 3
    assert [row.status for row in namespace["rows"]] == ["done"]
    outputs = ["results/report.json", "saved/report.json", "vertebrae.seg.nrrd", "dicom/vertebrae.dcm", "overview.png"]
    assert [name for name in outputs if not Path(name).is_file()] == []
    assert np.allclose(namespace["fit"].points_lps, namespace["points_lps"] - (3, 0, 4), atol=0.2)
    assert namespace["validation_report"]["mean_mm"] < 0.1 < namespace["validation_report"]["before_mm"]


@pytest.mark.slow
@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
def test_examples_of_other_pages_run_without_error(page, example_inputs, phantom, surfaces):
    if page.name == "deformity.md":
        for name in ("earlier", "later"):
            save_measured_spine(measure_label_map(phantom.vertebrae), Path(name))
    placeholders = {
        "ct": phantom.ct,
        "labels": phantom.vertebrae,
        "surfaces": surfaces,
        "mr_headers": None,
        "folder": Path(),
        "output_directory": Path(),
    }
    assert run_examples(page, dict(placeholders)).keys() - placeholders.keys() - {"__builtins__"}
