"""The inputs of a landmark validation, in world coordinates, and the nodes that show its result.

The landmarks' markups node holds the report and the references to those nodes.
"""

import json
from collections.abc import Sequence

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkFiltersCore import vtkAssignAttribute, vtkGlyph3D
from vtkmodules.vtkFiltersSources import vtkSphereSource

from SpineSynthLib.anatomy.levels import LEVEL_NAMES, parse_segment_name
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import RAS_TO_LPS, Array
from SpineSynthLib.scene import report_tables, segments
from SpineSynthLib.scene.colour_table import add_legend, get_heat_colour_table
from SpineSynthLib.scene.mrml_utils import (
    Node,
    add_folder_item,
    add_node,
    fill_table,
    flip_lps_ras,
    get_parent_item,
    remove_node,
    set_parent_item,
    transform_surface_to_world,
)
from SpineSynthLib.scene.worker.coroutines import Steps
from SpineSynthLib.scene.worker.mesh_conversion import RAS_SIGNS, to_mesh
from SpineSynthLib.scene.worker.messages import Mesh, ValidationResponse
from SpineSynthLib.validation.validation_schema import ValidationReport

VALIDATION_ATTRIBUTE = "SpineSynth.Validation"
"""The name of the attribute that holds the report, and the reference role of the result nodes."""
TARGET_REFERENCE_ROLE = "SpineSynth.ValidatedOn"
DISTANCE_ARRAY_NAME = "Distance to the surface (mm)"
POINT_RADIUS_MM = 1.5
SCALE_STEP_MM = 2


def get_landmarks(markups: Node) -> tuple[tuple[str, ...], Array]:
    """Return the labels and the (n, 3) world positions in LPS of the defined control points of `markups`."""
    if not markups or not markups.IsA("vtkMRMLMarkupsNode"):
        raise InputError("Choose a point list with the landmarks.")
    defined_indices = [
        index
        for index in range(markups.GetNumberOfControlPoints())
        if markups.GetNthControlPointPositionStatus(index) == markups.PositionDefined
    ]
    labels = tuple(markups.GetNthControlPointLabel(index) for index in defined_indices)
    points_ras = [markups.GetNthControlPointPositionWorld(index) for index in defined_indices]
    return labels, flip_lps_ras(np.reshape(points_ras, (-1, 3)))


def collect_meshes(targets: Sequence[Node]) -> Steps[dict[int, Mesh]]:
    """Return the world-space meshes of the segmentation or model nodes `targets`, by VerSe number."""
    surfaces = []
    for node in targets:
        if node.IsA("vtkMRMLSegmentationNode"):
            node.CreateClosedSurfaceRepresentation()
            surfaces += [
                (level, node.GetClosedSurfaceInternalRepresentation(segment_id), node)
                for segment_id, level in segments.get_segment_levels(node).items()
            ]
        elif level := parse_segment_name(node.GetName()):
            surfaces.append((level, node.GetPolyData(), node))
        else:
            raise InputError("Each model must be named after its level, as L4.")
    meshes = {}
    for level, surface, node in surfaces:
        if level in meshes:
            raise InputError(f"Two surfaces are named {LEVEL_NAMES[level]}: rename one.")
        if surface and surface.GetNumberOfCells():
            meshes[level] = to_mesh(transform_surface_to_world(surface, node), RAS_SIGNS)
            yield None
    return meshes


def get_validation_report(markups: Node | None) -> ValidationReport | None:
    """Return the report of the latest validation of `markups`, if there is one."""
    return json.loads(markups.GetAttribute(VALIDATION_ATTRIBUTE) or "null") if markups else None


def was_validated_on(markups: Node | None, target: Node) -> bool:
    """Return whether the node `target` was the first target of the latest validation of `markups`."""
    return bool(markups and markups.GetNodeReference(TARGET_REFERENCE_ROLE) is target)


def show_validation(markups: Node, target: Node, response: ValidationResponse) -> None:
    """Replace the result nodes of `markups` with those of `response`. The control points are unchanged."""
    markups_name = markups.GetName()
    previous_nodes = [
        markups.GetNthNodeReference(VALIDATION_ATTRIBUTE, index)
        for index in range(markups.GetNumberOfNodeReferences(VALIDATION_ATTRIBUTE))
    ]
    if previous_nodes:
        folder_item = get_parent_item(previous_nodes[0])
    else:
        folder_item = add_folder_item(get_parent_item(markups), f"{markups_name} validation", expanded=False)
    for node in previous_nodes:
        remove_node(node)

    def add_result_node(class_name: str, title: str) -> Node:
        node = add_node(class_name, f"{markups_name} {title}", "validation")
        set_parent_item(folder_item, node)
        markups.AddNodeReferenceID(VALIDATION_ATTRIBUTE, node.GetID())
        return node

    _show_registered_points(add_result_node("vtkMRMLModelNode", "fitted"), response)
    fill_table(add_result_node("vtkMRMLTableNode", "distances"), *report_tables.make_distance_table(response.report))
    for entry in response.report["vertebrae"]:
        matrix_ras = slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ entry["matrix_lps"] @ RAS_TO_LPS)
        add_result_node("vtkMRMLLinearTransformNode", f"to {entry['name']}").SetMatrixTransformToParent(matrix_ras)
    markups.SetNodeReferenceID(TARGET_REFERENCE_ROLE, target.GetID())
    markups.SetAttribute(VALIDATION_ATTRIBUTE, json.dumps(response.report))


def _show_registered_points(model: Node, response: ValidationResponse) -> None:
    """Fill `model` with one sphere per registered landmark, coloured by its distance to the surface."""
    points = vtkPoints()
    points.SetData(numpy_to_vtk(flip_lps_ras(response.points_lps), deep=True))
    distances = numpy_to_vtk(response.distances_mm, deep=True)
    distances.SetName(DISTANCE_ARRAY_NAME)
    point_cloud = vtkPolyData()
    point_cloud.SetPoints(points)
    point_cloud.GetPointData().SetScalars(distances)
    sphere_source = vtkSphereSource()
    sphere_source.SetRadius(POINT_RADIUS_MM)
    glyph_filter = vtkGlyph3D()
    glyph_filter.SetInputData(point_cloud)
    glyph_filter.SetSourceConnection(sphere_source.GetOutputPort())
    glyph_filter.ScalingOff()
    glyph_filter.SetColorModeToColorByScalar()
    glyph_filter.Update()
    model.SetAndObservePolyData(glyph_filter.GetOutput())

    model.CreateDefaultDisplayNodes()
    display_node = model.GetDisplayNode()
    display_node.SetActiveScalar(DISTANCE_ARRAY_NAME, vtkAssignAttribute.POINT_DATA)
    display_node.SetAndObserveColorNodeID(get_heat_colour_table().GetID())
    display_node.SetScalarRangeFlag(display_node.UseManualScalarRange)
    display_node.SetScalarRange(0, (response.distances_mm.max() // SCALE_STEP_MM + 1) * SCALE_STEP_MM)
    display_node.SetScalarVisibility(True)
    display_node.SetVisibility2D(True)
    display_node.SetAmbient(0.3)
    add_legend(model, "Distance (mm)", "%.1f").AddViewNodeID("vtkMRMLViewNode1")
