"""Tests of the containers and header variants that `read_scan` reads or refuses."""

import gzip
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from SpineSynthLib.batch.discovery import find_sources
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import orthogonalise_grid, write_volume
from SpineSynthLib.imaging.nifti_writer import write_nifti
from SpineSynthLib.imaging.scans import open_files, read_scan
from SpineSynthLib.imaging.volume import RAS_TO_LPS
from Testing.helpers import make_matrix, make_noise_volume, make_slab_grid, write_dicom, write_series
from Testing.imaging.test_image_io import assert_volumes_equal, patch_nifti_header

COMMAND_SCRIPT = """
import os, signal, sys
import SimpleITK as sitk
from pathlib import Path
from SpineSynthLib import cli
from SpineSynthLib.imaging import image_io
image_io._read_voxels = lambda *_: {fault}
cli.app = lambda **_: image_io.read_volume(Path(sys.argv[1])) and 0
{setup}
cli.main()
"""


@pytest.fixture
def temporary_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(directory := tmp_path_factory.mktemp("temporary")))
    return directory


@pytest.mark.parametrize(
    ("suffix", "pattern", "replacement"),
    [
        (".nrrd", rb"space[ :].*\n", b""),
        (".nrrd", rb"space: .*", b"space dimension: 3"),
        (".nhdr", rb"space: .*", b"space: 3D-right-handed"),
        (".mha", rb"(TransformMatrix|AnatomicalOrientation).*\n", b""),
    ],
)
def test_header_without_orientation_raises_input_error(tmp_path, suffix, pattern, replacement):
    write_volume(make_noise_volume(), path := tmp_path / f"scan{suffix}")
    path.write_bytes(re.sub(pattern, replacement, path.read_bytes()))
    with pytest.raises(InputError, match="no orientation"):
        read_scan(path)


@pytest.mark.parametrize("sform_code", [1, 2])
@pytest.mark.parametrize("handedness", [1, -1])
def test_mirrored_qform_and_sform_raise_input_error(tmp_path, sform_code, handedness):
    volume = make_noise_volume(ijk_to_lps=make_matrix() @ np.diag([1, 1, handedness, 1]))
    write_volume(volume, path := tmp_path / "scan.nii")
    assert_volumes_equal(read_scan(patch_nifti_header(path, 1, sform_code, volume.ijk_to_lps)), volume)
    with pytest.raises(InputError, match="mirror each other"):
        read_scan(patch_nifti_header(path, 1, sform_code, np.diag([-1, 1, 1, 1]) @ volume.ijk_to_lps))


@pytest.mark.parametrize("sform_code", [1, 2, 4])
def test_file_on_scan_grid_has_its_sform_and_itk_geometry(tmp_path, sform_code):
    write_volume(volume := make_noise_volume(), scan_path := tmp_path / "scan.nii")
    patch_nifti_header(scan_path, 1, sform_code, make_matrix(angles_deg=(13, 0, 0)) @ volume.ijk_to_lps)
    grid = orthogonalise_grid(read_scan(scan_path).grid)
    write_nifti([volume.array], grid, np.int16, result_path := tmp_path / "result.nii.gz")
    headers = scan_path.read_bytes(), gzip.decompress(result_path.read_bytes())
    np.testing.assert_allclose(*(struct.unpack_from("<12f", header, 280) for header in headers), atol=1e-3)
    scan, result = sitk.ReadImage(scan_path), sitk.ReadImage(result_path)
    assert result.GetDirection() + result.GetOrigin() == pytest.approx(scan.GetDirection() + scan.GetOrigin(), abs=1e-3)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_nifti2_is_read_with_or_without_compression(tmp_path, byte_order, encode):
    volume, header = make_noise_volume(), bytearray(544)
    shape_xyz, spacing_xyz = volume.array.shape[::-1], volume.grid.spacing_zyx_mm[::-1]
    struct.pack_into(f"{byte_order}i8s2h8q", header, 0, 540, b"n+2\0\r\n\x1a\n", 16, 32, 3, *shape_xyz, 1, 1, 1, 1)
    struct.pack_into(f"{byte_order}8dq2d", header, 104, 1, *spacing_xyz, 1, 1, 1, 1, 544, 2, 5)
    struct.pack_into(f"{byte_order}2i18d", header, 344, 0, 2, *[0] * 6, *(RAS_TO_LPS @ volume.ijk_to_lps)[:3].ravel())
    (path := tmp_path / "scan.nii.gz").write_bytes(encode(header + volume.array.astype(f"{byte_order}f4").tobytes()))
    assert_volumes_equal(read_scan(path), volume.with_array(2.0 * volume.array + 5))


