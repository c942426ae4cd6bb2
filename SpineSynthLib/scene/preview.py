"""The temporary model that shows a coarse surface of the bone while a synthesis runs."""

import numpy as np
import slicer

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.scene.model_nodes import THREE_D_VIEW_ID
from SpineSynthLib.scene.mrml_utils import ROLE_ATTRIBUTE, Node, is_in_scene, remove_node
from SpineSynthLib.scene.worker.mesh_conversion import RAS_SIGNS, to_surface
from SpineSynthLib.scene.worker.messages import Mesh

PREVIEW_ROLE = "preview"
MODEL_NAME = "SpineSynth preview (coarse bone)"
PREVIEW_COLOUR = (0.55, 0.75, 1.0)
OUTLINE_WIDTH_PX = 2

type CameraPose = tuple[tuple[float, ...], tuple[float, ...]]
"""The position and the focal point of a camera, in RAS."""


class BonePreview:
    """The preview of the volume node `mr`. It is hidden from node selectors and is not saved with the scene."""

    def __init__(self, mr: Node) -> None:
        self._mr = mr
        self._model: Node | None = None
        self._camera_move: tuple[Node, CameraPose, CameraPose] | None = None

    def show(self, mesh: Mesh) -> None:
        """Show `mesh` in the 3D view, and its outline in the slice views whose background is the MR."""
        display_node = _add_temporary_node("vtkMRMLModelDisplayNode", "SpineSynth preview display")
        display_node.SetColor(*PREVIEW_COLOUR)
        display_node.SetVisibility2D(True)
        display_node.SetSliceIntersectionThickness(OUTLINE_WIDTH_PX)
        for view_id in (THREE_D_VIEW_ID, *_find_slice_view_ids(self._mr)):
            display_node.AddViewNodeID(view_id)
        self._model = _add_temporary_node("vtkMRMLModelNode", MODEL_NAME)
        self._model.SetAndObserveDisplayNodeID(display_node.GetID())
        surface = to_surface(mesh, RAS_SIGNS)
        self._model.SetAndObservePolyData(surface)
        self._pan_camera(np.reshape(surface.GetBounds(), (3, 2)))

    def close(self) -> None:
        """Remove the model, and move the camera back unless the user has moved it since `show`."""
        if not (self._model and is_in_scene(self._model)):
            return
        remove_node(self._model)
        if self._camera_move:
            camera_node, original_pose, preview_pose = self._camera_move
            if _get_camera_pose(camera_node) == preview_pose:
                _set_camera_pose(camera_node, original_pose)

    def _pan_camera(self, bounds_ras: Array) -> None:
        """Centre the 3D view on the (3, 2) `bounds_ras`, unless they contain its focal point."""
        view_node = slicer.mrmlScene.GetNodeByID(THREE_D_VIEW_ID)
        for camera_node in slicer.util.getNodesByClass("vtkMRMLCameraNode"):
            if view_node and camera_node.GetLayoutName() == view_node.GetLayoutName():
                original_pose = position, focal_point = _get_camera_pose(camera_node)
                if (np.clip(focal_point, *bounds_ras.T) != focal_point).any():
                    centre = bounds_ras.mean(axis=1)
                    _set_camera_pose(camera_node, (tuple(centre + position - focal_point), tuple(centre)))
                    self._camera_move = camera_node, original_pose, _get_camera_pose(camera_node)


def is_preview_shown() -> bool:
    """Return whether the scene has the model of a `BonePreview`."""
    return bool(slicer.mrmlScene.GetFirstNodeByName(MODEL_NAME))


def _add_temporary_node(class_name: str, name: str) -> Node:
    """Add a node whose flags are set beforehand: the subject hierarchy reads them when the node is added."""
    node = getattr(slicer, class_name)()
    node.SetName(name)
    node.SetAttribute(ROLE_ATTRIBUTE, PREVIEW_ROLE)
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    node.SetSelectable(False)  # Markups do not snap to it.
    return slicer.mrmlScene.AddNode(node)


def _find_slice_view_ids(background: Node) -> list[str]:
    layout_names = {
        composite_node.GetLayoutName()
        for composite_node in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode")
        if composite_node.GetBackgroundVolumeID() == background.GetID()
    }
    slice_nodes = slicer.util.getNodesByClass("vtkMRMLSliceNode")
    return [slice_node.GetID() for slice_node in slice_nodes if slice_node.GetLayoutName() in layout_names]


def _get_camera_pose(camera_node: Node) -> CameraPose:
    return camera_node.GetPosition(), camera_node.GetFocalPoint()


def _set_camera_pose(camera_node: Node, pose: CameraPose) -> None:
    position, focal_point = pose
    with slicer.util.NodeModify(camera_node):
        camera_node.SetPosition(position)
        camera_node.SetFocalPoint(focal_point)
    camera_node.ResetClippingRange()
