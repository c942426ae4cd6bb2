"""The synthesis stage of the pipeline: a coarse pass over the whole scan, then fine passes around the spine.

The coarse pass locates the spine and renders distant tissue. The fine pass runs at 1 mm, and for a small spine again on
a grid on which it has as many voxels as an adult's.
"""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from SpineSynthLib.heap import release_free_memory
from SpineSynthLib.imaging.normalisation import normalise_scan
from SpineSynthLib.imaging.resampling import make_working_grid
from SpineSynthLib.imaging.spill_file import is_large_grid, spill_volume
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.progress import ProgressCallback, scale_progress
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.coarse_pass import (
    COARSE_SAMPLE_COUNT,
    blend_passes,
    expand_coarse_output,
    make_coarse_input,
)
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.inference import run_inference
from SpineSynthLib.synthesis.model_file import Model
from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.synthesis.orientation import check_orientation, find_column_centre
from SpineSynthLib.synthesis.outputs import Preview, PreviewCallback, ScanSynthesis, SpineDetail, SynthesisOutput
from SpineSynthLib.synthesis.spine_box import COARSE_MARGINS_ZYX, compute_spine_box, extend_cut_faces, find_spine_points

logger = logging.getLogger(__name__)

MIN_MAGNIFIED_SPACING_MM, MAX_MAGNIFIED_SPACING_MM = 0.5, 0.8
MAX_MAGNIFIED_SLICE_MM = 7
"""The generator is trained on slices up to about this thickness, which limits the magnification."""
COARSE_PROGRESS, FINE_PROGRESS = 0.2, 0.9


class SynthesisResult(NamedTuple):
    """The generator's output, the device used and its warnings."""

    synthesis: ScanSynthesis
    device: Device
    messages: list[str]


class _Passes:
    """Runs the generator several times. After a fallback from the GPU, it stays on the CPU."""

    def __init__(self, model: Model, settings: Settings, progress: ProgressCallback, working_voxel_count: int) -> None:
        self.model, self.settings, self.progress = model, settings, progress
        self.working_voxel_count = working_voxel_count
        self.device, self.messages, self.fraction = Device("cpu"), list[str](), 0.0

    def run(self, mr: Volume, samples: int, end_fraction: float, spine_lps: Array | None = None) -> SynthesisOutput:
        """Return the output for `mr`, near the (n, 3) points `spine_lps` if any. Progress ends at `end_fraction`."""
        indices = None
        if spine_lps is not None:
            indices = np.rint(mr.grid.to_index(spine_lps)).astype(int).clip(0, np.subtract(mr.array.shape, 1))
        progress = scale_progress(self.progress, self.fraction, end_fraction)
        settings = replace(self.settings, samples=samples)
        output, self.device, messages = run_inference(self.model, mr, settings, progress, indices)
        self.settings, self.messages = replace(self.settings, device=self.device.name), messages or self.messages
        self.fraction = end_fraction
        release_free_memory(self.working_voxel_count)
        return output


@contextmanager
def synthesize_scan(
    model: Model,
    scan: Volume,
    mr: Volume,
    settings: Settings,
    progress: ProgressCallback,
    *,
    preview: PreviewCallback | None = None,
) -> Iterator[SynthesisResult]:
    """Run all passes over `scan`, which `mr` is normalised from.

    `preview` is called after the coarse pass, which the thesis's generator does not have. The orientation check
    runs in a thread beside the `with` block.

    Raises:
        InputError: When the block exits, if the orientation or the polarity of `scan` contradicts its anatomy. This
            replaces any error of the block, since it names the cause.
    """
    passes = _Passes(model, settings, progress, prod(mr.grid.shape_zyx))
    if not isinstance(model.generator, Generator):
        output = passes.run(mr, settings.samples, 1)
        synthesis = ScanSynthesis(output.ct, output.epistemic, output.aleatoric)
        yield SynthesisResult(synthesis, passes.device, passes.messages)
        return

    if is_large_grid(scan.grid):
        scan = spill_volume(scan)  # Only a small spine needs its voxels again.
    coarse_mr, coarse_box = make_coarse_input(mr)
    coarse = passes.run(coarse_mr, COARSE_SAMPLE_COUNT, COARSE_PROGRESS)
    del coarse_mr
    assert coarse.anatomy
    if preview:
        preview(Preview(coarse.ct, coarse.ct.with_array(coarse.anatomy.bone)))

    spine_lps = find_spine_points(coarse, stride=1)
    coarse_volumes = [*expand_coarse_output(coarse, coarse_box, mr.grid)]
    del coarse
    release_free_memory(passes.working_voxel_count)
    box = compute_spine_box(mr.grid, spine_lps, COARSE_MARGINS_ZYX)
    fine = passes.run(mr.crop(box), settings.samples, FINE_PROGRESS, spine_lps)
    while (extended_box := extend_cut_faces(box, fine, mr.grid.shape_zyx)) != box:
        logger.debug("The spine leaves the box %s; synthesizing again in %s", box, extended_box)
        box = extended_box
        fine = passes.run(mr.crop(box), settings.samples, FINE_PROGRESS, spine_lps)
    assert fine.anatomy
    checked_mr, centre = mr, find_column_centre(fine.anatomy.column) + [axis.start for axis in box]

    from SpineSynthLib.anatomy.segmentation.patient_size import estimate_relative_size  # This imports SciPy.

    spacing_mm = max(
        estimate_relative_size(fine.anatomy),
        MIN_MAGNIFIED_SPACING_MM,
        scan.grid.spacing_zyx_mm.max() / MAX_MAGNIFIED_SLICE_MM,
    )
    if spacing_mm <= MAX_MAGNIFIED_SPACING_MM:
        logger.debug("Synthesizing a small spine again with spacing_mm=%.2f", spacing_mm)
        spine_lps = find_spine_points(fine, stride=2)
        box = compute_spine_box(mr.grid, spine_lps)
        checked_mr = normalise_scan(scan, model.normalisation, make_working_grid(mr.grid.crop(box), spacing_mm))
        fine = passes.run(checked_mr, settings.samples, 1, spine_lps)
        assert fine.anatomy
        centre = find_column_centre(fine.anatomy.column)
    del scan  # Free its voxels before the largest arrays are allocated.
    release_free_memory(passes.working_voxel_count)
    ct, epistemic, aleatoric = blend_passes(coarse_volumes, fine, mr.grid, box)
    assert fine.anatomy
    synthesis = ScanSynthesis(ct, epistemic, aleatoric, SpineDetail(box, fine.ct, fine.anatomy))
    del coarse_volumes, fine
    with ThreadPoolExecutor(1) as executor:
        orientation_check = executor.submit(check_orientation, model.generator, checked_mr, centre, passes.device)
        try:
            yield SynthesisResult(synthesis, passes.device, passes.messages)
        finally:
            orientation_check.result()
