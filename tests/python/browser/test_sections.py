"""What the page says: the verdict, the remedies, the census, the rescues and the table of lines."""

import copy
import re

import pytest

from .browsing import MARKS, SAMPLE, press, shown, tab_to, text

pytestmark = MARKS


def mib(size):
    return f"{size / 2**20:.1f} MiB"


def rows(page, table):
    return [" ".join(row.split()) for row in shown(page, f"{table} tbody tr").all_inner_texts()]


def test_the_answer_is_on_the_first_screen(visit, leak, reports):
    page, top = visit(leak), reports["evaluation_leaks"]["findings"][0]
    assert page.inner_text("h1") == "Leak on cuda:0"
    source = page.locator("#verdict mark").first
    assert source.inner_text().strip().startswith("predictions = model(")
    verdict = page.locator("#verdict")
    for words in [top["summary"], top["holder"]["path"], top["advice"], "predictions ="]:
        box = verdict.get_by_text(words).first.bounding_box()
        assert box["y"] + box["height"] < 720
    assert re.match(r"Leak ?sights.py:18 .* \+62.0 MiB", text(page, ".growth tbody tr >> nth=0"))


def test_the_census_has_roles_modules_and_tensors(visit, reports):
    report = reports["validation_keeps_its_graph"]
    page, census = visit(report), report["devices"][0]["census"]
    assert text(page, "section >> nth=0").startswith(
        f"Census {mib(sum(census['roles'].values()))} was live at the error."
    )
    by_size = sorted(census["roles"].items(), key=lambda role: -role[1])
    for row, (role, size) in zip(rows(page, ".roles"), by_size, strict=True):
        assert row.startswith(role.replace("_", " ")) and mib(size) in row
    assert rows(page, ".modules") == [
        f"model.* (Layer) 38% activations {mib(census['modules'][0]['bytes'])}"
    ]
    assert re.search(r"relu.* float32 \(12288, 2048\) 96.0 MiB", rows(page, ".tensors")[0])
    assert shown(page, ".tensors tbody tr:visible").count() == 5
    shown(page, ".census .more").click()
    assert shown(page, ".tensors tbody tr:visible").count() == len(census["tensors"])


def test_tensors_that_are_alike_share_a_row(visit, reports):
    report = copy.deepcopy(reports["validation_keeps_its_graph"])
    census = report["devices"][0]["census"]
    one = census["tensors"][0]
    census["tensors"] = [one, one | {"holder": "another"}, one]
    first, second = rows(visit(report), ".tensors")
    assert first.endswith("2 \N{MULTIPLICATION SIGN} 96.0 MiB") and second.startswith("another")


def test_each_remedy_says_what_it_frees_and_only_a_sure_one_is_enough(visit, reports):
    report = reports["a_crowded_step_is_rescued"]
    page, remedies = visit(report), report["findings"][0]["remedies"]
    assert {remedy["enough"] for remedy in remedies} == {True, None}
    for remedy in remedies:
        badges = page.locator("#verdict dd", has_text=remedy["text"]).locator(".badge")
        expected = [f"frees up to {mib(remedy['bytes'])}"] + ["enough"] * bool(remedy["enough"])
        assert badges.all_inner_texts() == expected


def test_a_rescue_is_told_and_marked(visit, reports):
    report = reports["a_crowded_step_is_rescued"]
    page, [rescue] = visit(report), report["devices"][0]["rescues"]
    assert "went to host memory for one step" in page.inner_text("#verdict")
    shown(page, ".errors .panel > summary").first.click()
    assert text(page, ".errors .panel[open] dd.fix") == rescue["advice"]
    shown(page, ".plot").press("n")
    assert re.match(r"step 25 .* refused .*\(spike, rescued\)", text(page, ".timeline .readout"))


def test_the_line_that_pins_is_flagged_and_the_optimizer_is_not(visit, reports):
    report = reports["a_helper_pins_in_the_failing_step"]
    page, finding = visit(report), report["findings"][0]
    assert any("optim" in line["file"] for site in finding["sites"] for line in site["stack"])
    first, *others = rows(page, ".growth")
    assert re.match(r"Fragmentation ?pins 2.6 GiB.* summaries.append", first)
    assert any("optimizer.step()" in row for row in others)
    assert not any("Fragmentation" in row for row in others)
    assert re.match(r"block .* 2.6 GiB pinned by 150 blocks", text(page, ".flame .readout"))
    assert "summaries.append" in " ".join(shown(page, ".graph .blamed").all_inner_texts())
    shown(page, "[data-measure=survivors]").click()
    assert "optimizer.step()" in text(page, ".graph")
    assert shown(page, ".graph .blamed").count() == 0


