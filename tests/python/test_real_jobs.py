"""The jobs of jobs/real, written as their frameworks teach and run with only the variable set."""

import json
import math
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

import running
import vramscope
from running import JOBS, own_line

gpu, standin = pytest.mark.gpu, pytest.mark.standin
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def needs(*modules):
    """scripts/test installs them all, but a GPU machine is taken as it is."""
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(running.REAL_GPU and bool(missing), reason=f"needs {missing}")


@pytest.fixture
def real(tmp_path):
    def start(name, *args, on="gpu", **options):
        env = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(JOBS / "real")}
        env |= dict.fromkeys(["HF_HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR"], str(tmp_path))
        job = running.run_in(tmp_path, JOBS / f"real/{name}.py", *args, on=on, env=env, **options)
        assert job.printed["backend"] == "vramscope"
        assert "stand-in:" not in job.stderr
        assert len(run_folders(tmp_path)) == 1
        drivers = {device["driver"] for report in job.reports for device in report["devices"]}
        assert drivers == {"host" if on == "host" else "cuda"}
        return job

    return start


def run_folders(folder):
    """Each run's name, and the number of processes that reported into it."""
    runs = (folder / "vramscope-reports").iterdir()
    return {run.name: len(list(run.glob("*/report.json"))) for run in runs}


def progress(device):
    return {"epochs": device["epochs"]} | {it["name"]: it["steps"] for it in device["phases"]}


def assert_healthy(job, **expected):
    assert job.report["verdict"] == "healthy"
    assert "vramscope: warning" not in job.stderr
    for device in job.report["devices"]:
        assert progress(device) == expected


def leak_of(report, holder):
    assert report["verdict"] == "leak"
    [leak] = [finding for finding in report["findings"] if finding["kind"] == "leak"]
    assert holder in leak["holder"]["path"]
    return leak


@gpu
@needs("transformers", "accelerate")
def test_hugging_face_trainer_with_memory_metrics(real):
    job = real("hugging_face")
    assert_healthy(job, epochs=3, train=30, eval=12)
    findings = vramscope.report(job.folder / "vramscope-reports").findings
    state = next(it for it in findings if it.purpose == "optimizer_state")
    assert state.site.library and "/accelerate/" in state.site.file
    metrics = job.printed
    assert metrics["train_mem_gpu_alloc_delta"] >= 2 * metrics["init_mem_gpu_alloc_delta"] > 0
    assert 0 < metrics["train_mem_gpu_peaked_delta"] < job.report["devices"][0]["peak_allocated"]


@gpu
@needs("transformers", "accelerate")
def test_a_leak_under_hugging_face_trainer(real):
    leak = leak_of(real("hugging_face", "leak").report, "predictions, a list")
    assert "super().compute_loss" in own_line(leak)
    assert leak["bytes_per_step"] == 4 * 16 * 128 * 4


@gpu
@needs("accelerate")
def test_a_batch_size_finder_recovers(real):
    job = real("batch_size_finder")
    [device], failures = job.report["devices"], len(job.printed["tried"]) - 1
    assert job.report["verdict"] == "healthy"
    assert device["error_count"] == failures > 0
    assert all(error["recovered"] for error in device["errors"])
    assert "spike" not in [error["verdict"] for error in device["errors"]]
    assert "vramscope: warning" not in job.stderr
    # A size can fail in its second step, once the optimizer has its state.
    assert 30 <= device["steps"] <= 30 + 2 * failures


@gpu
@needs("lightning")
def test_lightning(real):
    assert_healthy(real("lightning_fit"), epochs=3, train=30, eval=14)


@gpu
@needs("lightning")
def test_a_leak_under_lightning(real):
    leak = leak_of(real("lightning_fit", "leak").report, ".outputs, a list")
    assert own_line(leak) == "outputs = self.model(batch[0])"
    assert leak["bytes_per_step"] == pytest.approx(8 * 32 * 4, rel=0.06)


@pytest.mark.parametrize("on", ["host", pytest.param("gpu", marks=pytest.mark.real_gpu)])
def test_torchvision_detection(real, on):
    job = real("detection", on=on)
    assert_healthy(job, epochs=1, train=16, eval=6)
    assert all(0 < loss < math.inf for loss in job.printed["losses"])


