import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage
from typer.testing import CliRunner

from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.cli import app
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.imaging.meshes import get_points_and_faces
from SpineSynthLib.imaging.resampling import make_working_grid, resample_labels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.label_measuring import measure_label_map
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.reporting.cobb_angles import compute_cobb_angle
from SpineSynthLib.reporting.report_schema import CurveEntry, VertebraEntry, get_warnings
from SpineSynthLib.training.phantom_shapes import VertebraDimensions
from SpineSynthLib.warning_codes import WarningCode, make_warning
from Testing.helpers import AXIS_ORDERS, compute_dice_score, get_voxel_positions, make_matrix, reorder_axes

PHANTOM_LEVEL_NAMES = ["L1", "L2", "L3", "L4", "L5", "Sacrum"]


@pytest.fixture(scope="module")
def spine(phantom):
    return measure_spine(phantom.vertebrae, SegmentationMetadata())


@pytest.fixture(scope="module")
def thick_slices(phantom):
    """The phantom's labels in slightly oblique sagittal slices of 4 mm, with 0.8 mm pixels."""
    to_lps = make_matrix((4, 0.8, 0.8), (3, 2, -4))
    shape = np.ceil(np.array(phantom.vertebrae.array.shape) / (0.8, 0.8, 4)).astype(int)
    to_lps[:3, 3] = phantom.vertebrae.grid.get_corners_lps().mean(axis=0) - to_lps[:3, :3] @ shape[::-1] / 2
    return resample_labels(phantom.vertebrae, Grid(tuple(shape.tolist()), to_lps))


def get_vertebra_values(report, key):
    return [entry[key] for entry in report["vertebrae"]]


def get_main_curve(report):
    return [report["curves"][0][key] for key in ("cobb_deg", "upper", "apex", "lower", "side")]


def make_approx_curve(cobb_deg, *exact_values, tolerance_deg=1):
    return [pytest.approx(cobb_deg, abs=tolerance_deg), *exact_values]


def run_measure_command(*arguments):
    return CliRunner().invoke(app, ["measure", *map(str, arguments)], catch_exceptions=False).output


def test_measure_spine_recovers_phantom_parameters(spine, phantom):
    report = json.loads(json.dumps(spine.report, allow_nan=False))
    assert get_vertebra_values(report, "name") == PHANTOM_LEVEL_NAMES
    assert get_main_curve(report) == make_approx_curve(20, "L1", "L3", "L5", "right")
    low_deg, high_deg = report["curves"][0]["interval_deg"]
    assert (report["curves"][0]["severity"], 15 < low_deg < 20 < high_deg < 25) == ("mild", True)
    assert report["patient_frame"]["roll_deg"] == pytest.approx(0, abs=1)
    assert get_vertebra_values(report, "tilt_deg")[:5] == pytest.approx([10, 7.07, 0, -7.07, -10], abs=0.8)
    assert get_vertebra_values(report, "rotation_deg")[:5] == pytest.approx([0, 6, 12, 6, 0], abs=1)
    assert report["sagittal"]["lordosis_deg"] == pytest.approx(
        VertebraDimensions.for_level(24).slope - VertebraDimensions.for_level(20).slope, abs=1.5
    )
    assert report["sagittal"]["kyphosis_deg"] is None
    assert report["warning_codes"][-1] == WarningCode.SUPINE_POSITION

    first_entry = report["vertebrae"][0]
    assert (first_entry["level_certain"], first_entry["confidence"], first_entry["truncated"]) == (True, None, False)
    assert first_entry["volume_ml"] == pytest.approx(np.count_nonzero(phantom.vertebrae.array == 20) / 1000, abs=0.01)
    assert [first_entry["anterior_height_mm"], first_entry["posterior_height_mm"]] == pytest.approx([20, 20], abs=1)
    for plate in ("upper", "lower"):
        expected_ends_lps = [phantom.landmarks[f"L1-{plate}_{side}"] for side in ("right", "left")]
        assert np.linalg.norm(np.subtract(first_entry[f"{plate}_plate_lps"], expected_ends_lps), axis=1).max() < 2
    assert report["curves"][0]["lines_lps"] == [
        first_entry["upper_plate_lps"],
        report["vertebrae"][4]["lower_plate_lps"],
    ]


