"""Tests of the selection of images from a study."""

import numpy as np
import pydicom
import pytest

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.mr_contrast import classify_contrast
from SpineSynthLib.imaging.scans import open_scan, read_scan
from SpineSynthLib.imaging.volume import Volume
from Testing.helpers import make_slab_grid, write_series


def make_constant_volume(value, plane="sagittal", rows=20):
    """Return a volume filled with `value`, which identifies it after selection."""
    grid = make_slab_grid((0, 0, 0), (5, rows, 20), (4, 4, 4), plane)
    return Volume(np.full(grid.shape_zyx, value, np.uint16), grid.ijk_to_lps)


def read_selected_value(directory, series=None):
    return read_scan(directory, series).array.max()


@pytest.fixture
def study(tmp_path):
    write_series(make_constant_volume(1), tmp_path, 1, "localizer", EchoTime=90)
    write_series(make_constant_volume(2), tmp_path, 2, "t1_tse_sag", EchoTime=10, RepetitionTime=500)
    write_series(make_constant_volume(3), tmp_path, 3, "Doe Jane, post-op", EchoTime=100, RepetitionTime=3500)
    write_series(make_constant_volume(4, "axial"), tmp_path, 4, "t2_tse_tra", EchoTime=100)
    write_series(make_constant_volume(5), tmp_path, 5, "t2_tirm_sag", EchoTime=70, InversionTime=160)
    write_series(
        make_constant_volume(6), tmp_path, 6, "t2_tse_sag", EchoTime=100, ImageType=["DERIVED", "SECONDARY", "MPR"]
    )
    return tmp_path


def test_default_selection_is_sagittal_t2_and_description_has_no_free_text(study):
    scan = open_scan(study)
    assert scan.volume.array.max() == 3
    assert scan.selection_description == "series 3 (sagittal T2, TE 100 ms, 5 slices, height -40 to 40 mm)"
    assert "2 (sagittal T1" in scan.warnings[0].text
    assert "Doe" not in scan.warnings[0].text


@pytest.mark.parametrize(("series", "value"), [("1", 1), ("4", 4), ("t1", 2), ("T2", 3), ("axial", 4), (" 5 ", 5)])
def test_series_option_selects_by_number_contrast_or_plane(study, series, value):
    assert read_selected_value(study, series) == value


