"""The report is there when the job dies, and the job's own end is untouched."""

import signal
import sys

import pytest

from running import JOBS

pytestmark = pytest.mark.xdist_group("survival")


@pytest.fixture(scope="module")
def endings(run):
    job = run(JOBS / "endings.py")
    reports = {report["process"]["pid"]: report for report in job.reports}
    assert len(reports) == len(job.reports)
    return {name: end | {"report": reports[end["pid"]]} for name, end in job.printed.items()}


@pytest.mark.parametrize(
    ("name", "code", "verdict"),
    [
        ("killed", -signal.SIGKILL, "leak"),
        ("terminated", -signal.SIGTERM, "leak"),
        ("terminated_with_a_handler", 42, "leak"),
        ("crashed", -signal.SIGSEGV, "leak"),
        ("left_after_an_error", 3, "capacity"),
        ("killed_after_getting_over_an_error", -signal.SIGKILL, "healthy"),
        ("killed_while_healthy", -signal.SIGKILL, "healthy"),
    ],
)
def test_a_job_that_dies_leaves_its_verdict(endings, name, code, verdict):
    end = endings[name]
    assert end["code"] == code, end["stderr"]
    assert (end["report"]["verdict"], end["report"]["running"]) == (verdict, True)
    if verdict == "leak":
        [finding] = end["report"]["findings"]
        assert "leak" in finding["holder"]["path"] and finding["growth"]["steps_until_full"] > 0


def test_signals_go_to_the_jobs_own_threads(endings):
    end = endings["waits_for_a_signal"]
    assert (end["code"], end["report"]["running"]) == (0, False)


def test_a_full_disk_costs_one_warning_and_keeps_the_earlier_report(endings):
    end = endings["fills_the_disk"]
    assert (end["code"], end["report"]["devices"][0]["steps"]) == (0, 1)
    assert " ".join(end["stderr"].split()).count("was not written") == 1
    assert "vramscope: LEAK" in end["stderr"]


def test_ranks_that_torchrun_stops_leave_reports(run):
    source = """
        import os, pathlib, time, torch
        ready = pathlib.Path("ready")
        kept = torch.ones(1000)
        if os.environ["RANK"] == "1":
            ready.touch()
            time.sleep(300)
        while not ready.exists():
            time.sleep(0.05)
        torch.empty(1 << 45)
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = run(
        source, python=[*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2"], check=False
    )
    ranks = [report for report in job.reports if report["process"]["rank"] is not None]
    assert [(rank["verdict"], rank["running"]) for rank in ranks] == [
        ("capacity", False),
        ("healthy", True),
    ]
