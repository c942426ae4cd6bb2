"""A cooperative scheduler that advances tasks from a Qt timer, so that Slicer stays responsive."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from SpineSynthLib.scene.timers import make_single_shot_timer
from SpineSynthLib.scene.worker.coroutines import ProgressUpdate, Steps

TIME_SLICE_S = 0.03
POLL_INTERVAL_MS = 40
MIN_ESTIMATION_WINDOW_S = 1.0


class ProgressSample(NamedTuple):
    time_s: float
    fraction: float


@dataclass(eq=False)
class Task:
    """A generator of steps with its callbacks. The samples record the first and the latest increase in progress."""

    steps: Steps[Any]
    on_done: Callable[[Any], object]
    on_error: Callable[[Exception], None]
    progress: ProgressUpdate = field(default=ProgressUpdate("Preparing", 0))
    first_sample: ProgressSample | None = None
    latest_sample: ProgressSample | None = None

    def record_progress(self, progress: ProgressUpdate, now_s: float) -> None:
        if progress.fraction > self.progress.fraction:
            self.latest_sample = ProgressSample(now_s, progress.fraction)
            self.first_sample = self.first_sample or self.latest_sample
        self.progress = progress

    def estimate_remaining_seconds(self, now_s: float) -> float | None:
        """Extrapolate from the first sample, which excludes the worker's start-up. Return None if it is too early."""
        first, latest = self.first_sample, self.latest_sample
        if not first or not latest or latest.time_s - first.time_s < MIN_ESTIMATION_WINDOW_S:
            return None
        total_s = (latest.time_s - first.time_s) / (latest.fraction - first.fraction)
        return max(total_s * (1 - latest.fraction) - (now_s - latest.time_s), 1)


class TaskScheduler:
    """Runs each task for up to `TIME_SLICE_S` per timer event, and then calls `on_step`."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self._running: list[Task] = []
        self._on_step = on_step
        self._timer = make_single_shot_timer(self._run_time_slice)

    def __contains__(self, task: Task | None) -> bool:
        return task in self._running

    def start(self, task: Task) -> Task:
        self._running.append(task)
        self._timer.start(0)
        return task

    def cancel(self, task: Task | None) -> None:
        if task and task in self._running:
            self._running.remove(task)
            task.steps.close()

    def cancel_all(self) -> None:
        for task in self._running.copy():
            self.cancel(task)
        self._timer.stop()

    def _run_time_slice(self) -> None:
        is_ready = False
        try:
            for task in self._running.copy():
                if task in self._running and self._advance(task):  # A callback may have cancelled it.
                    is_ready = True
        finally:
            if self._running:
                self._timer.start(0 if is_ready else POLL_INTERVAL_MS)
        self._on_step()

    def _advance(self, task: Task) -> bool:
        """Run `task` for one time slice. Return False if it is waiting for the worker."""
        deadline = time.monotonic() + TIME_SLICE_S
        try:
            while time.monotonic() < deadline:
                if progress := next(task.steps):
                    task.record_progress(progress, time.monotonic())
                    return False
        except StopIteration as stop:
            self._running.remove(task)
            task.on_done(stop.value)
        except Exception as error:
            self._running.remove(task)
            task.on_error(error)
        return True
