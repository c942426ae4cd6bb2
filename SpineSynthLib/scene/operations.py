"""The operations that the panel and `SpineSynthLogic` share. Those that call the worker are coroutines."""

import logging
import shutil
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import slicer

from SpineSynthLib.anatomy.label_schemes import LabelScheme
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import RAS_TO_LPS, Grid
from SpineSynthLib.reporting.report_schema import Measurements, Report
from SpineSynthLib.scene import segments, validation_nodes
from SpineSynthLib.scene.input_volume import get_dicom_instance_uid, read_displayed_volume
from SpineSynthLib.scene.measurement_nodes import show_measurements
from SpineSynthLib.scene.mrml_utils import ROLE_ATTRIBUTE, Node, is_in_scene
from SpineSynthLib.scene.planning import screw_nodes
from SpineSynthLib.scene.preview import BonePreview
from SpineSynthLib.scene.result_loader import load_directory_into_scene, load_labels_into_scene, load_results_into_scene
from SpineSynthLib.scene.result_nodes import Attribute, Results
from SpineSynthLib.scene.result_volumes import get_uncorrected_volumes
from SpineSynthLib.scene.transform_tracking import get_volume_pose
from SpineSynthLib.scene.worker.client import CancelledError, WorkerClient
from SpineSynthLib.scene.worker.coroutines import Steps
from SpineSynthLib.scene.worker.messages import (
    REQUIRED_ROLES,
    BatchRequest,
    ExportRequest,
    LabelImportRequest,
    MeasurementRequest,
    OpenRequest,
    SceneState,
    SegmentationSnapshot,
    SynthesisRequest,
    ValidationRequest,
)
from SpineSynthLib.settings import Settings
from SpineSynthLib.validation.validation_schema import ValidationReport
from SpineSynthLib.warning_codes import WarningCode, make_warning

if TYPE_CHECKING:
    from SpineSynthLib.batch import Row

logger = logging.getLogger(__name__)


@cache
def get_worker() -> WorkerClient:
    """Return the application's one worker client. Its process stops when the scene closes."""
    worker = WorkerClient(shutil.which("PythonSlicer") or "PythonSlicer", slicer.app.temporaryPath)
    slicer.mrmlScene.AddObserver(slicer.mrmlScene.StartCloseEvent, lambda *_: worker.stop())
    return worker


def synthesize_results(mr: Node, region: Node | None, settings: Settings) -> Steps[Results]:
    """Run the pipeline on the volume node `mr`, cropped to the markups ROI `region`, and add the result nodes."""
    if not mr or not mr.IsA("vtkMRMLVolumeNode"):
        raise InputError("Choose an MR volume first.")
    if mr.GetAttribute(ROLE_ATTRIBUTE):
        raise InputError("This volume is one of SpineSynth's results: choose the MR.")
    reference_pose = get_volume_pose(mr)
    scan = yield from read_displayed_volume(mr, region)
    with closing(BonePreview(mr)) as preview:
        response = yield from get_worker().call(SynthesisRequest(scan, settings), preview.show)
        return (yield from load_results_into_scene(mr, scan.grid, response, reference_pose))


def import_label_map(label_map: Node, scheme: LabelScheme = LabelScheme.AUTO) -> Steps[Results]:
    """Copy the vertebrae of the node `label_map`, whose values follow `scheme`, into a new segmentation."""
    labels = yield from read_displayed_volume(label_map)
    response = yield from get_worker().call(LabelImportRequest(labels, scheme))
    return load_labels_into_scene(label_map, response)


def open_results(directory: Path) -> Steps[Results]:
    """Load the result in `directory` as new nodes."""
    directory = directory.resolve()
    response = yield from get_worker().call(OpenRequest(directory))
    results = yield from load_directory_into_scene(directory, response)
    screw_nodes.adopt_edited_screws(results, response.content.measurement.measurements)
    results.store_attribute(Attribute.SOURCE_ROLES, list(get_uncorrected_volumes(results)))
    if not response.has_newer_labels:
        results.store_attribute(Attribute.SAVED_FINGERPRINT, compute_content_fingerprint(results))
    return results


