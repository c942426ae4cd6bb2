"""The logic's operations on results that match the phantom exactly."""

import json

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicer
from scipy import ndimage

from SpineSynthLib.anatomy.levels import LEVEL_NAMES
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.reporting.colour_maps import HEAT_COLOUR_STOPS
from SpineSynthLib.scene.result_loader import load_results_into_scene
from SpineSynthLib.scene.result_nodes import Attribute
from SpineSynthLib.scene.worker.coroutines import run_to_completion
from SpineSynthLib.warning_codes import WarningCode
from Testing.helpers import (
    compute_dice_score,
    make_ball_mask,
    make_matrix,
    make_noise_volume,
    reorder_axes,
    write_dicom,
)
from Testing.host import application, views
from Testing.scene.helpers import (
    SPOT_RADII_MM,
    add_volume,
    get_node_ids,
    get_segment_id,
    get_segment_names,
    get_segment_voxels,
    make_linear_transform,
    set_parent_transform,
    to_ras,
)

pytestmark = pytest.mark.slicer


def test_load_results_puts_nodes_in_one_folder_under_study(mr, phantom, phantom_mr, perfect):
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Patient"), "Study")
    hierarchy.CreateItem(study, mr)
    results = run_to_completion(load_results_into_scene(mr, phantom_mr.grid, perfect))
    displayed_nodes = (results.segmentation, results.syntheticCT, results.epistemic, results.aleatoric, results.review)
    (folder_item,) = {hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node)) for node in displayed_nodes}
    assert hierarchy.GetItemParent(folder_item) == study
    assert "not a real CT" in results.syntheticCT.GetName()
    assert get_segment_names(results) == [
        name for label, name in LEVEL_NAMES.items() if label in phantom.vertebrae.array
    ]
    assert np.array_equal(get_segment_voxels(results, "L3", mr), phantom.vertebrae.array == 22)
    surface = results.segmentation.GetClosedSurfaceInternalRepresentation(get_segment_id(results, "L3"))
    voxels_ras = to_ras(phantom.vertebrae.grid.to_lps(np.argwhere(phantom.vertebrae.array == 22)))
    assert surface.GetBounds() == pytest.approx(np.c_[voxels_ras.min(axis=0), voxels_ras.max(axis=0)].ravel(), abs=1.5)
    segment = results.segmentation.GetSegmentation().GetSegment(get_segment_id(results, "L3"))
    assert "SCT^36470004^L3 vertebra" in segment.GetTerminology()


def test_load_results_leaves_no_node_when_cancelled_at_any_step(results, mr, phantom_mr, perfect):
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    before = get_node_ids(), hierarchy.GetNumberOfItems()
    for step_count in (1, 5, 9, 11):
        steps = load_results_into_scene(mr, phantom_mr.grid, perfect)
        for _ in range(step_count):
            next(steps)
        steps.close()
        assert (get_node_ids(), hierarchy.GetNumberOfItems()) == before


def test_spots_lie_in_uncertain_regions(results, phantom):
    spots = sorted(results.spots, key=lambda spot: spot["vertebra"])
    assert [spot["proposal"] for spot in spots] == ["Add to L2", "Remove from L4", "Add to L5"]
    for spot, (landmark, radius_mm) in zip(spots, SPOT_RADII_MM.items(), strict=True):
        assert np.linalg.norm(spot["position_ras"] - to_ras(phantom.landmarks[landmark])) < radius_mm


@pytest.mark.parametrize("name", ["review", "epistemic", "aleatoric"])
def test_overlay_colours_only_voxels_above_threshold(logic, results, name):
    logic.goToSpot(results, 0)
    logic.showOverlay(results, "none")
    background = views.layers("Yellow", (60, 60), 60)
    logic.showOverlay(results, name, opacity=0.8)
    changed = np.abs(views.layers("Yellow", (60, 60), 60).astype(int) - background).max(axis=-1) > 2
    assert changed[30, 30]
    assert changed.sum() == pytest.approx(np.pi * 6**2, rel=0.3)
    assert slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(results.get_node(name)).GetVisibility()
    logic.showOverlay(results, name, threshold=1000)
    assert np.abs(views.layers("Yellow", (60, 60), 60).astype(int) - background).max() <= 2


def test_segment_editor_otsu_finds_bone_in_source_volume(results, phantom):
    from slicer_core import vtkITK

    calculator = vtkITK.vtkITKImageThresholdCalculator()
    source = results.segmentation.GetNodeReference(results.segmentation.GetReferenceImageGeometryReferenceRole())
    calculator.SetInputData(source.GetImageData())
    calculator.SetMethodToOtsu()
    calculator.Update()
    predicted = slicer.util.arrayFromVolume(source) >= calculator.GetThreshold()
    assert compute_dice_score(predicted, phantom.vertebrae.array > 0) > 0.99