def test_entries_have_exactly_the_schema_keys(spine):
    assert {frozenset(entry) for entry in spine.report["vertebrae"]} == {VertebraEntry.__required_keys__}
    assert {frozenset(entry) for entry in spine.report["curves"]} == {CurveEntry.__required_keys__}


def test_cut_surface_passes_between_body_and_pedicle(spine, phantom):
    points, faces = get_points_and_faces(spine.cuts[22])
    assert set(faces.ravel()) == set(range(len(points)))
    body = phantom.bodies.array == 22
    arch = (phantom.vertebrae.array == 22) & ~body
    junction_lps = phantom.vertebrae.grid.to_lps(np.argwhere(ndimage.binary_dilation(body) & arch))
    assert np.linalg.norm(junction_lps[:, None] - points, axis=-1).min(axis=1).mean() < 2


@pytest.mark.parametrize("axes", AXIS_ORDERS[5::21])
def test_measure_spine_is_invariant_to_axis_order_and_dtype(spine, phantom, axes):
    reordered = reorder_axes(phantom.vertebrae.with_array(phantom.vertebrae.array.astype(np.float32)), *axes)
    report = measure_spine(reordered, SegmentationMetadata()).report
    assert get_main_curve(report) == make_approx_curve(*get_main_curve(spine.report), tolerance_deg=0.2)
    assert get_vertebra_values(report, "centre_lps") == pytest.approx(
        np.array(get_vertebra_values(spine.report, "centre_lps")), abs=0.3
    )


def test_mirrored_labels_invert_curve_side_and_rotation(phantom):
    report = measure_spine(
        phantom.vertebrae.with_array(phantom.vertebrae.array[..., ::-1]), SegmentationMetadata()
    ).report
    assert get_main_curve(report) == make_approx_curve(20, "L1", "L3", "L5", "left")
    assert get_vertebra_values(report, "rotation_deg")[2] == pytest.approx(-12, abs=1)


def test_small_components_are_ignored_without_modifying_input(spine, phantom):
    edited_array = phantom.vertebrae.array.copy()
    edited_array[5:9, 5:9, 5:9], edited_array[-8:-5, 5:8, 5:8], edited_array[100:102, :9, :9] = 20, 5, 100
    original = edited_array.copy()
    report = measure_spine(phantom.vertebrae.with_array(edited_array), SegmentationMetadata()).report
    assert (report["vertebrae"], report["curves"]) == (spine.report["vertebrae"], spine.report["curves"])
    assert report["warning_codes"][0] == WarningCode.SMALL_COMPONENTS_REMOVED
    assert np.array_equal(edited_array, original)


def test_small_isolated_label_is_listed_but_not_measured(phantom):
    edited_array = phantom.vertebrae.array.copy()
    centre_lps = np.add(phantom.landmarks["L3-upper_left"], 25)
    edited_array[np.linalg.norm(get_voxel_positions(phantom.vertebrae.grid) - centre_lps, axis=-1) < 5] = 12
    report = measure_spine(phantom.vertebrae.with_array(edited_array), SegmentationMetadata()).report
    assert get_main_curve(report) == make_approx_curve(20, "L1", "L3", "L5", "right")
    assert (report["vertebrae"][0]["name"], report["vertebrae"][0]["tilt_deg"]) == ("T5", None)


@pytest.mark.parametrize("has_scanned_mask", [True, False])
def test_truncated_vertebra_is_excluded_from_cobb_angle(phantom, has_scanned_mask):
    top_mm = phantom.landmarks["L1-lower_centre"][2] + 9
    scanned = get_voxel_positions(phantom.vertebrae.grid)[..., 2] < top_mm
    truncated_labels = phantom.vertebrae.with_array(phantom.vertebrae.array * scanned)
    metadata = SegmentationMetadata(truncated_labels.with_array(scanned) if has_scanned_mask else None)
    report = measure_spine(truncated_labels, metadata).report
    assert get_vertebra_values(report, "truncated") == [has_scanned_mask] + [False] * 5
    assert get_main_curve(report)[:2] == make_approx_curve(17.07, "L2")
    assert report["sagittal"]["lordosis_deg"] is None
    assert make_warning(WarningCode.EXCLUDED_FROM_COBB_ANGLES, levels="L1") in get_warnings(report)


