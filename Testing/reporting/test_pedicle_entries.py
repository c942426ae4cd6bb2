import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from SpineSynthLib.anatomy.label_resampling import resample_vertebra_labels
from SpineSynthLib.anatomy.mask_sampling import sample_nearest
from SpineSynthLib.anatomy.planning.stock import STOCK_DIAMETERS_MM, STOCK_LENGTHS_MM
from SpineSynthLib.anatomy.planning.vertebra_plan import Omission
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.label_measuring import save_measured_spine
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.reporting.edited_screws import EditedScrew, apply_edited_screws, get_edited_screws
from SpineSynthLib.reporting.pedicle_schema import SIDES, get_screw
from SpineSynthLib.reporting.screw_markups import write_screw_markups
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.training.phantom_shapes import VertebraDimensions
from Testing.helpers import get_voxel_positions, make_ball_mask, make_matrix

L3 = 22
PHANTOM_SCALE = 0.8


def measure_vertebrae(labels, **metadata):
    return {
        entry["label"]: entry for entry in measure_spine(labels, SegmentationMetadata(**metadata)).report["vertebrae"]
    }


def list_pedicles(vertebrae):
    return [
        (label, side, entry["pedicles"][side]) for label, entry in vertebrae.items() for side in SIDES if label < 25
    ]


def make_thick_grid(labels, spacing_xyz):
    shape_zyx = np.array(labels.array.shape) // spacing_xyz[::-1]
    return Grid(tuple(shape_zyx.astype(int).tolist()), labels.ijk_to_lps @ make_matrix(spacing_xyz, (0, 2, 3)))


def assert_screws_are_inside(vertebrae, labels, min_count):
    rng = np.random.default_rng(0)
    screws = [
        (label, pedicle["screw"]) for label, _, pedicle in list_pedicles(vertebrae) if pedicle and pedicle["screw"]
    ]
    assert len(screws) >= min_count
    for label, screw in screws:
        shaft = np.subtract(screw["tip_lps"], screw["entry_lps"])
        normals = np.cross(shaft, rng.normal(size=(20_000, 3)))
        normals *= screw["diameter_mm"] / 2 / np.linalg.norm(normals, axis=1, keepdims=True)
        points = screw["entry_lps"] + np.outer(rng.random(len(normals)), shaft) + normals
        assert (sample_nearest(labels, points) == label).all()


@pytest.fixture(scope="module")
def spine(phantom):
    return measure_spine(phantom.vertebrae, SegmentationMetadata())


@pytest.fixture(scope="module")
def vertebrae(spine):
    return {entry["label"]: entry for entry in spine.report["vertebrae"]}


def test_pedicles_match_phantom_dimensions(phantom, vertebrae):
    for label, side, pedicle in list_pedicles(vertebrae):
        dimensions = VertebraDimensions.for_level(label)
        x, y, _ = dimensions.pedicle_point
        transverse_deg = np.degrees(np.arctan2(0.25 * x, y + 7 - 0.25 * dimensions.depth))
        low_mm, high_mm = pedicle["width_interval_mm"]
        assert pedicle["width_mm"] == pytest.approx(PHANTOM_SCALE * dimensions.pedicle_width, abs=0.5)
        assert low_mm < PHANTOM_SCALE * dimensions.pedicle_width < high_mm < low_mm + 2
        assert pedicle["height_mm"] == pytest.approx(PHANTOM_SCALE * 0.54 * dimensions.height, abs=0.7)
        assert pedicle["transverse_angle_deg"] == pytest.approx(transverse_deg, abs=5)
        assert pedicle["sagittal_angle_deg"] == pytest.approx(0, abs=4)
        assert pedicle["chord_length_mm"] == pytest.approx(PHANTOM_SCALE * (y + 12 + 0.35 * dimensions.depth), abs=5)
        landmark_lps = phantom.landmarks[f"{vertebrae[label]['name']}-pedicle_{side}"]
        assert np.linalg.norm(pedicle["centre_lps"] - landmark_lps) < 6


def test_widths_match_small_phantom_with_severe_curve():
    labels = make_phantom(PhantomSpec(80, 30, top=12, apex=16, half_span=4, scale=0.6)).vertebrae
    vertebrae = measure_vertebrae(labels)
    for label, side, pedicle in list_pedicles(vertebrae):
        assert pedicle["width_mm"] == pytest.approx(0.6 * VertebraDimensions.for_level(label).pedicle_width, abs=0.5)
        if pedicle["width_mm"] < 4.3:
            assert pedicle["screw"] is None
            assert vertebrae[label]["pedicle_notes"][side].startswith("No screw fits")
    assert_screws_are_inside(vertebrae, labels, min_count=4)


