import gzip
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import get_file_stem, orthogonalise_grid, write_volume
from SpineSynthLib.imaging.normalisation import Normalisation, normalise_scan
from SpineSynthLib.imaging.scans import read_scan
from SpineSynthLib.imaging.sitk_adapter import to_sitk_image
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.library_messages import suppress_library_messages
from Testing.helpers import make_matrix, make_noise_volume, matrix_strategy, write_dicom

SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".mha"]


def assert_volumes_equal(actual, expected, tolerance=1e-3):
    np.testing.assert_array_equal(actual.array, expected.array)
    np.testing.assert_allclose(actual.ijk_to_lps, expected.ijk_to_lps, atol=tolerance)


@given(matrix_strategy(shear=0), st.sampled_from(SUFFIXES))
def test_file_round_trip_preserves_values_and_geometry(tmp_path_factory, ijk_to_lps, suffix):
    volume, path = make_noise_volume((20, 21, 22), ijk_to_lps), tmp_path_factory.mktemp("scan") / f"scan{suffix}"
    write_volume(volume, path)
    assert_volumes_equal(read_scan(path), volume)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("case", [str.upper, str.title])
def test_read_scan_accepts_any_suffix_case_and_unicode_name(tmp_path, suffix, case):
    write_volume(make_noise_volume(), path := tmp_path / f"scan{suffix}")
    assert_volumes_equal(read_scan(path.rename(tmp_path / f"Rücken 脊椎 ٣ v1.2{case(suffix)}")), make_noise_volume())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_read_scan_accepts_latin_1_paths(tmp_path):
    name, directory = os.fsdecode(b"M\xfcller"), tmp_path / "plain"
    write_dicom(make_noise_volume(), directory / "dicom")
    for suffix in (".nhdr", ".mha"):
        write_volume(make_noise_volume(), directory / f"scan{suffix}")
    directory = directory.rename(tmp_path / name)
    for path in (
        directory / "dicom",
        directory / "scan.nhdr",
        (directory / "scan.mha").rename(directory / f"{name}.mha"),
    ):
        assert_volumes_equal(read_scan(path), make_noise_volume())


def test_compressed_nifti_ignores_uncompressed_file_with_same_stem(tmp_path):
    write_volume(make_noise_volume(), tmp_path / "scan.nii.gz")
    write_volume(make_noise_volume().with_array(make_noise_volume().array + 1), tmp_path / "scan.nii")
    assert_volumes_equal(read_scan(tmp_path / "scan.nii.gz"), make_noise_volume())


def test_multi_slab_nifti_equals_itk_output(tmp_path, monkeypatch):
    monkeypatch.setattr("SpineSynthLib.imaging.volume.SLAB_VOXELS", 3 * 12 * 14)
    write_volume(make_noise_volume(), tmp_path / "ours.nii.gz")
    sitk.WriteImage(to_sitk_image(make_noise_volume()), tmp_path / "itk.nii")
    assert gzip.decompress((tmp_path / "ours.nii.gz").read_bytes()) == (tmp_path / "itk.nii").read_bytes()


