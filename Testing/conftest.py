import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from SpineSynthLib.cli import main
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.meshes import extract_label_surface
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("SPINESYNTH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (directory / "manifest.csv").exists():
        pytest.skip("the real scans are absent: set SPINESYNTH_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def german(tmp_path_factory):
    """Environment variables for a locale with a decimal comma and Latin-1; empty if it cannot be compiled."""
    directory, name = tmp_path_factory.mktemp("locales"), "de_DE.ISO-8859-1"
    if not (shutil.which("localedef") and Path("/usr/share/i18n/locales/de_DE").exists()):
        return {}
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", directory / name], check=True)
    return {"LOCPATH": str(directory), "LC_ALL": name}


@pytest.fixture(scope="session")
def phantom():
    """A short, small, asymmetric spine that is in no training set."""
    return make_phantom(PhantomSpec(cobb_deg=20, rotation_deg=12, top=20, apex=22, half_span=2, scale=0.8, seed=100))


@pytest.fixture(scope="session")
def surfaces(phantom):
    return {label: extract_label_surface(phantom.vertebrae, label) for label in range(20, 25)}


@pytest.fixture(scope="session")
def phantom_mr(phantom):
    return phantom.mr()


@pytest.fixture(scope="session")
def phantom_file(phantom_mr, tmp_path_factory):
    path = tmp_path_factory.mktemp("phantom") / "Doe_Jane.nii.gz"
    write_volume(phantom_mr, path)
    return path


@pytest.fixture
def spinesynth(monkeypatch, capfd):
    """A function that runs the command in this process and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["spinesynth", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capfd.readouterr()

    return run_command