def test_label_spanning_two_vertebrae_is_reported_and_not_measured(phantom):
    merged = phantom.vertebrae.with_array(np.where(phantom.vertebrae.array == 20, 21, phantom.vertebrae.array))
    report = measure_spine(merged, SegmentationMetadata()).report
    assert get_vertebra_values(report, "tilt_deg")[:4] == [
        None,
        *(pytest.approx(tilt, abs=1) for tilt in (0, -7.07, -10)),
    ]
    assert make_warning(WarningCode.OVERSIZED_VERTEBRAE, levels="L2") in get_warnings(report)


def test_fused_binary_mask_stays_unsplit_with_warning(phantom):
    fused = ndimage.binary_closing(phantom.bodies.array > 0, np.ones((15, 1, 1)))
    spine = measure_spine(phantom.bodies.with_array(fused), SegmentationMetadata())
    assert np.array_equal(spine.labels.array, 99 * fused)
    assert (get_vertebra_values(spine.report, "level_certain"), spine.report["curves"]) == ([False], [])
    assert spine.report["warning_codes"][0] == WarningCode.SPLIT_FAILED


def test_thin_slab_gives_lordosis_but_no_cobb_angle(spine, phantom):
    first_column = round(ndimage.center_of_mass(phantom.bodies.array > 0)[2]) - 8
    report = measure_spine(
        phantom.vertebrae.crop(np.s_[:, :, first_column : first_column + 16]), SegmentationMetadata()
    ).report
    assert (report["curves"], get_vertebra_values(report, "tilt_deg")) == ([], [None] * 6)
    assert report["sagittal"]["lordosis_deg"] == pytest.approx(spine.report["sagittal"]["lordosis_deg"], abs=2)
    assert WarningCode.NO_COBB_ANGLE in report["warning_codes"]


@pytest.mark.parametrize(("width_mm", "shift_mm"), [(36, 12), (36, -8)])
def test_narrow_stack_gives_the_angle_from_truncated_bodies(phantom, width_mm, shift_mm):
    first_column = round(ndimage.center_of_mass(phantom.bodies.array > 0)[2]) + shift_mm - width_mm // 2
    stack = phantom.vertebrae.crop(np.s_[:, :, first_column : first_column + width_mm])
    spine = measure_spine(stack, SegmentationMetadata())
    assert min(vertebra.truncated_fraction for vertebra in spine.spine_model.vertebrae.values()) > 0.3
    assert spine.report["curves"][0]["cobb_deg"] == pytest.approx(20, abs=3)


@pytest.mark.parametrize("scale", [0.55, 0.65])
def test_same_voxels_at_child_size_give_the_same_curve_and_certain_levels(spine, phantom, scale):
    child = Volume(phantom.vertebrae.array, np.diag([scale, scale, scale, 1]) @ phantom.vertebrae.ijk_to_lps)
    report = measure_spine(child, SegmentationMetadata()).report
    assert get_main_curve(report) == make_approx_curve(*get_main_curve(spine.report))
    assert report["curves"][0]["severity"] == "mild"
    assert all(get_vertebra_values(report, "level_certain"))


@pytest.mark.parametrize("has_arches", [True, False])
def test_rolled_patient_is_measured_in_own_planes(spine, phantom, has_arches):
    labels = phantom.vertebrae if has_arches else phantom.bodies
    rolled = Volume(labels.array, make_matrix((1, 1, 1), (0, 0, -20)) @ labels.ijk_to_lps)
    report = measure_spine(rolled, SegmentationMetadata()).report
    assert report["patient_frame"]["roll_deg"] == pytest.approx(20, abs=3)
    assert get_main_curve(report) == make_approx_curve(*get_main_curve(spine.report), tolerance_deg=2.5)
    assert report["sagittal"]["lordosis_deg"] == pytest.approx(spine.report["sagittal"]["lordosis_deg"], abs=1.5)
    assert WarningCode.PATIENT_ROLLED in report["warning_codes"]


def test_labels_that_end_within_their_image_keep_the_grade_on_any_grid(thick_slices):
    upper_part = thick_slices.with_array(thick_slices.array * (thick_slices.array <= 22))
    (curve,) = measure_spine(upper_part, SegmentationMetadata()).report["curves"]
    assert (curve["lower"], curve["open_ended"], curve["lower_bound_deg"]) == ("L3", True, None)


