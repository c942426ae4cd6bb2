"""A synthetic spine with a specified curve, and exact labels and landmarks."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from SpineSynthLib.anatomy.levels import L5, LEVEL_NAMES, SACRUM, T1, T12
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Array, Box, Grid, Volume
from SpineSynthLib.training import phantom_shapes as shapes
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner, simulate_mr
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.label_morphology import CORD_END_LEVEL
from SpineSynthLib.training.data.mask_cases import generate_fat_fraction, make_synthetic_case
from SpineSynthLib.training.data.tissues import Tissue, compute_partial_volume_fraction, sample_smooth_noise
from SpineSynthLib.training.phantom_shapes import VertebraDimensions

C3 = 3
SACRAL_SLOPE_DEG = 30
MAX_COBB_DEG = 90
MAX_ROTATION_DEG = 45


@dataclass(frozen=True)
class PhantomSpec:
    """The parameters of a phantom. Levels are VerSe numbers.

    Attributes:
        cobb_deg: The coronal angle between the end vertebrae; positive is convex to the right.
        rotation_deg: The axial rotation of the apex; positive is towards the right.
        top: The most cranial level. The phantom extends from it to the sacrum.
        apex: The level of the curve's apex.
        half_span: The number of levels from the apex to each end vertebra.
        scale: The size relative to an adult.
        seed: The seed of the soft-tissue texture.
    """

    cobb_deg: float = 25.0
    rotation_deg: float = 10.0
    top: int = 14
    apex: int = 19
    half_span: int = 3
    scale: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (abs(self.cobb_deg) <= MAX_COBB_DEG and abs(self.rotation_deg) <= MAX_ROTATION_DEG):
            raise InputError(
                f"A phantom's Cobb angle is at most {MAX_COBB_DEG} degrees and its rotation at most "
                f"{MAX_ROTATION_DEG}; got cobb_deg={self.cobb_deg:g}, rotation_deg={self.rotation_deg:g}."
            )
        if not C3 <= self.top <= self.apex - self.half_span < self.apex + self.half_span <= L5:
            raise InputError(
                f"A phantom's curve must lie between top (at least {C3}, C3) and {L5} (L5); "
                f"got top={self.top}, apex={self.apex}, half_span={self.half_span}."
            )


@dataclass(frozen=True)
class Phantom:
    """A phantom's volumes on a 1 mm grid, and its landmarks in LPS mm, keyed by names such as `T7-upper_left`."""

    case: Case
    vertebrae: Volume
    landmarks: dict[str, Array]

    @property
    def ct(self) -> Volume:
        """The simulated CT, in HU."""
        return self.vertebrae.with_array(self.case.hu)

    @property
    def bodies(self) -> Volume:
        """The label map of the vertebral bodies."""
        return self.vertebrae.with_array(self.vertebrae.array * (self.case.tissue == Tissue.BODY))

    def mr(self, sequence: str = "t2", scanner: Scanner | None = None, seed: int = 0) -> Volume:
        """Simulate an MR of `sequence` on the phantom's grid. `scanner` defaults to `Scanner()`."""
        return self.vertebrae.with_array(simulate_mr(self.case, sequence, scanner or Scanner(), seed, spread=0.05))


@dataclass(frozen=True)
class _Pose:
    """A vertebra's local frame. The columns of `axes` are its x, y and z in LPS, scaled by `PhantomSpec.scale`."""

    level: int
    centre: Array
    axes: Array

    def compute_local_coordinates(self, grid: Grid, low: shapes.Point, high: shapes.Point) -> tuple[Box, Array]:
        """Return the box of `grid` that covers local `low` to `high`, and its (3, z, y, x) local coordinates."""
        box = grid.get_covering_box(np.array(list(product(*zip(low, high, strict=True)))) @ self.axes.T + self.centre)
        z, y, x = np.ogrid[box]
        lps_to_local = np.linalg.inv(self.axes).astype(np.float32)[..., None, None, None]
        origin_offset = grid.ijk_to_lps[:3, 3] - self.centre
        offsets_lps = [
            (index + origin).astype(np.float32) for index, origin in zip((x, y, z), origin_offset, strict=True)
        ]
        return box, lps_to_local[:, 0] * offsets_lps[0] + lps_to_local[:, 1] * offsets_lps[1] + lps_to_local[
            :, 2
        ] * offsets_lps[2]


