import pytest

from SpineSynthLib.batch import run_batch
from SpineSynthLib.reporting.output_directory import ResultState, get_result_state
from SpineSynthLib.settings import Settings

distributed = pytest.importorskip("distributed", reason="the dask extra is not installed")
psutil = pytest.importorskip("psutil")


def test_killed_worker_causes_no_lost_or_recomputed_result(add_scan, tmp_path):
    from SpineSynthLib.batch.dask_executor import connect_to_scheduler

    for marker in range(3):
        add_scan(f"{marker}.nii", marker)
    add_scan("cut.nii").write_bytes(b"")
    output_directory, settings, modification_times = tmp_path / "out", Settings(samples=2, device="cpu"), {}
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "memory_limit": 0}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **cluster_options) as cluster,
        connect_to_scheduler(cluster.scheduler_address) as client,
    ):

        def kill_worker_after_first_result(row):
            if row.status == "done" and not modification_times:
                modification_times[output_directory / row.results / "report.json"] = (
                    (output_directory / row.results / "report.json").stat().st_mtime_ns
                )
                psutil.Process(pid).kill()

        pid = cluster.workers[0].pid
        rows = run_batch(
            tmp_path / "in", output_directory, settings, client=client, announce=kill_worker_after_first_result
        )
        assert cluster.workers[0].pid != pid
    assert [row.status for row in rows] == ["done", "done", "done", "refused"]
    assert [get_result_state(output_directory / str(marker)) for marker in range(3)] == [ResultState.AS_WRITTEN] * 3
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert not any(row.computed for row in run_batch(tmp_path / "in", output_directory, settings))
