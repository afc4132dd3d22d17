"""Snapshots that PyTorch wrote, and exports that it reads. tests/snapshots covers bad files."""

import gzip
import importlib.util
import json
import pickle
import pickletools
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

from running import JOBS, MIB, environment

pytestmark = [pytest.mark.standin, pytest.mark.xdist_group("snapshots")]
CARD = {"gpu_mb": 1024, "gpus": 2}
# The fields that PyTorch 2.1's source writes, at any level.
OLDEST_FIELDS = {
    *("segments", "device_traces", "device", "address", "total_size", "allocated_size"),
    *("active_size", "requested_size", "stream", "segment_type", "segment_pool_id"),
    *("is_expandable", "blocks", "size", "state", "action", "addr", "device_free"),
    *("frames", "filename", "name", "line"),
}
# Among those that the unpickler of PyTorch's web viewer has a case for.
VIEWER_OPCODES = {
    *("PROTO", "STOP", "MARK", "EMPTY_LIST", "APPENDS", "EMPTY_DICT", "SETITEMS", "TUPLE2"),
    *("BININT", "BININT1", "LONG1", "NEWTRUE", "NEWFALSE", "BINUNICODE"),
    *("MEMOIZE", "BINGET", "LONG_BINGET"),
}


def vramscope(*arguments):
    command = [sys.executable, "-m", "vramscope", *arguments]
    return subprocess.run(command, env=environment("host"), capture_output=True, text=True)


def report_of(path):
    done = vramscope("report", "--json", path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def blamed(report):
    """The verdict, and the marks on the lines of its stack."""
    stack = report["findings"][0]["stack"] if report["verdict"] != "healthy" else []
    own = [frame for frame in stack if frame["file"].endswith("jobs/snapshots.py")]
    lines = [Path(frame["file"]).read_text().splitlines()[frame["line"] - 1] for frame in own]
    return report["verdict"], *(line.split("  # ")[1] for line in lines if "  # " in line)


def notes(report):
    return " ".join(report["notes"])


@pytest.fixture(scope="module")
def snapshots(run):
    return run(JOBS / "snapshots.py", "cuda", settings=None, on="gpu", card=CARD).folder


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "saved").write_bytes(data)
        return tmp_path / "saved"

    return save


@pytest.mark.parametrize("mode", ["", "-expandable"])
@pytest.mark.parametrize(
    ("name", "verdict", "mib_per_step", "errors"),
    [
        ("leak", "leak", 4, []),
        ("inference_leak", "leak", 1, []),
        ("fatal_leak", "leak", 24, ["fatal"]),
        ("spike", "spike", None, ["fatal"]),
        ("capacity", "capacity", None, ["fatal"]),
    ],
)
def test_a_story_gets_its_verdict_and_line(snapshots, mode, name, verdict, mib_per_step, errors):
    report = report_of(snapshots / f"{name}{mode}.pickle")
    assert (report["origin"], *blamed(report)) == ("snapshot", verdict, name)
    assert report["findings"][0]["bytes_per_step"] == (mib_per_step and mib_per_step * MIB)
    [device] = report["devices"]
    assert ["got over" if error["recovered"] else "fatal" for error in device["errors"]] == errors
    assert all(error["card"]["total"] == 1024 * MIB for error in device["errors"])
    assert "cannot show what holds a tensor" in notes(report)


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("fragmentation", ("fragmentation", "fragmentation"), "memory outside PyTorch"),
        ("fragmentation-expandable", ("healthy",), "does not give the card's size"),
        ("capped", ("capacity", "capped"), "a memory fraction"),
        ("fatal_leak-native-frames", ("leak", "fatal_leak"), "memory outside PyTorch"),
        ("leak-late", ("leak", "leak"), "starts in mid-run"),
        ("leak-late-expandable", ("leak", "leak"), "starts in mid-run"),
        ("fatal_leak-late", ("leak", "fatal_leak"), "starts in mid-run"),
        ("healthy-late", ("healthy",), "starts in mid-run"),
        ("leak-no-stacks", ("leak",), "annotations of the optimizer"),
        ("healthy-no-stacks", ("healthy",), "no Python stacks"),
        ("leak-state", ("healthy",), "has no history"),
        ("leak-off", ("healthy",), "has no history"),
    ],
)
def test_the_report_says_what_the_file_cannot_show(snapshots, name, expected, words):
    report = report_of(snapshots / f"{name}.pickle")
    assert blamed(report) == expected
    assert words in notes(report)


@pytest.mark.parametrize(
    ("name", "steps", "errors"),
    [("healthy", 40, 1), ("healthy-expandable", 40, 1), ("streams_and_graphs", 30, 0)],
)
def test_a_healthy_job_has_pytorchs_own_peaks(snapshots, name, steps, errors):
    report = report_of(snapshots / f"{name}.pickle")
    [device] = report["devices"]
    assert (report["verdict"], device["steps"], device["error_count"]) == ("healthy", steps, errors)
    peaks = json.loads((snapshots / f"{name}.json").read_text())
    assert [device["peak_allocated"], device["peak_reserved"]] == peaks


