"""The stand-in under real PyTorch with its native allocator. The jobs are in jobs.py."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import standin

pytestmark = pytest.mark.xdist_group("standin")
RUN = [sys.executable, Path(__file__).with_name("run.py")]


@pytest.fixture(scope="module")
def outcomes():
    variables = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    command = [*RUN, "--gpus", "2", "--late", sys.executable, "-m", "standin.jobs"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "stand-in:" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "job",
    [
        "training",
        "pinned_memory_and_two_devices",
        "record_stream",
        "graphs",
        "captured_training_step",
        "out_of_memory",
        "expandable_segments",
        "contexts_and_fork",
        "aliases",
        "a_tensor_sent_to_another_process",
        "a_handle_sent_as_a_descriptor",
    ],
)
def test_a_legal_job_passes_quietly(outcomes, job):
    status, stderr = outcomes[job]
    assert status == 0, stderr
    assert "stand-in:" not in stderr


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("no_record_stream", "races with an unfinished write"),
        ("replay_after_free", "since freed"),
        ("use_after_the_exporter_frees", "exporting process has freed"),
    ],
)
def test_a_breach_aborts_with_one_line(outcomes, job, words):
    status, stderr = outcomes[job]
    assert status == -signal.SIGABRT, stderr
    [line] = [line for line in stderr.splitlines() if line.startswith("stand-in: breach: ")]
    assert words in line


def test_a_call_that_is_not_modelled_says_so(outcomes):
    assert outcomes["not_modelled"] == [0, "stand-in: cuMemAllocAsync: this call is not modelled\n"]


def test_a_large_card_with_descending_addresses():
    script = """
import ctypes
first, second, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(40 << 30)
codes = [ctypes.CDLL(None).cudaMalloc(ctypes.byref(it), size) for it in (first, second, second)]
print(codes, (first.value - second.value) >> 30)
"""
    variables = os.environ | standin.environment(gpu_mb=80 << 10, addresses="descending")
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert output == "[0, 0, 2] 40\n"


@pytest.mark.parametrize(("vmm", "expected"), [(True, "1 0\n"), (False, "0 801\n")])
def test_a_card_may_lack_virtual_memory(vmm, expected):
    script = """
import ctypes
driver, out, word = ctypes.CDLL(None), ctypes.c_int(7), ctypes.c_uint64
assert driver.cuInit(0) == driver.cuDeviceGetAttribute(ctypes.byref(out), 102, 0) == 0
print(out.value, driver.cuMemAddressReserve(ctypes.byref(word()), word(2 << 20), word(), word(), 0))
"""
    variables = os.environ | standin.environment(vmm=vmm)
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
        == expected
    )


def test_a_bad_option_is_refused():
    with pytest.raises(ValueError, match="ascending"):
        standin.environment(addresses="random")
