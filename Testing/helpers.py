"""Builders of small test inputs with known properties."""

from itertools import permutations, product

import numpy as np
import pydicom
from hypothesis import strategies as st
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from scipy.spatial.transform import Rotation

from SpineSynthLib.imaging.volume import Grid, Volume

AXIS_ORDERS = list(product(permutations(range(3)), product((False, True), repeat=3)))


def make_matrix(spacing_xyz=(1, 1, 1), angles_deg=(0, 0, 0), origin=(0, 0, 0), shear=0.0):
    """Return a 4x4 IJK-to-LPS matrix. `angles_deg` are extrinsic xyz Euler angles."""
    ijk_to_lps = np.eye(4)
    shear_matrix = np.array([[1, 0, 0], [0, 1, shear], [0, 0, 1]])
    ijk_to_lps[:3, :3] = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix() @ shear_matrix * spacing_xyz
    ijk_to_lps[:3, 3] = origin
    return ijk_to_lps


def triple_strategy(low, high):
    return st.tuples(*[st.floats(low, high)] * 3)


def matrix_strategy(shear=0.3):
    """Return a Hypothesis strategy for IJK-to-LPS matrices of either handedness, with at most `shear`."""
    spacings = st.builds(np.multiply, triple_strategy(0.5, 2.5), st.sampled_from([(1, 1, 1), (-1, 1, 1)]))
    return st.builds(
        make_matrix, spacings, triple_strategy(-180, 180), triple_strategy(-300, 300), st.floats(-shear, shear)
    )


def get_voxel_positions(grid):
    return grid.to_lps(np.moveaxis(np.indices(grid.shape_zyx), 0, -1))


def compute_centroid(volume):
    return np.average(get_voxel_positions(volume.grid).reshape(-1, 3), axis=0, weights=volume.array.ravel())


def make_ball_mask(grid, centre_lps, radius_mm):
    mask = np.zeros(grid.shape_zyx, bool)
    box = grid.get_covering_box(np.add(centre_lps, [[-radius_mm - 1], [radius_mm + 1]]))
    mask[box] = np.linalg.norm(get_voxel_positions(grid.crop(box)) - centre_lps, axis=-1) <= radius_mm
    return mask


def make_noise_volume(shape=(10, 12, 14), ijk_to_lps=None):
    array = np.random.default_rng(0).integers(0, 200, shape).astype(np.int16)
    return Volume(array, make_matrix((0.8, 0.9, 3), (20, -10, 80), (5, -60, 100)) if ijk_to_lps is None else ijk_to_lps)


def reorder_axes(volume, order, flips):
    """Transpose the array by `order` and flip it by `flips`, keeping the LPS position of every voxel."""
    array, ijk_to_lps = volume.array.transpose(order), volume.ijk_to_lps.copy()
    ijk_to_lps[:, :3] = ijk_to_lps[:, [2 - axis for axis in order[::-1]]]
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        ijk_to_lps[:, 3] += ijk_to_lps[:, 2 - axis] * (array.shape[axis] - 1)
        ijk_to_lps[:, 2 - axis] *= -1
    return Volume(np.ascontiguousarray(array), ijk_to_lps)


def compute_dice_score(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def make_dicom_sequence(**elements):
    """Return the value of a DICOM sequence with one item that contains `elements`."""
    item = pydicom.Dataset()
    item.update(elements)
    return [item]


def write_dicom(volume, directory, **tags):
    """Write one file per slice, with no suffix and shuffled instance numbers. Return the paths in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    spacing = volume.grid.spacing_zyx_mm
    series_uid, paths = generate_uid(), []
    for index, number in enumerate(np.random.default_rng(1).permutation(len(volume.array))):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID, dataset.InstanceNumber = MRImageStorage, series_uid, int(number)
        dataset.Modality, dataset.PatientName, dataset.PatientID, dataset.SeriesNumber = "MR", "Doe^Jane", "ID4711", 1
        dataset.ImagePositionPatient = volume.grid.to_lps(np.array([index, 0, 0])).round(5).tolist()
        dataset.ImageOrientationPatient = (volume.ijk_to_lps[:3, :2] / spacing[:0:-1]).T.ravel().round(7).tolist()
        dataset.PixelSpacing = spacing[1:].round(6).tolist()
        dataset.set_pixel_data(volume.array[index].astype(np.uint16), "MONOCHROME2", 16)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(tags)
        paths.append(directory / f"IM{number}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_series(volume, directory, number, description="", **tags):
    """Write `volume` as series `number` of a fixed test study, in a new subdirectory of `directory`."""
    study_tags = {"StudyInstanceUID": "1.2.3.4", "FrameOfReferenceUID": "1.2.3.5", "SeriesDescription": description}
    series_directory = directory / f"series {len(list(directory.glob('*')))}"
    return write_dicom(volume, series_directory, **{**study_tags, "SeriesNumber": number, **tags})


def make_slab_grid(centre_lps, shape_zyx, spacing_xyz, plane="sagittal", angles_deg=(0, 0, 0)):
    """Return the grid of a stack in `plane`, rotated by `angles_deg` about `centre_lps`."""
    plane_angles_deg = {"sagittal": (-90, 0, 90), "coronal": (-90, 0, 0), "axial": (0, 0, 0)}[plane]
    ijk_to_lps = make_matrix(angles_deg=angles_deg) @ make_matrix(spacing_xyz, plane_angles_deg)
    ijk_to_lps[:3, 3] = centre_lps - ijk_to_lps[:3, :3] @ ((np.array(shape_zyx[::-1]) - 1) / 2)
    return Grid(shape_zyx, ijk_to_lps)


def make_small_scan(mr):
    """Return a block of about four vertebrae from the centre of a phantom's MR, as uint16."""
    centre = np.array(mr.array.shape) // 2
    block = mr.crop(
        tuple(
            slice(max(index - half_size, 0), index + half_size)
            for index, half_size in zip(centre, (48, 48, 32), strict=True)
        )
    )
    return block.with_array(np.rint(block.array * 1000).astype(np.uint16))
