"""The writer of the files that present a result to a person: report.html and the radiographs."""

from pathlib import Path

from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.reporting.baseline import CorrectableVolumes
from SpineSynthLib.reporting.figures import get_roll_deg
from SpineSynthLib.reporting.html_report import write_html_report
from SpineSynthLib.reporting.radiograph_annotations import annotate_radiograph
from SpineSynthLib.reporting.radiographs import make_nominal_ct, project_radiographs
from SpineSynthLib.reporting.report_schema import Report
from SpineSynthLib.reporting.result_types import MeasuredSpine

HTML_REPORT_FILE = "report.html"


def write_report_files(
    directory: Path, report: Report, spine: MeasuredSpine, volumes: CorrectableVolumes | None
) -> None:
    """Write report.html, radiograph_frontal.png and radiograph_lateral.png to `directory`.

    Without `volumes`, the radiographs are projections of the labels and the page has no sections of the scan.
    """
    section_volumes = _resample_section_volumes(volumes, spine.labels) if volumes else None
    radiographs = {}
    if spine.surfaces:
        if section_volumes:
            ct, scanned = section_volumes["ct"], section_volumes["scanned"]
        else:
            ct, scanned = make_nominal_ct(spine.labels), None
        projections = project_radiographs(ct, scanned, spine.surfaces, get_roll_deg(report))
        for projection in projections:
            radiographs[projection.title] = image = annotate_radiograph(projection, report, has_ct=bool(volumes))
            image.save(directory / f"radiograph_{projection.title.lower()}.png", compress_level=1)
    write_html_report(directory / HTML_REPORT_FILE, report, spine.labels, spine.surfaces, section_volumes, radiographs)


def _resample_section_volumes(volumes: CorrectableVolumes, labels: Volume) -> dict[str, Volume]:
    """Return the `volumes` argument of `write_html_report`, on the working grid."""
    section_volumes = {
        "ct": volumes.ct,
        "epistemic": volumes.epistemic,
        "aleatoric": volumes.aleatoric,
        "review": volumes.compute_review_volume(labels),
        "scanned": volumes.scanned,
    }
    if volumes.has_mr:
        section_volumes["mr"] = volumes.mr
    return {name: resample_volume(volume, volumes.mr.grid) for name, volume in section_volumes.items()}
