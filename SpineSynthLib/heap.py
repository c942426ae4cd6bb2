"""Settings of glibc's heap. A small scan reuses freed memory, and a large one returns it to the operating system.

Faulting in the pages of each new array takes about 5% of a run. On the other hand, the freed blocks that glibc keeps
add up to 0.4 GB to the resident size.
"""

import ctypes
import gc
import platform
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from threading import Event

MIN_VOXELS = 16_000_000
"""Below this size of the working grid, memory is not scarce, and mapping the pages again would only cost time."""
HEAP_BYTES_PER_VOXEL = 60
"""The approximate peak size of a small scan's arrays."""
PREFAULT_BLOCK_BYTES = 2**25
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
GLIBC_MAX_MMAP_BYTES, LARGE_SCAN_MMAP_BYTES = 32 * 2**20, 2 * 2**20
GLIBC_DEFAULT_MMAP_COUNT = 65536
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def use_single_heap() -> None:
    """Let all threads reuse each other's blocks. This cannot be undone, so only SpineSynth's own processes call it."""
    if GLIBC:
        GLIBC.mallopt(M_ARENA_MAX, 1)


@contextmanager
def configure_heap(voxel_count: int) -> Iterator[int]:
    """Set the heap up for a working grid of `voxel_count` voxels, and yield the bytes that are worth faulting in.

    Inside the block, a small scan unmaps nothing. After it, large blocks are unmapped again.
    """
    if not GLIBC:
        yield 0
        return
    is_small = voxel_count < MIN_VOXELS
    block_bytes = GLIBC_MAX_MMAP_BYTES if is_small else LARGE_SCAN_MMAP_BYTES
    GLIBC.mallopt(M_MMAP_THRESHOLD, block_bytes)
    GLIBC.mallopt(M_MMAP_MAX, 0 if is_small else GLIBC_DEFAULT_MMAP_COUNT)
    GLIBC.mallopt(M_TRIM_THRESHOLD, HEAP_BYTES_PER_VOXEL * MIN_VOXELS if is_small else 2 * block_bytes)
    try:
        yield HEAP_BYTES_PER_VOXEL * voxel_count * is_small
    finally:
        GLIBC.mallopt(M_MMAP_MAX, GLIBC_DEFAULT_MMAP_COUNT)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 2 * block_bytes)  # The ratio that glibc uses.


@contextmanager
def prefault_heap(byte_count: int, executor: Executor) -> Iterator[None]:
    """Fault in up to `byte_count` bytes of the heap in `executor`, until the block exits."""
    blocks, has_exited = list[object](), Event()

    def allocate_blocks() -> None:
        import numpy as np  # Entry points import this module before they set NumPy's environment.

        while len(blocks) < byte_count // PREFAULT_BLOCK_BYTES and not has_exited.is_set():
            blocks.append(np.ones(PREFAULT_BLOCK_BYTES, np.uint8))
        blocks.clear()

    executor.submit(allocate_blocks)
    try:
        yield
    finally:
        has_exited.set()


def release_free_memory(voxel_count: int) -> None:
    """Trim the heap between two stages on a working grid of `voxel_count` voxels."""
    if voxel_count < MIN_VOXELS:
        return
    gc.collect(0)  # The collector may be paused. Importing torch leaves cycles that reference the callers' frames.
    if GLIBC:
        GLIBC.malloc_trim(0)
