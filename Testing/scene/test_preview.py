"""The preview's nodes and views. `worker/test_client.py` tests its removal after a job that does not finish."""

import zipfile

import numpy as np
import pytest
import slicer

from SpineSynthLib.scene.model_nodes import THREE_D_VIEW_ID
from SpineSynthLib.scene.preview import MODEL_NAME, BonePreview, is_preview_shown
from SpineSynthLib.scene.worker.mesh_conversion import to_mesh
from Testing.scene.helpers import add_volume, get_node_ids, to_ras

pytestmark = pytest.mark.slicer


@pytest.fixture
def mesh(surfaces):
    return to_mesh(surfaces[22])


@pytest.fixture
def camera_node(logic):
    """The camera of the first 3D view, which looks past the phantom."""
    nodes = [slicer.vtkMRMLViewNode(), slicer.vtkMRMLCameraNode()]
    for node in nodes:
        node.SetLayoutName("1")
    view_node, camera_node = map(slicer.mrmlScene.AddNode, nodes)
    assert view_node.GetID() == THREE_D_VIEW_ID
    camera_node.SetPosition(900, 500, 0)
    camera_node.SetFocalPoint(900, 0, 0)
    return camera_node


def test_preview_is_outlined_only_over_its_mr_and_is_not_selectable(mr, phantom_mr, mesh):
    slicer.util.setSliceViewerLayers(background=mr)
    other_mr = add_volume(phantom_mr, "Other")
    slicer.app.real.slices["Red"].GetSliceCompositeNode().SetBackgroundVolumeID(other_mr.GetID())
    BonePreview(mr).show(mesh)
    model = slicer.mrmlScene.GetFirstNodeByName(MODEL_NAME)
    assert slicer.util.arrayFromModelPoints(model) == pytest.approx(to_ras(mesh.points_lps))
    display_node = model.GetDisplayNode()
    assert display_node.GetVisibility2D()
    view_ids = [THREE_D_VIEW_ID, *(f"vtkMRMLSliceNode{name}" for name in ("Yellow", "Green", "Red"))]
    assert list(map(display_node.IsDisplayableInView, view_ids)) == [True, True, True, False]
    assert (model.GetHideFromEditors(), model.GetSelectable()) == (True, False)


def test_preview_is_not_saved_with_scene(mr, mesh, tmp_path):
    BonePreview(mr).show(mesh)
    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    assert is_preview_shown()
    with zipfile.ZipFile(tmp_path / "scene.mrb") as archive:
        assert not [name for name in archive.namelist() if name.endswith((".vtk", ".vtp"))]
        (scene_name,) = [name for name in archive.namelist() if name.endswith(".mrml")]
        assert b"SpineSynth preview" not in archive.read(scene_name)


@pytest.mark.parametrize("is_moved_by_user", [False, True])
def test_close_removes_nodes_and_restores_camera_unless_user_moved_it(mr, mesh, camera_node, is_moved_by_user):
    node_ids, preview = get_node_ids(), BonePreview(mr)
    preview.show(mesh)
    centre_ras = to_ras((mesh.points_lps.min(axis=0) + mesh.points_lps.max(axis=0)) / 2)
    assert camera_node.GetFocalPoint() == pytest.approx(centre_ras, abs=0.01)
    assert np.subtract(camera_node.GetPosition(), centre_ras) == pytest.approx((0, 500, 0), abs=0.01)
    if is_moved_by_user:
        camera_node.SetPosition(1, 2, 3)
    preview.close()
    assert camera_node.GetPosition() == ((1, 2, 3) if is_moved_by_user else (900, 500, 0))
    assert get_node_ids() == node_ids