def test_screws_have_stock_sizes_and_stay_in_their_vertebra(phantom, vertebrae):
    assert_screws_are_inside(vertebrae, phantom.vertebrae, min_count=10)
    for label, side, pedicle in list_pedicles(vertebrae):
        screw, frame = pedicle["screw"], vertebrae[label]["pedicle_frame"]
        assert screw["diameter_mm"] in STOCK_DIAMETERS_MM
        assert screw["length_mm"] in STOCK_LENGTHS_MM
        assert 0.6 < screw["diameter_mm"] / pedicle["width_interval_mm"][0] <= 0.8
        assert 0.6 < screw["length_mm"] / pedicle["chord_length_mm"] < 0.9
        assert 0 < screw["clearance_mm"] <= screw["canal_clearance_mm"] < 2 < screw["front_clearance_mm"]
        tip_left_mm = np.subtract(screw["tip_lps"], frame["origin_lps"]) @ frame["left_lps"]
        assert (tip_left_mm if side == "left" else -tip_left_mm) > screw["diameter_mm"] / 2
        assert vertebrae[label]["pedicle_notes"][side] is None


@pytest.mark.parametrize(("seed", "scale", "is_mirrored"), [(0, 1, True), (1, 1.25, False), (2, 0.75, True)])
def test_pedicles_follow_rotation_mirror_and_scale(phantom, vertebrae, seed, scale, is_mirrored):
    angles_deg = np.random.default_rng(seed).uniform(-20, 20, 3)
    transform = make_matrix(scale * np.array([-1 if is_mirrored else 1, 1, 1]), angles_deg, (30, -20, 10))
    labels = Volume(phantom.vertebrae.array, transform @ phantom.vertebrae.ijk_to_lps)
    transformed = measure_vertebrae(labels)
    for label, side, expected in list_pedicles(vertebrae):
        pedicle = transformed[label]["pedicles"][SIDES[SIDES.index(side) ^ is_mirrored]]
        assert pedicle["width_mm"] == pytest.approx(scale * expected["width_mm"], abs=0.4)
        assert pedicle["transverse_angle_deg"] == pytest.approx(expected["transverse_angle_deg"], abs=5)
        assert np.linalg.norm(pedicle["centre_lps"] - (transform @ [*expected["centre_lps"], 1])[:3]) < 4 * scale
    assert_screws_are_inside(transformed, labels, min_count=6)


def test_interval_widens_only_for_slices_across_pedicle(phantom, vertebrae):
    sagittal_grid = make_thick_grid(phantom.vertebrae, (3.3, 0.7, 0.7))
    sagittal = measure_vertebrae(phantom.vertebrae, scan_grid=sagittal_grid)
    axial = measure_vertebrae(phantom.vertebrae, scan_grid=make_thick_grid(phantom.vertebrae, (0.7, 0.7, 3.3)))
    thin, across, along = (entries[L3]["pedicles"]["left"] for entries in (vertebrae, sagittal, axial))
    assert np.ptp(across["width_interval_mm"]) > 2.5 * np.ptp(thin["width_interval_mm"])
    assert np.ptp(along["width_interval_mm"]) < 1.3 * np.ptp(thin["width_interval_mm"])
    assert across["screw"]["diameter_mm"] < thin["screw"]["diameter_mm"]
    assert_screws_are_inside(sagittal, resample_labels(phantom.vertebrae, sagittal_grid), min_count=4)


def test_screws_are_inside_labels_written_with_sub_voxel_outline(phantom):
    labels, grid = phantom.vertebrae, make_thick_grid(phantom.vertebrae, (3.3, 0.7, 0.7))
    probability = labels.with_array((labels.array > 0) * np.float32(0.55))
    written = resample_vertebra_labels(labels, probability, grid)
    assert_screws_are_inside(measure_vertebrae(labels, scan_grid=grid, bone_probability=probability), written, 2)
    with pytest.raises(AssertionError):
        assert_screws_are_inside(measure_vertebrae(labels, scan_grid=grid), written, 0)


def test_interval_widens_if_samples_disagree(phantom):
    bone = phantom.vertebrae.array > 0
    interval_widths_mm = []
    for second_sample in (bone, ndimage.binary_erosion(bone)):
        votes = (0b0101 * bone + 0b1010 * second_sample).astype(np.uint32)
        vote_volume = phantom.vertebrae.with_array(votes)
        pedicle = measure_vertebrae(phantom.vertebrae, votes=vote_volume, sample_count=4)[L3]["pedicles"]["left"]
        interval_widths_mm.append(np.ptp(pedicle["width_interval_mm"]))
    assert interval_widths_mm[1] > interval_widths_mm[0] + 1.5


