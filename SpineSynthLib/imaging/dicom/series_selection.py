"""Selection of the series to process from the stacks of a study."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.stacks import SliceStack, group_by
from SpineSynthLib.imaging.input_checks import MIN_SLICES
from SpineSynthLib.imaging.stitching import are_stations, compute_axial_range_mm

PLANES = ("sagittal", "coronal", "axial")
AMBIGUOUS_LENGTH_RATIO = 1.5


@dataclass(frozen=True)
class SeriesCandidate:
    """One stack, or the stations of one spine. `str()` contains no free text from the DICOM headers."""

    stacks: Sequence[SliceStack]

    @property
    def rank(self) -> tuple[int, ...]:
        """The sort key; the lowest is preferred."""
        key = self.stacks[0].stack_key
        return not key.contrast.is_suitable, key.reformatted, _get_plane_index(self.stacks[0]), key.contrast.rank

    @property
    def axial_range_mm(self) -> tuple[float, float]:
        bounds_mm = [bound_mm for stack in self.stacks for bound_mm in compute_axial_range_mm(stack.grid)]
        return min(bounds_mm), max(bounds_mm)

    def __str__(self) -> str:
        first_stack, (inferior_mm, superior_mm) = self.stacks[0], self.axial_range_mm
        key = first_stack.stack_key
        image_type = f"{PLANES[_get_plane_index(first_stack)]} {key.contrast}"
        details = [f"reformatted {image_type}" if key.reformatted else image_type]
        if key.echo_ms:
            details.append(f"TE {key.echo_ms:g} ms")
        details.append(f"{len(self.stacks)} stations" if len(self.stacks) > 1 else f"{len(first_stack.frames)} slices")
        details.append(f"height {round(inferior_mm)} to {round(superior_mm)} mm")
        return f"{','.join(stack.name for stack in self.stacks)} ({', '.join(details)})"


def format_candidates(candidates: Sequence[SeriesCandidate]) -> str:
    return "; ".join(map(str, candidates))


def select_series(stacks: Sequence[SliceStack], series: str | None) -> tuple[SeriesCandidate, list[SeriesCandidate]]:
    """Return the selected candidate and, if `series` is None, the other suitable candidates.

    `series` has the syntax of `Settings.series`. Raises `InputError` if nothing matches or the choice is ambiguous.
    """
    if not stacks:
        raise InputError(f"There is no MR series of {MIN_SLICES} or more parallel slices; specify a series directory.")
    if series is None:
        candidates = _make_candidates(stacks)
        if not any(stack.stack_key.contrast.is_suitable for stack in stacks):
            raise InputError(
                f"No series is suitable. To use one anyway, select it with --series: {format_candidates(candidates)}."
            )
        candidates = [candidate for candidate in candidates if candidate.stacks[0].stack_key.contrast.is_suitable]
        best = _select_best_candidate(candidates)
        return best, [candidate for candidate in candidates if candidate is not best]

    selectors = re.findall(r"[^\s,+]+", series.lower())
    matches = [[stack for stack in stacks if _matches_selector(stack, selector)] for selector in selectors]
    if not (matches and all(matches)):
        raise InputError(
            f"--series names a series that does not exist. Choose from: {format_candidates(_make_candidates(stacks))}."
        )
    if len(matches) == 1:
        return _select_best_candidate(_make_candidates(matches[0])), []
    stations = [stack for match in matches for stack in _select_best_candidate(_make_candidates(match)).stacks]
    patient_ids = {stack.stack_key.study[0] for stack in stations}
    if len(patient_ids) > 1 or not are_stations([stack.grid for stack in stations]):
        raise InputError("The series named with --series are not stations of one patient, consecutive without a gap.")
    return SeriesCandidate(stations), []


def _matches_selector(stack: SliceStack, selector: str) -> bool:
    return selector in (
        stack.name,
        str(stack.stack_key.number),
        stack.stack_key.contrast.lower(),
        PLANES[_get_plane_index(stack)],
    )


def _get_plane_index(stack: SliceStack) -> int:
    """Return the index into `PLANES` of the plane that is closest to the slices of `stack`."""
    return int(np.abs(np.cross(*stack.frames[0].axes)).argmax())


def _make_candidates(stacks: Sequence[SliceStack]) -> list[SeriesCandidate]:
    """Group consecutive stacks of one contrast, plane and frame of reference as stations; keep the others single."""

    def get_group_key(stack: SliceStack) -> Hashable:
        key = stack.stack_key
        echo_times_ms = sorted({other.stack_key.echo_ms for other in stacks if _is_colocated(other, stack)})
        return (
            key.study,
            key.frame_of_reference_uid,
            key.contrast,
            key.reformatted,
            _get_plane_index(stack),
            echo_times_ms.index(key.echo_ms),
        )

    candidates = []
    for group in group_by(stacks, get_group_key):
        if are_stations([stack.grid for stack in group]):
            candidates.append(SeriesCandidate(group))
        else:
            candidates.extend(SeriesCandidate([stack]) for stack in group)
    return candidates


def _is_colocated(first: SliceStack, second: SliceStack) -> bool:
    """Return whether two stacks belong to one series and start at the same position, as its echoes do."""
    return first.stack_key.series_uid == second.stack_key.series_uid and np.allclose(
        first.frames[0].position_lps, second.frames[0].position_lps, atol=1
    )


def _select_best_candidate(candidates: Sequence[SeriesCandidate]) -> SeriesCandidate:
    """Return the candidate with the lowest rank.

    Raises `InputError` if there are several studies, if ranks tie, or if another candidate is more than
    `AMBIGUOUS_LENGTH_RATIO` times as long.
    """
    best = min(candidates, key=lambda candidate: candidate.rank)
    if len({candidate.stacks[0].stack_key.study for candidate in candidates}) > 1:
        raise InputError(
            "The directory contains several studies. Use spinesynth batch, or --series: "
            f"{format_candidates(candidates)}."
        )
    for other in candidates:
        is_much_longer = np.ptp(other.axial_range_mm) > AMBIGUOUS_LENGTH_RATIO * np.ptp(best.axial_range_mm)
        if other is not best and (other.rank == best.rank or is_much_longer):
            raise InputError(f"There are several MR series; choose with --series: {format_candidates(candidates)}.")
    return best
