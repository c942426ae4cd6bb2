"""Measure the accuracy and speed of landmark registration, on a phantom and on optional vertebra label maps.

    python benchmarks/validation.py [LABELS ...] [--trials N]

Landmarks are random surface points: uniform, clustered posteriorly or clustered anteriorly, in rotation by seed.
Each vertebra's points are rotated by 45 degrees about a random axis, and then one random rigid transform is applied
to all. The pose error is the mean distance of the registered noise-free points from their original positions.
"""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib.anatomy.levels import LEVELS
from SpineSynthLib.imaging.meshes import extract_label_surface, get_points_and_faces
from SpineSynthLib.imaging.scans import read_scan
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.validation.icp import register, register_spine

ROTATION_DEG = 45
WRONG_POSE_MM = 10
POSTERIOR_BIASES = (0, 0.8, -0.8)
SETTINGS = ((17, 0, False), (74, 0, False), (17, 0, True), (17, 2, False), (17, 2, True), (74, 2, False))
"""Points per vertebra, noise SD per axis in mm, and whether each vertebra is registered without the consensus prior."""


def run_trial(
    surfaces: Mapping[int, vtkPolyData], point_count: int, noise_mm: float, alone: bool, seed: int
) -> list[tuple]:
    """Return per vertebra the mean distance, the pose error, whether the fit is flagged, and the mean CPU time."""
    rng = np.random.default_rng(seed)
    frame, shift = Rotation.from_quat(rng.normal(size=4)), rng.uniform(-500, 500, 3)
    posterior_bias = POSTERIOR_BIASES[seed % len(POSTERIOR_BIASES)]
    reference, moved, noisy = {}, {}, {}
    for label, surface in surfaces.items():
        vertices = get_points_and_faces(surface)[0].astype(float)
        weights = np.exp(posterior_bias * (vertices[:, 1] - vertices[:, 1].mean()) / vertices[:, 1].std())
        reference[label] = points = rng.choice(vertices, point_count, replace=False, p=weights / weights.sum())
        axis = rng.normal(size=3)
        rotation = Rotation.from_rotvec(ROTATION_DEG * axis / np.linalg.norm(axis), degrees=True)
        moved[label] = frame.apply(rotation.apply(points - points.mean(axis=0)) + points.mean(axis=0)) + shift
        noisy[label] = moved[label] + rng.normal(0, noise_mm, points.shape)
    started = time.process_time()
    fits = {key: register(noisy[key], surfaces[key]) for key in noisy} if alone else register_spine(noisy, surfaces)
    seconds = (time.process_time() - started) / len(fits)
    rows = []
    for label, fit in fits.items():
        errors = np.linalg.norm(moved[label] @ fit.matrix[:3, :3].T + fit.matrix[:3, 3] - reference[label], axis=1)
        rows.append((fit.mean_mm, errors.mean(), bool(fit.flags), seconds))
    return rows


def print_rows(title: str, spines: list[Volume], trial_count: int) -> None:
    surfaces = [
        {label: extract_label_surface(spine, label) for label in np.intersect1d(spine.array, LEVELS)}
        for spine in spines
    ]
    for point_count, noise_mm, alone in SETTINGS:
        rows = [
            row
            for spine_surfaces in surfaces
            for seed in range(trial_count)
            for row in run_trial(spine_surfaces, point_count, noise_mm, alone, seed)
        ]
        distance, error, flagged, seconds = np.array(rows).T
        row_title = f"{title}, alone" if alone else title
        is_wrong_pose = error > WRONG_POSE_MM
        print(
            f"| {row_title} | {point_count} | {noise_mm} | {len(rows)} "
            f"| {distance.mean():.2f} ({distance.max():.2f}) | {np.median(error):.2f} ({error.max():.2f}) "
            f"| {is_wrong_pose.sum()} ({flagged[is_wrong_pose].sum():.0f}) "
            f"| {flagged.sum():.0f} | {17 * seconds.mean():.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=6)
    arguments = parser.parse_args()
    print(
        "| Surfaces | Points | Noise, mm | Fits | Distance, mm: mean (worst) | Pose error, mm: median (worst) ", end=""
    )
    print(f"| Over {WRONG_POSE_MM} mm (flagged) | All flagged | CPU s for 17 |\n{'|---' * 9}|")
    phantom = make_phantom(PhantomSpec(cobb_deg=45, rotation_deg=18, top=8, apex=16, seed=101))
    print_rows("Phantom", [phantom.vertebrae], arguments.trials)
    if arguments.labels:
        print_rows("Label maps", [read_scan(path) for path in arguments.labels], arguments.trials)


if __name__ == "__main__":
    main()
