"""Tests of the size limits of `read_scan`."""

import gzip
import json
import struct
import subprocess
import sys
from pathlib import Path

import pydicom
import pytest

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.input_checks import check_grid
from SpineSynthLib.imaging.scans import read_scan
from Testing.helpers import make_noise_volume, make_slab_grid, write_dicom, write_series
from Testing.imaging.dicom.test_pixels import write_encoded_series

LIMITED_READER_SCRIPT = """
import json, resource, sys
from pathlib import Path
from SpineSynthLib.imaging.scans import InputError, read_scan
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, 2**24))
resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        messages[path.name] = str(read_scan(path).array.shape)
    except InputError as error:
        messages[path.name] = str(error)
peak_kb = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line).split()[1]
print(json.dumps([messages, int(peak_kb)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits are specific to Linux")
def test_oversized_inputs_stay_within_memory_cpu_and_disk_limits(tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    write_volume(make_noise_volume(), tmp_path / "good.nii")
    valid_content = (tmp_path / "good.nii").read_bytes()
    for name, size in (("huge", (3, *[30000] * 3)), ("cut", (3, 790, 790, 790)), ("long", (4, 200, 200, 40, 30000))):
        header = bytearray(valid_content)
        struct.pack_into(f"<{len(size)}h", header, 40, *size)
        if name == "cut":
            struct.pack_into("<3f", header, 80, 0.3, 0.3, 0.3)
            struct.pack_into("<h", header, 254, 0)
        (directory / f"{name}.nii.gz").write_bytes(gzip.compress(header))
    (directory / "bomb.nii.gz").write_bytes(gzip.compress(valid_content) + gzip.compress(bytes(2**24)) * 200)
    for name, size, spacing in (("huge.mha", 50000, 0.01), ("kilometre.mha", 100, 10000), ("cut.mha", 790, 0.3)):
        fields = f"NDims = 3\nDimSize = {size} {size} {size}\nElementSpacing = {spacing} {spacing} {spacing}\n"
        (directory / name).write_text(
            f"{fields}AnatomicalOrientation = RAI\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
        )
    write_dicom(make_noise_volume(), directory / "huge", Rows=65535, Columns=65535)
    write_dicom(make_noise_volume(), directory / "frames", NumberOfFrames=10**9)
    write_dicom(make_noise_volume(), directory / "cut", Rows=7000, Columns=7000, PixelSpacing=[0.05, 0.05])
    truncated_path = write_encoded_series(tmp_path, "baseline JPEG")[3]
    truncated_path.write_bytes(truncated_path.read_bytes()[:-500])
    truncated_path.parent.rename(directory / "jpeg")

    output = subprocess.check_output(
        [sys.executable, "-c", LIMITED_READER_SCRIPT, directory], cwd=Path(__file__).parents[2]
    )
    messages, peak_kb = json.loads(output)
    for expected_text, names in {
        "limit is 500 million": ("huge.nii.gz", "long.nii.gz", "huge.mha", "huge", "frames"),
        "cut off": ("cut.nii.gz", "cut.mha", "cut", "jpeg"),
        "covers 1e+06": ("kilometre.mha",),
        "(10, 12, 14)": ("bomb.nii.gz",),
    }.items():
        assert [name for name in names if expected_text not in messages[name]] == [], messages
    assert peak_kb < 700_000


def test_check_grid_accepts_large_whole_spine_scan_and_rejects_larger():
    whole_spine_grid = make_slab_grid((0, 0, 0), (200, 2000, 800), (0.5, 0.5, 0.6), angles_deg=(5, 5, 5))
    check_grid(whole_spine_grid)
    with pytest.raises(InputError, match="limit"):
        check_grid(make_slab_grid((0, 0, 0), (320, 2000, 800), (0.5, 0.5, 0.6)))


def test_stations_exceeding_max_extent_are_rejected_from_headers(tmp_path):
    for station_index in range(3):
        grid = make_slab_grid((0, 0, 700 * station_index), (5, 20, 20), (4, 40, 4))
        for path in write_series(make_noise_volume(grid.shape_zyx, grid.ijk_to_lps), tmp_path, station_index):
            pydicom.dcmread(path, stop_before_pixels=True).save_as(path)
    with pytest.raises(InputError, match="8 to 2000 mm"):
        read_scan(tmp_path)


def test_read_scan_raises_input_error_above_max_files(tmp_path, monkeypatch):
    monkeypatch.setattr("SpineSynthLib.imaging.scans.MAX_FILES", 9)
    write_dicom(make_noise_volume(), tmp_path)
    with pytest.raises(InputError, match="more than 9 files"):
        read_scan(tmp_path)
