"""Selection of the generator's device and precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from SpineSynthLib.errors import InputError

GPU_CHUNK_BLOCKS = 2**17


@dataclass(frozen=True)
class Device:
    """A torch device type, the compute precision, and the sizes of the units of work.

    tile_voxels: the maximum edge length of a tile of the encoder.
    chunk_blocks: the blocks times samples that are decoded at once. On the CPU, they fit the cache.
    """

    name: str
    dtype: torch.dtype = torch.float32
    tile_voxels: int = 400
    chunk_blocks: int = 2048

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.name, self.dtype)


def select_device(name: str = "auto") -> Device:
    """Return the device `name`; "auto" prefers CUDA, then MPS. Use bfloat16 where the hardware supports it."""
    available = {"cuda": torch.cuda.is_available(), "mps": _mps_supports_conv3d(), "cpu": True}
    if name == "auto":
        name = next(device_name for device_name, is_available in available.items() if is_available)
    if not available.get(name):
        raise InputError(f"The device '{name}' is not available here; choose 'auto' or 'cpu'.")
    if name == "cpu":
        return Device(name, torch.bfloat16 if _cpu_supports_bfloat16() else torch.float32)
    supports_bfloat16 = name == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    return Device(name, torch.bfloat16 if supports_bfloat16 else torch.float32, chunk_blocks=GPU_CHUNK_BLOCKS)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether a GPU ran out of memory. The MPS backend has no exception class for this."""
    return "out of memory" in str(error)


def copy_to_device(values: ArrayLike | Tensor, reference: Tensor) -> Tensor:
    """Return `values` as a tensor on `reference.device`. The copy is non-blocking on CUDA, to avoid a sync."""
    return torch.as_tensor(values).to(reference.device, non_blocking=reference.is_cuda)


def _mps_supports_conv3d() -> bool:
    """Return whether MPS is usable. Older versions of torch and macOS provide it without 3D convolution."""
    if not torch.backends.mps.is_available():
        return False
    try:
        torch.conv3d(*torch.ones(2, 1, 1, 1, 1, 1, device="mps"))
    except RuntimeError:
        return False
    return True


def _cpu_supports_bfloat16() -> bool:
    """Return whether the CPU has native bfloat16, since emulation is slower than float32.

    Older torch versions, such as 2.2, have no public query and use float32.
    """
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
