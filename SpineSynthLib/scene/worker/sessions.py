"""The worker's cache of the latest results, so that an edit sends only labels and recomputes only what it changed."""

from dataclasses import dataclass, field
from uuid import uuid4

import SimpleITK as sitk

from SpineSynthLib import measuring
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.pipeline import Result
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.results import Annotations, apply_corrections, restore_result
from SpineSynthLib.scene.worker.label_merging import merge_layers
from SpineSynthLib.scene.worker.messages import REQUIRED_ROLES, SceneState


@dataclass(frozen=True)
class Session:
    """The results of a scene at one revision.

    Attributes:
        volumes: The scene's encoded, uncorrected volumes by role.
        spine: The measured vertebrae, in their current pose.
        result: The corrected result, in the pose of the synthesis. None if a volume of `REQUIRED_ROLES` is missing.
    """

    volumes: dict[str, Volume]
    spine: MeasuredSpine
    result: Result | None
    revision: str = field(default_factory=lambda: uuid4().hex)


_cache: dict[str | None, Session] = {}


def clear_session_cache() -> None:
    """Release the volumes of the cached session."""
    _cache.clear()


def cache_session(session: Session) -> None:
    """Replace the cached session."""
    clear_session_cache()
    _cache[session.revision] = session


def get_cached_session(state: SceneState) -> Session | None:
    """Return the session of `state.revision`, if it is cached and the scene still has the same volumes."""
    session = _cache.get(state.revision)
    return session if session and session.volumes.keys() == state.roles else None


def compute_session(state: SceneState) -> Session | None:
    """Apply and measure the vertebrae of `state`. Return None if its volumes are neither cached nor included."""
    previous = get_cached_session(state)
    volumes = previous.volumes if previous else state.volumes
    if volumes is None:
        return None
    snapshot, labels = state.snapshot, merge_layers(state.snapshot)
    if not labels.array.any():
        raise InputError("There is nothing to measure: paint a vertebra, and name its segment after its level, as L4.")

    result = None
    if state.run_metadata and state.roles >= REQUIRED_ROLES:
        # The networks need the orientation of the synthesis, so a hardened transform is left out here.
        ijk_to_lps = (state.original_grid or snapshot.grid).ijk_to_lps
        working_labels = Volume(labels.array, ijk_to_lps)
        annotations = Annotations(snapshot.confidence, snapshot.uncertain_levels, snapshot.end_vertebrae, [])
        if previous and previous.result:
            result = apply_corrections(previous.result, working_labels, annotations)
        else:
            working_volumes = {role: Volume(volume.array, ijk_to_lps) for role, volume in volumes.items()}
            result = restore_result(working_volumes, state.run_metadata, working_labels, annotations, state.scan_grid)
        if not state.original_grid:
            return Session(volumes, result.spine, result)

    scanned, soft_tissue = (_resample_to_labels(volumes.get(role), labels) for role in ("scanned", "soft_tissue"))
    metadata = measuring.SegmentationMetadata(
        scanned=scanned and scanned.with_array(scanned.array > 0),
        confidence=snapshot.confidence,
        uncertain_levels=snapshot.uncertain_levels,
        soft_tissue=soft_tissue,
    )
    spine = measuring.measure_spine(
        labels, metadata, previous=previous.spine if previous else None, end_vertebrae=snapshot.end_vertebrae
    )
    return Session(volumes, spine, result)


def _resample_to_labels(volume: Volume | None, labels: Volume) -> Volume | None:
    """Return `volume` on the grid of `labels`, which grows if a stroke leaves an imported label map."""
    if volume is None:
        return None
    if volume.array.shape == labels.array.shape:
        return labels.with_array(volume.array)
    return resample_volume(volume, labels.grid, sitk.sitkNearestNeighbor, 0)
