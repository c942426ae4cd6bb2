"""Tests of `suppress_library_messages`. It changes process-wide state, so each case runs in a subprocess."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import logging, os, sys
import pydicom
from SpineSynthLib.library_messages import suppress_library_messages

{setup}
logging.basicConfig()
pydicom.uid.UID("Doe^Jane")  # An invalid value, which pydicom quotes in a warning and in a log record.
os.write(2, b"native output")
print("our message", file=sys.stderr)
"""


WRITE_DICOM_SCRIPT = """
import sys
from pathlib import Path
import numpy as np, pydicom
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.reporting.exports import write_dicom

header = pydicom.Dataset()
header.PatientName, header.PatientID = "Janedoe", "1"  # highdicom quotes a name that has no caret.
labels = Volume(np.full((4, 4, 4), 20, np.uint8), np.eye(4))
write_dicom(labels.with_array(labels.array.astype(np.int16)), labels, [header], Path(sys.argv[1]))
"""


def test_write_dicom_prints_no_patient_name_without_any_setup(tmp_path):
    command = [sys.executable, "-c", WRITE_DICOM_SCRIPT, tmp_path]
    stderr = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stderr
    assert (tmp_path / "vertebrae.dcm").exists()
    assert "Janedoe" not in stderr


@pytest.mark.parametrize(
    ("setup", "expected_texts"),
    [
        ("", ["Doe^Jane", "native output", "our message"]),
        ("suppress_library_messages()", ["our message"]),
        ("suppress_library_messages(keep_native_stderr=True)", ["native output", "our message"]),
    ],
)
def test_stderr_contains_only_unsuppressed_messages(setup, expected_texts):
    command = [sys.executable, "-c", SCRIPT.format(setup=setup)]
    stderr = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stderr
    assert [text for text in ("Doe^Jane", "native output", "our message") if text in stderr] == expected_texts
