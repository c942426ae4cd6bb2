"""Reading an MR scan from DICOM files."""

from collections.abc import Sequence
from pathlib import Path

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.frames import extract_frames
from SpineSynthLib.imaging.dicom.headers import CORRUPT_DICOM_MESSAGE, read_headers
from SpineSynthLib.imaging.dicom.pixels import read_stack
from SpineSynthLib.imaging.dicom.series_selection import format_candidates, select_series
from SpineSynthLib.imaging.dicom.stacks import check_stack, find_disc_slab_frames, find_stacks
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.stitching import make_stitched_grid, stitch_stations
from SpineSynthLib.library_messages import suppress_dicom_warnings
from SpineSynthLib.warning_codes import WarningCode, make_warning


def read_dicom(paths: Sequence[Path], series: str | None = None) -> LoadedScan | None:
    """Read the images that `series` selects, or by default the best ranked. Return None if no file is a DICOM image."""
    suppress_dicom_warnings()
    headers, corrupt_count = read_headers(paths)
    if not headers:
        if corrupt_count:
            raise InputError(CORRUPT_DICOM_MESSAGE)
        return None
    frames = extract_frames(headers)
    slab_frames = find_disc_slab_frames(frames)
    stacks = find_stacks([frame for frame in frames if frame not in slab_frames])
    if series is None:
        needs_slabs = not any(stack.stack_key.contrast.is_suitable for stack in stacks)
    else:
        slab_numbers = {str(frame.stack_key.number) for frame in slab_frames}
        needs_slabs = not stacks or series.strip() in slab_numbers - {str(stack.stack_key.number) for stack in stacks}
    if slab_frames and needs_slabs:
        raise InputError("The series consists of axial slabs through single discs; a sagittal series is needed.")
    selected, alternatives = select_series(stacks, series)
    for stack in selected.stacks:
        check_stack(stack)
    if len(selected.stacks) > 1:
        grid = make_stitched_grid([stack.grid for stack in selected.stacks])
        scan = stitch_stations([read_stack(stack) for stack in selected.stacks], grid)
    else:
        scan = LoadedScan(read_stack(selected.stacks[0]))

    warnings = list(scan.warnings)
    if alternatives:
        warnings.append(
            make_warning(WarningCode.SERIES_SELECTED, selected=selected, alternatives=format_candidates(alternatives))
        )
    if corrupt_count:
        warnings.append(make_warning(WarningCode.CORRUPT_DICOM_FILES, count=corrupt_count))
    headers_by_id = {id(frame.header): frame.header for stack in selected.stacks for frame in stack.frames}
    return LoadedScan(scan.volume, f"series {selected}", tuple(warnings), list(headers_by_id.values()))
