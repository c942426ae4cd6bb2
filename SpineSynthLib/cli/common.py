"""Options and the progress bar that the commands share."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from SpineSynthLib.errors import InputError
from SpineSynthLib.progress import ProgressCallback, ignore_progress
from SpineSynthLib.settings import Settings

DEFAULT_SETTINGS = Settings()

OutputOption = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")]
ModelOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A model file that replaces the shipped one.")]
DeviceOption = Annotated[str, typer.Option(metavar="auto|cuda|mps|cpu", help="The device that runs the network.")]
EndVertebraeOption = Annotated[
    str | None,
    typer.Option(metavar="T5-T11,T11-L4|auto", help="The end vertebrae of the curves, instead of the automatic ones."),
]


def parse_level_pair(text: str, separator: str, error_message: str) -> tuple[int, int]:
    """Parse two level names around `separator` into VerSe numbers, or raise `InputError(error_message)`."""
    from SpineSynthLib.anatomy.levels import parse_level

    first_level, second_level = map(parse_level, text.partition(separator)[::2])
    if first_level is None or second_level is None:
        raise InputError(error_message)
    return first_level, second_level


def parse_end_vertebrae(text: str | None) -> list[tuple[int, int]] | None:
    """Parse the value of `EndVertebraeOption`. `auto` gives an empty list."""
    if text is None:
        return None
    message = "--end-vertebrae takes pairs of levels, such as T5-T11 or T5-T11,T11-L4, or auto."
    return [] if text == "auto" else [parse_level_pair(pair, "-", message) for pair in text.split(",")]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector in the block, and exclude the surviving objects from later collections.

    It would traverse the objects of torch and SciPy repeatedly. Use this only for a short command, not for a batch.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar on stderr, if that is a terminal and `--verbose` is off."""
    if not sys.stderr.isatty() or logging.getLogger("SpineSynthLib").isEnabledFor(logging.INFO):
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description:<22}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(
        *columns, "left", console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction)