def make_phantom(spec: PhantomSpec) -> Phantom:
    """Generate the phantom that `spec` describes. The result is deterministic."""
    rng = np.random.default_rng(spec.seed)
    poses = _compute_poses(spec)
    centres = np.array([pose.centre for pose in poses])
    low = np.floor(centres.min(axis=0) - spec.scale * np.array([62, 70, 100]))
    high = centres.max(axis=0) + spec.scale * np.array([62, 105, 32])
    ijk_to_lps = np.eye(4)
    ijk_to_lps[:3, 3] = low
    grid = Grid(tuple((high - low)[::-1].astype(int).tolist()), ijk_to_lps)

    tissue, fat_fraction = _make_trunk(grid, poses, spec.scale, rng)
    labels = np.zeros(grid.shape_zyx, np.uint8)
    for pose in poses[1:]:
        _paint_adjacent_tissues(pose, grid, tissue)
    box, xyz = poses[0].compute_local_coordinates(grid, (-58, -20, -100), (58, 60, 0))
    bone, canal = shapes.make_sacrum_masks(xyz)
    tissue[box][canal] = Tissue.FLUID
    tissue[box][bone], labels[box][bone] = Tissue.SACRUM, SACRUM
    landmarks = {}
    for pose in poses[1:]:
        _paint_vertebra(pose, grid, tissue, labels)
        for name, point in VertebraDimensions.for_level(pose.level).get_landmarks().items():
            landmarks[f"{LEVEL_NAMES[pose.level]}-{name}"] = pose.axes @ point + pose.centre
    case = make_synthetic_case(tissue, compute_partial_volume_fraction(tissue, fat_fraction), labels)
    return Phantom(case, Volume(labels, ijk_to_lps), landmarks)


def make_random_phantom_case(seed: int) -> Case:
    """Return a training case with a random curve of up to 80 degrees and a scale of 0.7 to 1.05."""
    rng = np.random.default_rng(seed)
    cobb_deg, apex = rng.uniform(-80, 80), int(rng.integers(13, 21))
    spec = PhantomSpec(cobb_deg, cobb_deg * rng.uniform(0.2, 0.5), apex - 8, apex, 4, rng.uniform(0.7, 1.05), seed)
    return make_phantom(spec).case


def _compute_poses(spec: PhantomSpec) -> list[_Pose]:
    """Return the poses of the sacrum's upper plate and of each vertebra from L5 to `spec.top`."""
    poses = [_Pose(SACRUM, np.zeros(3), spec.scale * Rotation.from_euler("x", SACRAL_SLOPE_DEG, True).as_matrix())]
    plate_centre = np.zeros(3)
    for level in range(L5, spec.top - 1, -1):
        dimensions = VertebraDimensions.for_level(level)
        phase = np.pi / 2 * np.clip((spec.apex - level) / spec.half_span, -2, 2)
        rotation_deg = -spec.rotation_deg * np.cos(np.clip(phase, -np.pi / 2, np.pi / 2)) ** 2
        # The coronal tilt is applied last, so it equals the coronal projection angle of the plate's left-right line.
        angles = (rotation_deg, dimensions.slope, spec.cobb_deg / 2 * np.sin(phase))
        axes = spec.scale * Rotation.from_euler("zxy", angles, degrees=True).as_matrix()
        centre = (
            plate_centre
            + (poses[-1].axes[:, 2] + axes[:, 2]) / 2 * dimensions.disc_height
            + axes[:, 2] * dimensions.height / 2
        )
        poses.append(_Pose(level, centre, axes))
        plate_centre = centre + axes[:, 2] * dimensions.height / 2
    return poses


