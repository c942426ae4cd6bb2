"""The `run` and `batch` commands."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from SpineSynthLib import DISCLAIMER
from SpineSynthLib.cli.common import (
    EndVertebraeOption,
    OutputOption,
    parse_end_vertebrae,
    pause_garbage_collection,
    show_progress_bar,
)
from SpineSynthLib.cli.settings_options import add_settings_options
from SpineSynthLib.settings import Settings

if TYPE_CHECKING:
    from SpineSynthLib.batch import Row

EXIT_SCANS_FAILED = 1

app = typer.Typer()


@app.command()
@add_settings_options
def run(
    scan: Annotated[Path, typer.Argument(help="A NIfTI, NRRD or MHA file, or a DICOM directory.")],
    output: OutputOption,
    settings: Settings,
    end_vertebrae: EndVertebraeOption = None,
) -> None:
    """Compute the synthetic CT, its uncertainty and the 3D spine of one MR scan."""
    with pause_garbage_collection(), show_progress_bar() as progress:
        from SpineSynthLib import runs

        pairs = parse_end_vertebrae(end_vertebrae) or ()
        report = runs.run(scan, output, settings, progress, end_vertebrae=pairs).report
    if selection := report["scan"].get("chosen"):
        print(f"Used {selection}.")
    for warning in report["warnings"]:
        print(f"Note: {warning}")
    print(f"Done in {report['timing']['total_s']:.1f} s on the {report['settings']['device']}. {DISCLAIMER}")


@app.command()
@add_settings_options
def batch(
    directory: Annotated[Path, typer.Argument(help="A directory of files, of DICOM studies, or in BIDS layout.")],
    output: OutputOption,
    settings: Settings,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS|FILE.json", help="Run on the workers of this Dask scheduler.")
    ] = None,
) -> None:
    """Run every scan in a directory. Repeat the command to resume an interrupted batch."""
    with show_progress_bar() as progress, ExitStack() as stack:
        from SpineSynthLib.batch import run_batch

        client = None
        if scheduler:
            from SpineSynthLib.batch.dask_executor import connect_to_scheduler

            client = stack.enter_context(connect_to_scheduler(scheduler))
        rows = run_batch(directory, output, settings, progress, client=client, announce=_print_row)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in rows).items())
    print(f"Scans: {counts}. See index.html and summary.csv in the output directory. {DISCLAIMER}")
    if any(row.is_problem for row in rows):
        raise typer.Exit(EXIT_SCANS_FAILED)


def _print_row(row: "Row") -> None:
    """Print the status of one scan. It is identified by number, because its name may identify the patient."""
    status_suffix = " earlier" if row.status == "done" and not row.computed else ""
    print(f"Scan {row.number}: {row.status}{status_suffix}. {row.message}".rstrip(), flush=True)
