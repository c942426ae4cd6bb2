"""Pickled messages in files, written and read in chunks without copying their arrays.

Unpickling can run code, so use this only between Slicer and its worker, in their private temporary directory.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from SpineSynthLib.scene.worker.coroutines import Steps

CHUNK_BYTES = 2**23


def write_message(message: object, path: Path) -> Steps[None]:
    """Write `message` to `path`, yielding after each chunk of array data."""
    pickle_buffers: list[pickle.PickleBuffer] = []
    pickled_message = pickle.dumps(message, protocol=5, buffer_callback=pickle_buffers.append)
    buffers = [pickle_buffer.raw() for pickle_buffer in pickle_buffers]
    with path.open("wb") as file:
        pickle.dump((pickled_message, [len(buffer) for buffer in buffers]), file)
        for buffer in buffers:
            for offset in range(0, len(buffer), CHUNK_BYTES):
                file.write(buffer[offset : offset + CHUNK_BYTES])
                yield None


def read_message(path: Path) -> Steps[Any]:
    """Return the message that `write_message` wrote to `path`, yielding after each chunk of array data."""
    with path.open("rb") as file:
        pickled_message, buffer_sizes = pickle.load(file)
        buffers = [np.empty(size, np.uint8).data for size in buffer_sizes]
        for buffer in buffers:
            for offset in range(0, len(buffer), CHUNK_BYTES):
                file.readinto(buffer[offset : offset + CHUNK_BYTES])
                yield None
    return pickle.loads(pickled_message, buffers=buffers)
