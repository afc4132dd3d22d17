"""`no_leaks`, the pytest plug-in and `report`."""

import html
import json
import pickle
import re
import sys
import textwrap
from pathlib import Path

import pytest

import vramscope
from running import JOBS

pytestmark = pytest.mark.xdist_group("api")
SCENARIOS = re.findall(
    r"^@(?:leaks|clean).*\n(?:@.*\n)?def (\w+)", (JOBS / "guarded.py").read_text(), re.MULTILINE
)
# Those in which CUDA differs: it starts late, has workspaces, and runs backward on other threads.
ON_GPU = ["a_first_training_step", "a_whole_job", "gradients_in_a_list", "two_training_steps"]


def check(line, holder, outcome):
    if line is None:
        assert outcome is None, outcome[2]
        return
    assert outcome is not None, "the block passed"
    source, path, message = outcome
    assert line in source and holder in path, message
    for words in ("LEAK", "guarded.py:", source, path, "fix"):
        assert words in " ".join(message.split())


@pytest.fixture(scope="module")
def outcomes(run):
    """PyTorch is imported first, and the first guard installs vramscope."""
    return run(JOBS / "guarded.py", settings=None).printed


@pytest.mark.parametrize("name", SCENARIOS)
def test_guarded_block(outcomes, name):
    check(*outcomes[name])


@pytest.mark.gpu
def test_guarded_blocks_on_a_gpu(run):
    found = run(JOBS / "guarded.py", "cuda", *ON_GPU, on="gpu").printed
    for name in ON_GPU:
        check(*found[name])


@pytest.mark.gpu
def test_a_guard_never_passes_in_silence(run):
    source = """
    import os, pytest, torch, vramscope
    if os.fork() == 0:
        torch.empty(8, device="cuda")
        with pytest.raises(vramscope.Error, match="CUDA has already started"), vramscope.no_leaks():
            pass
        print("refused", flush=True)
        os._exit(0)
    os.wait()
    before = dict(os.environ)
    with pytest.warns(RuntimeWarning, match="saw no CUDA tensor"), vramscope.no_leaks():
        torch.ones(8)
    print({name for name in os.environ.keys() - before if "VRAMSCOPE" in name or "ALLOC" in name})
    """
    assert run(source, on="gpu", settings=None).stdout == "refused\nset()\n"


@pytest.mark.parametrize(
    ("argument", "error"),
    [(-1, ValueError), ("1MB", TypeError), (0.5, TypeError), (True, TypeError), (dict, TypeError)],
)
def test_a_bad_tolerance_is_refused(argument, error):
    with pytest.raises(error, match=r"tolerance|decorates a function"):
        vramscope.no_leaks(argument)


@pytest.fixture(scope="module")
def leaking(run):
    source = """
    import contextlib, pickle, sys, torch, vramscope
    def train(guard):
        history, weight = [], torch.ones(256, requires_grad=True)
        with guard:
            for _ in range(20):
                output = weight * 2  # <b>kept</b>
                output.sum().backward()
                history.append(output.detach())
                if len(history) == 15:
                    reports.append(vramscope.report())
    reports = [vramscope.report()]
    try:
        train(vramscope.no_leaks())
    except vramscope.LeakError as error:
        open("results", "wb").write(pickle.dumps([*reports, error]))
    """
    job = run(source)
    return job, *pickle.loads((job.folder / "results").read_bytes())


def test_the_report_of_a_running_process(leaking):
    _, empty, report, _ = leaking
    assert (empty.verdict, empty.findings, empty.devices) == ("healthy", (), ())
    assert (report.verdict, report.running, report.path) == ("leak", True, None)
    top = report.findings[0]
    assert (top.site.function, top.source) == ("train", "output = weight * 2  # <b>kept</b>")
    assert (top.bytes_per_step, top.growth.since_step, top.holder.kind) == (1024, 1, "python")
    assert top.holder.path.startswith("history, a list of 15 tensors")
    assert report.devices[0].timeline[-1].step == report.devices[0].steps
    assert str(report).startswith("vramscope: LEAK on host.") and top.source in str(report)
    assert str(report).splitlines()[-1].strip() != "report"


def test_a_guard_leaves_the_jobs_report_as_it_is(leaking):
    job, _, _, error = leaking
    assert isinstance(error, AssertionError)
    assert [(found.blocks, found.bytes) for found in error.findings] == [(20, 20 * 1024)]
    assert (job.report["verdict"], job.report["devices"][0]["steps"]) == ("leak", 20)
    assert job.report["findings"][0]["bytes_per_step"] == 1024


