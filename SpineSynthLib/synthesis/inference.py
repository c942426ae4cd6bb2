"""Inference with either generator type, with a fallback to the CPU if the GPU is faulty or out of memory."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.progress import ProgressCallback
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.accelerator_check import matches_cpu
from SpineSynthLib.synthesis.device import Device, is_out_of_memory, select_device
from SpineSynthLib.synthesis.model_file import Model
from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.synthesis.outputs import SynthesisOutput
from SpineSynthLib.synthesis.sampling import synthesize_ct
from SpineSynthLib.synthesis.thesis_generator import synthesize_with_thesis_generator

logger = logging.getLogger(__name__)

SMALL_TILE_VOXELS = 96


def run_inference(
    model: Model, mr: Volume, settings: Settings, progress: ProgressCallback, spine_indices: Array | None = None
) -> tuple[SynthesisOutput, Device, list[str]]:
    """Return the output for the normalised `mr`, the device used, and a warning if a fallback was needed.

    `spine_indices` is the argument of `synthesize_ct`, which the thesis's generator does not take.
    """
    generator = model.generator
    run_generator: Callable[..., SynthesisOutput] = (
        synthesize_ct if isinstance(generator, Generator) else synthesize_with_thesis_generator
    )

    def run_on_device(device: Device) -> SynthesisOutput:
        region = {} if spine_indices is None else {"spine_indices": spine_indices}
        return run_generator(
            generator, mr, samples=settings.samples, seed=settings.seed, device=device, progress=progress, **region
        )

    selected = select_device(settings.device)
    if selected.name == "cpu":
        return run_on_device(selected), selected, []
    attempts: tuple[tuple[Device, list[str]], ...] = (
        (selected, []),
        (
            replace(selected, tile_voxels=SMALL_TILE_VOXELS, chunk_blocks=Device.chunk_blocks),
            ["The GPU ran out of memory, so smaller tiles were used."],
        ),
    )
    fallback_warning = "The GPU ran out of memory, even with smaller tiles, so the CPU was used."
    for device, warnings in attempts:
        try:
            if not matches_cpu(run_generator, generator, selected):
                fallback_warning = (
                    f"The GPU ({selected.name}) did not match the CPU on a test tile, so the CPU was used."
                )
                break
            return run_on_device(device), device, warnings
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        logger.debug("Out of memory on %s with tile_voxels=%d", device.name, device.tile_voxels)
        torch.cuda.empty_cache()
    cpu = select_device("cpu")
    return run_on_device(cpu), cpu, [fallback_warning]
