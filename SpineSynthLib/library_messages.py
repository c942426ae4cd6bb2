"""Suppression of third-party messages, which may contain a file path or a patient identifier."""

import faulthandler
import logging
import os
import sys
import warnings

STDERR_DESCRIPTOR = 2
DICOM_LIBRARIES = ("pydicom", "highdicom")


def suppress_dicom_warnings() -> None:
    """Ignore the warnings in which pydicom and highdicom quote header values, for the rest of the process.

    The DICOM reader and writer call this, so that a Python caller needs no set-up. A temporary filter would not be
    thread-safe. The libraries attribute some warnings to the calling module, so this package is included.
    """
    warnings.filterwarnings("ignore", category=UserWarning, module="|".join((*DICOM_LIBRARIES, "SpineSynthLib")))


def suppress_library_messages(*, keep_native_stderr: bool = False) -> None:
    """Suppress the messages of pydicom, highdicom and ITK for the rest of the process. Only entry points call this.

    ITK's MetaImage, NIfTI and JPEG decoders write to file descriptor 2 and have no option to disable that, so the
    descriptor is redirected to the null device. `sys.stderr` keeps working: configure logging after this call.

    Pass `keep_native_stderr=True` where the descriptor is a log that must record native crashes, as in Slicer's
    worker process and in a Dask worker. ITK's warnings, which contain paths, are then disabled instead.
    """
    suppress_dicom_warnings()
    for name in DICOM_LIBRARIES:
        library_logger = logging.getLogger(name)
        library_logger.handlers = [logging.NullHandler()]
        library_logger.propagate = False
    if keep_native_stderr:
        import SimpleITK as sitk  # Slow to import, and `spinesynth --help` does not need it.

        sitk.ProcessObject.SetGlobalWarningDisplay(False)
    else:
        _redirect_native_stderr()


def _redirect_native_stderr() -> None:
    stream = sys.__stderr__
    if stream is not None and sys.stderr is stream:  # A replacement of sys.stderr has its own destination.
        sys.stderr = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", 1, stream.encoding, stream.errors)
        faulthandler.enable(sys.stderr)  # A native crash still prints a traceback.
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, STDERR_DESCRIPTOR)
    os.close(null_descriptor)
