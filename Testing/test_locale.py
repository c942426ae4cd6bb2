"""Tests of the commands under a locale with a decimal comma and a non-UTF-8 encoding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.volume import Volume
from Testing.helpers import make_matrix, make_small_scan

COMMAND_SCRIPT = """
import locale, sys
from SpineSynthLib.cli import app

locale.setlocale(locale.LC_ALL, "")  # A program that embeds the library may do this.
scans, points, out = sys.argv[1:]
for command in (
    ["batch", scans, "--samples", "2", "--smoothing", "2.5", "--seg-nrrd"],
    ["measure", f"{out}/batch/scan/vertebrae.seg.nrrd"],
    ["validate", f"{out}/measure", points],
):
    assert not app([*command, "-o", f"{out}/{command[0]}"], standalone_mode=False)
print(locale.str(1.5), locale.getencoding(), end="")
"""


def test_german_locale_gives_same_outputs_as_c_locale(german, phantom, phantom_mr, tmp_path):
    if not german:
        pytest.skip("the German locale cannot be compiled: install the package locales")
    scan = make_small_scan(phantom_mr)
    scan = Volume(scan.array, make_matrix((1.05, 1.05, 1.05)) @ scan.ijk_to_lps)
    (scan_directory := tmp_path / "scans").mkdir()
    write_volume(scan, scan_directory / "scan.nrrd")
    rows = [",".join(map(str, [label, *point * 1.05])) for label, point in phantom.landmarks.items()]
    (landmark_path := tmp_path / "points.csv").write_text("\n".join(["label,l,p,s", *rows]))

    def run_commands(name, environment):
        command = [
            sys.executable,
            "-c",
            COMMAND_SCRIPT,
            scan_directory,
            landmark_path,
            output_directory := tmp_path / name,
        ]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | environment)
        report_paths = ("batch/scan/report.json", "measure/report.json", "validate/validation.json")
        reports = [json.loads((output_directory / report_path).read_bytes()) for report_path in report_paths]
        hashes = [(report["files"], report["vertebrae"]) for report in reports]
        return *printed.rsplit(b"\n", 1)[::-1], hashes, (output_directory / "batch/index.html").read_bytes()

    (c_format, *expected), (german_format, *actual) = (
        run_commands("plain", {"LC_ALL": "C.UTF-8"}),
        run_commands("german", german),
    )
    assert (c_format, german_format) == (b"1.5 UTF-8", b"1,5 ISO-8859-1")
    assert actual == expected
