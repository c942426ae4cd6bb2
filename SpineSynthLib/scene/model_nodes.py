"""Model nodes that annotate results: tubes and surfaces that share the segmentation's parent transform."""

from collections.abc import Iterable, Sequence

import numpy as np
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkFiltersCore import vtkAppendPolyData, vtkTubeFilter
from vtkmodules.vtkFiltersSources import vtkLineSource

from SpineSynthLib.scene.mrml_utils import Node, flip_lps_ras
from SpineSynthLib.scene.result_nodes import Results

type Colour = tuple[float, float, float]

THREE_D_VIEW_ID = "vtkMRMLViewNode1"
CORONAL_AND_3D_VIEW_IDS = ("vtkMRMLSliceNodeGreen", THREE_D_VIEW_ID)


def make_tube(
    end_points_lps: Sequence[Sequence[float]], overhang_mm: float, radius_mm: float, side_count: int = 8
) -> vtkPolyData:
    """Return a closed tube in RAS through two distinct points, extended by `overhang_mm` at each end."""
    start, end = flip_lps_ras(np.array(end_points_lps))
    overhang = (end - start) / np.linalg.norm(end - start) * overhang_mm
    line_source = vtkLineSource()
    line_source.SetPoint1(*(start - overhang))
    line_source.SetPoint2(*(end + overhang))
    tube_filter = vtkTubeFilter()
    tube_filter.SetInputConnection(line_source.GetOutputPort())
    tube_filter.SetRadius(radius_mm)
    tube_filter.SetNumberOfSides(side_count)
    tube_filter.CappingOn()
    tube_filter.Update()
    return tube_filter.GetOutput()


def update_model(
    results: Results, role: str, title: str, colour: Colour, surfaces: Iterable[vtkPolyData]
) -> tuple[Node, bool]:
    """Set the model of `role` to the union of `surfaces`. Return its display node, and whether that is new."""
    append_filter = vtkAppendPolyData()
    append_filter.AddInputData(vtkPolyData())  # The filter needs an input even if `surfaces` is empty.
    for surface in surfaces:
        append_filter.AddInputData(surface)
    append_filter.Update()
    node = results.get_or_create_node(role, "vtkMRMLModelNode", title)
    node.SetAndObservePolyData(append_filter.GetOutput())
    node.SetAndObserveTransformNodeID(results.segmentation.GetTransformNodeID())
    is_new = not node.GetDisplayNode()
    if is_new:
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetColor(*colour)
        node.GetDisplayNode().SetVisibility2D(True)
    return node.GetDisplayNode(), is_new


def update_line_model(results: Results, role: str, title: str, colour: Colour, tubes: list[vtkPolyData]) -> None:
    """Like `update_model`, for `tubes` that appear in the 3D view and are projected into the coronal view."""
    display_node, is_new = update_model(results, role, title, colour, tubes)
    if is_new:
        display_node.SetSliceDisplayModeToProjection()
        display_node.SetAmbient(0.6)
        restrict_to_coronal_and_3d_views(display_node)


def restrict_to_coronal_and_3d_views(display_node: Node) -> None:
    for view_id in CORONAL_AND_3D_VIEW_IDS:
        display_node.AddViewNodeID(view_id)
