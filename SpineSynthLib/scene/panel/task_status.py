"""The progress bar, Cancel button and status text of the panel's foreground task."""

import time
import traceback
from collections.abc import Callable
from typing import Any

import slicer

from SpineSynthLib.errors import InputError, format_error_message
from SpineSynthLib.scene.dependencies import ensure_dependencies_installed
from SpineSynthLib.scene.panel import Widget
from SpineSynthLib.scene.panel.task_scheduler import Task, TaskScheduler
from SpineSynthLib.scene.preview import is_preview_shown
from SpineSynthLib.scene.worker.client import CancelledError, WorkerError
from SpineSynthLib.scene.worker.coroutines import Steps


class TaskStatus:
    """Runs one foreground task at a time. `on_change` is called when a task starts or ends."""

    def __init__(self, ui: Widget, on_change: Callable[[], None]) -> None:
        self._ui, self._on_change = ui, on_change
        self._task: Task | None = None
        self.tasks = TaskScheduler(self._show_progress)
        ui.cancelButton.connect("clicked()", self.cancel)
        self.set_status("")

    @property
    def is_busy(self) -> bool:
        return self._task in self.tasks

    def start(self, steps: Steps[Any], on_done: Callable[[Any], str]) -> None:
        """Install missing dependencies and start `steps`. `on_done` maps their result to the status text."""
        try:
            ensure_dependencies_installed()
        except WorkerError as error:
            self.show_error(error)
            return
        self._task = self.tasks.start(Task(steps, lambda result: self.set_status(on_done(result)), self.show_error))
        self.set_status("")
        self._show_progress()

    def cancel(self) -> None:
        self.tasks.cancel(self._task)
        self.set_status("Cancelled.")

    def set_status(self, text: str) -> None:
        self._ui.statusLabel.text = text
        self._ui.statusLabel.visible = bool(text) or self.is_busy
        self._ui.progressRow.visible = self.is_busy
        self._on_change()

    def show_error(self, error: Exception) -> None:
        text = format_task_error(error)
        self.set_status(text)
        if isinstance(error, InputError | WorkerError):
            slicer.util.errorDisplay(text, detailedText=getattr(error, "details", ""))
        elif not isinstance(error, CancelledError):
            slicer.util.errorDisplay(text, detailedText="".join(traceback.format_exception(error)))

    def _show_progress(self) -> None:
        if self._task and self.is_busy:
            text = f"{self._task.progress.stage}…"
            if remaining_s := self._task.estimate_remaining_seconds(time.monotonic()):
                text += f" about {_format_duration(remaining_s)} left"
            if is_preview_shown():
                text += " (blue bone: preview)"
            self._ui.progressBar.value = round(100 * self._task.progress.fraction)
            self._ui.statusLabel.text = text


def format_task_error(error: Exception) -> str:
    """Return the status text for a task that raised `error`."""
    if isinstance(error, WorkerError):
        return str(error)
    if isinstance(error, CancelledError):
        return "Cancelled."
    if isinstance(error, InputError):
        return format_error_message(error)
    return f"{format_error_message(error)} Please report it, with the details."


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
