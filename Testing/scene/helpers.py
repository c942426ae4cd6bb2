"""Helpers that add nodes to the scene and read them, using Slicer's own functions where possible."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import slicer
import vtk

from SpineSynthLib.imaging.volume import RAS_TO_LPS
from SpineSynthLib.scene import ROOT, operations
from SpineSynthLib.scene.result_nodes import Attribute, find_all_results
from Testing.host import application

SPOT_RADII_MM = {"L2-upper_left": 6, "L4-lower_right": 4.5, "L5-upper_left": 3.5}
"""The radius of each spherical uncertain region, by the phantom landmark at its centre.

Bone is probable in the regions at L2 and L5, and improbable in that at L4.
"""


def add_volume(volume, name, class_name="vtkMRMLScalarVolumeNode"):
    return slicer.util.addVolumeFromArray(volume.array, RAS_TO_LPS @ volume.ijk_to_lps, name, class_name)


def set_parent_transform(node, transform):
    parent = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    parent.SetAndObserveTransformToParent(transform)
    node.SetAndObserveTransformNodeID(parent.GetID())
    return parent


def transform_point_to_world(node, point_ras):
    world_ras = [0.0] * 3
    node.TransformPointToWorld(point_ras, world_ras)
    return world_ras


def make_linear_transform(array):
    transform = vtk.vtkTransform()
    transform.SetMatrix(array.ravel().tolist())
    return transform


def to_ras(point_lps):
    return np.asarray(point_lps) * (-1, -1, 1)


def get_segment_names(results):
    segmentation = results.segmentation.GetSegmentation()
    return [segmentation.GetSegment(segment_id).GetName() for segment_id in segmentation.GetSegmentIDs()]


def get_segment_id(results, name):
    return results.segmentation.GetSegmentation().GetSegmentIdBySegmentName(name)


def get_segment_voxels(results, name, reference=None):
    segment_id = get_segment_id(results, name)
    reference = reference or results.syntheticCT
    return slicer.util.arrayFromSegmentBinaryLabelmap(results.segmentation, segment_id, reference) > 0


def get_column_texts(tree, column):
    return [tree.topLevelItem(row).text(column) for row in range(tree.topLevelItemCount)]


def click_row(tree, row):
    tree.setCurrentItem(tree.topLevelItem(row))
    tree.real.itemClicked.emit(tree.topLevelItem(row).real, 0)


def click_and_wait(panel, button):
    assert button.enabled
    button.click()
    application.wait_until(lambda: not panel.activity.is_busy)


def wait_for_measurements(panel):
    results = panel.logic.parameters.get_results()
    application.wait_until(lambda: panel.ui.vertebraTree.enabled and results.isMeasured())


def erase_ball(panel, name, centre_lps, radius_mm):
    """Apply one click of the eraser to the vertebra `name` of the panel's results."""
    results = panel.logic.parameters.get_results()
    click_row(panel.ui.vertebraTree, get_segment_names(results).index(name))
    panel.correction.editor.setActiveEffectByName("Erase")
    panel.correction.editor.real.dab(to_ras(centre_lps), radius_mm)


def save_and_reopen(path):
    """Save, close and load the scene. The worker is slow to start, so it keeps running and only loses its cache."""
    assert slicer.mrmlScene.WriteToMRB(str(path))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations.get_worker(), "stop", lambda: None)
        slicer.mrmlScene.Clear(0)
    assert not slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    assert slicer.mrmlScene.ReadFromMRB(str(path), True)
    for results in find_all_results():
        results.store_attribute(Attribute.REVISION, None)


def run_documented_examples(page_name, namespace):
    """Execute the Python blocks of a page in docs/, in `namespace`."""
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page_name).read_text(encoding="utf-8"), re.S):
        exec(example, namespace)


def process_events():
    """Run one iteration of the event loop."""
    application.wait_until(iter([False, True]).__next__)


def get_node_ids():
    slicer.mrmlScene.GetSubjectHierarchyNode()  # The first call adds that node.
    return {node.GetID() for node in slicer.mrmlScene.GetNodes() if not node.GetSingletonTag()}


def find_worker_processes():
    """Return the launcher process and its Python child."""
    return [child for child in psutil.Process().children(recursive=True) if "main.py" in " ".join(child.cmdline())]


def have_exited(processes):
    """Wait until all `processes` have exited, and return whether their message directories were removed."""

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    application.wait_until(lambda: all(map(has_exited, processes)), 60)
    return not list(Path(slicer.app.temporaryPath).glob("SpineSynth-*"))