def measure_results(results: Results, force: bool = False) -> Steps[Report]:
    """Apply the corrections of `results` to all their nodes, unless those are current, and return the report.

    If all edits have been undone, the original measurements are restored. `force` also measures current results.
    """
    while True:
        snapshot = results.get_snapshot()
        fingerprint = segments.compute_fingerprint(snapshot)
        if not force and results.get_matching_measurements(Attribute.LATEST_MEASUREMENTS, fingerprint):
            return results.report
        state = _get_scene_state(results, snapshot)
        yield None
        response = yield from get_worker().call(MeasurementRequest(state))
        if response is None and _has_revision(results, state):
            response = yield from get_worker().call(MeasurementRequest(_add_volumes(results, state)))
        if response and _has_revision(results, state):
            break
        logger.debug("Another measurement finished first, so this response is not applicable")
    original_measurements = results.get_matching_measurements(Attribute.ORIGINAL_MEASUREMENTS, fingerprint)
    if original_measurements and _is_complete(original_measurements):
        logger.debug("The segmentation is unedited; restoring the original measurements")
        response = replace(response, measurements=original_measurements)
    show_measurements(results, response, fingerprint)
    if original_measurements:
        results.store_attribute(Attribute.ORIGINAL_MEASUREMENTS, results.load_attribute(Attribute.LATEST_MEASUREMENTS))
    return results.report


def export_results(results: Results, output_directory: Path, settings: Settings) -> Steps[Report]:
    """Write `results`, with the user's corrections, to `output_directory`, and return the report as written."""
    output_directory = output_directory.resolve()
    yield from measure_results(results, force=not _is_complete(results.report))
    while not results.isMeasured():  # The user edited meanwhile.
        yield from measure_results(results)
    content_fingerprint = compute_content_fingerprint(results)
    request = _make_export_request(results, output_directory, settings)
    report = yield from get_worker().call(request)
    if report is None:
        report = yield from get_worker().call(replace(request, state=_add_volumes(results, request.state)))
    assert report
    if output_directory == results.directory:
        results.store_attribute(Attribute.SAVED_FINGERPRINT, content_fingerprint)
        results.store_attribute(Attribute.SOURCE_CHECKSUM, report["checksum"])
    return report


def compute_content_fingerprint(results: Results) -> int:
    """Return a CRC-32 of all that the user can correct: the vertebrae, the end vertebrae and the screws."""
    screws_text = repr(screw_nodes.get_edited_screws(results))
    return zlib.crc32(screws_text.encode(), segments.compute_fingerprint(results.get_snapshot()))


def validate_landmarks(
    markups: Node, targets: Sequence[Node], output_directory: Path | None
) -> Steps[ValidationReport]:
    """Register the point list `markups` to the segmentation or model nodes `targets`, and show the result."""
    landmark_labels, points_lps = validation_nodes.get_landmarks(markups)
    truncated_labels = []
    for node in targets:
        if node.IsA("vtkMRMLSegmentationNode"):
            truncated_labels += [entry["label"] for entry in Results(node).report["vertebrae"] if entry["truncated"]]
    meshes = yield from validation_nodes.collect_meshes(targets)
    request = ValidationRequest(
        landmark_labels=landmark_labels,
        points_lps=points_lps,
        meshes=meshes,
        truncated_labels=truncated_labels,
        output_directory=output_directory.absolute() if output_directory else None,
    )
    response = yield from get_worker().call(request)
    if is_in_scene(markups):
        validation_nodes.show_validation(markups, targets[0], response)
    return response.report


def run_batch(input_directory: Path, output_directory: Path, settings: Settings) -> "Steps[list[Row]]":
    """Process all scans in `input_directory` in the worker, and return one row per scan."""
    request = BatchRequest(input_directory.absolute(), output_directory.absolute(), settings)
    return (yield from get_worker().call(request))


def _is_complete(measurements: Measurements) -> bool:
    """Return False for the measurements of a scene from version 0.1.0, which have no pedicles and no discs."""
    return all("pedicles" in entry for entry in measurements["vertebrae"])


