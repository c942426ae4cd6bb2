"""Screws in the scene and the panel: display, dragging, and the persistence of the user's screws."""

import json
import subprocess
import sys

import numpy as np
import pytest
import slicer

from SpineSynthLib.errors import InputError
from SpineSynthLib.reporting.edited_screws import get_edited_screws
from SpineSynthLib.scene import segment_editor
from SpineSynthLib.scene.planning import screw_nodes
from SpineSynthLib.scene.planning.screw_lines import get_lines
from SpineSynthLib.scene.result_nodes import Attribute
from Testing.helpers import make_matrix
from Testing.host import application
from Testing.scene.helpers import (
    click_row,
    get_column_texts,
    get_segment_id,
    make_linear_transform,
    process_events,
    run_documented_examples,
    save_and_reopen,
    set_parent_transform,
    to_ras,
    wait_for_measurements,
)

pytestmark = pytest.mark.slicer

NAME = "L3-left"
MOTION = make_matrix(angles_deg=(10, -15, 20), origin=(30, -20, 10))


def get_vertebra(results, name="L3"):
    return next(vertebra for vertebra in results.report["vertebrae"] if vertebra["name"] == name)


def get_world_points(results, name=NAME):
    return slicer.util.arrayFromMarkupsControlPoints(get_lines(results)[name], world=True)


def get_screw_points_ras(screw):
    return to_ras([screw["entry_lps"], screw["tip_lps"]])


def drag_line(results, offset_ras, name=NAME):
    """Move both points as Slicer's markups widget does, without running the event loop. Return their positions."""
    points_ras = get_world_points(results, name) + offset_ras
    for index, point_ras in enumerate(points_ras):
        get_lines(results)[name].SetNthControlPointPositionWorld(index, *point_ras)
    return points_ras


def drag_into_canal(results):
    process_events()
    points_ras = drag_line(results, -6 * to_ras(get_vertebra(results)["pedicle_frame"]["left_lps"]))
    process_events()
    process_events()  # The update of the screws schedules the panel's refresh.
    return points_ras


def get_breach_points_ras(results):
    model = results.get_node("breaching_screws")
    assert model.GetDisplayVisibility()
    return slicer.util.arrayFromModelPoints(model) if model.GetPolyData().GetNumberOfPoints() else []


def get_slice_to_ras(view):
    return slicer.util.arrayFromVTKMatrix(slicer.app.real.slices[view].GetSliceNode().GetSliceToRAS())


def click_pedicle(ui, name=NAME):
    row = get_column_texts(ui.pedicleTree, 0).index(name)
    click_row(ui.pedicleTree, row)
    return row


def test_expanding_section_shows_proposed_screws_and_unchecking_removes_lines(panel, results):
    ui = panel.ui.planning
    assert (ui.pedicleSection.collapsed, ui.screwsCheck.checked, get_lines(results)) == (True, False, {})
    ui.pedicleSection.collapsed = False
    screws = panel.logic.getScrews(results)
    assert get_column_texts(ui.pedicleTree, 0) == [f"L{n}-{side}" for n in range(1, 6) for side in ("left", "right")]
    assert "research aid" in ui.planningNoticeLabel.text
    assert {line.GetName() for line in get_lines(results).values()} == set(screws) > {NAME}
    assert get_world_points(results) == pytest.approx(get_screw_points_ras(screws[NAME]))
    assert results.segmentation.GetDisplayNode().GetSegmentOpacity3D(get_segment_id(results, "L3")) < 1
    ui.screwsCheck.click()
    assert not slicer.util.getNodesByClass("vtkMRMLMarkupsLineNode")
    assert not results.get_node("proposed_screws").GetDisplayVisibility()
    assert results.segmentation.GetDisplayNode().GetSegmentOpacity3D(get_segment_id(results, "L3")) == 1


def test_row_click_aligns_views_with_screw_under_parent_transform(panel, results, mr):
    ui = panel.ui.planning
    set_parent_transform(mr, make_linear_transform(MOTION))
    process_events()
    camera = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLCameraNode")
    click_pedicle(ui)
    points_ras = get_screw_points_ras(panel.logic.getScrews(results)[NAME]) @ MOTION[:3, :3].T + MOTION[:3, 3]
    direction = np.diff(points_ras, axis=0)[0] / np.linalg.norm(np.diff(points_ras, axis=0))
    assert get_world_points(results) == pytest.approx(points_ras, abs=0.01)
    in_views = {
        view: np.c_[points_ras, [1, 1]] @ np.linalg.inv(get_slice_to_ras(view)).T for view in application.SLICES
    }
    assert np.abs([in_views["Red"][:, 2], in_views["Yellow"][:, 2]]).max() < 0.01
    assert np.abs(in_views["Green"][:, :2]).max() < 0.01
    assert camera.GetCamera().GetDirectionOfProjection() == pytest.approx(direction, abs=1e-3)
    ui.standardViewsButton.click()
    assert np.abs(get_slice_to_ras("Green")[:3, 2]) == pytest.approx([0, 1, 0])