def test_cobb_lines_and_table_match_phantom_angle(results):
    tubes = slicer.util.arrayFromModelPoints(results.get_node("cobb")).reshape(2, -1, 3)
    tilts_deg = [np.degrees(np.arctan(np.polyfit(points[:, 0], points[:, 2], 1)[0])) for points in tubes]
    assert abs(tilts_deg[0] - tilts_deg[1]) == pytest.approx(20, abs=2)
    assert float(results.get_node("curves").GetCellText(0, 1).rstrip("°")) == pytest.approx(20, abs=2)


def test_cutting_surface_lies_at_posterior_wall_of_body(logic, results, phantom):
    logic.showCuts(results)
    assert results.get_node("cuts").GetDisplayVisibility()
    body = to_ras(phantom.vertebrae.grid.to_lps(np.argwhere(phantom.bodies.array == 22)))
    cuts = slicer.util.arrayFromModelPoints(results.get_node("cuts"))
    cut_y_ras = cuts[(np.abs(cuts - body.mean(axis=0))[:, ::2] < 5).all(axis=1), 1]
    assert cut_y_ras.mean() == pytest.approx(body[:, 1].min(), abs=5)


def test_renumber_shifts_all_levels_and_marks_them_certain(logic, results):
    before = get_segment_names(results)
    original_mask = get_segment_voxels(results, "L3")
    assert not results.report["vertebrae"][0]["level_certain"]
    assert WarningCode.LEVEL_COUNT_UNCERTAIN in results.report["warning_codes"]
    with pytest.raises(InputError, match="past L6"):
        logic.renumber(results, "L3", "L6")
    assert get_segment_names(results) == before
    logic.renumber(results, "L3", "T12")
    assert get_segment_names(results)[-6:] == ["T10", "T11", "T12", "L1", "L2", "Sacrum"]
    assert np.array_equal(get_segment_voxels(results, "T12"), original_mask)
    assert results.spots[0]["vertebra"] == "T11"
    report = logic.measure(results)
    assert report["curves"][0]["apex"] == "T12"
    assert {(entry["level_certain"], entry["confidence"]) for entry in report["vertebrae"]} == {(True, 0.9)}
    assert not [code for code in report["warning_codes"] if "uncertain" in code]


@pytest.mark.parametrize("is_moved", [False, True])
def test_brush_paints_only_uncertain_voxels_while_limited(logic, panel, results, mr, phantom, is_moved):
    centre_lps = phantom.landmarks["L2-upper_left"]
    before = get_segment_voxels(results, "L2")
    if is_moved:
        set_parent_transform(mr, make_linear_transform(make_matrix(angles_deg=(10, -15, 20), origin=(30, -20, 10))))
        application.wait_until(results.segmentation.GetParentTransformNode)
    logic.goToSpot(results, 0)
    for limited, radius_mm in ((True, SPOT_RADII_MM["L2-upper_left"]), (False, 11.5)):
        logic.limitBrush(results, limited)
        panel.correction.editor.real.dab(to_ras(centre_lps), 11.5)
        assert np.array_equal(
            get_segment_voxels(results, "L2"), before | make_ball_mask(phantom.vertebrae.grid, centre_lps, radius_mm)
        )


def test_redo_otsu_restores_erased_bone_and_applies_smoothing(logic, results, phantom):
    reference = phantom.vertebrae.array == 22
    segment_names = get_segment_names(results)
    edited_mask = reference & ~make_ball_mask(phantom.vertebrae.grid, phantom.landmarks["L3-upper_left"], 4)
    assert edited_mask.sum() < reference.sum() - 20
    slicer.util.updateSegmentBinaryLabelmapFromArray(
        edited_mask.astype(np.uint8), results.segmentation, get_segment_id(results, "L3"), results.syntheticCT
    )
    logic.redoOtsu(results, smoothing_mm=0)
    assert get_segment_names(results) == segment_names
    assert np.array_equal(get_segment_voxels(results, "L3"), reference)
    logic.redoOtsu(results, smoothing_mm=3)
    is_spine = phantom.vertebrae.array > 0
    smoothed = ndimage.median_filter(is_spine, 3) & is_spine
    assert (reference & ~smoothed).any()
    neighbourhood = ndimage.binary_dilation(reference)
    assert np.array_equal(
        np.any([get_segment_voxels(results, name) for name in segment_names], axis=0)[neighbourhood],
        smoothed[neighbourhood],
    )


def test_imported_label_map_is_measured_and_exported_on_its_grid(logic, phantom, tmp_path):
    thick_slice_labels = Volume(
        phantom.vertebrae.array[:, :, ::2].astype(np.int16), phantom.vertebrae.ijk_to_lps @ make_matrix((2, 1, 1))
    )
    labels = reorder_axes(thick_slice_labels, (2, 0, 1), (False, True, True))
    node = add_volume(labels, "Other", "vtkMRMLLabelMapVolumeNode")
    results = logic.resultsOf(node)
    assert results.report["curves"][0]["cobb_deg"] == pytest.approx(20, abs=2)
    assert compute_dice_score(get_segment_voxels(results, "L3", node), labels.array == 22) > 0.999
    logic.export(results, tmp_path)
    written = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "vertebrae.nii.gz"))
    assert compute_dice_score(written == 22, labels.array == 22) > 0.999


