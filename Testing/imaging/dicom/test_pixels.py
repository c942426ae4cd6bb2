"""Tests of DICOM pixel decoding, for each transfer syntax and for enhanced multi-frame files."""

import io

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from scipy import ndimage

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.scans import open_scan, read_scan
from SpineSynthLib.library_messages import suppress_library_messages
from SpineSynthLib.warning_codes import WarningCode, make_warning
from Testing.helpers import make_dicom_sequence, make_noise_volume, make_slab_grid, write_dicom

SCAN = make_noise_volume((6, 40, 48))


def make_pillow_encoder(syntax, dtype, **options):
    def encode(slice_, temporary_directory):
        pixels, stream = slice_.pixel_array.astype(dtype), io.BytesIO()
        slice_.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
        Image.fromarray(pixels).save(stream, **options)
        slice_.PixelData, slice_.file_meta.TransferSyntaxUID = encapsulate([stream.getvalue()]), syntax

    return encode


def encode_lossless_jpeg(slice_, temporary_directory):
    sitk.WriteImage(sitk.GetImageFromArray(slice_.pixel_array), temporary_directory / "a.dcm", True, compressor="JPEG")
    compressed_slice = pydicom.dcmread(temporary_directory / "a.dcm")
    assert compressed_slice.file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    slice_["PixelData"], slice_.file_meta.TransferSyntaxUID = compressed_slice["PixelData"], uid.JPEGLosslessSV1


def make_syntax_setter(syntax):
    return lambda slice_, temporary_directory: setattr(slice_.file_meta, "TransferSyntaxUID", syntax)


ENCODINGS = {
    "lossless JPEG": encode_lossless_jpeg,
    "JPEG-LS": lambda slice_, temporary_directory: slice_.compress(uid.JPEGLSLossless),
    "JPEG 2000": make_pillow_encoder(uid.JPEG2000Lossless, np.uint16, format="JPEG2000", no_jp2=True),
    "baseline JPEG": make_pillow_encoder(uid.JPEGBaseline8Bit, np.uint8, format="JPEG", quality=100),
    "RLE": lambda slice_, temporary_directory: slice_.compress(uid.RLELossless),
    "implicit": make_syntax_setter(uid.ImplicitVRLittleEndian),
    "deflated": make_syntax_setter(uid.DeflatedExplicitVRLittleEndian),
}


def write_encoded_series(directory, encoding):
    paths = write_dicom(SCAN, directory / "scan")
    for path in paths:
        ENCODINGS[encoding](slice_ := pydicom.dcmread(path), directory)
        slice_.save_as(path, enforce_file_format=True)
    return paths


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_read_scan_decodes_every_transfer_syntax(tmp_path, encoding):
    actual = read_scan(write_encoded_series(tmp_path, encoding)[0].parent)
    np.testing.assert_allclose(actual.array, SCAN.array, atol=2 if encoding == "baseline JPEG" else 0)
    np.testing.assert_allclose(actual.ijk_to_lps, SCAN.ijk_to_lps, atol=1e-4)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_slice_raises_input_error_without_output(tmp_path, capfd, encoding):
    suppress_library_messages()
    path = write_encoded_series(tmp_path, encoding)[3]
    content = path.read_bytes()
    for fraction in (0.2, 0.4, 0.7, 0.95):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(InputError, match=r"cut off|missing"):
            read_scan(path.parent)
    assert capfd.readouterr() == ("", "")


def test_read_scan_accepts_files_without_preamble(tmp_path):
    for path in write_dicom(SCAN, tmp_path):
        slice_ = pydicom.dcmread(path)
        slice_.preamble, slice_.file_meta = None, pydicom.dataset.FileMetaDataset()
        pydicom.dcmwrite(path, slice_, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_scan(tmp_path).array, SCAN.array)


def test_read_scan_skips_corrupt_file_and_screen_capture(tmp_path):
    paths = write_dicom(SCAN, tmp_path / "Rücken 脊椎 ٣")
    (tmp_path / "stray.dcm").write_bytes(paths[0].read_bytes()[:400])
    write_dicom(SCAN, tmp_path / "captures", ImagePositionPatient=None, ImageOrientationPatient=None)
    scan = open_scan(tmp_path)
    np.testing.assert_array_equal(scan.volume.array, SCAN.array)
    assert scan.warnings == (make_warning(WarningCode.CORRUPT_DICOM_FILES, count=1),)
    assert [header.filename for header in scan.headers] == list(map(str, paths))


def write_enhanced_file(path, parts):
    """Write a multi-frame file, in shuffled order, from `parts`: (volume, last Frame Type value, rescale slope)."""
    frames, pixels = [], []
    for number, (volume, frame_type, slope) in enumerate(parts):
        for dataset in map(pydicom.dcmread, write_dicom(volume, path.parent / f"slices{number}")):
            frame_slope = slope if len(frames) % 2 else slope / 2
            pixels.append(np.rint(dataset.pixel_array / frame_slope).astype(np.uint16))
            frames += make_dicom_sequence(
                PlanePositionSequence=make_dicom_sequence(ImagePositionPatient=dataset.ImagePositionPatient),
                PlaneOrientationSequence=make_dicom_sequence(ImageOrientationPatient=dataset.ImageOrientationPatient),
                MRImageFrameTypeSequence=make_dicom_sequence(FrameType=["DERIVED", "PRIMARY", "M", frame_type]),
                PixelValueTransformationSequence=make_dicom_sequence(
                    RescaleSlope=frame_slope, RescaleIntercept=0, RescaleType="US"
                ),
            )
    order = np.random.default_rng(0).permutation(len(frames))
    dataset.PerFrameFunctionalGroupsSequence = [frames[index] for index in order]
    dataset.SharedFunctionalGroupsSequence = make_dicom_sequence(
        PixelMeasuresSequence=make_dicom_sequence(PixelSpacing=dataset.PixelSpacing)
    )
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    dataset.set_pixel_data(np.array(pixels)[order], "MONOCHROME2", 16)
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = uid.EnhancedMRImageStorage
    dataset.save_as(path)
    return dataset


@pytest.mark.parametrize("compressed", [False, True])
def test_enhanced_dixon_file_gives_water_frames_with_per_frame_rescale(tmp_path, compressed):
    fat = SCAN.with_array(200 - SCAN.array)
    file = write_enhanced_file(path := tmp_path / "dixon", [(fat, "FAT", 0.25), (SCAN, "WATER", 0.5)])
    if compressed:
        file.compress(uid.JPEGLSLossless)
        file.save_as(path)
    scan = open_scan(path)
    np.testing.assert_allclose(scan.volume.array, SCAN.array)
    np.testing.assert_allclose(scan.volume.ijk_to_lps, SCAN.ijk_to_lps, atol=1e-4)
    assert "water" in scan.selection_description
    np.testing.assert_allclose(read_scan(path, "fat").array, fat.array)


def test_stations_in_one_enhanced_file_are_stitched(tmp_path):
    expected = make_noise_volume((6, 130, 40), make_slab_grid((0, 0, 0), (6, 130, 40), (1, 1, 4)).ijk_to_lps)
    expected = expected.with_array(ndimage.uniform_filter(expected.array, 2))
    parts = [(expected.crop(np.s_[:, rows, :]), "NONE", 1) for rows in (slice(0, 80), slice(50, 130))]
    write_enhanced_file(tmp_path / "spine", parts)
    np.testing.assert_allclose(read_scan(tmp_path / "spine").array, expected.array, atol=0.05)
