"""Tests of stitching. Stations sample an analytic image, which the stitched volume must reproduce."""

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.resampling import compute_scanned_mask, make_working_grid
from SpineSynthLib.imaging.scans import open_scan, read_scan
from SpineSynthLib.imaging.stitching import compute_axial_range_mm, make_stitched_grid, stitch_stations
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.warning_codes import WarningCode
from Testing.helpers import (
    AXIS_ORDERS,
    get_voxel_positions,
    make_slab_grid,
    reorder_axes,
    triple_strategy,
    write_series,
)

GAINS = (1.0, 2.3, 0.6)


def compute_lateral_offset_mm(height_mm):
    """Return the offset of a sinusoid whose tangents at -90 and 90 mm differ by 40 degrees."""
    return np.tan(np.radians(20)) * 180 / np.pi * np.cos(height_mm * np.pi / 180) - 10


def render_column(grid):
    """Return an image of a bright, curved, banded column on a uniform background."""
    x, y, z = np.moveaxis(get_voxel_positions(grid), -1, 0)
    return 100 + np.exp(-((x - compute_lateral_offset_mm(z)) ** 2 + y**2) / 200) * (700 + 200 * np.sin(z / 5))


def make_station(height_mm, gain=1.0, plane="sagittal", angles_deg=(0, 0, 0)):
    shape, spacing = ((30, 40, 40), (2, 2, 4)) if plane == "axial" else ((20, 60, 40), (2, 2, 4))
    grid = make_slab_grid((0, 0, height_mm), shape, spacing, plane, angles_deg)
    return Volume(np.rint(gain * render_column(grid)).astype(np.uint16), grid.ijk_to_lps)


def assert_column_is_complete(stitched, low_mm=-140, high_mm=140, tolerance=0.08):
    """Assert that the column covers `low_mm` to `high_mm`, at the expected position and with uniform gain."""
    reference, is_finite = render_column(stitched.grid), np.isfinite(stitched.array)
    assert stitched.grid.get_corners_lps()[:, 2].min() <= low_mm
    assert stitched.grid.get_corners_lps()[:, 2].max() >= high_mm
    heights = get_voxel_positions(stitched.grid)[..., 2]
    assert is_finite[(reference > 400) & (low_mm + 15 < heights) & (heights < high_mm - 15)].all()
    ratio = stitched.array[is_finite] / reference[is_finite]
    assert np.percentile(np.abs(ratio / np.median(ratio) - 1), 99) < tolerance


def measure_cobb_deg(stitched):
    x, _, z = np.moveaxis(get_voxel_positions(stitched.grid), -1, 0)
    weight = np.nan_to_num(stitched.array / np.nanmedian(stitched.array) - 2).clip(0)
    slopes = []
    for height_mm in (-90, 90):
        near = (np.abs(z - height_mm) < 25) & (weight > 0)
        slopes.append(np.polyfit(z[near], x[near], 1, w=np.sqrt(weight[near]))[0])
    return np.degrees(np.arctan(slopes[0]) - np.arctan(slopes[1]))


@pytest.mark.parametrize("single_series", [False, True])
@pytest.mark.parametrize("tilt_deg", [0, 12])
@pytest.mark.parametrize("plane", ["sagittal", "coronal", "axial"])
def test_stitching_three_stations_with_unequal_gains_preserves_cobb_angle(tmp_path, plane, tilt_deg, single_series):
    for station_index, gain in enumerate(GAINS):
        tags = {"SeriesInstanceUID": "1.2.7", "AcquisitionNumber": station_index} if single_series else {}
        volume = make_station(85 * (station_index - 1), gain, plane, (0, tilt_deg * (1 - station_index), 0))
        write_series(
            volume,
            tmp_path,
            3 if single_series else 3 + station_index,
            f"t2 {station_index}",
            EchoTime=95 if single_series else 95 + station_index,
            **tags,
        )
    write_series(make_station(0, plane=plane), tmp_path, 9, "t1")
    scan = open_scan(tmp_path)
    assert f"{plane} T2" in scan.selection_description
    assert "3 stations" in scan.selection_description
    assert len(scan.warnings) == 1
    assert_column_is_complete(scan.volume)
    reference = scan.volume.with_array(render_column(scan.volume.grid))
    assert measure_cobb_deg(scan.volume) == pytest.approx(measure_cobb_deg(reference), abs=0.5)
    assert measure_cobb_deg(reference) == pytest.approx(40, abs=2)


