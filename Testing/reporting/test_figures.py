import numpy as np
import pytest
from PIL import Image
from vtkmodules.vtkFiltersSources import vtkSphereSource

from SpineSynthLib.anatomy.levels import get_level_colour
from SpineSynthLib.imaging.meshes import extract_label_surface
from SpineSynthLib.reporting.cobb_annotations import make_cobb_annotation
from SpineSynthLib.reporting.figures import make_spine_sections, render_spine_views, save_overview
from SpineSynthLib.reporting.projection import ANTERIOR_VIEW, ParallelProjection
from SpineSynthLib.reporting.sections import Panel

ORANGE_LABEL, BLUE_LABEL = 3, 7


def make_sphere(centre, radius):
    source = vtkSphereSource()
    source.SetCenter(centre)
    source.SetRadius(radius)
    source.SetThetaResolution(40)
    source.SetPhiResolution(40)
    source.Update()
    return source.GetOutput()


def find_label_pixels(rendering, label):
    """Return the x and y of each pixel centre that has the hue of `label`."""
    red, _, blue = np.moveaxis(np.asarray(rendering.image, int), -1, 0)
    label_red, _, label_blue = get_level_colour(label)
    has_label_hue = (red - blue) * np.sign(label_red - label_blue) > 5
    return np.argwhere(has_label_hue)[:, ::-1] + 0.5


def test_render_spine_views_projects_sphere_to_expected_position_and_area():
    left, posterior, anterior = render_spine_views(
        {ORANGE_LABEL: make_sphere((30, -30, 30), 10), BLUE_LABEL: make_sphere((0, 0, 0), 10)}, (0, 0, 0)
    )
    for rendering, offset_x_mm in ((anterior, 30), (left, -30), (posterior, -30)):
        orange, blue = (
            find_label_pixels(rendering, label) / rendering.view.px_per_mm for label in (ORANGE_LABEL, BLUE_LABEL)
        )
        assert orange.mean(axis=0) - blue.mean(axis=0) == pytest.approx((offset_x_mm, -30), abs=0.1)
        assert len(blue) / rendering.view.px_per_mm**2 == pytest.approx(np.pi * 100, rel=0.02)
        assert find_label_pixels(rendering, BLUE_LABEL).mean(axis=0) == pytest.approx(
            rendering.view.to_pixels(np.zeros(3)), abs=0.3
        )


def test_render_spine_views_occludes_farther_surface():
    _, posterior, anterior = render_spine_views(
        {ORANGE_LABEL: make_sphere((0, -30, 0), 12), BLUE_LABEL: make_sphere((0, 0, 0), 6)}, (0, 0, 0)
    )
    assert len(find_label_pixels(anterior, BLUE_LABEL)) == 0
    assert len(find_label_pixels(posterior, ORANGE_LABEL)) / len(
        find_label_pixels(posterior, BLUE_LABEL)
    ) == pytest.approx(3, rel=0.03)


@pytest.fixture(scope="module")
def surfaces(phantom):
    return {label: extract_label_surface(phantom.vertebrae, label) for label in (20, 21, 22, 23, 24, 26)}


def test_sections_pass_through_each_body_at_its_projected_position(phantom, surfaces):
    z = phantom.vertebrae.grid.to_lps(np.moveaxis(np.indices(phantom.vertebrae.array.shape), 0, -1))[..., 2]
    for section in make_spine_sections(phantom.vertebrae, surfaces):
        bodies, heights = (
            section.draw_panel(Panel("", phantom.bodies.array, 0, 255)),
            section.draw_panel(Panel("", z, 0, 255)),
        )
        for label in range(20, 25):
            centre = np.mean([phantom.landmarks[f"L{label - 19}-{end}_centre"] for end in ("upper", "lower")], axis=0)
            pixel = tuple(section.view.to_pixels(centre).astype(int).tolist())
            assert bodies.getpixel(pixel)[0] == pytest.approx(label, abs=1)
            assert heights.getpixel(pixel)[0] == pytest.approx(centre[2], abs=1.3)


def test_section_is_black_outside_field_of_view(phantom, surfaces):
    _, section = make_spine_sections(phantom.vertebrae, surfaces, np.zeros(phantom.vertebrae.array.shape, bool))
    assert np.asarray(section.draw_panel(Panel("", phantom.ct.array, -250, 650))).max() == 0


@pytest.mark.parametrize("side", [1, -1])
def test_cobb_annotation_preserves_angle_and_labels_concave_side(side):
    rise = 20 * np.tan(np.radians(15)) * side
    lines = np.array([[[20, 0, 50 - rise], [-20, 0, 50 + rise]], [[-20, 9, -50 - rise], [20, 9, -50 + rise]]])
    view = ParallelProjection.from_box(np.full(3, -100), np.full(3, 100), ANTERIOR_VIEW)
    annotation = make_cobb_annotation(lines, view)
    ends = np.array([pair[1:].split(",") for pair in annotation.lines.split()], float).reshape(2, 2, 2)
    upper, lower = (complex(*(stop - start)) for start, stop in ends)
    assert abs(np.angle(upper / lower, deg=True)) == pytest.approx(30, abs=0.1)
    assert np.sign(annotation.x - view.size_px[0] / 2) == side


def test_save_overview_draws_each_panel_and_three_views(phantom, surfaces, tmp_path):
    save_overview(tmp_path / "overview.png", [Panel("CT", phantom.ct.array, -250, 650)], phantom.vertebrae, surfaces)
    columns = np.array_split(np.asarray(Image.open(tmp_path / "overview.png"), int), 4, axis=1)
    assert [np.ptp(column, axis=2).max() > 100 for column in columns] == [False, True, True, True]
    assert columns[0].std() > 30
