"""Helpers for MRML nodes, and conversion between them and `Volume`. Slicer uses RAS; the library uses LPS."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkStringArray
from vtkmodules.vtkCommonDataModel import vtkImageData, vtkPolyData
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform
from vtkmodules.vtkFiltersGeneral import vtkTransformFilter

from SpineSynthLib.imaging.volume import RAS_TO_LPS, Array, Grid, Volume

type Node = Any
"""A vtkMRMLNode, or another of Slicer's VTK objects; they have no type stubs."""

ROLE_ATTRIBUTE = "SpineSynth.Role"
"""The attribute that marks every node that SpineSynth creates. Its value is the node's role."""


def add_node(class_name: str, name: str, role: str) -> Node:
    """Add a node to the scene, with a unique name based on `name` and with `role` in `ROLE_ATTRIBUTE`."""
    node = slicer.mrmlScene.AddNewNodeByClass(class_name, slicer.mrmlScene.GenerateUniqueName(name))
    node.SetAttribute(ROLE_ATTRIBUTE, role)
    return node


def remove_node(node: Node) -> None:
    """Remove `node` and its display nodes. Slicer alone keeps a display node that a colour legend references."""
    if node.IsA("vtkMRMLDisplayableNode"):
        display_nodes = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
        for display_node in reversed(display_nodes):
            if display_node:
                slicer.mrmlScene.RemoveNode(display_node)
    slicer.mrmlScene.RemoveNode(node)


def get_hierarchy_item(node: Node) -> int:
    """Return the ID of the subject hierarchy item of `node`, creating the item if necessary."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    return hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)


def get_parent_item(node: Node) -> int:
    """Return the ID of the subject hierarchy item that contains `node`."""
    return slicer.mrmlScene.GetSubjectHierarchyNode().GetItemParent(get_hierarchy_item(node))


def add_folder_item(parent_item: int, name: str, expanded: bool = True) -> int:
    """Add a subject hierarchy folder under `parent_item`, and return its item ID."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    folder_item = hierarchy.CreateFolderItem(parent_item, hierarchy.GenerateUniqueItemName(name))
    hierarchy.SetItemExpanded(folder_item, expanded)
    return folder_item


def set_parent_item(parent_item: int, node: Node) -> None:
    """Move `node` under `parent_item` in the subject hierarchy."""
    slicer.mrmlScene.GetSubjectHierarchyNode().SetItemParent(get_hierarchy_item(node), parent_item)


def is_in_scene(node: Node) -> bool:
    """Return whether `node` itself, and not a later node with the same ID, is in the scene."""
    return slicer.mrmlScene.GetNodeByID(node.GetID()) is node


def get_voxel_array(image: vtkImageData) -> Array:
    """Return a zyx view of the scalars of `image`. The view holds a reference to their buffer."""
    return vtk_to_numpy(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1])


def fill_image(image: vtkImageData, array: Array, start_xyz: Sequence[int] = (0, 0, 0)) -> vtkImageData:
    """Copy the zyx `array` into `image`, with an extent that begins at `start_xyz`, and return `image`."""
    extent = []
    for start, size in zip(start_xyz, array.shape[::-1], strict=True):
        extent += [start, start + size - 1]
    image.SetExtent(extent)
    image.GetPointData().SetScalars(numpy_to_vtk(array.ravel(), deep=True))
    return image


def get_image_grid(image: vtkImageData, get_ijk_to_ras: Callable[[vtkMatrix4x4], object]) -> Grid:
    """Return the grid of `image`, whose extent need not begin at 0. `get_ijk_to_ras` fills its matrix argument."""
    ijk_to_ras = vtkMatrix4x4()
    get_ijk_to_ras(ijk_to_ras)
    ijk_to_lps = RAS_TO_LPS @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)
    ijk_to_lps[:, 3] = ijk_to_lps @ [*image.GetExtent()[::2], 1]
    return Grid(image.GetDimensions()[::-1], ijk_to_lps)


def get_node_volume(node: Node) -> Volume:
    """Return the volume of a scalar volume node, ignoring its parent transform. The voxels are not copied."""
    image = node.GetImageData()
    return Volume(get_voxel_array(image), get_image_grid(image, node.GetIJKToRASMatrix).ijk_to_lps)


def to_ras_matrix(ijk_to_lps: Array) -> vtkMatrix4x4:
    """Convert a (4, 4) IJK-to-LPS array to the IJK-to-RAS matrix that Slicer expects."""
    return slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ ijk_to_lps)


def get_transform_to_world(node: Node) -> vtkGeneralTransform:
    """Return the concatenation of all parent transforms of `node`."""
    transform = vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(node.GetParentTransformNode(), None, transform)
    return transform


def transform_surface_to_world(surface: vtkPolyData, node: Node) -> vtkPolyData:
    """Return a copy of `surface` with the parent transforms of `node` applied."""
    transform_filter = vtkTransformFilter()
    transform_filter.SetTransform(get_transform_to_world(node))
    transform_filter.SetInputData(surface)
    transform_filter.Update()
    return transform_filter.GetOutput()


def fill_table(node: Node, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Replace the content of the table `node`, and lock it against editing."""
    columns = [vtkStringArray() for _ in headings]
    for row in rows:
        for column, cell in zip(columns, row, strict=True):
            column.InsertNextValue(cell)
    with slicer.util.NodeModify(node):
        node.RemoveAllColumns()
        for column, heading in zip(columns, headings, strict=True):
            column.SetName(heading)
            node.AddColumn(column)
        node.SetUseColumnTitleAsColumnHeader(True)
        node.SetLocked(True)


def flip_lps_ras(points: Sequence[float] | Array) -> Array:
    """Convert (..., 3) `points` from LPS to RAS, or from RAS to LPS."""
    return np.asarray(points, float) * (-1, -1, 1)
