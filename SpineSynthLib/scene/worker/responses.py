"""Conversion of the library's results to the responses that Slicer loads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial import KDTree
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkFiltersCore import vtkClipPolyData

from SpineSynthLib.anatomy.corrections.proposals import RADIUS_VOXELS
from SpineSynthLib.anatomy.corrections.spot_search import find_spots
from SpineSynthLib.anatomy.label_resampling import transfer_level_labels
from SpineSynthLib.anatomy.segmentation.thresholding import apply_bone_window
from SpineSynthLib.imaging.meshes import extract_label_surface, get_points_and_faces
from SpineSynthLib.imaging.volume import EMPTY_BOX, Array, Box, Volume, compute_bounding_box, merge_boxes, offset_box
from SpineSynthLib.pipeline import Result
from SpineSynthLib.reporting.result_state import encode_state
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.reporting.review_map import compute_review_values
from SpineSynthLib.reporting.volume_encoding import VOLUME_ENCODINGS, encode_volumes
from SpineSynthLib.scene.planning.handlers import make_planning_response
from SpineSynthLib.scene.worker.mesh_conversion import to_mesh
from SpineSynthLib.scene.worker.messages import (
    CORRECTED_ROLES,
    LabelImportResponse,
    MeasurementResponse,
    SegmentGeometry,
    SynthesisResponse,
    UncertaintyRange,
    VolumePatch,
)
from SpineSynthLib.scene.worker.sessions import Session, cache_session
from SpineSynthLib.scene.worker.spot_encoding import SpotRecord, encode_spots

CUT_MARGIN_MM = 5
SPINE_MARGIN_VOXELS = 10
THRESHOLD_PERCENTILE, MAXIMUM_PERCENTILE = 80, 99.8
PERCENTILE_STRIDE = 7
RANGE_STEP_HU = 20


def make_synthesis_response(result: Result) -> SynthesisResponse:
    """Return `result`, with or without corrections, as a response, and cache it for the first edit."""
    spine, scanned_mask = result.spine, result.scanned.array
    with ThreadPoolExecutor(1) as executor:
        spots = executor.submit(_find_spot_records, result)
        state = encode_state(result, spine)
        displayed = _encode_displayed_volumes(result, np.s_[:, :, :], CORRECTED_ROLES if result.baseline else ())
        geometry = _make_segment_geometry(spine.labels, spine.surfaces)
    for role in state.keys() & {*CORRECTED_ROLES, "normalised"}:  # These are extrapolated outside the scan.
        state[role].array[~scanned_mask] = VOLUME_ENCODINGS[role].outside_value
    session = Session(state, spine, result)
    cache_session(session)
    displayed, patch = state | displayed, None
    if result.baseline:  # Otherwise there are no corrections, and `state` has the displayed voxels.
        is_changed = np.any([displayed[role].array != state[role].array for role in CORRECTED_ROLES], axis=0)
        patch = make_patch(result, compute_bounding_box(is_changed)) if is_changed.any() else None
    spine_box = compute_bounding_box(spine.labels.array > 0, SPINE_MARGIN_VOXELS)
    return SynthesisResponse(
        volumes=displayed | session.volumes,
        uncertainty_ranges={
            role: _compute_uncertainty_range(displayed[role].array[spine_box][scanned_mask[spine_box]])
            for role in ("epistemic", "aleatoric")
        },
        geometry=geometry,
        measurement=make_measurement_response(session, patch),
        spots=spots.result(),
        run_metadata=result.run_metadata,
    )


def _find_spot_records(result: Result) -> list[SpotRecord]:
    spine = result.spine
    box = spine.labels.find_nonzero_box(RADIUS_VOXELS) or EMPTY_BOX
    labels = spine.labels.crop(box)
    spots = find_spots(
        labels,
        result.bone.crop(box).array,
        spine.bodies.crop(box).array,
        result.report["curves"],
        scanned=result.scanned.crop(box).array,
        corrected=result.corrected.crop(box).array,
    )
    return encode_spots(spots, labels)


def make_label_response(spine: MeasuredSpine) -> LabelImportResponse:
    """Return `spine` as a response whose segments keep the voxels and the grid of the measured label map."""
    labels = transfer_level_labels(spine.input_labels, spine.labels) if spine.input_labels else spine.labels
    soft_tissue = spine.metadata.soft_tissue
    session = Session({} if soft_tissue is None else {"soft_tissue": labels.with_array(soft_tissue.array)}, spine, None)
    cache_session(session)
    geometry = _make_segment_geometry(labels, spine.surfaces)
    return LabelImportResponse(session.volumes, geometry, make_measurement_response(session, None))


def make_measurement_response(session: Session, patch: VolumePatch | None) -> MeasurementResponse:
    spine, cut_surfaces = session.spine, {}
    for label, cut_surface in spine.cuts.items():
        clipped = _clip_cut_surface(cut_surface, spine.surfaces[label])
        if clipped.GetNumberOfCells():
            cut_surfaces[label] = to_mesh(clipped)
    return MeasurementResponse(spine.report, cut_surfaces, make_planning_response(spine), session.revision, patch)


def make_patch(result: Result, box: Box) -> VolumePatch:
    """Return the voxels of all displayed volumes in `box`."""
    return VolumePatch(box, {role: volume.array for role, volume in _encode_displayed_volumes(result, box).items()})


def find_changed_box(previous: Result, result: Result) -> Box | None:
    """Return the bounding box of the voxels whose displayed values can differ between two results, if there are any."""
    label_maps = previous.spine.labels, result.spine.labels, result.get_baseline(result.spine).labels
    box = merge_boxes(*(labels.find_nonzero_box(SPINE_MARGIN_VOXELS) for labels in label_maps))
    is_changed = (previous.spine.labels.crop(box).array > 0) != (result.spine.labels.crop(box).array > 0)
    for role in (*CORRECTED_ROLES, "bone"):
        is_changed |= getattr(previous, role).crop(box).array != getattr(result, role).crop(box).array
    return offset_box(compute_bounding_box(is_changed), box) if is_changed.any() else None


def _encode_displayed_volumes(result: Result, box: Box, roles: Sequence[str] = CORRECTED_ROLES) -> dict[str, Volume]:
    """Return `box` of the review map, of the editor's source volume, and of the volumes of `roles`."""
    grid, box = result.scanned.grid.crop(box), result.scanned.grid.clip_box(box)
    arrays = {role: np.empty(grid.shape_zyx, VOLUME_ENCODINGS[role].dtype) for role in (*roles, "review", "source")}
    for slab in map(grid.clip_box, grid.split_into_slabs()):
        region = offset_box(slab, box)
        volumes = {role: getattr(result, role).crop(region) for role in {*roles, "ct", "epistemic"}}
        review = compute_review_values(
            result.spine.labels.crop(region).array, result.bone.crop(region).array, volumes["epistemic"].array
        )
        volumes |= {"review": volumes["ct"].with_array(review), "source": apply_bone_window(volumes["ct"])}
        encoded = encode_volumes({role: volumes[role] for role in arrays}, result.scanned.crop(region).array)
        for role, array in arrays.items():
            array[slab] = encoded[role].array
    return {role: Volume(array, grid.ijk_to_lps) for role, array in arrays.items()}


