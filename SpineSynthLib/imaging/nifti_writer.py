"""Streaming writer for compressed NIfTI files.

`image_io` explains why nibabel is not used.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from isal import igzip
from numpy.typing import DTypeLike

from SpineSynthLib.imaging.sitk_adapter import to_sitk_image
from SpineSynthLib.imaging.volume import Array, Grid, Volume

HEADER_BYTES = 352
SIZE_OFFSET, SFORM_CODE_OFFSET, SFORM_OFFSET = 42, 254, 280


def write_nifti(slabs: Iterable[Array], grid: Grid, dtype: DTypeLike, path: Path) -> None:
    """Write `slabs`, consecutive zyx arrays that fill `grid` along z, to the .nii.gz file `path` as `dtype`.

    The header is the one that ITK writes for a 2x2x2 image, with the size and any `grid.sform` replaced. ISA-L
    compresses several times as fast as ITK's zlib.
    """
    with TemporaryDirectory() as temporary_directory:
        template_path = Path(temporary_directory, "template.nii")
        sitk.WriteImage(to_sitk_image(Volume(np.zeros((2, 2, 2), dtype), grid.ijk_to_lps)), template_path)
        header = bytearray(template_path.read_bytes()[:HEADER_BYTES])
    struct.pack_into("=3h", header, SIZE_OFFSET, *grid.shape_zyx[::-1])
    if grid.sform:
        struct.pack_into("=h", header, SFORM_CODE_OFFSET, grid.sform.code)
        struct.pack_into("=12f", header, SFORM_OFFSET, *grid.sform.ijk_to_ras[:3].ravel())
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as compressed_file:
        compressed_file.write(header)
        for slab in slabs:
            compressed_file.write(np.ascontiguousarray(slab, dtype).data)
