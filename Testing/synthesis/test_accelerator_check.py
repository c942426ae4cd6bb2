"""The accelerator is simulated: the real generator runs on the CPU, with a fault injected into its convolutions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis import inference, sampling
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.model_file import load_model

MR = Volume(np.random.default_rng(0).random((16, 16, 16), np.float32), np.eye(4))
conv3d = torch.nn.functional.conv3d


def convolve_transposed(features, weight, *arguments):
    """Convolve as a backend that misreads the memory layout of the kernel."""
    return conv3d(features, weight.transpose(2, 3), *arguments)


def convolve_to_nan(*arguments):
    return conv3d(*arguments) * torch.nan


def raise_unsupported(*_):
    raise RuntimeError("no kernel image is available for execution on the device")


def raise_out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


def simulate_accelerator(monkeypatch, accelerator, convolve):
    """Return a list that records the shape of each volume that the accelerator receives."""
    shapes = []

    def synthesize(generator, mr, *, device, **options):
        with pytest.MonkeyPatch.context() as patch:
            if device.name != "cpu":
                shapes.append(mr.array.shape)
                patch.setattr(torch.nn.functional, "conv3d", convolve)
                patch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # bfloat16 on any CPU
            return sampling.synthesize_ct(generator, mr, device=replace(device, name="cpu"), **options)

    monkeypatch.setattr(inference, "synthesize_ct", synthesize)
    monkeypatch.setattr(inference, "select_device", lambda name: Device("cpu") if name == "cpu" else accelerator)
    return shapes


@pytest.mark.parametrize("accelerator", [Device("mps"), Device("cuda", torch.bfloat16)])
def test_correct_accelerator_is_used_and_checked_once(monkeypatch, accelerator):
    shapes = simulate_accelerator(monkeypatch, accelerator, conv3d)
    for _ in range(2):
        assert inference.run_inference(load_model(), MR, Settings(samples=2), ignore_progress)[1:] == (accelerator, [])
    assert shapes == [(32, 32, 32), MR.array.shape, MR.array.shape]


@pytest.mark.parametrize(
    ("name", "convolve", "reason"),
    [
        ("mps", convolve_transposed, "did not match"),
        ("cuda", convolve_transposed, "did not match"),
        ("cuda", convolve_to_nan, "did not match"),
        ("cuda", raise_unsupported, "did not match"),
        ("cuda", raise_out_of_memory, "out of memory"),
    ],
)
def test_faulty_accelerator_falls_back_to_cpu_with_warning(monkeypatch, name, convolve, reason):
    shapes = simulate_accelerator(monkeypatch, Device(name), convolve)
    expected, _, _ = inference.run_inference(load_model(), MR, Settings(samples=2, device="cpu"), ignore_progress)
    actual, device, (warning,) = inference.run_inference(
        load_model(), MR, Settings(samples=2, device=name), ignore_progress
    )
    assert device.name == "cpu"
    assert reason in warning
    assert np.array_equal(actual.ct.array, expected.ct.array)
    assert MR.array.shape not in shapes
