import numpy as np
import pytest

from SpineSynthLib.anatomy.deformity.alignment import SacralLine, classify_lumbar_modifier
from SpineSynthLib.anatomy.label_maps import merge_soft_tissue
from SpineSynthLib.anatomy.levels import CANAL_LABEL, DISC_LABEL, LEVELS, SACRUM
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.measuring import measure_spine
from SpineSynthLib.training.data.tissues import Tissue
from SpineSynthLib.training.phantom import SACRAL_SLOPE_DEG, PhantomSpec, make_phantom
from SpineSynthLib.training.phantom_shapes import VertebraDimensions
from Testing.helpers import compute_dice_score


def get_soft_tissue(phantom):
    tissue = phantom.case.tissue
    discs, canal = np.isin(tissue, (Tissue.ANNULUS, Tissue.NUCLEUS)), np.isin(tissue, (Tissue.FLUID, Tissue.CORD))
    return phantom.vertebrae.with_array(merge_soft_tissue(discs, canal))


def get_slope_deg(phantom, name):
    _, y, z = phantom.landmarks[f"{name}-upper_centre"] - phantom.landmarks[f"{name}-lower_centre"]
    return np.degrees(np.arctan2(-y, z))


@pytest.fixture(scope="module")
def spine(phantom):
    return measure_spine(phantom.vertebrae, SegmentationMetadata(soft_tissue=get_soft_tissue(phantom)))


def test_alignment_matches_thoracic_phantom():
    phantom = make_phantom(PhantomSpec(cobb_deg=40, rotation_deg=20, top=11, apex=15, half_span=3, scale=0.7))
    report = measure_spine(phantom.vertebrae, SegmentationMetadata()).report
    deformity = report["deformity"]
    slopes_deg = {name: get_slope_deg(phantom, name) for name in ("T5", "T10", "T12", "L1", "L2")}
    assert deformity["t5_t12_deg"] == pytest.approx(slopes_deg["T5"] - slopes_deg["T12"], abs=2.5)
    assert deformity["t10_l2_deg"] == pytest.approx(slopes_deg["T10"] - slopes_deg["L2"], abs=2.5)
    assert deformity["l1_s1_deg"] == pytest.approx(SACRAL_SLOPE_DEG - slopes_deg["L1"], abs=2.5)
    assert np.array(deformity["central_sacral_line_lps"])[:, 0] == pytest.approx([0, 0], abs=1)
    assert (deformity["lumbar_modifier"], deformity["sagittal_modifier"]) == ("A", "N")

    curve = deformity["curves"][0]
    apex_x_mm = np.mean([phantom.landmarks[f"T8-{plate}_centre"][0] for plate in ("upper", "lower")])
    assert apex_x_mm < -20
    assert curve["apical_translation_mm"] == pytest.approx(apex_x_mm, abs=1.5)
    assert curve["stable_vertebra"] in ("L1", "L2")
    assert curve["neutral_vertebra"] in ("T10", "T11")
    assert curve["max_plane_cobb_deg"] > report["curves"][0]["cobb_deg"] + 1
    assert 10 < curve["max_plane_deg"] < 45


@pytest.mark.parametrize(("offset_mm", "expected"), [(0, "A"), (6, "A"), (14, "B"), (-14, "B"), (22, "C")])
def test_lumbar_modifier_follows_distance_between_line_and_apex(phantom, spine, offset_mm, expected):
    line = SacralLine(phantom.landmarks["L4-upper_centre"] + (offset_mm, 0, 0), np.eye(3))
    assert classify_lumbar_modifier(spine.spine_model, [], line) == expected


def test_discs_and_canal_match_phantom(spine):
    deformity = spine.report["deformity"]
    assert [disc["name"] for disc in deformity["discs"]] == ["L1-L2", "L2-L3", "L3-L4", "L4-L5", "L5-S1"]
    for disc, section in zip(deformity["discs"], deformity["canal"], strict=True):
        dimensions = VertebraDimensions.for_level(disc["label"])
        assert disc["segmented"]
        assert disc["height_mm"] == pytest.approx(0.8 * dimensions.disc_height, abs=0.5)
        assert disc["anterior_height_mm"] > disc["posterior_height_mm"]
        width_mm, depth_mm = 0.8 * 0.9 * dimensions.canal_width, 0.8 * 0.9 * dimensions.canal_depth
        assert (section["width_mm"], section["depth_mm"]) == pytest.approx((width_mm, depth_mm), abs=1.2)
        assert section["area_mm2"] == pytest.approx(np.pi / 4 * width_mm * depth_mm, rel=0.1)
    assert deformity["discs"][1]["coronal_wedge_deg"] == pytest.approx(10 * np.sin(np.pi / 4), abs=2)
    assert deformity["discs"][4]["sagittal_wedge_deg"] == pytest.approx(SACRAL_SLOPE_DEG - 18, abs=2)