@gpu
def test_mixed_precision(real):
    job = real("mixed_precision")
    assert_healthy(job, epochs=1, train=30)
    assert job.printed["dtype"] == "torch.float16"


@gpu
def test_activation_checkpointing(real):
    job = real("checkpointing")
    assert_healthy(job, epochs=1, train=36)
    peaks = [row["peak_allocated"] for row in job.report["devices"][0]["timeline"]]
    assert peaks[6] - max(peaks[18], peaks[30]) > 16 * running.MIB


@gpu
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_leave_no_report(real, method):
    assert_healthy(real("loader_workers", method), epochs=3, train=30)


@gpu
def test_a_fork_before_cuda_starts(real):
    job = real("early_fork")
    assert job.printed["exit_codes"] == [0, 0, 0]
    outcomes = [(report["verdict"], report["devices"][0]["steps"]) for report in job.reports]
    assert sorted(outcomes) == [("healthy", 12), ("healthy", 20), ("healthy", 30)]


@standin
def test_data_parallel(real):
    job = real("data_parallel", card={"gpus": 2})
    assert [device["name"] for device in job.report["devices"]] == ["cuda:0", "cuda:1"]
    assert_healthy(job, epochs=1, train=30, eval=12)


@gpu
def test_ddp_blames_the_rank_that_leaks(real):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    first, second = real("ddp", python=[*TORCHRUN, "--nproc-per-node=2", *loopback]).reports
    for rank, report in enumerate([first, second]):
        assert report["process"]["rank"] == rank
        assert progress(report["devices"][0]) == {"epochs": 3, "train": 30}
    assert first["verdict"] == "healthy"
    assert leak_of(second, "losses, a list")["bytes_per_step"] == 512


@gpu
@needs("ipykernel", "jupyter_client")
def test_a_jupyter_kernel_warns_in_the_cell_and_reports_at_shutdown(real):
    job = real("jupyter_cells")
    shown = " ".join(job.printed["shown"].split())
    assert "Held by losses" in shown and re.search("growing at Cell [24], line 3:", shown)
    leak = leak_of(job.report, "losses, a list")
    assert leak["holder"]["path"].endswith("global in the notebook")
    assert "/ipykernel_" in leak["stack"][0]["file"]
    # The kernel is gone, and the cell that leaks ran as the second and as the fourth.
    stored = vramscope.report(job.folder / "vramscope-reports")
    assert str(stored.findings[0].site) == "Cell 4, line 3"
    assert stored.findings[0].source == "losses.append(loss.repeat(1 << 20))"
    assert "Cell 4, line 3" in str(stored) and "Cell 4, line 3" in stored.to_html()
    assert progress(job.report["devices"][0]) == {"epochs": 2, "train": 40, "eval": 12}


@pytest.fixture
def together(tmp_path):
    """Starts a process for each set of options, as a cluster would on each host."""
    script = tmp_path / "rank.py"
    script.write_text("import torch; torch.ones(8)")

    def start(*options):
        with ThreadPoolExecutor(len(options)) as hosts:
            list(hosts.map(lambda it: running.run_in(tmp_path, script, **it), options))
        return run_folders(tmp_path)

    return start


def test_torchrun_on_two_hosts_fills_one_folder(together, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    hosts = [{"python": [*command, f"--node-rank={node}"]} for node in range(2)]
    assert together(*hosts) == {f"127_0_0_1-{port}-1": 2}
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("report.json"))]
    assert [report["process"]["rank"] for report in reports] == [0, 1]


def test_the_tasks_of_a_slurm_step_fill_one_folder_unless_it_is_named(together):
    step = {"SLURM_JOB_ID": "812", "SLURM_STEP_ID": "3", "SLURM_STEP_NUM_TASKS": "2"}
    named = step | {"VRAMSCOPE_RUN": "trial-1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    named |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    assert together({"env": step}, {"env": step}, {"env": named}) == {
        "slurm-812-3": 2,
        "trial-1": 1,
    }
