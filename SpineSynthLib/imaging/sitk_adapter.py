"""Conversion between `Volume` and SimpleITK images, and workarounds for SimpleITK's path and locale handling."""

import locale
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from SpineSynthLib.imaging.volume import Array, Volume

_LOCALE_LOCK = threading.RLock()


def is_utf8_path(path: Path) -> bool:
    """Return whether `path` is valid UTF-8. Linux allows other byte sequences, on which SimpleITK aborts."""
    return not any("\udc80" <= character <= "\udcff" for character in str(path))


@contextmanager
def open_utf8_path(path: Path) -> Iterator[Path]:
    """Yield `path` if it is valid UTF-8, or else a temporary symbolic link to it that is."""
    if is_utf8_path(path):
        yield path
        return
    with TemporaryDirectory() as temporary_directory:
        link = Path(temporary_directory, "link")
        if is_utf8_path(Path(path.name)):  # Link the directory, so that a detached header finds its data file.
            link.symlink_to(path.absolute().parent)
            yield link / path.name
        else:
            link = link.with_suffix(path.suffix) if is_utf8_path(Path(path.suffix)) else link
            link.symlink_to(path.absolute())
            yield link


@contextmanager
def use_c_numeric_locale() -> Iterator[None]:
    """Set `LC_NUMERIC` to "C" within the block.

    Under a locale with a decimal comma, ITK reads a NRRD spacing of 1.5 as 1 and writes invalid headers.
    """
    with _LOCALE_LOCK:  # The locale is shared by all threads.
        previous_locale = locale.setlocale(locale.LC_NUMERIC)
        locale.setlocale(locale.LC_NUMERIC, "C")
        try:
            yield
        finally:
            locale.setlocale(locale.LC_NUMERIC, previous_locale)


def get_ijk_to_lps(image: sitk.Image | sitk.ImageFileReader) -> Array:
    """Return the 4x4 IJK-to-LPS matrix of the first three axes of an image or an image header."""
    dimension = image.GetDimension()
    matrix = np.eye(4)
    matrix[:3, :3] = (np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing())[:3, :3]
    matrix[:3, 3] = image.GetOrigin()[:3]
    return matrix


def from_sitk_image(image: sitk.Image) -> Volume:
    """Copy a 3D SimpleITK image into a `Volume`."""
    return Volume(sitk.GetArrayFromImage(image), get_ijk_to_lps(image))


def to_sitk_image(volume: Volume) -> sitk.Image:
    """Copy `volume` into a SimpleITK image."""
    image = sitk.GetImageFromArray(volume.array)
    spacing = volume.grid.spacing_zyx_mm[::-1]
    image.SetSpacing(spacing.tolist())
    image.SetDirection((volume.ijk_to_lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(volume.ijk_to_lps[:3, 3].tolist())
    return image
