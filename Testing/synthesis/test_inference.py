from dataclasses import replace

import numpy as np
import pytest
import torch

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis import inference, sampling
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.model_file import Model

MR = Volume(np.random.default_rng(0).random((112, 32, 16), np.float32), np.eye(4))


def inject_out_of_memory(monkeypatch, failing_attempts):
    """Raise an out-of-memory error in the attempts with the given 1-based indices."""
    attempt_count, sampler_type = 0, sampling.BlockSampler

    def make_sampler(*arguments):
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count in failing_attempts:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return sampler_type(*arguments)

    monkeypatch.setattr(sampling, "BlockSampler", make_sampler)


@pytest.mark.parametrize(
    ("failing_attempts", "message"), [({1}, "smaller tiles were used"), ({1, 2}, "the CPU was used")]
)
def test_gpu_out_of_memory_gives_same_result_with_warning(generator, monkeypatch, failing_attempts, message):
    def synthesize_on_cpu(*arguments, device, **options):
        return sampling.synthesize_ct(*arguments, device=replace(device, name="cpu"), **options)

    monkeypatch.setattr(inference, "synthesize_ct", synthesize_on_cpu)
    monkeypatch.setattr(inference, "select_device", Device)
    monkeypatch.setattr(inference, "matches_cpu", lambda *_: True)
    arguments = Model(generator), MR, Settings(samples=2, device="cuda"), ignore_progress
    expected, _, warnings = inference.run_inference(*arguments)
    assert warnings == []

    inject_out_of_memory(monkeypatch, failing_attempts)
    actual, _, (warning,) = inference.run_inference(*arguments)
    assert message in warning
    assert np.abs(actual.ct.array - expected.ct.array).mean() < 1


def test_cpu_error_propagates_without_gpu_fallback(generator, monkeypatch):
    inject_out_of_memory(monkeypatch, {1})
    with pytest.raises(RuntimeError, match="out of memory"):
        inference.run_inference(Model(generator), MR, Settings(samples=2, device="cpu"), ignore_progress)
