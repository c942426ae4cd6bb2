"""The process group of a run under torchrun. A single process is rank 0 of 1."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from SpineSynthLib.progress import ProgressCallback

COLLECTIVE_TIMEOUT = timedelta(hours=12)  # another rank may be preparing a large data set


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    def run_cached_jobs[Result](
        self, jobs: Sequence[Callable[[], Result]], progress: ProgressCallback, thread_count: int = 1
    ) -> list[Result]:
        """Return the results of all `jobs`, which cache on a shared disk. A rank runs a subset and reads the rest."""
        job_indices, results = range(self.rank, len(jobs), self.world_size), {}
        with ThreadPoolExecutor(max(thread_count, 1)) as executor:
            try:
                for index, result in zip(
                    job_indices, executor.map(lambda index: jobs[index](), job_indices), strict=True
                ):
                    progress("Preparing cases", index / len(jobs))
                    results[index] = result
            finally:
                executor.shutdown(cancel_futures=True)
        if self.world_size > 1:
            distributed.barrier()
        return [results[index] if index in results else job() for index, job in enumerate(jobs)]

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Replace each gradient of `parameters` by its mean over the ranks."""
        if self.world_size > 1:
            gradients = [value.grad for value in parameters if value.grad is not None]
            flattened = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(flattened)
            for gradient, total in zip(
                gradients, flattened.split([gradient.numel() for gradient in gradients]), strict=True
            ):
                gradient.copy_(total.view(gradient.shape) / self.world_size)


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup()
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