def test_drag_into_canal_shows_breach_and_reset_restores_proposal(panel, results):
    ui = panel.ui.planning
    ui.pedicleSection.collapsed = False
    proposal, row = panel.logic.getScrews(results)[NAME], get_column_texts(ui.pedicleTree, 0).index(NAME)
    assert (proposal["clearance_mm"] >= 0, len(get_breach_points_ras(results))) == (True, 0)
    points_ras = drag_into_canal(results)
    screw = get_vertebra(results)["edited_screws"]["left"]
    assert get_screw_points_ras(screw) == pytest.approx(points_ras, abs=0.01)
    assert screw["canal_clearance_mm"] < -2
    assert get_breach_points_ras(results).mean(axis=0) == pytest.approx(points_ras.mean(axis=0), abs=0.1)
    assert "BREACH" in get_lines(results)[NAME].GetNthControlPointLabel(0)
    assert "BREACH" in get_column_texts(ui.pedicleTree, 3)[row]
    assert ("BREACH" in ui.screwLabel.text, "1 with a breach" in ui.pedicleSection.text) == (True, True)
    ui.resetScrewButton.click()
    process_events()
    assert get_world_points(results) == pytest.approx(get_screw_points_ras(proposal))
    assert (screw_nodes.get_edited_screws(results), len(get_breach_points_ras(results))) == ([], 0)
    assert "edited_screws" not in get_vertebra(results)


def test_diameter_box_reduces_clearance_by_change_of_radius(panel, results):
    ui = panel.ui.planning
    click_pedicle(ui)
    proposal = panel.logic.getScrews(results)[NAME]
    assert (ui.diameterBox.value, screw_nodes.get_edited_screws(results)) == (proposal["diameter_mm"], [])
    ui.diameterBox.value = proposal["diameter_mm"] + 3
    screw = get_vertebra(results)["edited_screws"]["left"]
    assert screw["canal_clearance_mm"] == pytest.approx(proposal["canal_clearance_mm"] - 1.5, abs=0.11)
    assert screw["tip_lps"] == proposal["tip_lps"]
    assert "exceeds 80%" in ui.screwLabel.text


def test_erasing_pedicles_updates_proposal_and_keeps_moved_screw_with_new_clearance(panel, results):
    ui, logic, editor = panel.ui.planning, panel.logic, panel.correction.editor
    logic.showScrews(results)
    points_ras = drag_line(results, (0, 0, 0.1))
    assert logic.getScrews(results)[NAME]["clearance_mm"] > -0.5
    segment_editor.get_editor_node().SetSelectedSegmentID(get_segment_id(results, "L3"))
    editor.setActiveEffectByName("Erase")
    for pedicle in get_vertebra(results)["pedicles"].values():
        editor.real.dab(to_ras(pedicle["centre_lps"]), 9)
    wait_for_measurements(panel)
    assert "L3-right" not in get_lines(results)
    reason = get_vertebra(results)["pedicle_notes"]["right"]
    assert get_column_texts(ui.pedicleTree, 3)[click_pedicle(ui, "L3-right")] == reason != ""
    assert get_world_points(results) == pytest.approx(points_ras, abs=0.01)
    assert get_vertebra(results)["edited_screws"]["left"]["clearance_mm"] < -3