def test_discs_are_derived_from_end_plates_without_soft_tissue(phantom, spine):
    derived = measure_spine(phantom.vertebrae, SegmentationMetadata())
    assert (derived.canal, derived.report["deformity"]["canal"]) == (None, [])
    assert not any(disc["segmented"] for disc in derived.report["deformity"]["discs"])
    assert not derived.discs.array[derived.labels.array > 0].any()
    for label in range(20, 25):
        assert compute_dice_score(derived.discs.array == label, spine.discs.array == label) > 0.85


def test_soft_tissue_is_cleaned_and_follows_edited_labels(phantom, spine):
    soft_tissue, array = get_soft_tissue(phantom), phantom.vertebrae.array
    soft_tissue.array[100:106, :6, :6], soft_tissue.array[110:116, :6, :6] = DISC_LABEL, CANAL_LABEL
    array = np.where((array > 0) & (array < SACRUM), array + 1, array)
    painted = tuple(np.argwhere(spine.discs.array == 22)[:50].T)
    array[painted] = 24
    edited = measure_spine(phantom.vertebrae.with_array(array), SegmentationMetadata(soft_tissue=soft_tissue))
    assert not edited.discs.array[painted].any()
    assert not (edited.discs.array | edited.canal.array)[:, :6, :6].any()
    assert compute_dice_score(edited.discs.array == 25, spine.discs.array == 24) > 0.99
    assert edited.report["deformity"]["discs"][-1]["name"] == "L6-S1"


def test_label_map_supplies_its_own_soft_tissue_on_any_grid(phantom, spine):
    array = np.where(phantom.vertebrae.array > 0, phantom.vertebrae.array, get_soft_tissue(phantom).array)
    labels = phantom.vertebrae.with_array(array[:, :, ::2])
    labels = Volume(labels.array, labels.ijk_to_lps @ np.diag([2, 1, 1, 1]))
    actual = measure_spine(labels, SegmentationMetadata()).report["deformity"]["canal"]
    expected_mm2 = [section["area_mm2"] for section in spine.report["deformity"]["canal"]]
    assert [section["area_mm2"] for section in actual] == pytest.approx(expected_mm2, rel=0.1)


def test_uncertain_levels_omit_level_dependent_measures(phantom, spine):
    metadata = SegmentationMetadata(uncertain_levels=frozenset(LEVELS))
    deformity = measure_spine(phantom.vertebrae, metadata).report["deformity"]
    for key in ("l1_s1_deg", "lumbar_modifier"):
        assert deformity[key] is None
        assert spine.report["deformity"][key] is not None
    assert "levels are uncertain" in deformity["notes"][0]


def test_narrow_slab_omits_coronal_measures(phantom):
    x_mm = np.arange(phantom.vertebrae.array.shape[2]) + phantom.vertebrae.ijk_to_lps[0, 3]
    scanned = np.broadcast_to(np.abs(x_mm + 3) < 7, phantom.vertebrae.array.shape).copy()
    soft_tissue = phantom.vertebrae.with_array(get_soft_tissue(phantom).array * scanned)
    metadata = SegmentationMetadata(soft_tissue.with_array(scanned), soft_tissue=soft_tissue)
    report = measure_spine(phantom.vertebrae.with_array(phantom.vertebrae.array * scanned), metadata).report
    deformity = report["deformity"]
    assert deformity["central_sacral_line_lps"] is deformity["lumbar_modifier"] is None
    assert {section["area_mm2"] for section in deformity["canal"]} == {None}
    assert {(disc["coronal_wedge_deg"], disc["volume_ml"]) for disc in deformity["discs"]} == {(None, None)}
    assert deformity["discs"][-2]["height_mm"] == pytest.approx(8, abs=0.7)


def test_no_disc_spans_a_missing_vertebra(phantom):
    array = phantom.vertebrae.array
    labels = phantom.vertebrae.with_array(array * ~np.isin(array, (22, 24)))
    deformity = measure_spine(labels, SegmentationMetadata()).report["deformity"]
    assert [disc["name"] for disc in deformity["discs"]] == ["L1-L2"]
    assert deformity["l1_s1_deg"] is None


def test_nothing_is_measured_on_bones_of_low_confidence(phantom, spine):
    metadata = SegmentationMetadata(confidence={22: 0.3, SACRUM: 0.3}, soft_tissue=get_soft_tissue(phantom))
    deformity = measure_spine(phantom.vertebrae, metadata, previous=spine).report["deformity"]
    assert [disc["name"] for disc in deformity["discs"] if disc["height_mm"]] == ["L1-L2", "L4-L5"]
    assert [section["name"] for section in deformity["canal"]] == ["L1", "L2", "L4", "L5"]
    assert deformity["central_sacral_line_lps"] is None
