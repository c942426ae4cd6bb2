"""The `spinesynth` command. Each subcommand imports its heavy libraries lazily, so that `--help` starts quickly."""

import logging
import signal
import sys
from typing import Annotated

import typer

from SpineSynthLib import DISCLAIMER, __version__
from SpineSynthLib.cli import (
    compare_command,
    measure_command,
    partition_command,
    scan_commands,
    train_bone_command,
    training_commands,
    validation_commands,
)
from SpineSynthLib.errors import InputError, format_error_message
from SpineSynthLib.imaging.allocation_errors import is_allocation_error
from SpineSynthLib.library_messages import suppress_library_messages

EXIT_INPUT_ERROR = 2

app = typer.Typer(
    help=f"Synthetic CT, uncertainty and a 3D spine from spine MR. {DISCLAIMER}",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_module in (
    scan_commands,
    measure_command,
    compare_command,
    validation_commands,
    training_commands,
    partition_command,
    train_bone_command,
):
    app.add_typer(command_module.app)


def _print_version(requested: bool) -> None:
    if requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log stages and decisions to stderr.")] = False,
) -> None:
    if verbose:
        # The root logger keeps its level, because the debug messages of other libraries may contain paths.
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logging.getLogger("SpineSynthLib").setLevel(logging.DEBUG)


def _handle_hangup(signal_number: int, _frame: object) -> None:
    signal.signal(signal_number, signal.SIG_IGN)  # The shell sends a second SIGHUP, which would interrupt the cleanup.
    raise KeyboardInterrupt


def main() -> None:
    """Run the command. An input, usage, file or memory error prints one line and exits with `EXIT_INPUT_ERROR`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind the stack, to remove temporary directories.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP.
        signal.signal(signal.SIGHUP, _handle_hangup)
    suppress_library_messages()
    try:
        sys.exit(app(prog_name="spinesynth", standalone_mode=False))
    except (InputError, OSError, MemoryError) as error:
        message = format_error_message(error)
    except typer.TyperException as error:
        message = f"{' '.join(error.format_message().split())} See spinesynth --help."
    except RuntimeError as error:
        if not is_allocation_error(error):
            raise
        message = format_error_message(MemoryError())
    print(f"spinesynth: {message}", file=sys.stderr)
    sys.exit(EXIT_INPUT_ERROR)