def _get_scene_state(results: Results, snapshot: SegmentationSnapshot) -> SceneState:
    roles = frozenset(get_uncorrected_volumes(results))
    run_metadata = results.get_run_metadata()
    if run_metadata and not roles >= {*REQUIRED_ROLES, "labels"}:  # The worker has no labels to compare with.
        original_fingerprint = results.load_attribute(Attribute.ORIGINAL_MEASUREMENTS)["fingerprint"]
        is_edited = original_fingerprint != segments.compute_fingerprint(replace(snapshot, end_vertebrae=()))
        run_metadata["edited"] = run_metadata.get("edited", False) or is_edited
    scan_grid = original_grid = None
    if stored_grid := results.load_attribute(Attribute.SCAN_GRID):
        scan_grid = Grid(tuple(stored_grid[0]), np.array(stored_grid[1]))
    if not np.array_equal(results.get_hardened_transform(), np.eye(4)):
        original_grid = Grid(
            snapshot.grid.shape_zyx, RAS_TO_LPS @ results.load_attribute(Attribute.ORIGINAL_IJK_TO_RAS)
        )
    revision = results.load_attribute(Attribute.REVISION)
    return SceneState(snapshot, revision, roles, None, run_metadata, scan_grid, original_grid)


def _has_revision(results: Results, state: SceneState) -> bool:
    cancel_if_removed(results)
    return results.load_attribute(Attribute.REVISION) == state.revision


def _add_volumes(results: Results, state: SceneState) -> SceneState:
    """Return `state` with its volumes, as copies, because a patch may change the nodes while they are being sent."""
    cancel_if_removed(results)
    volumes = {
        role: volume.with_array(volume.array.copy()) for role, volume in get_uncorrected_volumes(results).items()
    }
    return replace(state, volumes=volumes, roles=frozenset(volumes))


def _make_export_request(results: Results, output_directory: Path, settings: Settings) -> ExportRequest:
    state = _get_scene_state(results, results.get_snapshot())
    fingerprint = segments.compute_fingerprint(state.snapshot)
    if state.original_grid and output_directory == results.directory:
        raise InputError("A transform was hardened into these results: export them to another directory.")

    warnings = []
    if not state.roles >= REQUIRED_ROLES:
        if settings.dicom:
            raise InputError(
                "DICOM export needs the synthetic CT and its working data: synthesize first, or export without DICOM."
            )
        if state.run_metadata:
            warnings.append(make_warning(WarningCode.VOLUMES_DELETED))
    segment_count = len(segments.get_segments(results.segmentation))
    if unnamed_count := segment_count - len(segments.get_segment_levels(results.segmentation)):
        warnings.append(make_warning(WarningCode.UNNAMED_SEGMENTS, count=unnamed_count))

    output_grid = None
    if state.scan_grid:
        output_grid = Grid(state.scan_grid.shape_zyx, results.get_hardened_transform() @ state.scan_grid.ijk_to_lps)

    instance_uid = results.load_attribute(Attribute.DICOM_INSTANCE_UID)
    had_user_transform = bool(results.load_attribute(Attribute.HAD_USER_TRANSFORM))
    if instance_uid is None and results.mr:  # Version 0.1.0 stored no UID for an MR under a transform.
        instance_uid, had_user_transform = get_dicom_instance_uid(results.mr), True

    source_checksum = results.load_attribute(Attribute.SOURCE_CHECKSUM) or ""
    if not state.roles.issuperset(results.load_attribute(Attribute.SOURCE_ROLES) or ()):
        source_checksum = ""  # The directory has volumes that were deleted from the scene, so it must not be replaced.

    return ExportRequest(
        state=state,
        original_measurements=results.get_matching_measurements(Attribute.ORIGINAL_MEASUREMENTS, fingerprint),
        edited_screws=screw_nodes.get_edited_screws(results),
        warnings=warnings,
        output_grid=output_grid,
        settings=settings,
        dicom_paths=[_find_dicom_file(instance_uid)] if settings.dicom and instance_uid else [],
        is_transformed=had_user_transform or bool(state.original_grid),
        source_directory=results.directory,
        source_checksum=source_checksum,
        output_directory=output_directory,
    )


def _find_dicom_file(instance_uid: str) -> Path:
    """Return the path of the instance `instance_uid` in Slicer's DICOM database."""
    path = slicer.dicomDatabase.fileForInstance(instance_uid)
    if not path or not Path(path).is_file():
        raise InputError("The MR is no longer in Slicer's DICOM database: import it again, or export without DICOM.")
    return Path(path)


def cancel_if_removed(results: Results) -> None:
    """Raise `CancelledError` if the segmentation of `results` is no longer in the scene."""
    if not is_in_scene(results.segmentation):
        raise CancelledError
