import errno
import io
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given

from SpineSynthLib.errors import format_error_message
from SpineSynthLib.imaging import spill_file
from SpineSynthLib.imaging.spill_file import collect_slabs, spill_volume
from SpineSynthLib.imaging.volume import Grid, Volume
from Testing.imaging.test_lazy_volume import BOXES, SHAPE

VOLUME = Volume(np.random.default_rng(0).random(SHAPE[::-1]).T, np.diag([1.0, 2, 3, 1]))


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32])
@given(box=BOXES)
def test_crop_of_spilled_volume_equals_crop_of_original(dtype, box):
    volume = VOLUME.with_array((3 * VOLUME.array).astype(np.int8).astype(dtype))
    actual, expected = spill_volume(volume).crop(box), volume.crop(box)
    np.testing.assert_array_equal(actual.array, expected.array, strict=True)
    np.testing.assert_array_equal(actual.ijk_to_lps, expected.ijk_to_lps)


def test_large_volume_takes_no_memory_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    grid = Grid((200, 300, 300), np.eye(4))
    tracemalloc.start()
    volume = collect_slabs((np.full((1, 300, 300), z, np.uint8) for z in range(200)), grid)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**6
    np.testing.assert_array_equal(volume.crop(np.s_[:, 7:8, 9:10]).array.ravel(), np.arange(200))
    del volume
    assert not any(tmp_path.iterdir())


def test_full_temporary_directory_is_named_as_the_cause(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spill_file, "TemporaryFile", FullFile)
    with pytest.raises(OSError, match="No space") as caught:
        spill_volume(VOLUME)
    assert "temporary directory" in format_error_message(caught.value)
