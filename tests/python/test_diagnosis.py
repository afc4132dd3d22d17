"""Verdicts, holders and warnings from whole jobs. tests/diagnosis covers the rules themselves."""

import pytest

from running import JOBS, MIB

WHERE = [("host", "cpu"), pytest.param(("gpu", "cuda"), marks=pytest.mark.gpu)]
pytestmark = pytest.mark.xdist_group("diagnosis")


@pytest.fixture(scope="module", params=WHERE, ids=["host", "gpu"])
def reports(run, request):
    on, device = request.param
    return run(JOBS / "troubles.py", device, on=on, settings="host_capacity_mb:512").by_name()


@pytest.mark.parametrize(
    ("name", "verdict", "kind", "words"),
    [
        ("an_attribute_keeps_losses", "leak", "python", "trainer.history['loss']"),
        ("a_running_total_keeps_graphs", "leak", "autograd", "running"),
        ("exceptions_are_stored", "leak", "traceback", "remembered"),
        ("a_server_thread_keeps_replies", "leak", "python", "replies"),
        ("each_fold_keeps_its_model", "leak", "python", "folds"),
        ("garbage_fills_the_card_at_once", "garbage", "cycle", ""),
        ("a_forgotten_buffer_fills_the_card", "capacity", "python", "forgotten"),
    ],
)
def test_the_verdict_and_its_holder(reports, name, verdict, kind, words):
    top = reports[name]["findings"][0]
    assert (reports[name]["verdict"], top["kind"], top["holder"]["kind"]) == (
        verdict,
        verdict,
        kind,
    )
    assert words in top["holder"]["path"]


def test_the_lines_of_one_graph_are_one_finding(reports):
    findings = reports["a_running_total_keeps_graphs"]["findings"]
    [leak] = [finding for finding in findings if finding["kind"] == "leak"]
    assert len(leak["sites"]) >= 3
    assert leak["bytes_per_step"] == 3 * 32 * 64 * 4


def test_errors_that_were_survived_are_listed(reports):
    report = reports["errors_are_caught_a_thousand_times"]
    [device] = report["devices"]
    assert (report["verdict"], device["error_count"], len(device["errors"])) == ("healthy", 1000, 8)


def test_a_warning_comes_once_before_an_uncaught_error(run):
    source = """
    import torch
    def main():
        model, outputs = torch.nn.Linear(512, 512).requires_grad_(False), []
        while True:
            outputs.append(model(torch.ones(512, 512)))
    main()
    """
    job = run(source, settings="host_capacity_mb:200", check=False)
    text = " ".join(job.stderr.split())
    assert text.count("vramscope: warning") == 1
    assert text.index("keeps growing at job.py:6") < text.index("Traceback")
    assert "unallocated. vramscope: LEAK. +1.0 MiB a step" in text
    assert "outputs" in job.report["findings"][0]["holder"]["path"]


@pytest.mark.standin
def test_another_process_is_named(run):
    source = """
    import torch
    from standin import control
    control.occupy(8000 << 20)
    torch.empty(500 << 20, dtype=torch.uint8, device="cuda")
    """
    report = run(source, on="gpu", check=False).report
    card = report["devices"][0]["errors"][0]["card"]
    assert (report["verdict"], card["outside"]) == ("outside", 8000 * MIB)
    assert card["other_processes"] == [{"pid": 4_000_000, "bytes": 8000 * MIB}]