def test_previous_measurement_is_reused_without_changing_the_result(spine, phantom):
    edited = phantom.vertebrae.with_array(phantom.vertebrae.array.copy())
    edited.array[tuple(np.argwhere(edited.array == 20)[-300:].T)] = 0
    updated = measure_spine(edited, SegmentationMetadata(), previous=spine)
    assert updated.report == measure_spine(edited, SegmentationMetadata()).report != spine.report
    assert [label for label in spine.surfaces if updated.surfaces[label] is not spine.surfaces[label]] == [20]
    assert updated.spine_model.cuts[24] is spine.spine_model.cuts[24]
    assert updated.spine_model.disc_spaces[24] is spine.spine_model.disc_spaces[24]
    assert updated.spine_model.disc_spaces[20] is not spine.spine_model.disc_spaces[20]


def test_end_vertebrae_give_the_angle_that_compute_cobb_angle_reads_from_the_report(spine, phantom):
    report = measure_spine(phantom.vertebrae, SegmentationMetadata(), previous=spine, end_vertebrae=[(21, 23)]).report
    assert get_main_curve(report) == make_approx_curve(14.14, "L2", "L3", "L4", "right")
    (curve,) = report["curves"]
    upper, lower = spine.report["vertebrae"][1:4:2]
    expected = curve["cobb_deg"], np.ptp(curve["interval_deg"]) / 2
    assert curve["user_defined"]
    assert compute_cobb_angle(upper, lower) == pytest.approx(expected, abs=0.1)
    stored_upper, stored_lower = (entry | {"plate_tilts_deg": None} for entry in (upper, lower))
    assert compute_cobb_angle(stored_upper, stored_lower) == pytest.approx((curve["cobb_deg"], 5), abs=0.1)


def test_sagittal_lines_run_from_front_to_back_and_form_the_lordosis(spine):
    _, posterior, superior = np.diff(spine.report["sagittal"]["lordosis_lines_lps"], axis=1)[:, 0].T
    assert (posterior > 15).all()
    upper_deg, lower_deg = np.degrees(np.arctan2(superior, posterior))
    assert lower_deg - upper_deg == pytest.approx(spine.report["sagittal"]["lordosis_deg"], abs=0.2)


def test_measurement_stores_only_the_spine_and_does_not_depend_on_the_field_of_view(phantom, spine):
    labels, margin = phantom.vertebrae, 60
    matrix = labels.ijk_to_lps.copy()
    matrix[:3, 3] -= margin
    wide = measure_spine(Volume(np.pad(labels.array, margin), matrix), SegmentationMetadata())
    assert wide.report["vertebrae"] == spine.report["vertebrae"]
    for actual, expected in ((wide.labels, spine.labels), (wide.bodies, spine.bodies), (wide.discs, spine.discs)):
        assert actual.crop(actual.support_box).array.size < labels.array.size
        np.testing.assert_array_equal(actual.array, np.pad(expected.array, margin))


def test_segmentation_metadata_sets_confidence_certainty_and_intervals(phantom):
    votes = phantom.vertebrae.with_array((phantom.vertebrae.array > 0) * np.uint32(7))
    report = measure_spine(
        phantom.vertebrae, SegmentationMetadata(None, {20: 0.4}, frozenset({20, 21}), votes, 3)
    ).report
    assert get_vertebra_values(report, "confidence") == [0.4] + [None] * 5
    assert make_warning(WarningCode.LOW_CONFIDENCE, levels="L1", threshold=0.8) in get_warnings(report)
    assert get_vertebra_values(report, "level_certain") == [False, False, True, True, True, True]
    for angle, interval in (
        (report["curves"][0]["cobb_deg"], report["curves"][0]["interval_deg"]),
        (report["sagittal"]["lordosis_deg"], report["sagittal"]["lordosis_interval_deg"]),
    ):
        assert interval[0] < angle < interval[1]


def test_lumbar_vertebrae_with_cervical_labels_are_uncertain_or_rejected(phantom):
    lumbar_labels = Volume((phantom.bodies.array > 0) * (phantom.bodies.array - 19), np.diag([1.25, 1.25, 1.25, 1]))
    assert not any(get_vertebra_values(measure_spine(lumbar_labels, SegmentationMetadata()).report, "level_certain"))
    with pytest.raises(InputError, match="head to foot"):
        measure_spine(
            lumbar_labels.with_array((lumbar_labels.array > 0) * (6 - lumbar_labels.array)), SegmentationMetadata()
        )


def test_measure_label_map_with_renumbering_shifts_all_levels(phantom):
    report = measure_label_map(phantom.vertebrae, (24, 25)).report
    assert get_vertebra_values(report, "name") == ["L2", "L3", "L4", "L5", "L6", "Sacrum"]