def test_external_segmentation_is_measured_by_segment_names(logic, phantom):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    labels = add_volume(phantom.vertebrae, "Other", "vtkMRMLLabelMapVolumeNode")
    node.SetReferenceImageGeometryParameterFromVolumeNode(labels)
    for name, label in (("L1 body", 20), ("L2 vertebra", 21), ("vertebrae_L3", 22), ("Segment_1", 23)):
        segment_id = node.GetSegmentation().AddEmptySegment("", name)
        slicer.util.updateSegmentBinaryLabelmapFromArray(
            (phantom.vertebrae.array == label).astype(np.uint8), node, segment_id, labels
        )
    volumes_ml = {entry["name"]: entry["volume_ml"] for entry in logic.measure(logic.resultsOf(node))["vertebrae"]}
    expected_volumes_ml = {
        LEVEL_NAMES[label]: (phantom.vertebrae.array == label).sum() / 1000 for label in (20, 21, 22)
    }
    assert volumes_ml == pytest.approx(expected_volumes_ml, abs=0.02)


def test_export_includes_corrections_and_dicom_study_and_omits_patient_name(
    logic, mr, phantom, phantom_mr, perfect, tmp_path
):
    study = pydicom.uid.generate_uid()
    dicom_paths = write_dicom(make_noise_volume(), tmp_path / "mr", StudyInstanceUID=study)
    slicer.dicomDatabase.real["1.2.3"] = str(dicom_paths[0])
    mr.SetAttribute("DICOM.instanceUIDs", "1.2.3 1.2.4")
    results = run_to_completion(load_results_into_scene(mr, phantom_mr.grid, perfect))
    results.segmentation.RemoveSegment(get_segment_id(results, "L5"))
    output_directory = tmp_path / "my résultats 脊椎"
    logic.export(results, output_directory, dicom=True)

    report = json.loads((output_directory / "report.json").read_text())
    assert report["edited"]
    assert report["warnings"][0] == "About the scan."
    assert "L5" not in [entry["name"] for entry in report["vertebrae"]]
    written = sitk.GetArrayFromImage(sitk.ReadImage(output_directory / "vertebrae.nii.gz"))
    assert compute_dice_score(written > 0, ~np.isin(phantom.vertebrae.array, (0, 24))) > 0.999
    assert (
        np.median(sitk.GetArrayFromImage(sitk.ReadImage(output_directory / "synthetic_ct.nii.gz"))[written > 0]) == 400
    )
    assert pydicom.dcmread(output_directory / "dicom" / "vertebrae.dcm").StudyInstanceUID == study
    assert not [
        path
        for path in output_directory.glob("*.*")
        if b"Doe_Jane" in path.read_bytes() and path.suffix in (".json", ".html")
    ]


def test_synthesize_raises_input_error_for_result_volume(logic, results):
    with pytest.raises(InputError, match="choose the MR"):
        logic.synthesize(results.syntheticCT)


def test_label_map_import_raises_input_error_without_vertebral_bodies(logic):
    rod = np.zeros((40, 20, 20), np.uint8)
    rod[4:36, 9:12, 9:12] = 22
    node = add_volume(Volume(rod, np.eye(4)), "Rod", "vtkMRMLLabelMapVolumeNode")
    node_ids = get_node_ids()
    with pytest.raises(InputError, match="No vertebral body"):
        logic.resultsOf(node)
    assert get_node_ids() == node_ids


def test_export_of_unedited_results_keeps_intervals_when_volumes_were_deleted(logic, results, tmp_path):
    original_report = results.report
    assert original_report["curves"][0]["interval_deg"]
    slicer.mrmlScene.RemoveNode(results.get_node("bone"))
    report = logic.export(results, tmp_path)
    assert report["curves"] == original_report["curves"]
    assert report["warning_codes"] == [*original_report["warning_codes"], WarningCode.VOLUMES_DELETED]


def test_export_of_edited_results_ignores_stored_measurements(logic, results, tmp_path):
    results.segmentation.RemoveSegment(get_segment_id(results, "L5"))
    expected_vertebrae = logic.measure(results)["vertebrae"]
    stored = results.load_attribute(Attribute.LATEST_MEASUREMENTS)
    stored["report"]["vertebrae"][0]["volume_ml"] = -1
    results.store_attribute(Attribute.LATEST_MEASUREMENTS, stored)
    assert logic.export(results, tmp_path)["vertebrae"] == expected_vertebrae


def test_overlay_colour_table_spans_report_heat_map_without_black(results):
    lookup_table = results.review.GetDisplayNode().GetColorNode().GetLookupTable()
    end_colours = [lookup_table.GetTableValue(index)[:3] for index in (0, 255)]
    assert 255 * np.array(end_colours) == pytest.approx(np.array(HEAT_COLOUR_STOPS)[[1, -1]], abs=1)
