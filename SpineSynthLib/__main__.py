"""The process of the `spinesynth` command, which is also `python -m SpineSynthLib`."""

import atexit
import os
import sys

from SpineSynthLib.heap import use_single_heap
from SpineSynthLib.torch_environment import set_torch_environment


def run_process() -> None:
    """Run the command, then end the process without the interpreter's teardown, which takes 0.5 s with torch."""
    exit_status = None

    @atexit.register  # Registered first, so it runs after the threads have ended and after all other exit handlers.
    def skip_teardown() -> None:
        if isinstance(exit_status, int):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_status)

    set_torch_environment()
    use_single_heap()
    from SpineSynthLib.cli import main  # This imports NumPy, which reads the environment.

    try:
        main()
    except SystemExit as request:
        exit_status = request.code or 0
        raise


if __name__ == "__main__":
    run_process()