def test_thick_slices_give_no_number(phantom):
    labels = resample_labels(phantom.vertebrae, make_thick_grid(phantom.vertebrae, (7, 1, 1)))
    entry = measure_vertebrae(labels)[L3]
    assert entry["pedicles"] == {"left": None, "right": None}
    assert entry["pedicle_notes"]["left"] == Omission.SLICES_TOO_THICK


@pytest.mark.parametrize("offset_mm", [-5, 2])
def test_pedicle_at_edge_of_field_of_view_gives_no_number(phantom, vertebrae, offset_mm):
    edge_mm = vertebrae[L3]["pedicles"]["left"]["centre_lps"][0] + offset_mm
    scanned = get_voxel_positions(phantom.vertebrae.grid)[..., 0] < edge_mm
    labels = phantom.vertebrae.with_array(phantom.vertebrae.array * scanned)
    entry = measure_vertebrae(labels, scanned=labels.with_array(scanned))[L3]
    assert entry["pedicles"]["left"] is None
    assert entry["pedicle_notes"]["left"] == Omission.CUT_OFF
    assert entry["pedicles"]["right"]["width_mm"] == pytest.approx(8, abs=0.5)


def test_interrupted_pedicle_gives_no_number(phantom, vertebrae):
    pedicle = vertebrae[L3]["pedicles"]["left"]
    offsets = get_voxel_positions(phantom.vertebrae.grid) - pedicle["centre_lps"]
    gap = make_ball_mask(phantom.vertebrae.grid, pedicle["centre_lps"], 9) & (
        abs(offsets @ pedicle["direction_lps"]) < 1.2
    )
    entry = measure_vertebrae(phantom.vertebrae.with_array(phantom.vertebrae.array * ~gap))[L3]
    assert entry["pedicles"]["left"] is None
    assert entry["pedicle_notes"]["left"] == Omission.NOT_CONNECTED
    assert entry["pedicles"]["right"]["screw"]


def test_bodies_and_sacrum_have_no_pedicles(phantom, vertebrae):
    assert vertebrae[26]["pedicle_notes"]["left"] == Omission.NOT_THORACOLUMBAR
    assert [pedicle for _, _, pedicle in list_pedicles(measure_vertebrae(phantom.bodies))] == [None] * 10


def test_saved_screws_stay_in_saved_labels_of_foreign_grid(phantom, tmp_path):
    labels = resample_labels(phantom.vertebrae, make_thick_grid(phantom.vertebrae, (2, 0.8, 0.8)))
    report = save_measured_spine(measure_spine(labels, SegmentationMetadata()), tmp_path)
    saved = {entry["label"]: entry for entry in report["vertebrae"]}
    assert_screws_are_inside(saved, read_volume(tmp_path / "vertebrae.nii.gz"), min_count=8)


def test_edited_screw_replaces_proposal_until_it_is_removed(spine, vertebrae, tmp_path):
    proposed, frame = get_screw(vertebrae[L3], "left"), vertebrae[L3]["pedicle_frame"]
    edit = EditedScrew(L3, "left", proposed["entry_lps"], proposed["tip_lps"], proposed["diameter_mm"])
    unchanged = apply_edited_screws(spine.report, spine.labels, [edit])
    assert unchanged["vertebrae"][2]["edited_screws"] == {"left": proposed}

    entry_lps, tip_lps = (np.array([edit.entry_lps, edit.tip_lps]) - 3 * np.array(frame["left_lps"])).round(3).tolist()
    medial_edit = replace(edit, entry_lps=entry_lps, tip_lps=tip_lps)
    edited = apply_edited_screws(unchanged, spine.labels, [medial_edit])
    screw = get_screw(edited["vertebrae"][2], "left")
    assert screw["canal_clearance_mm"] == pytest.approx(proposed["canal_clearance_mm"] - 3, abs=0.8)
    assert get_edited_screws(edited) == [medial_edit]
    assert apply_edited_screws(edited, spine.labels, []) == spine.report
    write_screw_markups(edited["vertebrae"], tmp_path / "screws.mrk.json")
    lines = {line["name"]: line for line in json.loads((tmp_path / "screws.mrk.json").read_text())["markups"]}
    assert lines["L3-left"]["controlPoints"][0]["position"] == entry_lps