def test_a_notebook_gets_the_page_in_a_sandbox(leaking):
    report = leaking[2]
    frame = re.fullmatch(r'<iframe ([^<>]*) srcdoc="([^"<>]*)"></iframe>', report._repr_html_())
    assert 'sandbox="allow-scripts"' in frame[1]
    assert html.unescape(frame[2]) == report.to_html()
    assert "<b>kept" not in report.to_html()


def test_the_report_at_a_path(leaking, tmp_path):
    job = leaking[0]
    [file] = job.folder.rglob("report.json")
    for path in (file, str(file.parent), job.folder / "vramscope-reports"):
        report = vramscope.report(path)
        assert (report.to_dict(), Path(report.path)) == (job.report, file)
    (tmp_path / "foreign.json").write_text(json.dumps({"loss": 1}))
    for name in ("missing", "foreign.json"):
        with pytest.raises(vramscope.Error, match=name):
            vramscope.report(tmp_path / name)


def test_the_report_of_several_ranks(leaking, tmp_path):
    whole = leaking[0].report
    for rank in range(3):
        verdict = {} if rank == 1 else {"verdict": "healthy", "findings": []}
        (tmp_path / f"rank{rank}").mkdir()
        report = whole | verdict | {"process": whole["process"] | {"rank": rank}}
        (tmp_path / f"rank{rank}/report.json").write_text(json.dumps(report))
    report = vramscope.report(tmp_path)
    assert (report.verdict, report.process.rank) == ("leak", 1)
    assert [each.verdict for each in report.ranks] == ["healthy", "leak", "healthy"]


def test_there_is_no_report_while_vramscope_is_off():
    with pytest.raises(vramscope.Error, match="vramscope is off"):
        vramscope.report()


SUITE = """
import unittest, pytest, torch
KEPT = []
def leak():
    KEPT.append(torch.ones(256))

@pytest.mark.no_leaks
def test_marked_fails():
    history = []
    for _ in range(3):
        history.append(torch.ones(8))
@pytest.mark.no_leaks(tolerance=1024)
def test_tolerant(): leak()
def test_fixture_fails(no_leaks): leak()
def test_block_fails(no_leaks):
    with no_leaks(): leak()
def test_outside_the_block(no_leaks):
    leak()
    with no_leaks: x = torch.ones(8)
@pytest.mark.no_leaks
def test_own_error():
    leak()
    raise KeyError("mine")
@pytest.mark.may_leak
def test_exempt(): leak()
def test_unmarked(): leak()
def test_inputs():
    inputs = [torch.ones(8) for _ in range(20)]
    assert inputs[0].sum() == 8
@pytest.mark.no_leaks
class Old(unittest.TestCase):
    def test_method_fails(self): leak()
"""


def run_suite(run, source, *options):
    python = [sys.executable, "-m", "pytest", "-q", "-rf", "--strict-markers", "-Werror", *options]
    job = run(textwrap.dedent(source), python=python, settings=None, check=False)
    return job, set(re.findall(r"^FAILED job.py::\S*?test_(\w+)", job.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("options", "more"), [([], set()), (["--no-leaks", "-n1"], {"unmarked"})], ids=["some", "all"]
)
def test_the_plug_in(run, options, more):
    job, failed = run_suite(run, SUITE, *options)
    assert (
        failed
        == {"marked_fails", "fixture_fails", "block_fails", "method_fails", "own_error"} | more
    )
    assert job.stdout.count("LeakError: LEAK on host") >= len(failed) - 1
    assert "KeyError: 'mine'" in job.stdout
    assert "history, a list of 3 tensors, local to" in job.stdout
    assert (job.reports, job.stderr.count("vramscope: LEAK")) == ([], 0)


def test_an_unused_plug_in_loads_nothing(run):
    source = """
    import sys
    def test_modules(pytestconfig):
        assert pytestconfig.pluginmanager.has_plugin("vramscope")
        assert not {"torch", "vramscope"} & sys.modules.keys()
    """
    job, _ = run_suite(run, source)
    assert "1 passed" in job.stdout
    job, _ = run_suite(run, source, "-o", "leak_tolerance=1MB")
    assert "must be a whole number of bytes, not '1MB'" in job.stderr
