"""The worker's request handlers. `handle_request` dispatches on the type of the request."""

from collections.abc import Callable

import numpy as np

from SpineSynthLib import label_measuring, pipeline, validating
from SpineSynthLib.anatomy.corrections.instance_edits import merge_vertebrae, split_vertebra
from SpineSynthLib.anatomy.label_conversion import convert_label_scheme
from SpineSynthLib.anatomy.segmentation.bone_mask import BONE_PROBABILITY_THRESHOLD
from SpineSynthLib.batch import Row, run_batch
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.meshes import extract_mask_surface
from SpineSynthLib.progress import ProgressCallback, scale_progress
from SpineSynthLib.reporting.volume_encoding import decode_volumes
from SpineSynthLib.scene.worker import directory_handlers  # noqa: F401  Importing it registers its handlers.
from SpineSynthLib.scene.worker.dispatch import handle_request
from SpineSynthLib.scene.worker.label_merging import merge_layers, rethreshold_labels
from SpineSynthLib.scene.worker.mesh_conversion import to_mesh, to_surface
from SpineSynthLib.scene.worker.messages import (
    BatchRequest,
    InstanceEditResponse,
    LabelImportRequest,
    LabelImportResponse,
    MeasurementRequest,
    MeasurementResponse,
    MergeRequest,
    Mesh,
    RethresholdRequest,
    SegmentGeometry,
    SplitRequest,
    SynthesisRequest,
    SynthesisResponse,
    ValidationRequest,
    ValidationResponse,
)
from SpineSynthLib.scene.worker.responses import (
    extract_segment_geometry,
    find_changed_box,
    make_label_response,
    make_measurement_response,
    make_patch,
    make_synthesis_response,
)
from SpineSynthLib.scene.worker.sessions import cache_session, clear_session_cache, compute_session, get_cached_session
from SpineSynthLib.synthesis.outputs import Preview
from SpineSynthLib.validation.landmarks import Landmarks


@handle_request.register
def handle_synthesis(
    request: SynthesisRequest, progress: ProgressCallback, send_preview: Callable[[Mesh], None]
) -> SynthesisResponse:
    def send_bone_surface(preview: Preview) -> None:
        bone_mask = preview.bone.with_array(preview.bone.array > BONE_PROBABILITY_THRESHOLD)
        if bone_mask.array.any():
            send_preview(to_mesh(extract_mask_surface(bone_mask)))

    clear_session_cache()  # The new result replaces it, so it need not add to the peak memory.
    result = pipeline.process(
        request.scan, request.settings, scale_progress(progress, 0, 0.95), preview=send_bone_surface
    )
    progress("Finding uncertain spots", 0.95)
    return make_synthesis_response(result)


@handle_request.register
def handle_measurement(request: MeasurementRequest, progress: ProgressCallback) -> MeasurementResponse | None:
    progress("Measuring", 0)
    previous, session = get_cached_session(request.state), compute_session(request.state)
    if session is None:
        return None
    patch = None
    if result := session.result:
        box = find_changed_box(previous.result, result) if previous and previous.result else np.s_[:, :, :]
        patch = make_patch(result, box) if box else None
    response = make_measurement_response(session, patch)
    cache_session(session)
    return response


@handle_request.register
def handle_label_import(request: LabelImportRequest, progress: ProgressCallback) -> LabelImportResponse:
    progress("Measuring", 0)
    return make_label_response(label_measuring.measure_label_map(convert_label_scheme(request.labels, request.scheme)))


@handle_request.register
def handle_rethreshold(request: RethresholdRequest, progress: ProgressCallback) -> SegmentGeometry:
    progress("Thresholding", 0)
    volumes = decode_volumes(request.volumes)
    labels = rethreshold_labels(merge_layers(request.snapshot), volumes["ct"], volumes["bone"], request.settings)
    if not labels.array.any():
        raise InputError(
            f"The bone mask is empty with smoothing_mm={request.settings.smoothing_mm:g}; reduce smoothing_mm."
        )
    return extract_segment_geometry(labels)


@handle_request.register
def handle_merge(request: MergeRequest, progress: ProgressCallback) -> InstanceEditResponse:
    progress("Merging", 0)
    edit = merge_vertebrae(merge_layers(request.snapshot), request.upper_label, request.lower_label)
    return InstanceEditResponse(extract_segment_geometry(edit.labels), edit.mapping)


@handle_request.register
def handle_split(request: SplitRequest, progress: ProgressCallback) -> InstanceEditResponse:
    progress("Splitting", 0)
    bone = decode_volumes(request.volumes).get("bone")
    edit = split_vertebra(merge_layers(request.snapshot), request.label, bone.array if bone else None)
    return InstanceEditResponse(extract_segment_geometry(edit.labels), edit.mapping)


@handle_request.register
def handle_validation(request: ValidationRequest, progress: ProgressCallback) -> ValidationResponse:
    progress("Registering", 0)
    landmarks = Landmarks(request.landmark_labels, request.points_lps)
    surfaces = {label: to_surface(mesh) for label, mesh in request.meshes.items()}
    validation = validating.validate(landmarks, surfaces, request.truncated_labels)
    report = validation.report
    if request.output_directory:
        report = validating.save_validation(validation, request.output_directory)
    fits = validation.fits.values()
    return ValidationResponse(
        report, np.concatenate([fit.points_lps for fit in fits]), np.concatenate([fit.after_mm for fit in fits])
    )


@handle_request.register
def handle_batch(request: BatchRequest, progress: ProgressCallback) -> list[Row]:
    return run_batch(request.input_directory, request.output_directory, request.settings, progress)
