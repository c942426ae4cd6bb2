"""Imports that overlap with computation.

SciPy, VTK and the modules of the later stages take a fifth of the start-up time. The generator needs none of them and
releases the GIL, so they load beside it, and not before it while one core would be idle.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

SWITCH_INTERVAL_S = 0.0002
"""Importing holds the GIL. With the default of 5 ms, the generator would wait that long after each operation."""


@contextmanager
def import_in_background(*module_names: str) -> Iterator[None]:
    """Import `module_names` in order in a thread, which the end of the block waits for.

    An `import` statement for one of them waits for that thread, and raises any error that the thread had.
    """
    with ThreadPoolExecutor(1) as executor:
        if missing_names := [name for name in module_names if name not in sys.modules]:
            executor.submit(_import_modules, missing_names)
        yield


def _import_modules(module_names: list[str]) -> None:
    previous_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        for name in module_names:
            import_module(name)
    finally:
        sys.setswitchinterval(previous_interval_s)
