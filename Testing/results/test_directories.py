"""Reopening, measuring again and saving back a result directory."""

import shutil

import numpy as np
import pydicom
import pytest

from SpineSynthLib import runs
from SpineSynthLib.batch import run_batch
from SpineSynthLib.batch.cases import read_case_headers, refresh_summary
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.label_measuring import measure_label_map, save_measured_spine
from SpineSynthLib.reporting.exports import write_seg_nrrd
from SpineSynthLib.reporting.output_directory import ResultState, get_result_state, read_report
from SpineSynthLib.reporting.report_schema import merge_report
from SpineSynthLib.reporting.review_status import is_reviewed, set_reviewed
from SpineSynthLib.results import LabelResult, apply_corrections, load_result, save_result
from SpineSynthLib.settings import Settings
from Testing.compatibility.test_stored_data import extract_archive
from Testing.helpers import make_ball_mask, write_series
from Testing.results.helpers import (
    erase_ball,
    erase_ball_in_file,
    get_ball_mean,
    get_largest_entry,
    get_measurements,
    read_files,
)


def get_values(report, key):
    return [entry[key] for entry in report["vertebrae"]]


def test_loaded_result_equals_the_run(result, directory):
    loaded = load_result(directory)
    assert get_measurements(loaded.report) == get_measurements(result.report)
    assert "edited" not in loaded.report
    np.testing.assert_array_equal(loaded.spine.labels.array, result.spine.labels.array)
    np.testing.assert_allclose(loaded.ct.array, result.ct.array, atol=0.5)
    np.testing.assert_allclose(loaded.mr.array, result.mr.array.clip(0, 1.25), atol=0.003)
    np.testing.assert_allclose(loaded.bone.array, result.bone.array, atol=0.003)
    # The review map's temperature magnifies the rounding of the stored probability and uncertainty.
    np.testing.assert_allclose(loaded.review.array, result.review.array, atol=0.02)
    assert np.mean(np.abs(loaded.review.array - result.review.array) > 0.012) < 1e-4


def test_measure_of_unedited_labels_repeats_the_report_elsewhere(spinesynth, result, directory, tmp_path):
    before = read_files(directory)
    assert spinesynth("measure", directory / "vertebrae.nii.gz", "-o", tmp_path / "other")[0] == 0
    assert get_measurements(read_report(tmp_path / "other")) == get_measurements(result.report)
    assert not any(get_values(result.report, "level_certain"))
    assert read_files(directory) == before


def test_measure_in_place_updates_the_ct_and_keeps_the_edited_file(spinesynth, result, directory):
    path = directory / "vertebrae.nii.gz"
    original, centre_lps = path.read_bytes(), erase_ball_in_file(path, result.report)
    edited = path.read_bytes()

    assert spinesynth("measure", path, "-o", directory)[0] == 0

    assert (path.read_bytes(), get_result_state(directory)) == (edited, ResultState.AS_WRITTEN)
    assert not list(directory.glob("kept-*"))
    assert get_ball_mean(read_volume(directory / "synthetic_ct.nii.gz"), centre_lps) < 100
    assert get_ball_mean(read_volume(directory / "review.nii.gz"), centre_lps) == 0
    assert read_report(directory)["edited"]
    fine_labels = read_volume(directory / "state" / "vertebrae.nii.gz")
    is_distant = ~make_ball_mask(fine_labels.grid, centre_lps, 12)
    np.testing.assert_array_equal(fine_labels.array[is_distant], result.spine.labels.array[is_distant])

    path.write_bytes(original)
    restored = load_result(directory)
    assert get_measurements(restored.report) == get_measurements(result.report)
    assert "edited" not in restored.report


def test_renumber_in_place_leaves_one_result_and_archives_the_edited_file(spinesynth, result, directory):
    path, name = directory / "vertebrae.nii.gz", get_largest_entry(result.report)["name"]
    erase_ball_in_file(path, result.report)
    edited_bytes, edited = path.read_bytes(), read_volume(path).array

    assert spinesynth("measure", path, "-o", directory, "--renumber", f"{name}=T5")[0] == 0

    report = read_report(directory)
    assert (get_largest_entry(report)["name"], set(get_values(report, "level_certain"))) == ("T5", {True})
    np.testing.assert_array_equal(read_volume(path).array > 0, edited > 0)
    assert np.unique(read_volume(path).array)[1:].tolist() == get_values(report, "label")
    assert {path.stem for path in directory.glob("models/*")} == set(get_values(report, "name"))
    assert list(read_files(directory / "kept-1").values()) == [edited_bytes]
    assert "synthetic_ct.nii.gz" in report["files"]


@pytest.mark.parametrize("name", ["vertebrae.nii.gz", "vertebrae.seg.nrrd"])
def test_edit_on_the_working_grid_is_taken_voxel_for_voxel(result, tmp_path, name):
    save_result(result, tmp_path, seg_nrrd=True)
    labels, _ = erase_ball(result.spine.labels, result.report)
    (write_seg_nrrd if "seg" in name else write_volume)(labels, tmp_path / name)
    np.testing.assert_array_equal(load_result(tmp_path).spine.labels.array, labels.array)