@pytest.mark.parametrize(
    ("series", "message_pattern"), [("9", "does not exist.*3 .sagittal T2"), ("", "does not exist"), ("2,3", "not st")]
)
def test_invalid_series_option_raises_input_error(study, series, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        read_selected_value(study, series)


def test_tied_series_are_listed_before_pixels_are_read(study, monkeypatch):
    write_series(make_constant_volume(7), study, 7, "t2_tse_sag")
    assert read_selected_value(study, "7") == 7
    monkeypatch.delattr("SimpleITK.ReadImage")
    with pytest.raises(InputError, match=r"choose with --series: .*3 \(sagittal T2.*7 \(sagittal T2"):
        read_selected_value(study)


def test_much_longer_series_requires_series_option(study):
    write_series(make_constant_volume(7, "coronal", rows=100), study, 7, "t1_cor")
    with pytest.raises(InputError, match=r"7 \(coronal T1"):
        read_selected_value(study)


def test_preferred_series_with_missing_slice_raises_input_error(tmp_path):
    write_series(make_constant_volume(1), tmp_path, 1, "T1")
    write_series(make_constant_volume(2), tmp_path, 2, "T2")[2].unlink()
    with pytest.raises(InputError, match=r"series 2 .* one is missing"):
        read_selected_value(tmp_path)


@pytest.mark.parametrize("other", [{"StudyInstanceUID": "1.9"}, {"PatientID": "other"}])
def test_multiple_studies_or_patients_raise_input_error(tmp_path, other):
    write_series(make_constant_volume(1), tmp_path, 1, "T1")
    write_series(make_constant_volume(2), tmp_path, 2, "T2", **other)
    with pytest.raises(InputError, match="several studies"):
        read_selected_value(tmp_path)


@pytest.mark.parametrize("single_series", [False, True])
@pytest.mark.parametrize("types", [("IN_PHASE", "OUT_PHASE", "WATER", "FAT"), ("IP", "OP", "W", "F")])
def test_dixon_series_selects_water_image(tmp_path, types, single_series):
    for value, image_type in enumerate(types, start=1):
        tags = {"SeriesInstanceUID": "1.2.7"} if single_series else {}
        number = 8 if single_series else value
        write_series(
            make_constant_volume(value),
            tmp_path,
            number,
            "t2_dixon",
            ImageType=["DERIVED", "PRIMARY", image_type],
            **tags,
        )
    assert read_selected_value(tmp_path) == 3
    assert read_selected_value(tmp_path, "in-phase") == 1


def test_fat_image_requires_series_option(tmp_path):
    write_series(make_constant_volume(1), tmp_path, 4, "FAT: Sag T2 IDEAL")
    with pytest.raises(InputError, match=r"No series is suitable.*4 \(sagittal fat"):
        read_selected_value(tmp_path)
    assert read_selected_value(tmp_path, "4") == 1


def write_echoes(directory, name, times_ms):
    for value, echo_ms in enumerate(times_ms, start=1):
        write_series(make_constant_volume(value), directory, 5, name, SeriesInstanceUID="1.2.7", EchoTime=echo_ms)


def test_dual_echo_series_selects_t2_echo(tmp_path):
    write_echoes(tmp_path, "pd+t2_tse", (14, 95))
    assert read_selected_value(tmp_path) == 2


def test_echoes_with_equal_contrast_require_series_option(tmp_path):
    write_echoes(tmp_path, "gre", (2.4, 4.8, 7.2))
    with pytest.raises(InputError, match=r"5\.1 .*TE 2\.4 ms.*5\.2 .*TE 4\.8 ms.*5\.3 .*TE 7\.2 ms"):
        read_selected_value(tmp_path)
    assert read_selected_value(tmp_path, "5.2") == 2


@pytest.mark.parametrize("keyword", ["TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber"])
def test_repeats_in_one_series_are_split_by_tag(tmp_path, keyword):
    for value in (1, 2):
        for index, path in enumerate(write_series(make_constant_volume(value), tmp_path, 5, SeriesInstanceUID="1.2.7")):
            slice_ = pydicom.dcmread(path)
            slice_.InstanceNumber = 2 * index + value
            setattr(slice_, keyword, 5 * value + index if keyword == "InstanceNumber" else value)
            slice_.save_as(path)
    assert [np.unique(read_scan(tmp_path, series).array).tolist() for series in ("5.1", "5.2")] == [[1], [2]]


def test_dixon_files_select_water_image_unless_directory_has_two_sets(tmp_path):
    for value, token in enumerate(("in", "opp", "W", "F"), start=1):
        write_volume(make_constant_volume(value), tmp_path / f"Doe_vibe_{token}.nii.gz")
    assert (read_selected_value(tmp_path), open_scan(tmp_path).selection_description) == (3, "the water image")
    write_volume(make_constant_volume(5), tmp_path / "Roe_vibe_W.nii.gz")
    with pytest.raises(InputError, match="several images"):
        read_selected_value(tmp_path)


@pytest.mark.parametrize(
    ("name", "contrast"),
    [
        ("T2W_TSE", "T2"),
        ("sT2W_TSE", "T2"),
        ("Sag T2 w", "T2"),
        ("Sag T1 FSE w contrast", "T1"),
        ("Sag T2 FAT SAT", "fat-suppressed"),
        ("T2 fat-suppressed", "fat-suppressed"),
        ("WATER: Sag T2 IDEAL", "water"),
        ("InPhase: Sag T2 IDEAL", "in-phase"),
        ("t2_tse_dixon_sag_W", "water"),
        ("t2_tse_dixon_sag_F", "fat"),
        ("t2_tse_dixon_sag_opp", "opposed-phase"),
        ("AASpine_Scout", "localiser"),
        ("3-Plane Loc", "localiser"),
        ("t2_haste_myelo", "projection"),
        ("Wirbelsäule", "MR"),
    ],
)
def test_classify_contrast_recognises_vendor_series_names(name, contrast):
    assert classify_contrast(name) == contrast
