"""Measure the panel's start-up time and each action's longest UI stall: `python -m benchmarks.panel [SCAN]`.

It runs on the test double of Slicer, so it excludes Slicer's own widgets and rendering.
Without a scan it uses a phantom in a field of 381 x 381 x 76 mm.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import slicer
from PySide6.QtCore import QTimer

from Testing.host import application

FIELD_ZYX_MM = (381, 381, 76)


def get_cpu_time_s() -> float:
    """Return the CPU time of this process and of the worker."""
    return sum(
        sum(process.cpu_times()[:2]) for process in (psutil.Process(), *psutil.Process().children(recursive=True))
    )


def time_action(title: str, action: Callable[[], object], is_finished: Callable[[], bool] = lambda: True) -> None:
    """Print the total time of `action`, and the longest gap between ticks of a 5 ms timer with its thread CPU time."""
    ticks = [(time.perf_counter(), time.thread_time())]
    timer = QTimer(interval=5, timeout=lambda: ticks.append((time.perf_counter(), time.thread_time())))
    start_cpu_s = get_cpu_time_s()
    timer.start()
    action()
    tick_count = len(ticks)
    application.wait_until(lambda: len(ticks) > tick_count + 1 and is_finished())
    timer.stop()
    wall_s, cpu_s = np.diff(ticks, axis=0).max(axis=0)
    total_s, total_cpu_s = ticks[-1][0] - ticks[0][0], get_cpu_time_s() - start_cpu_s
    print(f"| {title} | {total_s:.2f} | {total_cpu_s:.2f} | {wall_s:.2f} | {cpu_s:.2f} |", flush=True)


def time_synthesis(title: str, action: Callable[[], object], is_finished: Callable[[], bool]) -> None:
    """Call `time_action`, then print the time until the preview was in the scene and its fraction of the total."""
    from SpineSynthLib.scene.preview import is_preview_shown

    start_time, preview_times = time.perf_counter(), []

    def poll_preview() -> bool:
        if not preview_times and is_preview_shown():
            preview_times.append(time.perf_counter())
        return is_finished()

    time_action(title, action, poll_preview)
    if preview_times:
        preview_s, total_s = preview_times[0] - start_time, time.perf_counter() - start_time
        print(f"| Its preview | {preview_s:.2f} ({preview_s / total_s:.0%}) | | | |", flush=True)


def add_scan() -> None:
    from SpineSynthLib.imaging.scans import read_scan
    from SpineSynthLib.scene.mrml_utils import to_ras_matrix
    from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

    if len(sys.argv) > 1:
        scan = read_scan(Path(sys.argv[1]))
    else:
        scan = make_phantom(PhantomSpec(cobb_deg=12, seed=100)).mr()
        excess_voxels = np.subtract(scan.array.shape, FIELD_ZYX_MM)
        scan = scan.crop(
            tuple(
                slice(max(n // 2, 0), max(n // 2, 0) + size)
                for n, size in zip(excess_voxels, FIELD_ZYX_MM, strict=True)
            )
        )
        scan = scan.with_array(np.pad(scan.array, [(0, max(-n, 0)) for n in excess_voxels]))
    slicer.util.addVolumeFromArray(scan.array, to_ras_matrix(scan.ijk_to_lps), "Scan")


def main(directory: Path) -> None:
    application.provide_modules()
    application.start(directory)
    print("| Action | Total (s) | Its CPU time (s) | Longest pause (s) | Its CPU time (s) |\n|---|---|---|---|---|")
    panels = []
    time_action("Import and open", lambda: panels.append(application.open_panel(application.load_module())))
    panel = panels[0]
    ui = panel.ui
    add_scan()

    def is_idle() -> bool:
        return not panel.activity.is_busy

    time_synthesis("First scan", ui.synthesizeButton.click, is_idle)
    time_synthesis("Second scan", ui.synthesizeButton.click, is_idle)
    results = panel.logic.parameters.get_results()
    time_action("Switch the overlay", lambda: setattr(ui.overlayBox, "currentIndex", 1))
    time_action("Next spot", ui.nextButton.click)

    def time_edit(title: str, edit: Callable[[], object]) -> None:
        revision = results.load_attribute("Revision")
        time_action(title, edit, lambda: results.load_attribute("Revision") != revision and ui.vertebraTree.enabled)

    for index in range(3):
        time_edit("Brush stroke", partial(panel.correction.editor.real.dab, results.spots[index]["position_ras"], 6))
    ui.nextButton.click()
    time_edit("Accept a fix", ui.acceptButton.click)
    time_edit("Undo", panel.correction.editor.undo)
    time_action("Redo Otsu + median", ui.otsuButton.click, is_idle)
    ui.exportPath.currentPath = str(directory / "export")
    time_action("Export", ui.exportButton.click, is_idle)
    ui.openPath.currentPath = ui.exportPath.currentPath
    time_action("Open the export", ui.openButton.click, is_idle)
    application.close_panel(panel)
    if application.dialogs:
        sys.exit(str(application.dialogs))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