def test_unobserved_move_survives_reopening_and_renumbering_and_is_exported(logic, results, tmp_path):
    logic.showScrews(results)
    points_ras = drag_line(results, (1, 0, -1))
    save_and_reopen(tmp_path / "scene.mrb")
    results = logic.parameters.get_results()
    logic.renumber(results, "L3", "L2")
    logic.export(results, tmp_path / "output")
    assert [(edit.label, edit.side) for edit in screw_nodes.get_edited_screws(results)] == [(21, "left")]
    assert get_world_points(results, "L2-left") == pytest.approx(points_ras, abs=0.01)
    markups = json.loads((tmp_path / "output" / "screws.mrk.json").read_text())["markups"]
    control_points = next(line for line in markups if line["name"] == "L2-left")["controlPoints"]
    assert to_ras([point["position"] for point in control_points]) == pytest.approx(points_ras, abs=0.01)

    opened = logic.openResults(tmp_path / "output")
    assert screw_nodes.get_edited_screws(opened) == screw_nodes.get_edited_screws(results)
    logic.resetScrew(opened, "L2-left")
    logic.setScrew(opened, "L3-right", diameter=3)
    logic.save(opened)
    saved_edits = get_edited_screws(json.loads((tmp_path / "output" / "report.json").read_text()))
    assert [(edit.label, edit.side, edit.diameter_mm) for edit in saved_edits] == [(22, "right", 3)]


def test_hardening_moves_screws_and_marks_no_proposal_as_edited(logic, results, mr):
    logic.showScrews(results)
    set_parent_transform(mr, make_linear_transform(MOTION))
    process_events()
    points_ras = drag_into_canal(results)
    for node in results.get_nodes():
        if node.IsA("vtkMRMLTransformableNode"):
            node.HardenTransform()
    process_events()
    screw = logic.getScrews(results)[NAME]
    assert [(edit.label, edit.side) for edit in screw_nodes.get_edited_screws(results)] == [(22, "left")]
    assert get_screw_points_ras(screw) == pytest.approx(points_ras, abs=0.01)
    assert get_world_points(results) == pytest.approx(points_ras, abs=0.01)
    assert screw["canal_clearance_mm"] < -2


def test_screw_of_removed_vertebra_is_kept_but_not_assigned_to_neighbour(panel, results):
    logic, segmentation = panel.logic, results.segmentation.GetSegmentation()
    logic.setScrew(results, NAME, diameter=3)
    segment = segmentation.GetSegment(get_segment_id(results, "L3"))
    segment.SetName("Not a level")
    wait_for_measurements(panel)
    assert screw_nodes.get_edited_screws(results) == []
    assert "not exported: 1" in panel.ui.planning.screwLabel.text
    segment.SetName("L3")
    assert logic.getScrews(results)[NAME]["diameter_mm"] == 3


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("T4-left", {}, "name='T4-left'"),
        (NAME, {"diameter": 0}, "diameter_mm=0"),
        (NAME, {"entry": (1, 2, 3), "tip": (1, 2, 3)}, "length_mm=0.0"),
    ],
)
def test_set_screw_rejects_invalid_arguments(logic, results, name, arguments, message):
    with pytest.raises(InputError, match=message):
        logic.setScrew(results, name, **arguments)
    assert screw_nodes.get_edited_screws(results) == []


def test_clearance_modules_do_not_import_torch():
    modules = "SpineSynthLib.scene.planning.snapshot_labels, SpineSynthLib.reporting.pedicle_entries"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True)


def test_add_button_puts_screw_on_axis_of_pedicle_without_proposal(panel, results):
    ui, stored = panel.ui.planning, results.load_attribute(Attribute.LATEST_MEASUREMENTS)
    pedicle = stored["report"]["vertebrae"][2]["pedicles"]["left"]
    pedicle["screw"] = None
    results.store_attribute(Attribute.LATEST_MEASUREMENTS, stored)
    ui.pedicleSection.collapsed = False
    click_pedicle(ui)
    assert (NAME in get_lines(results), ui.addScrewButton.visible) == (False, True)
    ui.addScrewButton.click()
    entry_ras, tip_ras = get_world_points(results)
    assert np.cross(tip_ras - entry_ras, to_ras(pedicle["centre_lps"]) - entry_ras) == pytest.approx(0, abs=0.1)
    assert (ui.diameterBox.value, ui.addScrewButton.visible) == (3.5, False)
    ui.resetScrewButton.click()
    assert NAME not in get_lines(results)


def test_documented_example_edits_screw_and_sets_end_vertebrae(logic, results, capsys):
    proposal, namespace = logic.getScrews(results)["L4-left"], {"logic": logic, "results": results}
    run_documented_examples("slicer-planning.md", namespace)
    assert namespace["screw"]["diameter_mm"] == 5 != proposal["diameter_mm"]
    assert float(capsys.readouterr().out.split()[0]) == namespace["screw"]["clearance_mm"]
    assert logic.getScrews(results)["L4-left"] == proposal
    assert ("L1", "L4") in [(curve["upper"], curve["lower"]) for curve in namespace["report"]["curves"]]
