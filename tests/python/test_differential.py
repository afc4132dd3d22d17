"""The same traces through PyTorch's allocator and ours: every segment, offset, statistic and
entry of the memory history."""

import importlib.metadata
import json

import pytest

from running import JOBS, VARIABLE

MINOR = int(importlib.metadata.version("torch").split(".")[1])
TRACES, OPERATIONS = 6, 2500
CASES = [
    ("", "ascending"),
    ("", "descending"),
    ("max_split_size_mb:32", "descending"),
    ("max_split_size_mb:40,max_non_split_rounding_mb:64", "ascending"),
    ("large_segment_size_mb:32,roundup_power2_divisions:[4:2,32:8,>:4]", "ascending"),
    ("per_process_memory_fraction:0.75,garbage_collection_threshold:0.6", "descending"),
    ("throw_on_cudamalloc_oom:True", "ascending"),
]
# The release of PyTorch that first knew each key.
SINCE = {
    "per_process_memory_fraction": 10,
    "large_segment_size_mb": 11,
    "throw_on_cudamalloc_oom": 12,
}


@pytest.mark.standin
@pytest.mark.skipif(MINOR == 12, reason="its index loses one of two equal free blocks of a segment")
@pytest.mark.parametrize(("settings", "addresses"), CASES)
def test_placement_and_statistics_equal_the_native_allocators(run, settings, addresses):
    if any(key in settings and since > MINOR for key, since in SINCE.items()):
        pytest.skip("this PyTorch lacks the setting")

    # Every trace that fills the card waits seconds for its copies, so only one case takes them.
    holders = (settings, addresses) == CASES[0]

    def play(backend):
        job = run(
            JOBS / "replay.py",
            *(TRACES * CASES.index((settings, addresses)), TRACES, OPERATIONS),
            on="gpu",
            card={"addresses": addresses},
            env={
                VARIABLE: f"backend:{backend},{settings}".rstrip(","),
                "VRAMSCOPE_CONF": f"holders:{holders}",
            },
        )
        traces = [json.loads(line) for line in job.stdout.splitlines()]
        assert [name for name, _ in traces] == [backend] * TRACES, job.stderr
        return [entry for _, log in traces for entry in log]

    native, ours = play("native"), play("vramscope")
    for at, (expected, got) in enumerate(zip(native, ours, strict=True)):
        assert got == expected, f"entry {at}"
    stats = [entry for entry in native if "num_ooms" in entry]
    assert any(entry["num_ooms"] or entry.get("num_oom_rejections") for entry in stats), (
        "no trace filled the card"
    )
    assert any(
        entry["active"]["all"]["current"] > entry["allocation"]["all"]["current"] for entry in stats
    ), "no block was ever pending"
