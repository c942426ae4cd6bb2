"""Timers that defer a call to Qt's event loop."""

from collections.abc import Callable
from typing import Any

import qt

type Timer = Any
"""A QTimer; PythonQt has no type stubs."""


def make_single_shot_timer(slot: Callable[[], None]) -> Timer:
    """Return a stopped timer that calls `slot` once per timeout. Starting it again resets a pending timeout."""
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.connect("timeout()", slot)
    return timer
