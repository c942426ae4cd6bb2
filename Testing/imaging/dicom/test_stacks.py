import shutil

import numpy as np
import pydicom
import pytest
from hypothesis import given

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import orthogonalise_grid
from SpineSynthLib.imaging.scans import read_scan
from SpineSynthLib.library_messages import suppress_library_messages
from Testing.helpers import compute_centroid, make_dicom_sequence, make_noise_volume, matrix_strategy, write_dicom


@given(matrix_strategy())
def test_shuffled_series_preserves_voxel_positions_and_shear(tmp_path_factory, ijk_to_lps):
    volume, directory = make_noise_volume((18, 20, 22), ijk_to_lps), tmp_path_factory.mktemp("dicom")
    write_dicom(volume, directory)
    actual = read_scan(directory)
    right_handed = np.linalg.det(ijk_to_lps) > 0
    np.testing.assert_array_equal(actual.array, volume.array if right_handed else volume.array[::-1])
    assert compute_centroid(actual) == pytest.approx(compute_centroid(volume), abs=1e-3)
    assert actual.grid.voxel_mm3 == pytest.approx(volume.grid.voxel_mm3, rel=1e-4)


def test_rounded_direction_cosines_preserve_position_and_orthogonality(tmp_path):
    exact = pydicom.dcmread(write_dicom(make_noise_volume(), tmp_path)[0]).ImageOrientationPatient
    write_dicom(make_noise_volume(), tmp_path, ImageOrientationPatient=np.round(exact, 3).tolist())
    actual = read_scan(tmp_path)
    assert compute_centroid(actual) == pytest.approx(compute_centroid(make_noise_volume()), abs=0.01)
    assert orthogonalise_grid(actual.grid) is not None


def test_read_scan_ignores_localiser_duplicates_and_other_files(tmp_path):
    slices = write_dicom(make_noise_volume(), tmp_path / "study" / "series 2")
    write_dicom(make_noise_volume((3, 12, 14)), tmp_path / "study" / "localiser")
    shutil.copy(slices[0], tmp_path / "copy.dcm")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "empty").touch()
    np.testing.assert_array_equal(read_scan(tmp_path).array, make_noise_volume().array)


def test_multi_frame_file_is_sorted_by_frame_position(tmp_path):
    order = np.random.default_rng(0).permutation(10)
    slices = [pydicom.dcmread(path) for path in np.array(write_dicom(make_noise_volume(), tmp_path))[order]]
    file = slices[0]
    file.PerFrameFunctionalGroupsSequence = [
        make_dicom_sequence(
            PlanePositionSequence=make_dicom_sequence(ImagePositionPatient=dataset.ImagePositionPatient)
        )[0]
        for dataset in slices
    ]
    file.SharedFunctionalGroupsSequence = make_dicom_sequence(
        PlaneOrientationSequence=make_dicom_sequence(ImageOrientationPatient=file.ImageOrientationPatient),
        PixelMeasuresSequence=make_dicom_sequence(PixelSpacing=file.PixelSpacing),
    )
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing
    file.set_pixel_data(make_noise_volume().array[order].astype(np.uint16), "MONOCHROME2", 16)
    file.SOPClassUID = file.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedMRImageStorage
    file.save_as(tmp_path / "enhanced.dcm")
    actual = read_scan(tmp_path / "enhanced.dcm")
    np.testing.assert_array_equal(actual.array, make_noise_volume().array)
    np.testing.assert_allclose(actual.ijk_to_lps, make_noise_volume().ijk_to_lps, atol=1e-4)


def test_slice_truncated_at_any_length_raises_input_error_without_output(tmp_path, capfd):
    suppress_library_messages()
    path = write_dicom(make_noise_volume(), tmp_path)[4]
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            read_scan(tmp_path)
    assert capfd.readouterr() == ("", "")


def test_read_scan_applies_rescale_slope_and_intercept(tmp_path):
    write_dicom(make_noise_volume(), tmp_path, RescaleSlope=2.5, RescaleIntercept=1)
    np.testing.assert_allclose(read_scan(tmp_path).array, 2.5 * make_noise_volume().array + 1)


def test_missing_slice_raises_input_error(tmp_path):
    write_dicom(make_noise_volume(), tmp_path)[4].unlink()
    with pytest.raises(InputError, match="one is missing"):
        read_scan(tmp_path)


def test_missing_slice_is_not_treated_as_station_gap(tmp_path):
    for index, path in enumerate(paths := write_dicom(make_noise_volume((40, 12, 14)), tmp_path)):
        slice_ = pydicom.dcmread(path)
        slice_.InstanceNumber = index
        slice_.save_as(path)
    paths[20].unlink()
    with pytest.raises(InputError, match="one is missing"):
        read_scan(tmp_path)


def test_two_equal_series_are_listed_in_input_error(tmp_path):
    write_dicom(make_noise_volume(), tmp_path / "a", SeriesNumber=3)
    write_dicom(make_noise_volume((8, 12, 14)), tmp_path / "b", SeriesNumber=4)
    with pytest.raises(InputError, match=r"3 \(axial MR, 10 slices.*; 4 \(axial MR, 8 slices"):
        read_scan(tmp_path)


def test_duplicate_positions_without_distinguishing_tag_raise_input_error(tmp_path):
    for echo in "12":
        write_dicom(make_noise_volume(), tmp_path / echo, SeriesInstanceUID="1.2.3")
    with pytest.raises(InputError, match="several images at one position"):
        read_scan(tmp_path)


def test_empty_directory_ct_series_and_single_slice_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="no DICOM images"):
        read_scan(tmp_path)
    write_dicom(make_noise_volume(), tmp_path, Modality="CT")
    with pytest.raises(InputError, match="only CT"):
        read_scan(tmp_path)
    with pytest.raises(InputError, match="specify a series directory"):
        read_scan(write_dicom(make_noise_volume(), tmp_path / "series")[0].rename(tmp_path / "slice"))