def _make_trunk(grid: Grid, poses: list[_Pose], scale: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the `Tissue` map and the fat fraction of a trunk (muscle, fat, organs, skin) that follows `poses`."""
    indices_zyx = np.indices(grid.shape_zyx, sparse=True)
    z, y, x = (index + origin for index, origin in zip(indices_zyx, grid.ijk_to_lps[2::-1, 3], strict=True))
    centreline = np.array([poses[0].centre + scale * np.array([0, 45, -70]), *(pose.centre for pose in poses)])
    centre_x, centre_y, level = (
        ndimage.gaussian_filter1d(np.interp(z, centreline[:, 2], values), 8, axis=0)
        for values in (centreline[:, 0], centreline[:, 1], [30, L5 + 1, *(pose.level for pose in poses[1:])])
    )
    lateral_mm, posterior_mm = ((x - centre_x) / scale).astype(np.float32), ((y - centre_y) / scale).astype(np.float32)
    midline_skin_y = np.interp(level, (C3, T1, T12, 22, 30), (62, 76, 80, 88, 45)).astype(np.float32)
    skin_depth_mm = midline_skin_y - posterior_mm - lateral_mm**2 / 600

    tissue = np.full(grid.shape_zyx, Tissue.SOFT, np.uint8)
    bowel_noise = ndimage.gaussian_filter(sample_smooth_noise(grid.shape_zyx, 22, rng), 2, truncate=2)
    tissue[bowel_noise > 0.1 + (posterior_mm + 42).clip(0) / 8] = Tissue.BOWEL
    for centre, half_height in ((13.5, 4), (19, 2)):  # heart and liver
        organ = (lateral_mm / 75) ** 2 + ((posterior_mm + 75) / 48) ** 2 + ((level - centre) / half_height) ** 2 < 1
        tissue[organ] = Tissue.ORGAN
    lungs = ((np.abs(lateral_mm) - 68) / 44) ** 2 + ((posterior_mm + 30) / 52) ** 2 + ((level - 13) / 5.5) ** 4 < 1
    tissue[lungs] = Tissue.LUNG
    tissue[(np.hypot(lateral_mm - 10, posterior_mm + 30) < 10) & (level > 11) & (level < L5)] = Tissue.VESSEL
    tissue[skin_depth_mm < 0] = Tissue.AIR
    erectors = ((np.abs(lateral_mm) - 30) / 32) ** 4 + ((skin_depth_mm - 34) / 26) ** 4 < 1
    psoas = (np.hypot(np.abs(lateral_mm) - 38, posterior_mm) < 17) & (level > T12)
    fat_fraction = generate_fat_fraction(
        ndimage.uniform_filter((erectors | psoas).astype(np.float32), 3), rng, streakiness=0.17
    )
    return tissue, np.where(skin_depth_mm < 14, skin_depth_mm > 1.5, fat_fraction)


def _paint_adjacent_tissues(pose: _Pose, grid: Grid, tissue: Array) -> None:
    """Write the canal, the disc below the vertebra at `pose`, and its ribs into `tissue`."""
    dimensions = VertebraDimensions.for_level(pose.level)
    half_extent_mm = dimensions.height / 2 + dimensions.disc_height + 4
    box, xyz = pose.compute_local_coordinates(
        grid, (-27, -20, -half_extent_mm), (27, dimensions.lamina_y + 4, half_extent_mm)
    )
    tissue_crop, is_within_level = tissue[box], np.abs(xyz[2]) < half_extent_mm
    canal_distance = np.hypot(
        2 * xyz[0] / dimensions.canal_width, 2 * (xyz[1] - dimensions.canal_y) / dimensions.canal_depth
    )
    tissue_crop[
        is_within_level & (canal_distance < 1.5) & (xyz[1] > dimensions.canal_y + 3) & (tissue_crop == Tissue.SOFT)
    ] = Tissue.LIGAMENT
    tissue_crop[is_within_level & (canal_distance < 0.9) & (tissue_crop != Tissue.CORD)] = Tissue.FLUID
    tissue_crop[is_within_level & (canal_distance < (0.48 if pose.level <= CORD_END_LEVEL else 0.15))] = Tissue.CORD
    depth_below_body = -xyz[2] - dimensions.height / 2
    outline_distance = shapes.compute_outline_distance(xyz, dimensions)
    tissue_crop[is_within_level & (depth_below_body > 0) & (outline_distance < 1.03)] = Tissue.ANNULUS
    tissue_crop[
        (np.abs(depth_below_body - dimensions.disc_height / 2) < 0.35 * dimensions.disc_height)
        & (outline_distance < 0.4)
    ] = Tissue.NUCLEUS
    if T1 <= pose.level <= T12:
        box, xyz = pose.compute_local_coordinates(grid, (-90, -2, -22), (90, 48, 14))
        tissue[box][shapes.make_rib_mask(xyz, dimensions)] = Tissue.OTHER_BONE


def _paint_vertebra(pose: _Pose, grid: Grid, tissue: Array, labels: Array) -> None:
    """Write the vertebra at `pose` into `tissue` and `labels`. Its arch stays one voxel from existing labels."""
    dimensions = VertebraDimensions.for_level(pose.level)
    _, tip_y, tip_z = dimensions.spinous_point
    half_width = dimensions.transverse_tip_x + 5
    box, xyz = pose.compute_local_coordinates(
        grid,
        (-half_width, -dimensions.depth / 2, min(tip_z - 9, -dimensions.height)),
        (half_width, tip_y + 5, dimensions.height),
    )
    joint_space = ndimage.binary_dilation(labels[box] > 0)
    for tissue_class, mask in (
        (Tissue.ARCH, shapes.make_arch_mask(xyz, dimensions) & ~joint_space),
        (Tissue.BODY, shapes.make_body_mask(xyz, dimensions)),
    ):
        tissue[box][mask], labels[box][mask] = tissue_class, pose.level
