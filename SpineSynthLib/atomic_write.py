"""Atomic replacement of a file or directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TEMPORARY_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, and rename it to `path` if the block raises no exception.

    The caller creates a file or a directory at the temporary path, which has the suffixes of `path`. A directory
    cannot replace an existing one. The temporary name is fixed, so that the next write removes what a killed
    process left; two processes must therefore not write the same `path` concurrently.
    """
    temporary_path = path.with_name(TEMPORARY_PREFIX + path.name)
    _remove_path(temporary_path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
