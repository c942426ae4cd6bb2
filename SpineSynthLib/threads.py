"""A parallel map. NumPy, SciPy, SimpleITK and VTK release the GIL in their loops."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

THREAD_COUNT = 2


def map_in_threads[Key, Value](function: Callable[[Key], Value], keys: Iterable[Key]) -> dict[Key, Value]:
    """Return `function(key)` by key, in the order of `keys`, computed in `THREAD_COUNT` threads."""
    keys = list(keys)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return dict(zip(keys, executor.map(function, keys), strict=True))
