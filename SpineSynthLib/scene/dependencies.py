"""Installation of the dependencies in pyproject.toml into Slicer's Python, with the user's confirmation."""

import logging
from importlib.metadata import version
from pathlib import Path
from subprocess import CalledProcessError
from tempfile import TemporaryDirectory

import numpy as np
import slicer
import slicer.packaging

from SpineSynthLib.scene import ROOT
from SpineSynthLib.scene.worker.client import WorkerError

logger = logging.getLogger(__name__)

BUNDLED_PACKAGES = ("numpy", "pydicom", "scipy", "simpleitk", "vtk")
INSTALL_DECLINED_MESSAGE = (
    "SpineSynth cannot run without its Python packages. Try again when you are ready to install them."
)


def ensure_dependencies_installed() -> None:
    """Install the missing dependencies, without importing any. Raise `WorkerError` if the worker cannot run yet."""
    missing_requirements = [
        requirement
        for requirement in slicer.packaging.load_pyproject_dependencies(ROOT / "pyproject.toml")
        if requirement.name.lower() not in BUNDLED_PACKAGES and not slicer.packaging.pip_check(requirement)
    ]
    pip_requirements = []
    try:
        for requirement in missing_requirements:
            logger.info("The package %s is missing", requirement.name)
            if requirement.name == "torch":
                _install_torch(str(requirement.specifier))
            else:
                pip_requirements.append(requirement)
        if pip_requirements:
            _install_with_pip(pip_requirements)
    except CalledProcessError:
        raise WorkerError("The packages could not be installed. Check the network and the free disk space.") from None
    # On macOS, installTorch downgrades numpy. The worker would then be unable to unpickle Slicer's arrays, and the
    # submodules that numpy imports lazily would not match the loaded version.
    if (installed_version := version("numpy")) != np.__version__:
        raise WorkerError(
            f"Restart Slicer to complete the installation: numpy {installed_version} is now installed, "
            f"but {np.__version__} is still loaded. Save the scene first."
        )


def _install_torch(version_specifier: str) -> None:
    try:
        import PyTorchUtils
    except ModuleNotFoundError:
        raise WorkerError("Install the PyTorch extension from the Extensions Manager, and restart Slicer.") from None
    torch_logic = PyTorchUtils.PyTorchUtilsLogic()
    if not torch_logic.installTorch(askConfirmation=True, torchVersionRequirement=version_specifier):
        raise WorkerError(INSTALL_DECLINED_MESSAGE)


def _install_with_pip(requirements: list[object]) -> None:
    """Install `requirements`, with constraints that pin `BUNDLED_PACKAGES` to their installed versions."""
    with TemporaryDirectory() as temporary_directory:
        constraints_path = Path(temporary_directory, "constraints.txt")
        constraints_path.write_text("".join(f"{name}=={version(name)}\n" for name in BUNDLED_PACKAGES))
        try:
            slicer.packaging.pip_ensure(requirements, constraints=constraints_path, requester="SpineSynth")
        except RuntimeError:
            raise WorkerError(INSTALL_DECLINED_MESSAGE) from None
