"""Parallel execution of independent chunks of inference on the CPU.

torch splits each operation over its threads, which then wait for the slowest. One thread per chunk keeps the chunk in
that core's cache, and a core that is busy with another program takes fewer chunks.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def run_chunks(process_chunk: Callable[[slice], None], count: int, chunk_size: int, device: torch.device) -> None:
    """Call `process_chunk` in inference mode for consecutive slices of `chunk_size` that cover `count` items."""
    chunks = [slice(start, start + chunk_size) for start in range(0, count, chunk_size)]
    process_chunk, thread_count = torch.inference_mode()(process_chunk), torch.get_num_threads()
    if device.type != "cpu" or len(chunks) < thread_count or thread_count == 1:
        for chunk in chunks:
            process_chunk(chunk)
        return
    try:
        with ThreadPoolExecutor(thread_count, initializer=_disable_operator_threads) as executor:
            list(executor.map(process_chunk, chunks))
    finally:
        torch.set_num_threads(thread_count)  # The workers' setting is also the default of later threads.


def _disable_operator_threads() -> None:
    torch.get_num_threads()  # A thread's first query applies the default, which would replace the setting below.
    torch.set_num_threads(1)
