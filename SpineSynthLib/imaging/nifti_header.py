"""Access to raw NIfTI headers, for the fields and the version that ITK does not read."""

import struct

from SpineSynthLib.errors import InputError

NIFTI1_HEADER_BYTES, NIFTI2_HEADER_BYTES = 348, 540
MAGIC_OFFSET, NIFTI1_MAGIC, NIFTI2_MAGIC = 344, b"n+1\0", b"n+2\0"
QFAC_OFFSET = 76
NIFTI2_FIELDS = {
    "datatype, bitpix": ("2h", 12, "2h", 70),
    "dim": ("8q", 16, "8h", 40),
    "pixdim": ("8d", 104, "8f", 76),
    "vox_offset": ("q", 168, "f", 108),
    "scl_slope, scl_inter": ("2d", 176, "2f", 112),
    "qform_code, sform_code": ("2i", 344, "2h", 252),
    "quatern, qoffset, srow": ("18d", 352, "18f", 256),
    "xyzt_units": ("i", 500, "B", 123),
    "intent_code": ("i", 504, "h", 68),
}
"""The `struct` format and byte offset of each field in NIfTI-2, then in NIfTI-1."""


def get_byte_order(header: bytes) -> str:
    """Return the `struct` prefix, "<" or ">", for the byte order of `header`."""
    return "<" if int.from_bytes(header[:4], "little") in (NIFTI1_HEADER_BYTES, NIFTI2_HEADER_BYTES) else ">"


def is_qform_left_handed(header: bytes) -> bool:
    """Return whether the qform of the NIfTI-1 `header` has a negative determinant."""
    return bool(struct.unpack_from(f"{get_byte_order(header)}f", header, QFAC_OFFSET)[0] < 0)


def convert_to_nifti1(content: bytes) -> bytes:
    """Return `content`, the start of a file, with a NIfTI-2 header replaced by a NIfTI-1 header of equal length."""
    if content[4:8] != NIFTI2_MAGIC:
        return content
    byte_order, header = get_byte_order(content), bytearray(NIFTI2_HEADER_BYTES)
    struct.pack_into(f"{byte_order}i", header, 0, NIFTI1_HEADER_BYTES)
    struct.pack_into("4s", header, MAGIC_OFFSET, NIFTI1_MAGIC)
    for name, (source_format, source_offset, target_format, target_offset) in NIFTI2_FIELDS.items():
        try:
            values = struct.unpack_from(byte_order + source_format, content, source_offset)
            struct.pack_into(byte_order + target_format, header, target_offset, *values)
        except (struct.error, OverflowError):
            raise InputError(f"The NIfTI-2 header is cut off, or out of range in: {name}.") from None
    return bytes(header) + content[NIFTI2_HEADER_BYTES:]
