import json
import re
import weakref
from copy import deepcopy

import numpy as np
import pydicom
import pytest
from scipy import ndimage
from vtkmodules.vtkIOGeometry import vtkSTLReader

from SpineSynthLib import pipeline, runs
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.imaging.lazy_volume import LazyVolume
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.meshes import get_points_and_faces
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Grid
from SpineSynthLib.settings import Settings
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.warning_codes import WarningCode
from Testing.helpers import (
    compute_centroid,
    compute_dice_score,
    make_matrix,
    make_slab_grid,
    make_small_scan,
    write_dicom,
    write_series,
)

FAST_SETTINGS = Settings(samples=2, device="cpu")
VOLUME_NAMES = ("synthetic_ct", "aleatoric", "epistemic", "review", "vertebrae", "bodies", "discs", "canal")


def make_uint16_scan(mr, grid, gain=1000):
    scan = resample_volume(mr, grid)
    return scan.with_array((scan.array * gain).astype(np.uint16))


def make_sagittal_scan(mr, angles_deg=(0, 0, 0), shear=0.0):
    """Resample `mr` to 3 mm sagittal slices with 0.8 mm pixels."""
    ijk_to_lps = make_matrix(angles_deg=angles_deg) @ make_matrix((0.8, 0.8, 3), (-90, 0, 90), shear=shear)
    shape = (22, 290, 150)
    ijk_to_lps[:3, 3] = mr.grid.get_corners_lps().mean(axis=0) - ijk_to_lps[:3, :3] @ (np.array(shape[::-1]) / 2)
    return make_uint16_scan(mr, Grid(shape, ijk_to_lps))


def is_vertebra(labels):
    return (labels > 0) & (labels != SACRUM)


def test_run_on_oblique_dicom_series_writes_aligned_results_on_input_grid(phantom, phantom_mr, tmp_path):
    scan = make_sagittal_scan(phantom_mr, angles_deg=(20, 4, 6))
    write_dicom(scan, tmp_path / "Doe_Jane", SeriesDescription="Doe T2")
    fractions = []
    output_directory = tmp_path / "output"
    result = runs.run(
        tmp_path / "Doe_Jane", output_directory, FAST_SETTINGS, lambda stage, fraction: fractions.append(fraction)
    )
    assert np.diff(fractions).min() > -1e-9
    assert fractions[-1] == 1

    volumes = {name: read_volume(output_directory / f"{name}.nii.gz") for name in VOLUME_NAMES}
    for volume in volumes.values():
        assert volume.array.shape == scan.array.shape
        np.testing.assert_allclose(volume.ijk_to_lps, scan.ijk_to_lps, atol=1e-3)
    for name, working_volume in (
        ("synthetic_ct", result.ct),
        ("epistemic", result.epistemic),
        ("aleatoric", result.aleatoric),
    ):
        np.testing.assert_allclose(volumes[name].array, resample_volume(working_volume, scan.grid).array, atol=0.6)
    assert 0 <= volumes["review"].array.min() < volumes["review"].array.max() <= 1
    predicted = scan.with_array(is_vertebra(volumes["vertebrae"].array))
    assert compute_dice_score(predicted.array, is_vertebra(resample_labels(phantom.vertebrae, scan.grid).array)) > 0.8
    labels, is_probable = result.spine.labels, resample_volume(result.bone, scan.grid).array > 0.5
    written_count, binary_count = (
        np.count_nonzero((written.array > 0) != is_probable)
        for written in (volumes["vertebrae"], resample_labels(labels, scan.grid))
    )
    assert written_count < 0.5 * binary_count  # The written outline follows the probability between voxels.
    assert compute_centroid(predicted) == pytest.approx(
        compute_centroid(labels.with_array(is_vertebra(labels.array))), abs=0.5
    )

    report = json.loads((output_directory / "report.json").read_text())
    reader = vtkSTLReader()
    reader.SetFileName(str(output_directory / max(report["vertebrae"], key=lambda entry: entry["volume_ml"])["model"]))
    reader.Update()
    distance_to_bone_mm = ndimage.distance_transform_edt(phantom.vertebrae.array == 0)
    indices = phantom.vertebrae.grid.to_index(get_points_and_faces(reader.GetOutput())[0])
    assert np.median(ndimage.map_coordinates(distance_to_bone_mm, indices.T, order=1)) < 1

    model_names = (f"models/{entry['name']}.stl" for entry in report["vertebrae"])
    assert {name for name in report["files"] if not name.startswith("state/")} == {
        *(f"{name}.nii.gz" for name in VOLUME_NAMES),
        *model_names,
        *("report.html", "radiograph_frontal.png", "radiograph_lateral.png", "screws.mrk.json", "spine.stl"),
    }
    assert report["scan"]["chosen"].startswith("series 1 (sagittal T2")
    html = re.sub(r'base64,[^"]*', "", (output_directory / "report.html").read_text("utf-8"))
    assert not any(word in json.dumps(report) + html for word in ("Doe_", "Doe ", "Jane", "ID4711", tmp_path.name))