def test_the_device_with_the_leak_is_named(snapshots):
    report = report_of(snapshots / "second_device.pickle")
    assert [device["name"] for device in report["devices"]] == ["cuda:0", "cuda:1"]
    assert (report["findings"][0]["device"], *blamed(report)) == ("cuda:1", "leak", "second_device")


def test_every_protocol_and_compression_reads_the_same(snapshots, saved):
    data = (snapshots / "fatal_leak.pickle").read_bytes()
    expected, snapshot = report_of(saved(data)), pickle.loads(data)
    others = [pickle.dumps(snapshot, protocol) for protocol in (2, 3, 4, 5)]
    for other in [*others, pickletools.optimize(data), gzip.compress(data, 1)]:
        assert report_of(saved(other)) == expected


def oldest(value):
    if isinstance(value, dict):
        return {key: oldest(part) for key, part in value.items() if key in OLDEST_FIELDS}
    return [oldest(part) for part in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "name",
    ["fatal_leak-expandable", "fragmentation", "leak-late", "leak-no-stacks", "streams_and_graphs"],
)
def test_the_fields_of_pytorch_2_1_are_enough(snapshots, saved, name):
    path = snapshots / f"{name}.pickle"
    new, old = (
        report_of(path),
        report_of(saved(pickle.dumps(oldest(pickle.loads(path.read_bytes()))))),
    )
    assert blamed(old) == blamed(new)
    for figure in ("peak_allocated", "peak_reserved"):
        assert old["devices"][0][figure] == new["devices"][0][figure]
    assert ("order of the sizes" in notes(old)) == (name == "leak-no-stacks")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_runs_code_is_refused_unrun(saved, tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    data = pickle.dumps({"segments": [], "device_traces": [Maker()]}, protocol)
    done = vramscope("report", saved(data))
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "would run Python code" in line
    assert not (tmp_path / "made").exists()
    pickle.loads(data)
    assert (tmp_path / "made").exists()


@pytest.fixture(scope="module", params=["", ",expandable_segments:True"], ids=["segments", "pages"])
def traced(run, request):
    """The folder of a job that leaks until it fails."""
    source = """
    import torch, vramscope
    def main():
        model, outputs, side = torch.nn.Linear(512, 512).cuda(), [], torch.cuda.Stream()
        while True:
            vramscope.epoch()
            with vramscope.phase("fit"):
                for _ in range(10):
                    batch = torch.ones(2048, 512, device="cuda")
                    batch.record_stream(side)
                    model(batch).sum().backward()
                    outputs.append(torch.ones(6 << 20, device="cuda"))
    main()
    """
    job = run(source, settings=f"trace:True{request.param}", on="gpu", card=CARD, check=False)
    return next(job.folder.rglob("report.json")).parent


def test_a_trace_gives_the_verdict_of_its_job(traced):
    live, again = report_of(traced / "report.json"), report_of(traced / "cuda0.trace")
    assert (again["origin"], again["verdict"]) == ("trace", "leak")
    assert again["summary"] == live["summary"]
    assert again["findings"] == live["findings"]
    assert "outputs" in again["findings"][0]["holder"]["path"]
    for field in ("steps", "epochs", "phases", "peak_allocated", "peak_reserved"):
        assert again["devices"][0][field] == live["devices"][0][field]


@pytest.fixture(scope="module")
def viewer():
    """`torch.cuda._memory_viz`, which works without the rest of PyTorch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    return types.SimpleNamespace(**runpy.run_path(str(torch / "cuda/_memory_viz.py")))


@pytest.mark.parametrize("has_trace", [True, False], ids=["trace", "report"])
def test_pytorchs_viewer_takes_an_export(traced, viewer, saved, tmp_path, has_trace):
    source = traced if has_trace else saved((traced / "report.json").read_bytes())
    export, live = tmp_path / "export.pickle", report_of(source)
    assert vramscope("export", source, "-o", export).returncode == 0
    assert report_of(export)["summary"] == live["summary"]
    assert {opcode.name for opcode, *_ in pickletools.genops(export.read_bytes())} <= VIEWER_OPCODES

    snapshot, [error] = pickle.loads(export.read_bytes()), live["devices"][0]["errors"]
    reserved = sum(error["card"][part] for part in ("live", "pending", "cached"))
    assert f"total_reserved: {viewer.Bytes(reserved)}" in viewer.segsum(snapshot)
    assert ("raise OutOfMemoryError" in viewer.trace(snapshot)) == has_trace
    # With `str`, the flame graphs' lines are not passed to a script that would be downloaded.
    assert "job.py:12:main" in viewer.memory(snapshot, format_flamegraph=str)
    assert "job.py:12:main" in viewer.segments(snapshot, format_flamegraph=str)

    del snapshot["vramscope_report"]
    plain = report_of(saved(pickle.dumps(snapshot)))
    assert plain["verdict"] == ("leak" if has_trace else "healthy")
    assert plain["findings"][0]["stack"][0]["line"] == 12 or not has_trace
