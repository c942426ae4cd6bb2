import subprocess
import sys
import threading
from importlib import import_module

import pytest

from SpineSynthLib import pipeline, synthesizing
from SpineSynthLib.background_imports import SWITCH_INTERVAL_S, import_in_background
from SpineSynthLib.settings import Settings


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "background_module.py"
    sys.modules.pop("background_module", None)


def test_import_in_background_uses_another_thread(module_path, monkeypatch):
    has_started = threading.Event()
    monkeypatch.setattr(sys, "has_started", has_started, raising=False)
    module_path.write_text("import sys, threading\nsys.has_started.set()\nTHREAD_ID = threading.get_ident()")
    with import_in_background(module_path.stem):
        assert has_started.wait(30)
        assert threading.get_ident() != import_module(module_path.stem).THREAD_ID


def test_switch_interval_is_short_only_during_background_import(module_path):
    previous_interval_s = sys.getswitchinterval()
    module_path.write_text("import sys\nINTERVAL_S = sys.getswitchinterval()")
    with import_in_background(module_path.stem):
        pass
    actual_interval_s = sys.modules[module_path.stem].INTERVAL_S
    assert actual_interval_s == pytest.approx(SWITCH_INTERVAL_S, rel=0.01)
    assert sys.getswitchinterval() == pytest.approx(previous_interval_s, rel=0.01)


def test_process_imports_later_stage_modules_during_synthesis(module_path, monkeypatch, phantom_mr):
    has_started = threading.Event()
    monkeypatch.setattr(sys, "has_started", has_started, raising=False)
    module_path.write_text("import sys\nsys.has_started.set()")
    monkeypatch.setattr(pipeline, "LATER_STAGE_MODULES", [module_path.stem])

    def wait_for_import(*args, **kwargs):
        raise InterruptedError(f"has_started={has_started.wait(30)}")

    monkeypatch.setattr(synthesizing, "synthesize_scan", wait_for_import)
    with pytest.raises(InterruptedError, match="has_started=True"):
        pipeline.process(phantom_mr, Settings())


def test_import_statement_raises_error_of_background_import(module_path):
    module_path.write_text("import missing_dependency")
    with pytest.raises(ModuleNotFoundError, match="missing_dependency"), import_in_background(module_path.stem):
        import_module(module_path.stem)


def test_modules_before_synthesis_import_no_library_of_later_stages():
    code = "import sys, SpineSynthLib.cli, SpineSynthLib.runs, SpineSynthLib.synthesizing; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "vtkmodules", "PIL", "jinja2"} & set(modules)