@pytest.mark.parametrize(("shear", "fine_grid"), [(0.0, True), (0.4, False)])
def test_run_writes_working_grid_for_fine_grid_or_shear(phantom, phantom_mr, tmp_path, shear, fine_grid):
    write_volume(make_sagittal_scan(phantom_mr, (10, 0, 0), shear), tmp_path / "scan.nrrd")
    result = runs.run(tmp_path / "scan.nrrd", tmp_path, Settings(samples=2, fine_grid=fine_grid))
    ct = read_volume(tmp_path / "synthetic_ct.nii.gz")
    np.testing.assert_allclose(ct.ijk_to_lps[:3, :3], np.eye(3))
    assert (ct.array[~result.scanned.array] == -1000).all()
    assert np.median(ct.array[resample_labels(phantom.bodies, ct.grid).array > 0]) > 150
    assert (WarningCode.SHEARED_SCAN_GRID in result.report["warning_codes"]) == bool(shear)


def test_run_on_dicom_matches_nifti_and_exports_into_source_study(phantom_mr, tmp_path):
    write_volume(scan := make_small_scan(phantom_mr), tmp_path / "scan.nii")
    write_series(scan, tmp_path / "study", 4)
    runs.run(tmp_path / "scan.nii", tmp_path / "nifti", FAST_SETTINGS)
    output_directory = tmp_path / "dicom"
    runs.run(tmp_path / "study", output_directory, Settings(samples=2, device="cpu", seg_nrrd=True, dicom=True))
    for name in VOLUME_NAMES:
        np.testing.assert_array_equal(
            read_volume(output_directory / f"{name}.nii.gz").array,
            read_volume(tmp_path / "nifti" / f"{name}.nii.gz").array,
        )
    first_slice = pydicom.dcmread(output_directory / "dicom" / "synthetic_ct" / "0001.dcm")
    assert (first_slice.StudyInstanceUID, first_slice.FrameOfReferenceUID, first_slice.PatientID) == (
        "1.2.3.4",
        "1.2.3.5",
        "ID4711",
    )
    np.testing.assert_array_equal(
        first_slice.pixel_array, read_volume(output_directory / "synthetic_ct.nii.gz").array[0]
    )
    np.testing.assert_array_equal(
        read_volume(output_directory / "vertebrae.seg.nrrd").array,
        read_volume(output_directory / "vertebrae.nii.gz").array,
    )


