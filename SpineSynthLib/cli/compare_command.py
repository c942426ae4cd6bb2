"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

from SpineSynthLib import DISCLAIMER
from SpineSynthLib.cli.common import OutputOption, pause_garbage_collection

app = typer.Typer()


@app.command()
def compare(
    earlier: Annotated[Path, typer.Argument(help="The output directory of `run` or `measure` for the earlier scan.")],
    later: Annotated[Path, typer.Argument(help="The same for the later scan.")],
    output: OutputOption,
) -> None:
    """Compare two results of one person: the change of each curve, growth per vertebra and an overlay."""
    with pause_garbage_collection():
        from SpineSynthLib.comparing import compare_directories
        from SpineSynthLib.reporting.comparison_entries import format_curve_change

        comparison = compare_directories(earlier, later, output)
    for curve in comparison["curves"]:
        print(format_curve_change(curve))
    for warning in comparison["warnings"]:
        print(f"Note: {warning}")
    print(DISCLAIMER)
