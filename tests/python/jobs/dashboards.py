"""Scenarios for `vramscope.metrics()` and `metrics_file`, on two GPUs."""

import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import loggers
import pytest
import torch
from forking import MIB, Scenarios, block, run_each
from manual import line_for
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import vramscope
from standin import control

scenario = Scenarios()
HERE = Path.cwd()
FORK = multiprocessing.get_context("fork")


def metrics(*args, **options):
    return {key[len("vramscope/") :]: it for key, it in vramscope.metrics(*args, **options).items()}


def size(tensors):
    return sum(it.nbytes for it in tensors)


@scenario
def leak():
    """It uses the environment's relative path, and moves away."""
    os.umask(0o077)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    before = metrics()
    assert set(before.values()) == {0} and not torch.cuda.is_initialized()
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).cuda()
    optimizer, kept, logged = torch.optim.Adam(model.parameters()), [], []
    with SummaryWriter(HERE / "board") as writer:
        for step in range(40):
            optimizer.zero_grad()
            outputs = model(torch.empty(512, 512, device="cuda"))
            outputs.sum().backward()
            optimizer.step()
            kept.append(outputs.detach())
            exec(line_for("TensorBoard"), {"vramscope": vramscope, "writer": writer, "step": step})
            logged.append(vramscope.metrics())
    now, weights = metrics(), size(model.parameters())
    assert now["live_bytes"] == torch.cuda.memory_allocated()
    assert now["reserved_bytes"] == torch.cuda.memory_reserved()
    assert now["peak_bytes"] == torch.cuda.max_memory_allocated()
    assert now["gap_bytes"] == torch.cuda.memory_stats()["inactive_split_bytes.all.current"]
    roles = [now[f"role_bytes/{it}"] for it in ["parameters", "gradients", "optimizer_state"]]
    assert roles == [weights, weights, 2 * weights]
    assert now["role_bytes/held"] == size(kept[:-1])
    assert list(metrics(unknown=-1)) == list(now) and now.keys() - before == {"steps_until_full"}
    (HERE / "logged.json").write_text(json.dumps(logged))


@scenario
def two_gpus():
    vramscope.install(metrics_file=Path('two "gpus", \\ one\nfile.prom'))
    kept = [block(2), torch.empty(4 * MIB, dtype=torch.uint8, device="cuda:1")]
    devices = [None, "cuda", 0, "cuda:1", kept[1].device]
    assert [metrics(it)["live_bytes"] // MIB for it in devices] == [6, 6, 2, 4, 4]
    assert metrics(unknown=-1)["steps_until_full"] == -1
    for device, words in [(2, "there is no device 2"), (-1, "an index"), ("gpu", "not 'gpu'")]:
        with pytest.raises(ValueError, match=words):
            metrics(device)
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 20)
    assert [metrics(it)["errors"] for it in range(2)] == [1, 0]
    uuids = [f"GPU-{torch.cuda.get_device_properties(it).uuid}" for it in range(2)]
    (HERE / "uuids.json").write_text(json.dumps(uuids))


@scenario
def capture_threads_and_workers():
    vramscope.install(metrics_file=None)
    kept, graph, calls = block(2), torch.cuda.CUDAGraph(), control.calls("cuMemGetInfo_v2")
    assert metrics()["live_bytes"] == kept.nbytes and control.calls("cuMemGetInfo_v2") == calls
    with torch.cuda.graph(graph):
        captured = block(2).zero_()
        # The file is asked for late, and written, during the capture.
        vramscope.install(metrics_file="late/")
        assert metrics()["live_bytes"] >= size([kept, captured])
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: metrics())
    assert set(next(iter(loader)).values()) == {0}

    seen = []
    asker = threading.Thread(target=lambda: seen.extend(metrics() for _ in range(2000)))
    asker.start()
    while asker.is_alive():
        block(1)
    assert len(seen) == 2000
    for now in seen:
        assert sum(it for key, it in now.items() if "role" in key) == now["live_bytes"]


def rank(index, barrier):
    """Its block lasts until the last write."""
    rank.kept = block(2 + 2 * index)
    barrier.wait()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=4 + index, world_size=8)


@scenario
def ranks():
    vramscope.install(metrics_file="ranks/job.prom")
    torch.multiprocessing.start_processes(rank, (FORK.Barrier(2),), nprocs=2, start_method="fork")


def wait_for(path):
    deadline = time.monotonic() + 60
    while not os.path.exists(path):
        assert time.monotonic() < deadline, path
        time.sleep(0.01)


@scenario
def children_and_a_kill():
    def child():
        block(2)
        signal.pause()

    def start(name):
        (process := FORK.Process(target=child, daemon=True)).start()
        wait_for(f"children/{name}")
        return process

    vramscope.install(metrics_file="children/job.prom")
    for process in [start("job.prom"), start("job.2.prom")]:
        process.kill()
        process.join()
    block(2)


@scenario
def unwritable():
    Path("blocked").touch()
    vramscope.install(metrics_file="blocked/job.prom")
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            block(1 << 20)


@scenario
def no_uuid():
    vramscope.install(metrics_file="no_uuid.prom")
    control.fail("cuDeviceGetUuid", 801, times=2)
    block(2)


run_each(scenario + loggers.scenario)
