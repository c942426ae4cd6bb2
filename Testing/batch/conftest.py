import pytest

from SpineSynthLib.imaging.image_io import write_volume
from Testing.helpers import make_small_scan


@pytest.fixture(scope="session")
def scan(phantom_mr):
    return make_small_scan(phantom_mr)


@pytest.fixture
def add_scan(scan, tmp_path):
    """A function that writes a scan into `tmp_path / "in"`. Its first voxel is `marker`, which identifies it."""

    def write_scan(name, marker=0):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        array = scan.array.copy()
        array[0, 0, 0] = marker
        write_volume(scan.with_array(array), path)
        return path

    return write_scan
