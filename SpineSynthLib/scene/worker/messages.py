"""Requests to the worker process and their responses. Slicer imports this module, so it depends on numpy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from SpineSynthLib.anatomy.label_schemes import LabelScheme
from SpineSynthLib.imaging.volume import Array, Box, Grid, Volume
from SpineSynthLib.reporting.edited_screws import EditedScrew
from SpineSynthLib.reporting.report_schema import Measurements, Report, RunMetadata
from SpineSynthLib.scene.worker.spot_encoding import SpotRecord
from SpineSynthLib.settings import Settings
from SpineSynthLib.validation.validation_schema import ValidationReport
from SpineSynthLib.warning_codes import ReportWarning

if TYPE_CHECKING:
    from SpineSynthLib.batch import Row
    from SpineSynthLib.scene.planning.messages import PlanningResponse

REQUIRED_ROLES = frozenset({"ct", "epistemic", "aleatoric", "bone", "scanned"})
"""The volumes without which results are treated as a label map."""
CORRECTED_ROLES = ("ct", "epistemic", "aleatoric")
"""The volumes that a correction redraws, and whose uncorrected voxels must be kept."""
MESSAGE_PREFIX = b"\x1eSpineSynth "
"""Marks the worker's JSON status lines, to separate them from library output on the same pipe."""
PREVIEW_SUFFIX = ".preview"
"""The suffix of the file, next to a job's message file, that `JobStatus.PREVIEW` announces. It holds a `Mesh`."""


class JobStatus(StrEnum):
    """The type of a status line. REFUSED reports an `InputError`, and FAILED any other exception."""

    PROGRESS = "progress"
    PREVIEW = "preview"
    DONE = "done"
    REFUSED = "refused"
    FAILED = "failed"


class Mesh(NamedTuple):
    """A triangle mesh: (n, 3) points, (n, 3) point normals, and (m, 3) point indices."""

    points_lps: Array
    normals_lps: Array
    faces: Array


class LabelLayer(NamedTuple):
    """One label map layer of a segmentation, and the VerSe number for each of its voxel values."""

    volume: Volume
    level_by_value: dict[int, int]

    def to_level_labels(self) -> Array:
        """Return the layer as a uint8 array of VerSe numbers. Values without a level become 0."""
        lookup_table = np.zeros(max(self.level_by_value) + 2, np.uint8)  # Larger values are clipped to the last 0.
        lookup_table[list(self.level_by_value)] = list(self.level_by_value.values())
        labels, is_foreground = np.zeros(self.volume.array.shape, np.uint8), self.volume.array != 0
        labels[is_foreground] = lookup_table.take(self.volume.array[is_foreground], mode="clip")
        return labels


@dataclass(frozen=True)
class SegmentationSnapshot:
    """A copy of a segmentation's vertebrae. Where `layers` overlap, the later one takes precedence.

    `end_vertebrae` has the upper and lower label of each curve that the user chose; empty selects them automatically.
    """

    grid: Grid
    layers: list[LabelLayer]
    confidence: dict[int, float]
    uncertain_levels: frozenset[int]
    end_vertebrae: tuple[tuple[int, int], ...] = ()

    def get_levels(self, points_lps: Array) -> Array:
        """Return the VerSe number, or 0, at each of the (n, 3) `points_lps`."""
        levels = np.zeros(len(points_lps), np.uint8)
        for volume, level_by_value in self.layers:
            indices = np.rint(volume.grid.to_index(points_lps)).astype(int)
            is_inside = ((indices >= 0) & (indices < volume.array.shape)).all(axis=1)
            values = volume.array[tuple(np.where(is_inside, indices.T, 0))]
            for value, level in level_by_value.items():
                levels[is_inside & (values == value)] = level
        return levels


@dataclass(frozen=True)
class SegmentGeometry:
    """A label map of VerSe numbers, and the surface of each label."""

    labels: Volume
    surfaces: dict[int, Mesh]


class UncertaintyRange(NamedTuple):
    """The initial display range of an uncertainty volume."""

    threshold_hu: int
    maximum_hu: int


@dataclass(frozen=True)
class SceneState:
    """What the worker needs to reproduce the results of a scene.

    Attributes:
        snapshot: The current vertebrae.
        revision: The `MeasurementResponse.revision` that the scene shows, if any.
        roles: The roles of the uncorrected volumes that the scene has.
        volumes: Those volumes, encoded. With None, the request is served only if the worker has cached `revision`;
            otherwise the response is None.
        run_metadata: None unless the segmentation comes from a synthesis.
        scan_grid: The grid of the MR at the synthesis, if it is known.
        original_grid: The working grid at the synthesis, if a transform has since been hardened into the segmentation.
    """

    snapshot: SegmentationSnapshot
    revision: str | None
    roles: frozenset[str]
    volumes: dict[str, Volume] | None
    run_metadata: RunMetadata | None
    scan_grid: Grid | None
    original_grid: Grid | None


class VolumePatch(NamedTuple):
    """The new encoded voxels, by role, of the `box` of the working grid."""

    box: Box
    arrays: dict[str, Array]


@dataclass(frozen=True)
class MeasurementResponse:
    """The measurements of the current vertebrae, and the voxels that their corrections changed.

    Attributes:
        measurements: The measured part of the report.
        cut_surfaces: By label, the surface that separates the body from the posterior elements.
        planning: The discs and the canal.
        revision: Identifies this state in the worker's cache.
        patch: The change of the displayed volumes since `SceneState.revision`, if any.
    """

    measurements: Measurements
    cut_surfaces: dict[int, Mesh]
    planning: "PlanningResponse"
    revision: str
    patch: VolumePatch | None


