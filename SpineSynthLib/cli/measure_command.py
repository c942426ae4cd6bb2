"""The `measure` command."""

from pathlib import Path
from typing import Annotated

import typer

from SpineSynthLib import DISCLAIMER
from SpineSynthLib.anatomy.label_schemes import LabelScheme
from SpineSynthLib.cli.common import (
    EndVertebraeOption,
    OutputOption,
    parse_end_vertebrae,
    parse_level_pair,
    pause_garbage_collection,
    show_progress_bar,
)
from SpineSynthLib.errors import InputError

RENUMBER_MESSAGE = "--renumber takes two levels, such as T6=T7."

app = typer.Typer()


@app.command()
def measure(
    labels: Annotated[Path, typer.Argument(help="A label map with VerSe numbers, a binary mask, or a .seg.nrrd.")],
    output: OutputOption,
    renumber: Annotated[
        str | None, typer.Option(metavar="OLD=NEW", help="Shift all levels; T6=T7 renames T6 to T7.")
    ] = None,
    seg_nrrd: Annotated[bool, typer.Option("--seg-nrrd", help="Also write vertebrae.seg.nrrd for Slicer.")] = False,
    label_scheme: Annotated[
        LabelScheme, typer.Option(help="The numbering of LABELS, where its values do not identify it.")
    ] = LabelScheme.AUTO,
    end_vertebrae: EndVertebraeOption = None,
) -> None:
    """Measure a vertebra label map, and write its bodies, models, angles and report.

    For the labels of a result directory, the whole result is updated, with its synthetic CT.
    """
    with pause_garbage_collection(), show_progress_bar() as progress:
        progress("Reading", 0)
        from SpineSynthLib import label_measuring
        from SpineSynthLib.anatomy.label_io import read_label_map
        from SpineSynthLib.results.measure_workflow import is_result_label_file, remeasure_result

        renumbering = None if renumber is None else parse_level_pair(renumber, "=", RENUMBER_MESSAGE)
        pairs = parse_end_vertebrae(end_vertebrae)
        if not labels.is_file():
            raise InputError("The label map is not a file: check its path.")
        if label_scheme in (LabelScheme.AUTO, LabelScheme.VERSE) and is_result_label_file(labels):
            report = remeasure_result(
                labels.parent, output, progress, renumbering=renumbering, end_vertebrae=pairs, seg_nrrd=seg_nrrd
            )
        else:
            volume = read_label_map(labels, label_scheme)
            progress("Measuring", 0.2)
            spine = label_measuring.measure_label_map(volume, renumbering, pairs or ())
            progress("Writing", 0.7)
            report = label_measuring.save_measured_spine(spine, output, labels, seg_nrrd)
    for curve in report["curves"]:
        bound_deg = curve["lower_bound_deg"]
        angle = curve["cobb_deg"] if bound_deg is None else f"at least {bound_deg}"
        extent = "{upper}-{lower}, apex {apex}, convex to the {side}".format_map(curve)
        print(f"Cobb angle {angle} degrees, {extent}{'' if curve['severity'] else ', not graded'}.")
    for warning in report["warnings"]:
        print(f"Note: {warning}")
    print(DISCLAIMER)