def test_nifti_with_wrong_gzip_checksum_raises_input_error(tmp_path):
    write_volume(make_noise_volume(), path := tmp_path / "scan.nii.gz")
    content = path.read_bytes()
    path.write_bytes(content[:-8] + bytes(4) + content[-4:])
    with pytest.raises(InputError, match="damaged"):
        read_scan(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [(np.uint8, 1, 0), (np.int16, 100, -9000), (np.uint32, 1000, 7), (np.float32, 0.001, 0), (np.float64, 1000, -3)],
)
def test_normalised_scan_is_invariant_to_stored_dtype_gain_and_offset(tmp_path, suffix, dtype, gain, offset):
    write_volume(
        make_noise_volume().with_array((make_noise_volume().array * float(gain) + offset).astype(dtype)),
        path := tmp_path / f"a{suffix}",
    )
    actual, expected = (normalise_scan(scan, Normalisation()) for scan in (read_scan(path), make_noise_volume()))
    np.testing.assert_allclose(actual.array, expected.array, atol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_read_scan_preserves_nan_in_selected_volume(tmp_path, suffix, dtype):
    volume_with_nan = make_noise_volume().with_array(make_noise_volume().array.astype(dtype) - 100)
    volume_with_nan.array[:3, :4, -5:] = np.nan
    frames = [
        to_sitk_image(volume_with_nan.with_array(volume_with_nan.array[::-1].copy())),
        to_sitk_image(volume_with_nan),
    ]
    sitk.WriteImage(sitk.JoinSeries(frames), path := tmp_path / f"scan{suffix}")
    assert_volumes_equal(read_scan(path, "2"), volume_with_nan)


def test_nrrd_round_trip_preserves_shear(tmp_path):
    sheared = make_noise_volume(ijk_to_lps=make_matrix((1, 1, 3), shear=0.3))
    write_volume(sheared, tmp_path / "scan.nrrd")
    assert_volumes_equal(read_scan(tmp_path / "scan.nrrd"), sheared)
    assert orthogonalise_grid(sheared.grid) is None


def patch_nifti_header(path, qform_code, sform_code, ijk_to_lps):
    header = bytearray(path.read_bytes())
    struct.pack_into("<2h", header, 252, qform_code, sform_code)
    struct.pack_into("<12f", header, 280, *(ijk_to_lps[:3] * [[-1], [-1], [1]]).ravel())
    path.write_bytes(header)
    return path


def test_rounded_direction_cosines_are_read_and_written(tmp_path):
    rounded = make_noise_volume(ijk_to_lps=make_matrix(angles_deg=(21, -13, 77)).round(3))
    write_volume(rounded, tmp_path / "scan.nrrd")
    write_volume(Volume(rounded.array, orthogonalise_grid(rounded.grid).ijk_to_lps), path := tmp_path / "scan.nii")
    assert_volumes_equal(read_scan(tmp_path / "scan.nrrd"), rounded)
    assert_volumes_equal(read_scan(path), rounded)
    assert_volumes_equal(read_scan(patch_nifti_header(path, 0, 1, rounded.ijk_to_lps)), rounded)


@pytest.mark.parametrize("qform_code", [0, 1])
def test_read_scan_preserves_nifti_sform_shear(tmp_path, qform_code):
    sheared = make_noise_volume(ijk_to_lps=make_matrix((1, 1, 3), origin=(4, 5, 6), shear=0.3))
    write_volume(make_noise_volume(), path := tmp_path / "scan.nii")
    assert_volumes_equal(read_scan(patch_nifti_header(path, qform_code, 1, sheared.ijk_to_lps)), sheared)


def test_nifti_without_orientation_raises_input_error(tmp_path):
    write_volume(make_noise_volume(), path := tmp_path / "scan.nii")
    with pytest.raises(InputError, match="no orientation"):
        read_scan(patch_nifti_header(path, 0, 0, np.eye(4)))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("join", [sitk.JoinSeries, sitk.Compose])
def test_4d_file_requires_series_only_if_volumes_differ(tmp_path, suffix, join):
    image, path = sitk.Cast(to_sitk_image(make_noise_volume()), sitk.sitkUInt8), tmp_path / f"scan{suffix}"
    sitk.WriteImage(join([image] * (1 if join is sitk.JoinSeries else 3)), path)
    assert_volumes_equal(read_scan(path), make_noise_volume())
    sitk.WriteImage(join([image, image + 1]), path)
    for series in (None, "0", "3", "water"):
        with pytest.raises(InputError, match=r"contains 2 .* --series 1 to 2"):
            read_scan(path, series)
    assert_volumes_equal(read_scan(path, "2"), make_noise_volume().with_array(make_noise_volume().array + 1))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.98])
def test_truncated_file_raises_input_error_without_output(tmp_path, capfd, suffix, compressed, fraction):
    suppress_library_messages()
    sitk.WriteImage(to_sitk_image(make_noise_volume((20, 21, 22))), path := tmp_path / f"scan{suffix}", compressed)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut off|not a readable"):
        read_scan(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("sizes", "spacings", "message_pattern"),
    [
        ("50000 50000 50000", "1 1 1", "500 million"),
        ("100 100 100", "10000 1 1", "covers"),
        ("100 100 100", "0.001 0.001 0.001", "covers"),
        ("100 100 1", "1 1 1", "slices"),
    ],
)
def test_out_of_range_header_raises_input_error_before_voxels_are_read(tmp_path, sizes, spacings, message_pattern):
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nspacings: {spacings}\nendian: little\nencoding: raw\n\n"
    )
    (path := tmp_path / "scan.nrrd").write_text(header)
    with pytest.raises(InputError, match=message_pattern):
        read_scan(path)


@given(st.binary(max_size=600), st.sampled_from([*SUFFIXES, ".dcm", ".txt"]))
def test_random_bytes_raise_input_error(tmp_path_factory, content, suffix):
    (path := tmp_path_factory.mktemp("random") / f"scan{suffix}").write_bytes(content)
    with pytest.raises(InputError):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".nii", ".NII.GZ", ".nrrd", ".seg.nrrd", ".mrk.json", ".csv"])
def test_get_file_stem_removes_simple_and_compound_suffixes(suffix):
    assert get_file_stem(Path("site", f"scan.v2{suffix}")) == "scan.v2"