def test_save_replaces_only_the_version_that_was_loaded(directory):
    loaded = load_result(directory)
    set_reviewed(directory)
    corrected = apply_corrections(loaded, erase_ball(loaded.spine.labels, loaded.report)[0])
    save_result(corrected, directory)
    assert (list(directory.glob("kept-*")), is_reviewed(directory)) == ([], True)

    save_result(loaded, directory)  # It was loaded before the correction was saved.
    assert read_report(directory / "kept-1")["edited"]
    assert not is_reviewed(directory)


def test_batch_measures_edited_labels_again_and_exports_into_the_source_study(thick_scan, tmp_path):
    write_series(thick_scan, tmp_path / "in" / "case", 4)
    output_directory, settings = tmp_path / "out", Settings(samples=2, device="cpu")
    (first_row,) = run_batch(tmp_path / "in", output_directory, settings)
    directory = output_directory / first_row.results
    assert not any(b"Doe" in content and b"ID4711" in content for content in read_files(directory).values())
    save_result(load_result(directory), directory, dicom=True, headers=read_case_headers(directory))
    labels = read_volume(directory / "vertebrae.nii.gz")
    write_volume(labels.with_array(labels.array * (labels.array < labels.array.max())), directory / "vertebrae.nii.gz")

    (row,) = run_batch(tmp_path / "in", output_directory, settings)

    assert (row.status, row.findings.vertebrae) == ("edited", first_row.findings.vertebrae - 1)
    segmentation = pydicom.dcmread(directory / "dicom" / "vertebrae.dcm")
    assert (segmentation.PatientID, segmentation.StudyInstanceUID) == ("ID4711", "1.2.3.4")
    assert [segment.SegmentAlgorithmType for segment in segmentation.SegmentSequence] == [
        "SEMIAUTOMATIC"
    ] * row.findings.vertebrae
    summary = (output_directory / "summary.csv").read_text()
    set_reviewed(directory)
    refresh_summary(output_directory)
    assert (output_directory / "summary.csv").read_text().count("True") == summary.count("True") + 1
    write_series(thick_scan, tmp_path / "other", 4, PatientID="other")
    shutil.copytree(tmp_path / "other", tmp_path / "in" / "case", dirs_exist_ok=True)
    assert read_case_headers(directory) is None


@pytest.mark.parametrize("has_seg_nrrd", [True, False])
def test_released_directory_opens_with_its_flags_and_takes_edits(tmp_path, has_seg_nrrd):
    extract_archive("result", tmp_path)
    stored = read_report(directory := tmp_path / "result")
    if not has_seg_nrrd:
        (directory / "vertebrae.seg.nrrd").unlink()
    centre_lps = erase_ball_in_file(directory / "vertebrae.nii.gz", stored)

    report = save_result(loaded := load_result(directory), directory)

    assert (loaded.has_mr, report["edited"], list(directory.glob("kept-*"))) == (False, True, [])
    for key in ("name", "confidence", "level_certain"):
        assert get_values(report, key) == get_values(stored, key)
    assert "level_count_uncertain" in report["warning_codes"]
    assert get_ball_mean(read_volume(directory / "synthetic_ct.nii.gz"), centre_lps) < 100
    assert loaded.corrected.array.sum() == pytest.approx(4 / 3 * np.pi * 7**3, rel=0.4)


def test_fine_grid_directory_without_state_keeps_the_slice_thickness(result, thick_scan, tmp_path):
    runs.save(result, tmp_path)
    shutil.rmtree(tmp_path / "state")
    scan_grid = load_result(tmp_path).spine.metadata.scan_grid
    assert scan_grid.spacing_zyx_mm == pytest.approx((0.9, 0.9, 3), abs=0.01)
    assert np.ptp(scan_grid.get_corners_lps(), axis=0) == pytest.approx(
        np.ptp(thick_scan.grid.get_corners_lps(), axis=0), abs=0.5
    )


def test_label_only_directory_keeps_its_flags_and_is_renumbered_in_place(spinesynth, result, tmp_path):
    save_result(LabelResult(result.spine, merge_report(None, result.spine.report)), tmp_path)
    loaded = load_result(tmp_path)
    assert isinstance(loaded, LabelResult)
    assert get_values(loaded.report, "level_certain") == get_values(result.report, "level_certain")

    name = get_largest_entry(result.report)["name"]
    assert spinesynth("measure", tmp_path / "vertebrae.nii.gz", "-o", tmp_path, "--renumber", f"{name}=T5")[0] == 0
    report = read_report(tmp_path)
    assert get_largest_entry(report)["name"] == "T5"
    assert np.unique(read_volume(tmp_path / "vertebrae.nii.gz").array)[1:].tolist() == get_values(report, "label")


def test_saving_back_never_deletes_the_input_of_measure(result, tmp_path):
    write_volume(result.spine.labels, path := tmp_path / "vertebrae.nii.gz")
    original = path.read_bytes()
    save_measured_spine(measure_label_map(result.spine.labels, (21, 12)), tmp_path, path)
    report = save_result(load_result(tmp_path), tmp_path)
    assert np.unique(read_volume(path).array)[1:].tolist() == get_values(report, "label")
    assert (tmp_path / "kept-1" / path.name).read_bytes() == original != path.read_bytes()


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 2}'])
def test_load_raises_input_error_without_a_valid_report(tmp_path, content):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(InputError, match="contains no result"):
        load_result(tmp_path)