@given(
    st.lists(
        st.tuples(triple_strategy(-10, 10), st.floats(0.1, 10), st.sampled_from(AXIS_ORDERS)), min_size=2, max_size=2
    )
)
def test_stitching_accepts_any_rotation_gain_and_axis_order(specs):
    stations = [
        reorder_axes(make_station(height_mm, gain, angles_deg=angles), *order)
        for height_mm, (angles, gain, order) in zip((40, -40), specs, strict=True)
    ]
    scan = stitch_stations(stations, make_stitched_grid([station.grid for station in stations]))
    assert scan.warnings == ()
    assert_column_is_complete(scan.volume, -95, 95, tolerance=0.1)


def test_stitching_aligned_stations_reproduces_voxels():
    stations = [make_station(height_mm, gain) for height_mm, gain in zip((-80, 0, 80), GAINS, strict=True)]
    stitched = stitch_stations(stations, make_stitched_grid([station.grid for station in stations])).volume
    assert stitched.array.shape == (20, 140, 40)
    assert compute_axial_range_mm(stitched.grid) == pytest.approx((-140, 140))
    np.testing.assert_allclose(stitched.array, render_column(stitched.grid), atol=1.2)


def test_axial_stations_in_one_series_are_split_by_instance_number(tmp_path):
    for station_index, gain in enumerate(GAINS):
        for index, path in enumerate(
            write_series(make_station(84 * (station_index - 1), gain, "axial"), tmp_path, 3, SeriesInstanceUID="1.2.7")
        ):
            slice_ = pydicom.dcmread(path)
            slice_.InstanceNumber = 30 * station_index + index
            slice_.save_as(path)
    assert_column_is_complete(read_scan(tmp_path))


def test_dixon_stations_are_stitched_from_water_images(tmp_path):
    for station_index in range(3):
        volume = make_station(85 * (station_index - 1), GAINS[station_index])
        write_series(volume, tmp_path, 10 + station_index, "dixon_W")
        write_series(volume.with_array(3000 - volume.array), tmp_path, 20 + station_index, "dixon_F")
    assert_column_is_complete(read_scan(tmp_path))


@pytest.mark.parametrize("gap_mm", [0, 4])
def test_adjacent_stations_are_stitched_without_gap(tmp_path, gap_mm):
    write_volume(make_station(-60 - gap_mm / 2), tmp_path / "lower.nii")
    write_volume(make_station(60 + gap_mm / 2, 3), tmp_path / "upper.nrrd")
    (tmp_path / "results").mkdir()
    write_volume(make_station(0), tmp_path / "results" / "review.nii")
    scan = open_scan(tmp_path)
    assert np.isfinite(scan.volume.array).all()
    assert_column_is_complete(scan.volume, -115, 115, tolerance=0.2)
    assert ("gap of 4 mm" in "".join(warning.text for warning in scan.warnings)) == bool(gap_mm)


def test_missing_repeated_or_repositioned_station_requires_series_option(tmp_path):
    write_series(make_station(-85), tmp_path, 3)
    write_series(make_station(85), tmp_path, 5)
    with pytest.raises(InputError, match="choose with --series"):
        read_scan(tmp_path)
    with pytest.raises(InputError, match="without a gap"):
        read_scan(tmp_path, "3,5")
    for number, tags in ((4, {"FrameOfReferenceUID": "1.9"}), (6, {})):
        write_series(make_station(0), tmp_path, number, **tags)
        write_series(make_station(3), tmp_path, number + 10, **tags)
        with pytest.raises(InputError, match="choose with --series"):
            read_scan(tmp_path)
    assert_column_is_complete(read_scan(tmp_path, "3, 4,5"))


def test_low_overlap_correlation_gives_warning_or_input_error():
    lower, upper = make_station(-40), make_station(40)
    grid = make_stitched_grid([lower.grid, upper.grid])
    scan = stitch_stations([lower, upper.with_array(np.roll(upper.array, 7, axis=2))], grid)
    assert [warning.code for warning in scan.warnings] == [WarningCode.STATION_MISMATCH]
    with pytest.raises(InputError, match="same anatomy"):
        stitch_stations([lower, upper.with_array(np.roll(upper.array, 20, axis=2))], grid)


def test_scanned_mask_excludes_voxels_outside_all_stations():
    stations = [make_station(-40, angles_deg=(0, 15, 0)), make_station(40, angles_deg=(0, -15, 0))]
    stitched = stitch_stations(stations, make_stitched_grid([station.grid for station in stations])).volume
    grid = make_working_grid(stitched.grid, 2)
    covered = np.logical_or(*(compute_scanned_mask(station, grid) for station in stations))
    assert covered.mean() < 0.6
    assert (compute_scanned_mask(stitched, grid) != covered).mean() < 0.03
