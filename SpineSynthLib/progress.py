"""Progress callbacks for long computations."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, float], None]
"""Called with the name of the stage and the completed fraction of the work, 0-1."""


def ignore_progress(stage: str, fraction: float) -> None:
    """Discard a progress update. This is the default callback."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps a step's fraction, 0-1, to the range `start` to `end` of `progress`."""
    return lambda stage, fraction: progress(stage, start + fraction * (end - start))