def test_the_caller_of_a_helper_is_quoted(visit, reports):
    page = visit(reports["a_helper_pins_in_the_failing_step"])
    helper, caller = (line.strip() for line in page.locator("#verdict mark").all_inner_texts()[:2])
    assert helper.startswith("return torch.empty(") and caller == "summaries.append(block(2))"
    assert shown(page, ".errors mark").nth(1).inner_text().strip() == "block(2000)"
    assert caller in text(page, ".owners")


def test_the_line_that_a_remedy_names_is_quoted_however_far_out(visit, reports):
    report = reports["validation_keeps_its_graph"]
    call = [line for line in report["findings"][0]["stack"] if not line["library"]][3]
    assert f"sights.py:{call['line']} under torch.no_grad()" in report["findings"][0]["advice"]
    source = visit(report).locator("#verdict .source", has_text="a fix names")
    assert source.locator("mark").inner_text().strip().startswith("model(torch.ones(12288")


def test_a_bare_census_fills_its_page(visit, reports):
    """As of a process that was not tracked: no steps, no stacks and no error."""
    report = copy.deepcopy(reports["validation_keeps_its_graph"])
    [device], finding = report["devices"], report["findings"][0] | {"stack": [], "sites": []}
    device |= {"steps": 0, "peak_step": 0, "error_count": 0, "map": None, "failed_step": None}
    device |= {name: [] for name in ["timeline", "errors", "sites", "lines", "phases"]}
    device["census"]["at_error"] = False
    for tensor in device["census"]["tensors"]:
        tensor["line"] = None
    page = visit(report | {"findings": [finding], "excerpts": []})
    assert page.locator("h2").all_inner_texts() == ["Census"]
    assert "was live when the report was made" in text(page, ".census .about")
    assert finding["advice"] in page.inner_text("#verdict")
    assert not re.search("no Python stack|Allocated at", page.inner_text("main"))
    assert shown(page, ".missing").bounding_box()["height"] < 50


def test_an_older_report_says_what_it_lacks(visit):
    report = copy.deepcopy(SAMPLE)
    del report["excerpts"]
    for field in ["lines", "sites", "other_sites", "peak_step", "map"]:
        del report["devices"][0][field]
    page = visit(report | {"running": True})
    assert text(page, ".missing") == (
        "This report has no census. This report has no table of sites. "
        "This report has no map of the segments."
    )
    assert shown(page, "canvas").is_visible()
    assert "killed or is idle" in page.inner_text(".notes")
    assert "no source text" in page.inner_text("main")


def test_another_device_is_a_key_away(visit, leak):
    page = visit(leak)
    tab_to(page, "[name=device]")
    press(page, "ArrowRight")
    assert text(page, "nav b") == "cuda:1"
    assert text(page, ".missing") == "No step had ended, so there is no timeline."
    assert "bystander = torch.empty" in text(page, ".graph")


def test_the_device_is_the_same_after_back(visit, leak):
    page = visit(leak)
    page.locator("[name=device]").last.check()
    page.goto("about:blank")
    page.go_back()
    assert page.inner_text("#devices label:has(:checked) b") == text(page, "nav b") == "cuda:1"
    assert "bystander = torch.empty" in text(page, ".graph")


def test_the_theme_outlasts_a_reload(visit, leak):
    def is_dark():
        return page.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"

    page = visit(leak)
    for expected in [True, False]:
        page.click("#theme")
        page.reload()
        assert is_dark() == expected
    # With the system's theme chosen again, the page follows the system again.
    page = visit(leak, scheme="dark")
    assert is_dark()


def test_dark_and_narrow(visit, leak):
    page = visit(leak, width=360, scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def look():
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        chart = shown(page, "canvas").evaluate("canvas => canvas.toDataURL()")
        return int(re.search(r"\d+", background)[0]), chart

    dark = look()
    press(page, "Tab", "Enter")
    light = look()
    assert dark[0] < 50 and light[0] > 200 and dark[1] != light[1]


@pytest.mark.parametrize("name", ["evaluation_leaks", "validation_keeps_its_graph"])
def test_a_phone_has_every_column(visit, reports, name):
    page = visit(reports[name], width=375)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    heads = shown(page, ".growth th:visible").all_inner_texts()
    assert heads[-3:] == ["Grew by", "At the end", "At the peak"]
    head = shown(page, ".growth th").last.bounding_box()
    cell = shown(page, ".growth tbody tr").first.locator("td").last
    assert re.fullmatch(r"[\d.]+ MiB", cell.inner_text().strip())
    assert cell.bounding_box()["x"] == pytest.approx(head["x"], abs=1)


def test_the_verdict_needs_no_scripts(browser, leak):
    page = browser.new_page(java_script_enabled=False)
    page.goto(leak.as_uri())
    assert page.locator("#verdict dd.fix").is_visible()
    assert page.locator(".growth:visible").count() == 2
    page.close()
