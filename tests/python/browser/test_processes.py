"""Every process of a run can be reached: on the page, in a notebook and on the command line."""

import json
import shlex
import shutil

import vramscope

from .browsing import MARKS, SAMPLE, command, shown, text, write_page, write_run

pytestmark = MARKS
MAX_SIZE = 1_900_000
WELL = SAMPLE | {"verdict": "healthy", "summary": "HEALTHY on cuda:0.", "findings": []}
WELL["devices"] = [SAMPLE["devices"][0] | {"errors": [], "error_count": 0}]


def ranked(reports):
    return [it | {"process": it["process"] | {"rank": rank}} for rank, it in enumerate(reports)]


def wait_for(page, name):
    page.locator("#ranks [aria-current]").get_by_text(name, exact=True).wait_for(state="attached")


def test_each_rank_opens_and_back_returns(visit, reports, tmp_path):
    page = visit(write_page(tmp_path, *ranked([WELL, reports["evaluation_leaks"], SAMPLE, WELL])))
    assert page.inner_text("h1") == "Fragmentation on cuda:0"
    assert "rank 2" in page.inner_text("header ul")
    assert "HEALTHY" in page.inner_text("#verdict + #ranks")
    page.get_by_role("link", name="rank 1").click()
    wait_for(page, "rank 1")
    assert page.title().startswith("Leak on cuda:0") and "rank 1" in page.inner_text("header ul")
    assert page.locator("h1").bounding_box()["y"] > 0
    assert text(page, ".flame mark").startswith("predictions = model(")
    page.locator("[name=device]").last.check()
    page.reload()
    wait_for(page, "rank 1")
    assert text(page, "nav b") == "cuda:1"
    page.select_option("#process", "3")
    wait_for(page, "rank 3")
    for name, device in [("rank 1", "cuda:1"), ("rank 2", "cuda:0")]:
        page.go_back()
        wait_for(page, name)
        assert name in page.inner_text("header ul") and text(page, "nav b") == device
    assert page.input_value("#process") == "2" and shown(page, "canvas").is_visible()


def test_processes_without_ranks_open_by_their_names(visit, reports, tmp_path):
    both = [reports["evaluation_leaks"], reports["validation_keeps_its_graph"]]
    names = [f"a-host-whose-name-is-far-too-long-for-a-line.example-{at}" for at in range(2)]
    page = visit(write_page(tmp_path, *both, name=names.__getitem__), width=375)
    page.get_by_role("link", name=names[0]).click()
    wait_for(page, names[0])
    assert page.inner_text("h1") == "Leak on cuda:0"
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for option in [
        "--rank=0",
        f"--process={names[0]}",
        f"--process={both[0]['process']['pid']}",
    ]:
        assert json.loads(command("report", tmp_path / "run", "--json", option).stdout) == both[0]


def test_a_notebook_reaches_the_ranks_with_no_storage_or_history(visit, reports, tmp_path):
    run = write_run(tmp_path, *ranked([SAMPLE, reports["evaluation_leaks"]]))
    report, notebook = vramscope.report(run), tmp_path / "notebook.html"
    notebook.write_text("<meta charset=utf-8><link rel=icon href=data:,>" + report._repr_html_())
    frame = visit(notebook).frame_locator("iframe")
    frame.locator("#theme").click()
    frame.get_by_role("link", name="rank 1").click()
    wait_for(frame, "rank 1")
    frame.locator("[name=device]").last.check()
    assert frame.locator("h1").inner_text() == "Leak on cuda:0" and text(frame, "nav b") == "cuda:1"
    assert frame.locator("#theme").get_attribute("aria-pressed") == "true"
    # The report outlives its files, and then has the others as text.
    shutil.rmtree(run)
    assert "rank 1: LEAK" in report.to_html()


def test_64_ranks_are_all_in_the_page(visit, reports, tmp_path):
    page = visit(write_page(tmp_path, *ranked([reports["evaluation_leaks"]] * 64)))
    assert (tmp_path / "page.html").stat().st_size <= MAX_SIZE
    assert page.locator("#ranks a:not(.absent)").count() == 64
    page.get_by_text("Choose one of 64").click()
    page.get_by_role("link", name="rank 63").click()
    wait_for(page, "rank 63")
    assert "rank 63" in page.inner_text("header ul") and "Left off" not in page.inner_text("main")


def test_of_1000_ranks_each_outcome_is_in_the_page_and_the_rest_say_how(visit, reports, tmp_path):
    run = [WELL] * 998 + [reports["evaluation_leaks"], SAMPLE]
    page = visit(write_page(tmp_path, *ranked(run), name=lambda rank: f"it's {rank}"))
    assert (tmp_path / "page.html").stat().st_size <= MAX_SIZE
    assert page.locator("#process option").count() == 1000
    page.select_option("#process", "998")
    wait_for(page, "rank 998")
    assert page.inner_text("h1") == "Leak on cuda:0"
    page.select_option("#process", "997")
    wait_for(page, "rank 997")
    assert page.inner_text("h1") == "rank 997" and "peak" in page.inner_text(".lead")
    _, verb, path, *_ = shlex.split(page.locator(".command").first.inner_text())
    assert json.loads(command(verb, path, "--json").stdout)["process"]["rank"] == 997