@pytest.mark.parametrize(("name", "format_name"), [("a.hdr", "Analyze"), ("a.IMG", "Analyze"), ("a.mgz", "MGZ")])
def test_unsupported_format_is_named(tmp_path, name, format_name):
    (tmp_path / name).write_bytes(bytes(400))
    with pytest.raises(InputError, match=format_name):
        read_scan(tmp_path / name)


def test_dicom_without_modality_is_identified_by_file_meta(tmp_path):
    for path in write_dicom(make_noise_volume(), tmp_path):
        dataset = pydicom.dcmread(path)
        del dataset.Modality, dataset.SOPClassUID, dataset.SeriesNumber
        dataset.save_as(path)
    assert_volumes_equal(read_scan(tmp_path), make_noise_volume())
    write_dicom(make_noise_volume(), tmp_path, Modality="", SOPClassUID=pydicom.uid.CTImageStorage)
    with pytest.raises(InputError, match="only CT"):
        read_scan(tmp_path)


def test_dicomdir_and_single_slice_stand_for_study_and_series(tmp_path):
    paths = write_dicom(make_noise_volume(), tmp_path / "series")
    (tmp_path / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    assert_volumes_equal(read_scan(tmp_path / "DICOMDIR"), make_noise_volume())
    for path in write_dicom(make_noise_volume((8, 12, 14)), tmp_path / "other"):
        path.rename(tmp_path / "series" / f"other_{path.name}")
    assert_volumes_equal(read_scan(paths[3]), make_noise_volume())


def test_zip_is_read_within_limits_and_leaves_no_files(tmp_path, temporary_directory, monkeypatch):
    write_dicom(make_noise_volume(), tmp_path / "study" / "series")
    path = Path(shutil.make_archive(tmp_path / "batch" / "study", "zip", tmp_path / "study"))
    assert_volumes_equal(read_scan(path), make_noise_volume())
    (source,) = find_sources(tmp_path / "batch", tmp_path / "output")
    assert_volumes_equal(open_files(source.paths).volume, make_noise_volume())
    with pytest.raises(InputError, match="does not exist"):
        read_scan(path, "9")
    monkeypatch.setattr("SpineSynthLib.imaging.dicom.archives.MAX_EXTRACTED_BYTES", 1000)
    with pytest.raises(InputError, match="GB uncompressed"):
        read_scan(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut off"):
        read_scan(path)
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("slice_count", [3, 5])
@pytest.mark.parametrize("tilt_deg", [0, 12])
def test_disc_slabs_are_refused_and_do_not_hide_sagittal_series(tmp_path, slice_count, tilt_deg):
    for index in range(4):
        grid = make_slab_grid((0, 0, 40 * index), (slice_count, 12, 12), (4, 4, 4), "axial", (tilt_deg * index, 0, 0))
        write_series(make_noise_volume(grid.shape_zyx, grid.ijk_to_lps), tmp_path, 5, SeriesInstanceUID="1.2.7")
    with pytest.raises(InputError, match=r"single discs.*sagittal"):
        read_scan(tmp_path)
    grid = make_slab_grid((0, 0, 0), (5, 20, 20), (4, 4, 4))
    write_series(make_noise_volume(grid.shape_zyx, grid.ijk_to_lps), tmp_path, 2)
    assert read_scan(tmp_path).array.shape == (5, 20, 20)
    with pytest.raises(InputError, match="single discs"):
        read_scan(tmp_path, "5")


def run_command_with_fault(tmp_path, temporary_directory, fault, setup=""):
    """Run `cli.main` on a NIfTI file, and evaluate the expression `fault` while its temporary copy exists."""
    write_volume(make_noise_volume(), path := tmp_path / "scan.nii.gz")
    return subprocess.run(
        [sys.executable, "-c", COMMAND_SCRIPT.format(fault=fault, setup=setup), path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
@pytest.mark.parametrize(("handler", "exit_status"), [("SIG_DFL", -2), ("SIG_IGN", 0)])
def test_sighup_during_read_leaves_no_temporary_files(tmp_path, temporary_directory, handler, exit_status):
    fault = "signal.raise_signal(signal.SIGHUP) or image_io.LoadedScan(1)"
    setup = f"signal.signal(signal.SIGHUP, signal.{handler})"
    assert run_command_with_fault(tmp_path, temporary_directory, fault, setup).returncode == exit_status
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("fault", ["sitk.Image([2**19] * 3, sitk.sitkUInt8)", "__import__('torch').empty(2**57)"])
def test_failed_allocation_prints_one_line_and_exits_2(tmp_path, temporary_directory, fault):
    process = run_command_with_fault(tmp_path, temporary_directory, fault)
    assert process.returncode == 2
    assert process.stderr == "spinesynth: There is not enough memory; crop the scan to the spine.\n"