def test_measure_label_map_raises_input_error_without_end_plates():
    grid = Grid((40, 40, 40), np.eye(4))
    ball = np.linalg.norm(get_voxel_positions(grid) - 20, axis=-1) < 16
    with pytest.raises(InputError, match="two end plates"):
        measure_label_map(Volume(ball.astype(np.uint8), grid.ijk_to_lps))


def test_measure_command_writes_input_labels_on_input_grid(thick_slices, phantom, tmp_path):
    write_volume(thick_slices, path := tmp_path / "Doe_Jane.nrrd")
    output_directory = tmp_path / "output"
    stdout = run_measure_command(path, "-o", output_directory)
    report = json.loads((output_directory / "report.json").read_text())
    assert get_main_curve(report) == make_approx_curve(20, "L1", "L3", "L5", "right", tolerance_deg=2)
    vertebrae, bodies = (
        read_volume(output_directory / "vertebrae.nii.gz"),
        read_volume(output_directory / "bodies.nii.gz"),
    )
    assert np.array_equal(vertebrae.array, thick_slices.array)
    assert bodies.ijk_to_lps == pytest.approx(thick_slices.ijk_to_lps, abs=1e-3)
    assert np.array_equal(bodies.array, vertebrae.array * (bodies.array > 0))
    assert compute_dice_score(bodies.array > 0, resample_labels(phantom.bodies, thick_slices.grid).array > 0) > 0.985
    assert sorted(path.stem for path in (output_directory / "models").iterdir()) == PHANTOM_LEVEL_NAMES
    assert (
        "Doe_Jane"
        not in stdout + (output_directory / "report.json").read_text() + (output_directory / "report.html").read_text()
    )


def test_measure_command_splits_renumbers_and_preserves_input_in_output_directory(thick_slices, tmp_path):
    lumbar = np.isin(thick_slices.array, range(20, 25))
    write_volume(thick_slices.with_array(lumbar.astype(np.uint8)), path := tmp_path / "vertebrae.nii.gz")
    original = path.read_bytes()
    run_measure_command(path, "-o", tmp_path, "--renumber", "L5=L6")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (get_vertebra_values(report, "name"), get_vertebra_values(report, "level_certain")) == (
        ["L2", "L3", "L4", "L5", "L6"],
        [True] * 5,
    )
    assert path.read_bytes() == original
    renumbered = read_volume(tmp_path / "measured_vertebrae.nii.gz").array
    assert compute_dice_score(renumbered > 0, lumbar) > 0.9995  # Small connected components are removed.
    assert np.mean(renumbered[lumbar] == thick_slices.array[lumbar] + 1) > 0.98


@pytest.mark.parametrize("kind", ["ball", "noise", "organs", "single_voxel"])
def test_measure_command_raises_input_error_for_non_spine_labels(kind, tmp_path):
    grid = make_working_grid(Grid((40, 40, 40), np.diag([2.0, 2, 2, 1])), 2)
    radius = np.linalg.norm(get_voxel_positions(grid) - 40, axis=-1)
    array = {
        "ball": radius < 16,
        "noise": np.random.default_rng(0).random(grid.shape_zyx) < 0.5,
        "organs": (radius < 38) * 5 + (radius > 60) * 6,
        "single_voxel": radius < 1,
    }[kind]
    write_volume(Volume(array.astype(np.uint8), grid.ijk_to_lps), path := tmp_path / "map.nii.gz")
    with pytest.raises(InputError, match="vertebra"):
        run_measure_command(path, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_measuring_import_does_not_load_torch():
    code = "import sys, SpineSynthLib.measuring; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_measure_spine_finds_no_scoliosis_in_real_straight_spine_or_slab(data):
    report = measure_spine(read_volume(data / "masks/verse_verse004_labels.nii.gz"), SegmentationMetadata()).report
    assert all(curve["severity"] == "none" for curve in report["curves"])
    body_fractions = np.divide(get_vertebra_values(report, "body_volume_ml"), get_vertebra_values(report, "volume_ml"))
    assert 0.5 < body_fractions.min() < body_fractions.max() < 0.8
    report = measure_spine(read_volume(data / "mr/spider_127_labels.nii.gz"), SegmentationMetadata()).report
    assert (len(report["vertebrae"]), report["curves"]) == (7, [])
    assert not any(get_vertebra_values(report, "level_certain"))