def test_save_preserves_result_and_rolls_back_on_full_disk(phantom_mr, tmp_path, monkeypatch):
    result = pipeline.process(make_small_scan(phantom_mr), FAST_SETTINGS)
    report = deepcopy(result.report)
    assert runs.save(result, tmp_path) == json.loads((tmp_path / "report.json").read_text())
    assert result.report == report
    expected_files = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("SpineSynthLib.reporting.spine_writer.write_nifti", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        runs.save(result, tmp_path)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == expected_files


@pytest.mark.slow
def test_run_on_three_angled_stations_matches_single_station_scan(tmp_path):
    mr = make_phantom(PhantomSpec(cobb_deg=40, top=14, apex=19, scale=0.7, seed=101)).mr()
    corners = mr.grid.get_corners_lps()
    centre, length_mm = corners.mean(axis=0), np.ptp(corners[:, 2])
    for station_offset, gain in ((-1, 1000), (0, 2200), (1, 600)):
        shape = (44, round(0.45 * length_mm), 110)
        grid = make_slab_grid(
            centre + np.array([0, 0, 0.275 * length_mm * station_offset]),
            shape,
            (1, 1, 2),
            angles_deg=(0, -6 * station_offset, 0),
        )
        write_series(make_uint16_scan(mr, grid, gain), tmp_path / "study", 4 + station_offset, "t2_tse_sag")
    stitched_report = runs.run(tmp_path / "study", tmp_path / "out", FAST_SETTINGS).report
    single_report = pipeline.process(
        make_uint16_scan(mr, make_slab_grid(centre, (44, round(length_mm), 110), (1, 1, 2))), FAST_SETTINGS
    ).report
    assert "3 stations" in stitched_report["scan"]["chosen"]
    for report in (stitched_report, single_report):
        # The phantom's spine ends inside its soft tissue, where the generator may draw a fragment of one more vertebra.
        confident_labels = [entry["label"] for entry in report["vertebrae"] if entry["confidence"] >= 0.8]
        assert confident_labels == [*range(14, 25), SACRUM]
        assert sum(entry["volume_ml"] for entry in report["vertebrae"] if entry["confidence"] < 0.8) < 1
    assert stitched_report["curves"][0]["cobb_deg"] == pytest.approx(single_report["curves"][0]["cobb_deg"], abs=4)


def test_run_on_real_t2_segments_vertebrae_and_excludes_canal(data, tmp_path):
    runs.run(data / "mr" / "spider_069.nii.gz", tmp_path, Settings())
    predicted, reference = (
        read_volume(tmp_path / "vertebrae.nii.gz").array,
        read_volume(data / "mr/spider_069_labels.nii.gz").array,
    )
    assert compute_dice_score(is_vertebra(predicted), reference == 99) > 0.9
    assert (predicted[reference == 101] > 0).mean() < 0.01


def test_run_frees_scan_voxels_before_measuring(phantom_mr, tmp_path, monkeypatch):
    references = []

    def open_tracked_scan(*_):
        scan = make_small_scan(phantom_mr)
        references.append(weakref.ref(scan.array))
        return LoadedScan(scan)

    def stop_at_measuring(stage, _):
        if stage == "Measuring":
            raise InterruptedError("freed" if references[0]() is None else "referenced")

    monkeypatch.setattr(runs, "open_scan", open_tracked_scan)
    with pytest.raises(InterruptedError, match="freed"):
        runs.run(tmp_path, tmp_path, FAST_SETTINGS, stop_at_measuring)


@pytest.mark.slow
def test_large_scan_is_written_equally_without_storing_its_whole_volumes(phantom_mr, tmp_path, monkeypatch):
    scan = make_sagittal_scan(phantom_mr, angles_deg=(20, 4, 6))
    wide_grid = Grid((22, 290, 330), scan.ijk_to_lps)
    noise = np.random.default_rng(0).integers(0, 20, wide_grid.shape_zyx, np.uint16)
    write_volume(scan.with_array(resample_volume(scan, wide_grid, outside=0).array + noise), tmp_path / "scan.nii.gz")
    monkeypatch.setattr("SpineSynthLib.imaging.volume.SLAB_VOXELS", 2**17)
    dense = runs.run(tmp_path / "scan.nii.gz", tmp_path / "dense", FAST_SETTINGS)

    get_array = LazyVolume.array.fget

    def get_array_of_crop(volume):
        assert volume.grid.shape_zyx not in (dense.ct.grid.shape_zyx, wide_grid.shape_zyx)
        return get_array(volume)

    monkeypatch.setattr("SpineSynthLib.heap.MIN_VOXELS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(LazyVolume, "array", property(get_array_of_crop))
        lazy = runs.run(tmp_path / "scan.nii.gz", tmp_path / "lazy", FAST_SETTINGS)

    assert lazy.report["files"] == dense.report["files"]
    for role in ("mr", "scanned", "ct", "epistemic", "aleatoric", "bone"):
        volume = getattr(lazy, role)
        assert not np.shares_memory(*(volume.crop(np.s_[:, -1:, :]).array for _ in range(2)))
        np.testing.assert_array_equal(volume.array, getattr(dense, role).array)
