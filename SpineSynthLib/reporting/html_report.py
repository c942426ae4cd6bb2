"""The writer of report.html: a self-contained, printable page with no patient identifier."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib import DISCLAIMER, __version__
from SpineSynthLib.anatomy.levels import get_level_colour
from SpineSynthLib.anatomy.planning.stock import PLANNING_DISCLAIMER
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.reporting.cobb_annotations import (
    CobbAnnotation,
    format_svg_path,
    make_cobb_annotation,
)
from SpineSynthLib.reporting.colour_maps import HEAT_COLOUR_STOPS
from SpineSynthLib.reporting.curve_labels import format_cobb_label, format_lower_bound
from SpineSynthLib.reporting.figures import (
    ALEATORIC_RANGE_HU,
    CT_RANGE_HU,
    EPISTEMIC_RANGE_HU,
    compute_view_bounds,
    get_roll_deg,
    make_spine_sections,
    render_spine_views,
)
from SpineSynthLib.reporting.pedicle_plans import PedicleSide, list_pedicle_sides
from SpineSynthLib.reporting.pedicle_schema import PedicleFrameEntry
from SpineSynthLib.reporting.pedicle_sections import SIZE_PX, PedicleSection
from SpineSynthLib.reporting.projection import ANTERIOR_VIEW, SIDE_LABELS, ParallelProjection, ProjectedImage
from SpineSynthLib.reporting.report_schema import Report, VertebraEntry
from SpineSynthLib.reporting.sections import Panel, draw_label_outlines
from SpineSynthLib.reporting.templating import TEMPLATE_ENVIRONMENT, encode_data_url

REVIEW_RANGE = (0, 0.5)
MR_WINDOW_PERCENTILES = (0.5, 99.5)
LABEL_GREY_VALUE = 110


@dataclass(frozen=True)
class _Figure:
    """One image and its overlays, as templates/figures.html draws them. Coordinates are in pixels.

    Attributes:
        level_labels: The text, x and y of each vertebra's name.
        angles: The label and the annotation of each Cobb angle.
        legend: The panel whose colour bar is drawn below the image, in `unit`.
    """

    title: str
    data_url: str
    view: ParallelProjection
    side_labels: str
    level_labels: list[tuple[str, float, float]]
    angles: list[tuple[str, CobbAnnotation]]
    has_dark_background: bool = False
    legend: Panel | None = None
    unit: str | None = None


@dataclass(frozen=True)
class _PedicleFigure:
    """The axial sections of one vertebra, and the SVG path data of its screws and of each isthmus without a screw."""

    entry: VertebraEntry
    sides: list[PedicleSide]
    data_urls: list[str]
    screw_paths: list[str]
    isthmus_paths: list[str]
    px_per_mm: float


def write_html_report(
    path: Path,
    report: Report,
    labels: Volume,
    surfaces: Mapping[int, vtkPolyData],
    volumes: Mapping[str, Volume] | None = None,
    radiographs: Mapping[str, Image.Image] | None = None,
) -> None:
    """Write `report` as an HTML page with embedded images.

    Args:
        path: The HTML file.
        report: The measurements, warnings and run metadata.
        labels: The vertebrae, on a grid whose axes are along LPS.
        surfaces: The surface of each label, in LPS.
        volumes: The keys `mr`, `ct`, `epistemic`, `aleatoric`, `review` and optionally `scanned`, on the grid of
            `labels`. None omits the sections.
        radiographs: The annotated radiographs by title.
    """
    figure_rows: dict[str, list[_Figure]] = {}
    if surfaces:
        left, posterior, anterior = render_spine_views(surfaces, (255, 255, 255), get_roll_deg(report))
        figure_rows["spine"] = [
            _make_figure(anterior, report, show_levels=True, show_angles=True),
            _make_figure(left, report, show_levels=True, show_angles=False),
            _make_figure(posterior, report, show_levels=False, show_angles=False),
        ]
        if volumes:
            figure_rows |= _make_section_rows(report, labels, surfaces, volumes)
    planned_vertebrae = [(entry, sides) for entry in report["vertebrae"] if (sides := list_pedicle_sides(entry))]
    html = TEMPLATE_ENVIRONMENT.get_template("report.html").render(
        report=report,
        figure_rows=figure_rows,
        radiographs=[(title, image.size, encode_data_url(image)) for title, image in (radiographs or {}).items()],
        planned_vertebrae=planned_vertebrae,
        pedicle_figures=[
            _make_pedicle_figure(entry, frame, labels, volumes)
            for entry, _ in planned_vertebrae
            if (frame := entry["pedicle_frame"])
        ],
        pedicle_section_size_px=SIZE_PX,
        planning_disclaimer=PLANNING_DISCLAIMER,
        format_lower_bound=format_lower_bound,
        get_level_colour=get_level_colour,
        version=__version__,
        disclaimer=DISCLAIMER,
    )
    path.write_text(html, encoding="utf-8", errors="xmlcharrefreplace")


def _make_section_rows(
    report: Report, labels: Volume, surfaces: Mapping[int, vtkPolyData], volumes: Mapping[str, Volume]
) -> dict[str, list[_Figure]]:
    """Return the figures of the sagittal and of the coronal section."""
    box = labels.grid.get_covering_box(np.array(compute_view_bounds(surfaces)))
    labels, volumes = labels.crop(box), {name: volume.crop(box) for name, volume in volumes.items()}
    scanned = volumes["scanned"].array if "scanned" in volumes else None
    coronal, sagittal = make_spine_sections(labels, surfaces, scanned)
    mr = Panel("Labels on the synthetic CT", volumes["ct"].array, *CT_RANGE_HU, outlined=True)
    if "mr" in volumes:
        mr_low, mr_high = np.percentile(sagittal.sample_values(volumes["mr"].array), MR_WINDOW_PERCENTILES)
        mr = Panel("MR", volumes["mr"].array, mr_low, max(mr_high, mr_low + 1e-6), outlined=True)
    ct = Panel("Synthetic CT", volumes["ct"].array, *CT_RANGE_HU)
    aleatoric = Panel("Aleatoric", volumes["aleatoric"].array, *ALEATORIC_RANGE_HU, HEAT_COLOUR_STOPS)
    epistemic = Panel("Epistemic", volumes["epistemic"].array, *EPISTEMIC_RANGE_HU, HEAT_COLOUR_STOPS)
    review = Panel("Chance of error", volumes["review"].array, *REVIEW_RANGE, HEAT_COLOUR_STOPS)

    figure_rows: dict[str, list[_Figure]] = {}
    for name, section, panels in (
        ("sagittal", sagittal, (mr, ct, aleatoric, epistemic, review)),
        ("coronal", coronal, (mr, ct, review)),
    ):
        figure_rows[name] = []
        for panel in panels:
            image = ProjectedImage(panel.title, section.draw_panel(panel), section.view)
            figure = _make_figure(image, report, show_levels=panel is mr, show_angles=panel is ct)
            legend = None if panel is mr else panel
            unit = "" if panel is review else "HU"
            figure_rows[name].append(replace(figure, has_dark_background=True, legend=legend, unit=unit))
    return figure_rows


def _make_figure(image: ProjectedImage, report: Report, *, show_levels: bool, show_angles: bool) -> _Figure:
    """Encode `image` and project the overlays onto it. Cobb angles are drawn only in the anterior view."""
    view = image.view
    level_labels = []
    if show_levels:
        for entry in report["vertebrae"]:
            x, y = view.to_pixels(np.array(entry["centre_lps"])).round(1)
            level_labels.append((entry["name"] if entry["level_certain"] else f"{entry['name']}?", x, y))
    angles = []
    if show_angles and view.rightward == ANTERIOR_VIEW:
        angles = [
            (format_cobb_label(curve), make_cobb_annotation(np.array(curve["lines_lps"]), view))
            for curve in report["curves"]
        ]
    return _Figure(image.title, encode_data_url(image.image), view, SIDE_LABELS[view.rightward], level_labels, angles)


def _make_pedicle_figure(
    entry: VertebraEntry,
    frame: PedicleFrameEntry,
    labels: Volume,
    volumes: Mapping[str, Volume] | None,
) -> _PedicleFigure:
    """Return sections of the synthetic CT and of the outlined MR, or without `volumes` one section of the label."""
    sides = list_pedicle_sides(entry)
    section = PedicleSection.from_sides(frame, sides)
    label_pixels = section.draw_label(labels, entry["label"])
    if volumes:
        scanned = volumes.get("scanned")
        ct_image = section.draw_volume(volumes["ct"], CT_RANGE_HU, scanned)
        mr_image = section.draw_volume(volumes["mr"], None, scanned) if "mr" in volumes else ct_image.copy()
        images = [ct_image, draw_label_outlines(mr_image, label_pixels)]
    else:
        images = [draw_label_outlines(Image.fromarray((label_pixels > 0) * np.uint8(LABEL_GREY_VALUE)), label_pixels)]
    return _PedicleFigure(
        entry,
        sides,
        data_urls=[encode_data_url(image) for image in images],
        screw_paths=[format_svg_path(section.compute_screw_outline(side.screw)) for side in sides if side.screw],
        isthmus_paths=[
            format_svg_path(section.compute_isthmus_line(side.pedicle))
            for side in sides
            if side.pedicle and not side.screw
        ],
        px_per_mm=section.px_per_mm,
    )