def extract_segment_geometry(labels: Volume) -> SegmentGeometry:
    present_labels = np.unique(labels.array[labels.array > 0]).tolist()
    return _make_segment_geometry(labels, {label: extract_label_surface(labels, label) for label in present_labels})


def _make_segment_geometry(labels: Volume, surfaces: dict[int, vtkPolyData]) -> SegmentGeometry:
    return SegmentGeometry(labels, {label: to_mesh(surface) for label, surface in surfaces.items()})


def _clip_cut_surface(cut_surface: vtkPolyData, vertebra_surface: vtkPolyData) -> vtkPolyData:
    """Return the part of `cut_surface` within `CUT_MARGIN_MM` of the vertebra; the rest would occlude the spine."""
    vertebra_points, _ = get_points_and_faces(vertebra_surface)
    cut_points, _ = get_points_and_faces(cut_surface)
    distances_mm, _ = KDTree(vertebra_points[::4]).query(cut_points)
    cut_surface.GetPointData().SetScalars(numpy_to_vtk(distances_mm, deep=True))
    clip_filter = vtkClipPolyData()
    clip_filter.SetInputData(cut_surface)
    clip_filter.SetValue(CUT_MARGIN_MM)
    clip_filter.InsideOutOn()
    clip_filter.Update()
    return clip_filter.GetOutput()


def _compute_uncertainty_range(values_hu: Array) -> UncertaintyRange:
    """Return two percentiles of the 1D `values_hu`, rounded up to 1 HU and to `RANGE_STEP_HU`."""
    threshold_hu, maximum_hu = np.percentile(values_hu[::PERCENTILE_STRIDE], (THRESHOLD_PERCENTILE, MAXIMUM_PERCENTILE))
    return UncertaintyRange(int(threshold_hu) + 1, (int(maximum_hu) // RANGE_STEP_HU + 1) * RANGE_STEP_HU)
