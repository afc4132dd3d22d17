"""The CUDA path under real PyTorch. The scenarios in jobs/ hold the assertions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from modes import MODES, PAGES
from running import JOBS, REPOSITORY

# These run in one process, so that the probe is compiled once.
WITH_PROBE = pytest.mark.xdist_group("probe")


@pytest.fixture(scope="module")
def probe(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    run(REPOSITORY / "tests/python/probe.py", path, settings=None)
    return {"PROBE": str(path)}


@pytest.mark.gpu
@MODES
def test_pytorchs_calls(run, settings):
    card = {"gpus": 2, "late": True}
    reports = run(JOBS / "boundary.py", "cuda", on="gpu", card=card, settings=settings).by_name()
    assert len(reports) == 14
    assert {report["devices"][0]["driver"] for report in reports.values()} == {"cuda"}


@pytest.mark.standin
@WITH_PROBE
def test_spilled_blocks_and_the_code_that_needs_the_error(run, probe):
    settings = "rescue:True,spill_limit_mb:1024"
    job = run(JOBS / "rescuing.py", "standin", "cuda", on="gpu", settings=settings, env=probe)
    assert len(job.printed) == 4


@pytest.mark.gpu
@MODES
@WITH_PROBE
def test_history_pools_and_graph_trees(run, probe, settings):
    card = {"addresses": "descending"}
    job = run(JOBS / "features.py", "cuda", on="gpu", card=card, settings=settings, env=probe)
    assert len(job.printed) == 13


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "reader"), [("", "vramscope"), ("", "native"), (PAGES, "vramscope")]
)
def test_tensors_are_shared_between_processes(run, settings, reader):
    job = run(JOBS / "sharing.py", f"{reader}-reader", on="gpu", settings=settings)
    assert job.printed == {"reader": reader, "reserved": 0}


@pytest.mark.standin
@WITH_PROBE
def test_stalls_failures_and_several_devices(run, probe):
    job = run(JOBS / "faults.py", "cuda", on="gpu", card={"gpus": 2}, env=probe)
    reports = job.by_name()
    devices = reports["devices_are_kept_apart"]["devices"]
    assert [device["name"] for device in devices] == ["cuda:0", "cuda:1"]
    assert all(device["tracked"] for report in reports.values() for device in report["devices"])
    for mode in ("segments", "pages"):
        assert reports[f"a_sticky_error_lets_the_job_end_with_{mode}"]["devices"][0]["card"] is None


@pytest.mark.standin
def test_pages_move_in_stream_order(run):
    job = run(JOBS / "moving.py", "cuda", on="gpu", card={"gpus": 2}, settings=PAGES)
    assert len(job.by_name()) == 10


@pytest.mark.standin
def test_a_card_without_virtual_memory_uses_segments_and_says_so_once(run):
    script = """
        import torch
        kept = [torch.empty(30 << 20, dtype=torch.uint8, device="cuda") for _ in range(3)]
        print([segment["is_expandable"] for segment in torch.cuda.memory_snapshot()])
    """
    job = run(script, on="gpu", card={"vmm": False}, settings=PAGES)
    assert job.stdout == "[False, False, False]\n"
    assert job.stderr.count("has no virtual memory") == 1


def declared_calls():
    """The name and the argument types of each driver call in the Rust source."""
    api = (REPOSITORY / "src/driver/cuda/api.rs").read_text()
    for name, types in re.findall(r"^    (cu\w+)\((.*)\);$", api, re.MULTILINE):
        yield name, [each for each in types.split(", ") if each]


@pytest.mark.standin
def test_driver_calls_are_those_of_cuda_h():
    sizes = {"IpcHandle": 64, "c_int": 4, "c_uint": 4, "u32": 4, "CUdevice": 4}
    sizes |= {"CUmemAllocationHandleType": 4}
    source = """
        #include <cuda.h>
        #ifndef cuDeviceGetUuid  // CUDA 12 declares both versions, and leaves the choice open.
        #define cuDeviceGetUuid cuDeviceGetUuid_v2
        #endif
        #include <string_view>
        #include <utility>
        #define TEXT(name) #name
        #define SYMBOL(name) std::string_view(TEXT(name))
        template <class... T> constexpr auto sizes(CUresult (*)(T...)) {
          return std::integer_sequence<size_t, sizeof(T)...>();
        }
    """
    calls = list(declared_calls())
    for name, types in calls:
        plain, expected = name.removesuffix("_v2"), "".join(f", {sizes.get(t, 8)}" for t in types)
        source += f'static_assert(SYMBOL({plain}) == "{name}");\n'
        source += f"std::integer_sequence<size_t{expected}> of_{len(source)} = sizes({plain});\n"
    header = next(
        found for path in sys.path for found in Path(path).glob("nvidia/*/include/cuda.h")
    )
    compiler = ["c++", "-std=c++17", "-fsyntax-only", f"-I{header.parent}", "-xc++", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert len(calls) > 40
