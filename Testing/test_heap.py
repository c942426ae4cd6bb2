import platform
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from SpineSynthLib.heap import MIN_VOXELS, release_free_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_release_free_memory_returns_fragmented_heap_blocks():
    blocks = [b"x" * (100_000 + index) for index in range(1000)]
    del blocks[::2]
    resident_bytes = psutil.Process().memory_info().rss
    release_free_memory(MIN_VOXELS)
    assert psutil.Process().memory_info().rss < resident_bytes - 30e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
@pytest.mark.parametrize(
    ("voxel_count", "size", "is_unmapped_inside"), [(MIN_VOXELS, 20_000_000, True), (MIN_VOXELS - 1, 90_000_000, False)]
)
def test_configure_heap_retains_freed_blocks_only_while_small_scan_is_processed(voxel_count, size, is_unmapped_inside):
    script = (
        "import psutil; from SpineSynthLib.heap import configure_heap\n"
        "def print_freed_bytes(size):\n"
        "    block = b'x' * size; del block; block = b'x' * size\n"
        "    resident_bytes = psutil.Process().memory_info().rss; del block\n"
        "    print(resident_bytes - psutil.Process().memory_info().rss)\n"
        f"with configure_heap({voxel_count}): print_freed_bytes({size})\n"
        "print_freed_bytes(200_000_000)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert [int(freed_bytes) > 10e6 for freed_bytes in output.split()] == [is_unmapped_inside, True]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
def test_prefault_heap_leaves_pages_for_later_allocations():
    script = (
        "import psutil; from concurrent.futures import ThreadPoolExecutor; from SpineSynthLib import heap\n"
        "def get_resident_bytes(): return psutil.Process().memory_info().rss\n"
        "heap.use_single_heap()\n"
        "with heap.configure_heap(2**21) as byte_count, ThreadPoolExecutor(1) as executor:\n"
        "    with heap.prefault_heap(byte_count, executor): executor.submit(int).result()\n"
        "    resident_bytes = get_resident_bytes(); block = b'x' * 80_000_000\n"
        "    print(get_resident_bytes() - resident_bytes)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])) < 10e6
