"""The measurement stage of the pipeline: from a vertebra label map to vertebral bodies, surfaces and measurements."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np
import SimpleITK as sitk
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib.anatomy.label_maps import (
    extract_soft_tissue,
    has_no_levels,
    is_working_grid,
    make_measurement_grid,
    remove_small_components,
    to_verse_labels,
)
from SpineSynthLib.anatomy.label_plausibility import contradicts_level_numbers
from SpineSynthLib.anatomy.levels import LEVELS
from SpineSynthLib.anatomy.morphometry.angle_intervals import SampleVotes
from SpineSynthLib.anatomy.morphometry.curve_grading import analyse_coronal_plane
from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel, fit_spine_model
from SpineSynthLib.anatomy.morphometry.watershed_split import split_bone
from SpineSynthLib.anatomy.planning.label_source import LabelSource
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.meshes import extract_mask_surface, triangulate_point_grid
from SpineSynthLib.imaging.resampling import compute_field_of_view, resample_labels, resample_volume
from SpineSynthLib.imaging.volume import EMPTY_BOX, Grid, Volume, merge_boxes, offset_box
from SpineSynthLib.reporting.deformity_entries import measure_deformity
from SpineSynthLib.reporting.pedicle_entries import describe_pedicles
from SpineSynthLib.reporting.pedicle_schema import PedicleFields
from SpineSynthLib.reporting.report_entries import (
    describe_curve,
    describe_patient_frame,
    describe_sagittal,
    describe_vertebra,
)
from SpineSynthLib.reporting.report_schema import Measurements, make_warning_fields
from SpineSynthLib.reporting.report_warnings import (
    make_angle_warnings,
    make_component_warnings,
    make_confidence_warnings,
    make_level_warnings,
)
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.threads import map_in_threads
from SpineSynthLib.warning_codes import WarningCode, make_warning

logger = logging.getLogger(__name__)

MARGIN_VOXELS = 32
"""No measurement reads the field of view or the samples further than this from a label."""


def measure_spine(
    labels: Volume,
    metadata: SegmentationMetadata,
    *,
    previous: MeasuredSpine | None = None,
    end_vertebrae: Sequence[tuple[int, int]] = (),
) -> MeasuredSpine:
    """Measure `labels`, on any grid, without modifying it. Raise `InputError` if its values are not vertebra labels.

    A map without levels is first split into vertebrae by shape. `previous`, a measurement from before an edit, only
    saves time: the results for its unchanged vertebrae are reused. The (upper, lower) labels in `end_vertebrae`
    replace the automatic curves; an unusable pair raises `InputError`.
    """
    has_same_scan = previous is not None and previous.metadata.has_same_scan(metadata)
    grid = labels.grid
    if not (is_working_grid(grid) and (box := labels.find_nonzero_box(MARGIN_VOXELS))):
        return _measure_region(labels, metadata, grid, previous, has_same_scan, end_vertebrae)
    if metadata.soft_tissue:
        box = merge_boxes(box, metadata.soft_tissue.find_nonzero_box(MARGIN_VOXELS))
    spine = _measure_region(labels.crop(box), metadata.crop(box), grid, previous, has_same_scan, end_vertebrae)

    def expand_volume(volume: Volume) -> Volume:
        inner_box = volume.find_nonzero_box() or EMPTY_BOX
        whole_grid = Grid(grid.shape_zyx, grid.ijk_to_lps)
        return SparseVolume(volume.crop(inner_box).array.copy(), offset_box(inner_box, box), whole_grid)

    if not metadata.soft_tissue and spine.metadata.soft_tissue:
        metadata = replace(metadata, soft_tissue=expand_volume(spine.metadata.soft_tissue))
    return replace(
        spine,
        labels=expand_volume(spine.labels),
        bodies=expand_volume(spine.bodies),
        discs=spine.discs and expand_volume(spine.discs),
        canal=spine.canal and expand_volume(spine.canal),
        metadata=metadata,
    )


def _measure_region(
    labels: Volume,
    metadata: SegmentationMetadata,
    whole_grid: Grid,
    previous: MeasuredSpine | None,
    has_same_scan: bool,
    end_vertebrae: Sequence[tuple[int, int]],
) -> MeasuredSpine:
    """Measure `labels`, a crop of `whole_grid`. `has_same_scan` says whether `previous` has the same samples."""
    input_labels = to_verse_labels(labels)
    warnings = make_component_warnings(*remove_small_components(input_labels))
    grid = make_measurement_grid(input_labels)
    scanned = _resample_scanned_mask(metadata.scanned, input_labels, grid)
    working_labels = Volume(resample_labels(input_labels, grid).array, grid.ijk_to_lps)
    is_resampled = grid.shape_zyx != input_labels.array.shape or not np.array_equal(
        grid.ijk_to_lps, input_labels.ijk_to_lps
    )
    if is_resampled:
        working_labels.array[~scanned.array] = 0

    needs_split = has_no_levels(working_labels)
    logger.debug("Measuring with is_resampled=%s, needs_split=%s", is_resampled, needs_split)
    if needs_split:
        working_labels, spine_model, uncertain_levels = _split_and_fit_spine(working_labels, scanned)
        warnings.append(make_warning(WarningCode.SPLIT_BY_SHAPE if spine_model.cuts else WarningCode.SPLIT_FAILED))
    else:
        spine_model = fit_spine_model(working_labels, scanned, previous=previous.spine_model if previous else None)
        is_misnumbered = not metadata.confidence and (
            spine_model.is_misnumbered or contradicts_level_numbers(spine_model)
        )
        uncertain_levels = frozenset(LEVELS) if is_misnumbered else metadata.uncertain_levels

    votes = SampleVotes(metadata.votes, metadata.sample_count) if metadata.votes else None
    source = LabelSource(input_labels, scanned, metadata, is_resampled)
    end_vertebrae = tuple((upper, lower) for upper, lower in end_vertebrae)
    coronal = analyse_coronal_plane(
        list(spine_model.vertebrae.values()),
        spine_model.patient_frame,
        source.scan_grid,
        metadata.confidence,
        whole_grid if metadata.scanned is None and not metadata.confidence else None,
        end_vertebrae,
    )
    soft_tissue = metadata.soft_tissue or extract_soft_tissue(labels)
    with ThreadPoolExecutor(1) as executor:
        surfaces = executor.submit(_extract_surfaces, spine_model, previous)
        deformity = measure_deformity(
            spine_model,
            coronal.curves,
            working_labels,
            scanned,
            soft_tissue,
            uncertain_levels,
            votes,
            spine_model.patient_axes,
            metadata.confidence,
        )
        pedicles = _describe_all_pedicles(spine_model, source, previous if has_same_scan else None)
    from_label_map = not needs_split and not metadata.confidence
    warnings += make_level_warnings(list(spine_model.masks), uncertain_levels, from_label_map)
    warnings += make_confidence_warnings(spine_model.masks, metadata.confidence)
    warnings += make_angle_warnings(spine_model, coronal)
    measurements: Measurements = {
        "vertebrae": [
            describe_vertebra(
                label,
                spine_model,
                coronal.profile.get(label),
                metadata.confidence.get(label),
                label in uncertain_levels,
                pedicles[label],
            )
            for label in spine_model.masks
        ],
        "curves": [
            describe_curve(curve, grade, spine_model.patient_axes)
            for curve, grade in zip(coronal.curves, coronal.grades, strict=True)
        ],
        "sagittal": describe_sagittal(spine_model, votes),
        "patient_frame": describe_patient_frame(spine_model),
        "deformity": deformity.entry,
        **make_warning_fields(warnings),
    }
    return MeasuredSpine(
        labels=working_labels,
        bodies=spine_model.bodies,
        surfaces=surfaces.result(),
        cuts={label: triangulate_point_grid(cut.get_points_lps()) for label, cut in spine_model.cuts.items()},
        report=measurements,
        spine_model=spine_model,
        metadata=replace(metadata, soft_tissue=soft_tissue),
        input_labels=input_labels if is_resampled else None,
        end_vertebrae=end_vertebrae,
        discs=deformity.discs,
        canal=deformity.canal,
    )


def _extract_surfaces(spine_model: SpineModel, previous: MeasuredSpine | None) -> dict[int, vtkPolyData]:
    """Return the surface of each label. That of `previous` is shared for an unchanged mask."""
    return {
        label: previous.surfaces[label]
        if previous and previous.spine_model.masks.get(label) is mask
        else extract_mask_surface(mask)
        for label, mask in spine_model.masks.items()
    }


def _describe_all_pedicles(
    spine_model: SpineModel, source: LabelSource, previous: MeasuredSpine | None
) -> dict[int, PedicleFields]:
    """Return the planning keys of each label. Those of `previous` are copied for an unchanged fit."""
    pedicles: dict[int, PedicleFields] = {}
    if previous and not (source.is_resampled or previous.input_labels):
        for entry in previous.report["vertebrae"]:
            if spine_model.shares_fit(previous.spine_model, entry["label"]):
                fields = {key: value for key, value in entry.items() if key in PedicleFields.__annotations__}
                pedicles[entry["label"]] = cast("PedicleFields", deepcopy(fields))
    return map_in_threads(
        lambda label: pedicles.get(label) or describe_pedicles(label, spine_model, source), spine_model.masks
    )


def _resample_scanned_mask(scanned: Volume | None, input_labels: Volume, grid: Grid) -> Volume:
    """Return `scanned`, or the extent of `input_labels` if it is None, as a bool mask on `grid`."""
    if scanned is None:
        return Volume(compute_field_of_view(input_labels.grid, grid), grid.ijk_to_lps)
    mask = resample_volume(scanned.with_array(scanned.array.view(np.uint8)), grid, sitk.sitkNearestNeighbor, 0)
    return mask.with_array(np.ascontiguousarray(mask.array).view(bool))


def _split_and_fit_spine(bone: Volume, scanned: Volume) -> tuple[Volume, SpineModel, frozenset[int]]:
    """Split `bone` into vertebrae by shape, and return the labels, their spine model and the uncertain levels.

    The split is discarded if no vertebra, or fewer than half of the interior ones, has valid end plates.
    """
    split = split_bone(bone)
    spine_model = fit_spine_model(split.labels, scanned)
    vertebrae = spine_model.vertebrae
    is_valid = [label in vertebrae and vertebrae[label].is_sagittal_valid for label in spine_model.cuts]
    is_interior_valid = is_valid[1:-1]  # The first and the last vertebra may be truncated.
    if not any(is_valid) or 2 * sum(is_interior_valid) < len(is_interior_valid):
        return bone, fit_spine_model(bone, scanned), frozenset()
    if split.is_counted_from_sacrum and not any(vertebra.is_too_tall for vertebra in vertebrae.values()):
        return split.labels, spine_model, frozenset()
    return split.labels, spine_model, frozenset(LEVELS)
