"""A result as a function of the model's output and the current labels."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np

from SpineSynthLib.anatomy.label_maps import to_uint8_labels
from SpineSynthLib.anatomy.levels import UNKNOWN_LEVEL
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.lazy_volume import SparseVolume, map_voxels
from SpineSynthLib.imaging.volume import EMPTY_BOX, Array, Grid, Volume, merge_boxes
from SpineSynthLib.pipeline import Result, compute_body_mask
from SpineSynthLib.reporting.baseline import Baseline, CorrectableVolumes
from SpineSynthLib.reporting.report_schema import RunMetadata, get_warnings, merge_report
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.reporting.volume_encoding import EXPORTED_ROLES, decode_volumes
from SpineSynthLib.results.annotations import NO_ANNOTATIONS, Annotations, extract_annotations
from SpineSynthLib.results.label_differences import list_labels, match_labels, rename_labels
from SpineSynthLib.results.remeasurement import measure_annotated_labels
from SpineSynthLib.synthesis.outputs import MAX_VOTING_SAMPLES
from SpineSynthLib.warning_codes import ReportWarning

NOMINAL_MR = 0.4
"""The normalised intensity that stands in for an MR that was not stored."""
CERTAIN_PROBABILITY = 0.9
REDRAW_CONTEXT_VOXELS = 40
"""Redrawing reads and writes no voxel further than this from a changed label."""


def apply_corrections(result: Result, labels: Volume, annotations: Annotations = NO_ANNOTATIONS) -> Result:
    """Return `result` with the labels `labels`: measured again, and with its volumes redrawn where they changed.

    The volumes depend only on the model's output and on `labels`, so passing earlier labels undoes a correction.
    `result` is not modified.

    Args:
        result: The return value of `process`, `load_result` or this function.
        labels: VerSe numbers on the grid of `result.spine.labels`.
        annotations: Values for `labels`. The others are those of `result`, and follow a renamed label.

    Raises:
        InputError: `labels` is on another grid or contains no vertebra.
    """
    grid = result.mr.grid
    if labels.array.shape != grid.shape_zyx or not np.allclose(labels.ijk_to_lps, grid.ijk_to_lps, rtol=0, atol=0.01):
        raise InputError("The labels must be on the result's working grid, which is that of result.spine.labels.")
    labels = result.mr.with_array(to_uint8_labels(labels).array)
    baseline, new_labels = result.get_baseline(result.spine), list_labels(labels.array)
    current = extract_annotations(result.spine.report).rename(
        match_labels(result.spine.labels.array, labels.array), new_labels
    )
    # A vertebra that was erased or merged and is restored gets its original confidence and level flag back.
    original = Annotations(baseline.confidence, baseline.uncertain_levels).rename(
        match_labels(baseline.labels.array, labels.array), new_labels
    )
    current = current.override(Annotations(original.confidence, original.uncertain_levels)).override(annotations)
    spine = measure_annotated_labels(
        labels, result.spine.metadata, current, get_warnings(result.spine.report), result.spine
    )
    if annotations.confidence is not None or annotations.uncertain_levels is not None:
        baseline = _annotate_baseline(baseline, spine)
    return replace(_build_result(result, baseline, spine, result.run_metadata), source=result.source)


def restore_result(
    state: Mapping[str, Volume],
    run_metadata: RunMetadata,
    labels: Volume,
    annotations: Annotations = NO_ANNOTATIONS,
    scan_grid: Grid | None = None,
    earlier_warnings: Iterable[ReportWarning] = (),
) -> Result:
    """Rebuild a result from the volumes of `encode_state` and its current `labels`, which are on the same grid.

    Without "labels" in `state`, the model's labels are `labels`. If `run_metadata` says that those were edited, the
    voxels that contradict a certain bone probability count as corrections.
    """
    decoded = decode_volumes({role: state[role] for role in EXPORTED_ROLES if role in state and role != "scanned"})
    bone_box = state["bone"].find_nonzero_box() or EMPTY_BOX
    decoded["bone"] = SparseVolume(decoded["bone"].crop(bone_box).array, bone_box, state["bone"].grid)
    scanned = state["scanned"].with_array(state["scanned"].array > 0)
    votes, soft_tissue = state.get("votes"), state.get("soft_tissue")
    sample_count = 0 if votes is None else min(run_metadata["settings"]["samples"], MAX_VOTING_SAMPLES)
    metadata = SegmentationMetadata(
        scanned,
        votes=votes,
        sample_count=sample_count,
        soft_tissue=soft_tissue,
        scan_grid=scan_grid,
        bone_probability=decoded["bone"],
    )
    spine = measure_annotated_labels(scanned.with_array(labels.array), metadata, annotations, earlier_warnings)

    is_edited = "labels" not in state and run_metadata.get("edited", False)
    model_labels = state.get("labels", spine.labels)
    if is_edited:
        model_labels = _estimate_model_labels(spine.labels, decoded["bone"].array)
    images = decoded["ct"], decoded["epistemic"], decoded["aleatoric"], decoded["bone"]
    baseline = _annotate_baseline(Baseline(model_labels, *images, is_edited=is_edited), spine)
    mr = decoded.get("normalised") or scanned.with_array(np.full(scanned.array.shape, NOMINAL_MR, np.float32))
    volumes = CorrectableVolumes(mr, *images, scanned, has_mr="normalised" in state)
    return _build_result(volumes, baseline, spine, run_metadata)


def _estimate_model_labels(labels: Volume, bone_probability: Array) -> Volume:
    array = labels.array * (bone_probability > 1 - CERTAIN_PROBABILITY)
    array[(array == 0) & (bone_probability > CERTAIN_PROBABILITY)] = UNKNOWN_LEVEL
    return labels.with_array(array)


def _annotate_baseline(baseline: Baseline, spine: MeasuredSpine) -> Baseline:
    """Return `baseline` with the confidence and the level flags that its labels have in `spine`."""
    values = Annotations(spine.metadata.confidence, spine.metadata.uncertain_levels).rename(
        match_labels(spine.labels.array, baseline.labels.array), list_labels(baseline.labels.array)
    )
    confidence = {**baseline.confidence, **(values.confidence or {})}
    return replace(baseline, confidence=confidence, uncertain_levels=values.uncertain_levels or frozenset())


def _redraw_volumes(volumes: CorrectableVolumes, baseline: Baseline, spine: MeasuredSpine) -> list[Volume]:
    """Return the CT, the two uncertainties and the bone probability of `baseline`, redrawn for the labels of `spine`.

    Only a box around the changed voxels is copied. The other voxels are read from `baseline`.
    """
    from SpineSynthLib.synthesis.bone_correction import find_decided_voxels, redraw_bone
    from SpineSynthLib.synthesis.bone_features import CELL_VOXELS
    from SpineSynthLib.synthesis.bone_network import load_bone_network
    from SpineSynthLib.synthesis.bone_rendering import BoneInputs

    labels, images = spine.labels, [baseline.ct, baseline.epistemic, baseline.aleatoric]
    model_labels = rename_labels(baseline.labels, match_labels(baseline.labels.array, labels.array))
    if not (box := labels.with_array(labels.array != model_labels.array).find_nonzero_box(REDRAW_CONTEXT_VOXELS)):
        return [*images, baseline.bone]
    box = tuple(slice(axis.start // CELL_VOXELS * CELL_VOXELS, axis.stop) for axis in box)  # Keeps the network's cells.
    bone_box = merge_boxes(baseline.bone.support_box, box)
    redrawn = [
        *(map_voxels(np.copy, image, box) for image in images),
        SparseVolume(baseline.bone.crop(bone_box).array.copy(), bone_box, baseline.bone.grid),
    ]
    ct, epistemic, aleatoric, bone = (volume.crop(box).array for volume in redrawn)
    new_labels, old_labels, mr, scanned = (
        volume.crop(box).array for volume in (labels, model_labels, volumes.mr, volumes.scanned)
    )
    is_decided = find_decided_voxels(new_labels, old_labels)
    bone[is_decided], epistemic[is_decided] = new_labels[is_decided] > 0, 0
    inputs = BoneInputs(new_labels, compute_body_mask(spine, box), mr, scanned, ct, aleatoric, bone)
    ct[:], aleatoric[:] = redraw_bone(load_bone_network(), inputs, old_labels)
    return redrawn


def _build_result(
    volumes: CorrectableVolumes, baseline: Baseline, spine: MeasuredSpine, run_metadata: RunMetadata
) -> Result:
    """Combine `spine` with the MR of `volumes`, and with the volumes of `baseline` redrawn for its labels."""
    labels, run_metadata = spine.labels, deepcopy(run_metadata)
    run_metadata.pop("edited", None)
    ct, epistemic, aleatoric, bone = baseline.ct, baseline.epistemic, baseline.aleatoric, baseline.bone
    is_edited = not np.array_equal(labels.array, baseline.labels.array)
    if is_edited or baseline.is_edited:
        run_metadata["edited"] = True
    if is_edited:
        ct, epistemic, aleatoric, bone = _redraw_volumes(volumes, baseline, spine)
    return Result(
        mr=volumes.mr,
        ct=ct,
        epistemic=epistemic,
        aleatoric=aleatoric,
        bone=bone,
        scanned=volumes.scanned,
        spine=spine,
        report=merge_report(run_metadata, spine.report),
        run_metadata=run_metadata,
        baseline=baseline,
        has_mr=volumes.has_mr,
    )
