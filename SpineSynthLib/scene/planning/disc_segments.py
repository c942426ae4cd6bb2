"""The discs and the canal, as a segmentation node of their own, so that editing a vertebra never affects them."""

import zlib

import numpy as np
import slicer
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib.anatomy.levels import CANAL_COLOUR, CANAL_LABEL, DISC_COLOUR, LEVEL_NAMES, get_disc_name
from SpineSynthLib.imaging.meshes import extract_label_surface
from SpineSynthLib.imaging.volume import Volume, compute_bounding_box
from SpineSynthLib.scene import segments
from SpineSynthLib.scene.mrml_utils import Node, get_voxel_array
from SpineSynthLib.scene.result_nodes import ATTRIBUTE_PREFIX, Results
from SpineSynthLib.scene.worker.mesh_conversion import RAS_SIGNS, to_mesh, to_surface

DISCS_ROLE = "discs"
CHECKSUM_ATTRIBUTE = "DiscChecksums"
FILL_OPACITY = 0.3
CANAL_OPACITY_3D = 0.6


def update_disc_segments(results: Results, labels: Volume | None) -> None:
    """Show `labels`, a `PlanningResponse.discs_and_canal`, as segments. A new node is hidden.

    If the user has edited the previous segments, their node is kept as the user's, and a new one is created.
    """
    node = results.get_node(DISCS_ROLE)
    if not (node or labels):
        return
    names = _get_segment_names(labels, [entry["label"] for entry in results.report["vertebrae"]]) if labels else {}
    checksums = _compute_segment_checksums(labels, names) if labels else {}
    stored = results.load_attribute(CHECKSUM_ATTRIBUTE)
    if node and stored["segments"] == checksums:
        node.SetAndObserveTransformNodeID(results.segmentation.GetTransformNodeID())
        return

    is_visible = bool(node and node.GetDisplayVisibility())
    surfaces: dict[int | None, vtkPolyData] = {}
    if node and stored["voxels"] != _compute_voxel_checksum(node):
        node.SetName(slicer.mrmlScene.GenerateUniqueName(f"{node.GetName()} (edited)"))
        node.SetDisplayVisibility(False)
        results.link_node(f"{DISCS_ROLE}.{node.GetID()}", node)
        results.segmentation.RemoveNodeReferenceIDs(ATTRIBUTE_PREFIX + DISCS_ROLE)
    elif is_visible:  # An edit of a vertebra changes few segments, and converting all of them takes 0.5 s.
        for segment_id, segment in segments.get_segments(node).items():
            surfaces[stored["segments"].get(segment_id)] = segment.GetRepresentation(segments.SURFACE_REPRESENTATION)
    node = results.get_or_create_node(DISCS_ROLE, "vtkMRMLSegmentationNode", "discs and canal")
    node.SetAndObserveTransformNodeID(results.segmentation.GetTransformNodeID())
    if not node.GetDisplayNode():
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetOpacity2DFill(FILL_OPACITY)
        node.GetSegmentation().SetConversionParameter("Smoothing factor", segments.SMOOTHING_FACTOR)
    with slicer.util.NodeModify(node):
        node.GetSegmentation().RemoveAllSegments()
        if labels:
            _add_segments(node, labels, names, {name: surfaces.get(checksums[name]) for name in checksums if surfaces})
    results.store_attribute(CHECKSUM_ATTRIBUTE, {"segments": checksums, "voxels": _compute_voxel_checksum(node)})
    show_discs(results, is_visible)


def show_discs(results: Results, visible: bool) -> None:
    """Show or hide the discs and the canal. Their surfaces are computed only when they are shown."""
    if node := results.get_node(DISCS_ROLE):
        if visible:
            node.CreateClosedSurfaceRepresentation()
        node.SetDisplayVisibility(visible)


def _get_segment_names(labels: Volume, vertebra_labels: list[int]) -> dict[int, str]:
    """Return the segment name of each value in `labels`, in cranial-to-caudal order with the canal last."""
    voxel_counts = np.bincount(labels.array[labels.array > 0], minlength=CANAL_LABEL + 1)
    names = {label: f"{get_disc_name(label, vertebra_labels)} disc" for label in LEVEL_NAMES if voxel_counts[label]}
    if voxel_counts[CANAL_LABEL]:
        names[CANAL_LABEL] = "Spinal canal"
    return names


def _compute_segment_checksums(labels: Volume, names: dict[int, str]) -> dict[str, int]:
    """Return a CRC-32 of each segment's voxel positions, by name."""
    indices = np.flatnonzero(labels.array > 0)
    values = labels.array.take(indices)
    grid_checksum = zlib.crc32(repr((labels.array.shape, labels.ijk_to_lps.tolist())).encode())
    return {name: zlib.crc32(indices[values == label].data, grid_checksum) for label, name in names.items()}


def _add_segments(node: Node, labels: Volume, names: dict[int, str], surfaces: dict[str, vtkPolyData | None]) -> None:
    """Add a segment per item of `names`. Those in `surfaces` get that surface, or a new one for None."""
    segmentation = node.GetSegmentation()
    segments.set_reference_grid(segmentation, labels.grid)
    image = segments.to_oriented_image(labels)
    for label, name in names.items():
        segment = slicer.vtkSegment()
        segment.SetName(name)
        segment.SetColor(*(CANAL_COLOUR if label == CANAL_LABEL else DISC_COLOUR))
        segment.SetLabelValue(label)
        segment.AddRepresentation(segments.LABELMAP_REPRESENTATION, image)
        if name in surfaces:
            surface = surfaces[name] or to_surface(to_mesh(extract_label_surface(labels, label)), RAS_SIGNS)
            segment.AddRepresentation(segments.SURFACE_REPRESENTATION, surface)
        segmentation.AddSegment(segment, name)
        if label == CANAL_LABEL:
            node.GetDisplayNode().SetSegmentOpacity3D(name, CANAL_OPACITY_3D)


def _compute_voxel_checksum(node: Node) -> int:
    """Return a CRC-32 of the non-zero voxels of all layers of `node`, which survives saving and loading."""
    segmentation, checksum = node.GetSegmentation(), 0
    for layer_index in range(segmentation.GetNumberOfLayers()):
        image = segmentation.GetLayerDataObject(layer_index)
        if not image.IsEmpty() and (voxels := get_voxel_array(image)).any():
            checksum = zlib.crc32(voxels[compute_bounding_box(voxels != 0)].astype(np.uint8).tobytes(), checksum)
    return checksum
