"""Generator-based coroutines, so that one implementation of an operation serves the panel and the console.

Python threads starve under Slicer's event loop. The panel therefore advances a coroutine from a timer, and the
console runs it to completion. Closing the generator cancels the operation.
"""

import time
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from SpineSynthLib.progress import ProgressCallback, ignore_progress

POLL_INTERVAL_S = 0.02


class ProgressUpdate(NamedTuple):
    """The worker's current stage, and the completed fraction of its job from 0 to 1."""

    stage: str
    fraction: float


type Steps[T] = Generator[ProgressUpdate | None, None, T]
"""A coroutine that returns T. It yields None if it can resume at once, or a `ProgressUpdate` while it waits."""


def run_to_completion[T](steps: Steps[T], progress: ProgressCallback = ignore_progress) -> T:
    """Block until `steps` has finished and return its result. Pass each `ProgressUpdate` to `progress`."""
    with closing(steps):
        while True:
            try:
                update = next(steps)
            except StopIteration as stop:
                return stop.value
            if update:
                progress(update.stage, update.fraction)
                time.sleep(POLL_INTERVAL_S)
