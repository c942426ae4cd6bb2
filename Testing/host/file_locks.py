"""Simulates Windows, where a file that Excel has open can be read but not renamed, replaced or deleted."""

import errno
from pathlib import Path


def lock_file(monkeypatch, locked_path):
    for name in ("rename", "replace", "unlink"):
        method = getattr(Path, name)

        def call_unless_locked(*paths, method=method, **options):
            if locked_path in paths:
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return method(*paths, **options)

        monkeypatch.setattr(Path, name, call_unless_locked)