@dataclass(frozen=True)
class SynthesisResponse:
    """A result of the pipeline. `volumes` are uncorrected, encoded, and keyed by their role in `VOLUME_ENCODINGS`."""

    volumes: dict[str, Volume]
    uncertainty_ranges: dict[str, UncertaintyRange]
    geometry: SegmentGeometry
    measurement: MeasurementResponse
    spots: list[SpotRecord]
    run_metadata: RunMetadata


@dataclass(frozen=True)
class LabelImportResponse:
    """The vertebrae of a label map and their measurements. `volumes` has "soft_tissue", if the map has any."""

    volumes: dict[str, Volume]
    geometry: SegmentGeometry
    measurement: MeasurementResponse


@dataclass(frozen=True)
class OpenResponse:
    """The `content` of a result directory, the `checksum` of its report, and the user's end vertebrae as labels.

    `has_newer_labels` is true if another program edited a label file after the other files were written.
    """

    content: SynthesisResponse | LabelImportResponse
    checksum: str
    has_newer_labels: bool
    scan_grid: Grid | None
    end_vertebrae: Sequence[tuple[int, int]]


class CohortCase(NamedTuple):
    """A result directory of a batch."""

    directory: Path
    reviewed: bool


@dataclass(frozen=True)
class InstanceEditResponse:
    """The vertebrae after a merge or a split, and the new label of each old one."""

    geometry: SegmentGeometry
    new_labels: dict[int, int]


@dataclass(frozen=True)
class ValidationResponse:
    """The content of validation.json, the (n, 3) registered landmarks, and their (n,) distances to the surfaces."""

    report: ValidationReport
    points_lps: Array
    distances_mm: Array


class Request[Response]:
    """The base class of all requests. `Response` is the type that `WorkerClient.call` returns for the request."""


@dataclass(frozen=True)
class SynthesisRequest(Request[SynthesisResponse]):
    """Run the pipeline on `scan`."""

    scan: Volume
    settings: Settings


@dataclass(frozen=True)
class MeasurementRequest(Request[MeasurementResponse | None]):
    """Apply the corrections of `state`, and measure its vertebrae."""

    state: SceneState


@dataclass(frozen=True)
class OpenRequest(Request[OpenResponse]):
    """Read the result in `directory`."""

    directory: Path


@dataclass(frozen=True)
class CohortRequest(Request[list[CohortCase]]):
    """List the cases of the batch that `directory` is or is a case of, least certain first; empty if there is none."""

    directory: Path


@dataclass(frozen=True)
class ReviewRequest(Request[None]):
    """Store in `directory` the positions of the spots that are done, and the mark `reviewed` unless it is None."""

    directory: Path
    done_positions_lps: list[list[float]]
    reviewed: bool | None


@dataclass(frozen=True)
class LabelImportRequest(Request[LabelImportResponse]):
    """Measure a label map whose values follow `scheme`, or a binary one, as `spinesynth measure` does."""

    labels: Volume
    scheme: LabelScheme


@dataclass(frozen=True)
class RethresholdRequest(Request[SegmentGeometry]):
    """Segment bone again and label it from `snapshot`. `volumes` has the encoded roles "ct" and "bone"."""

    snapshot: SegmentationSnapshot
    volumes: dict[str, Volume]
    settings: Settings


@dataclass(frozen=True)
class MergeRequest(Request[InstanceEditResponse]):
    """Merge the vertebrae `upper_label` and `lower_label` of `snapshot`."""

    snapshot: SegmentationSnapshot
    upper_label: int
    lower_label: int


@dataclass(frozen=True)
class SplitRequest(Request[InstanceEditResponse]):
    """Split the vertebra `label` of `snapshot` in two. `volumes` has the encoded role "bone", if it exists."""

    snapshot: SegmentationSnapshot
    label: int
    volumes: dict[str, Volume]


@dataclass(frozen=True, kw_only=True)
class ExportRequest(Request[Report | None]):
    """Write the files of `spinesynth run` for `state`, or without a synthetic CT those of `spinesynth measure`.

    Attributes:
        original_measurements: The measurements of the synthesis or import, if the vertebrae are unchanged since then.
            They hold what labels alone cannot give, such as warnings on how the labels were made.
        edited_screws: The screws that the user positioned.
        warnings: Warnings about the export, to add to the report.
        output_grid: The grid for the output volumes; None selects the working grid.
        dicom_paths: MR files that supply the patient, study and frame of reference of DICOM output.
        is_transformed: Whether the results are outside the frame of reference of the MR's files.
        source_directory: The directory that the results were opened from, if any.
        source_checksum: The checksum of its report when it was last read or written. Saving replaces only the
            result with this checksum, and moves any other to `kept-N`.
    """

    state: SceneState
    original_measurements: Measurements | None
    edited_screws: list[EditedScrew]
    warnings: list[ReportWarning]
    output_grid: Grid | None
    settings: Settings
    dicom_paths: list[Path]
    is_transformed: bool
    source_directory: Path | None
    source_checksum: str
    output_directory: Path


@dataclass(frozen=True, kw_only=True)
class ValidationRequest(Request[ValidationResponse]):
    """Register (n, 3) landmarks to `meshes`, keyed by VerSe number. Write files only if `output_directory` is set."""

    landmark_labels: tuple[str, ...]
    points_lps: Array
    meshes: dict[int, Mesh]
    truncated_labels: list[int]
    output_directory: Path | None


@dataclass(frozen=True)
class BatchRequest(Request[list["Row"]]):
    """Process all scans in `input_directory`, as `spinesynth batch` does."""

    input_directory: Path
    output_directory: Path
    settings: Settings
