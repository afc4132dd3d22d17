"""The HTML page, in headless Chromium. tests/page covers damaged and huge reports."""

import copy
import json
import re

import pytest

from browsing import chromium, week_long, write_page
from running import JOBS, REPOSITORY

pytestmark = [pytest.mark.gpu, pytest.mark.standin, pytest.mark.xdist_group("page")]
SAMPLE = json.loads((REPOSITORY / "tests/page/report.json").read_text())
HOSTILE = "</script><!--<script>'\"><img src=x onerror=alert(1)>{}&amp;\x1b[2J\u202e\x00"
HOSTILE_SHOWN = "</script><!--<script>'\"><img src=x onerror=alert(1)>{}&amp;\\x1b[2J\\u202e\\x00"
# Fields that cannot take any string, or any 64-bit number.
RESTRICTED = {"verdict", "kind", "purpose", "origin", "line"}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def reports(browser, run):
    return run(JOBS / "sights.py", "cuda", on="gpu", card={"gpu_mb": 512, "gpus": 2}).by_name()


@pytest.fixture(scope="module")
def leak(reports, tmp_path_factory):
    return write_page(tmp_path_factory.mktemp("page"), reports["evaluation_leaks"])


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for all tests, and whatever it has done that no page may do."""
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.is_navigation_request() or complaints.append(sent.url))
    return page, complaints


@pytest.fixture
def visit(tab, tmp_path):
    page, complaints = tab
    complaints.clear()

    def visit(source, width=1280, scheme="light"):
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=scheme)
        page.goto((write_page(tmp_path, source) if isinstance(source, dict) else source).as_uri())
        return page

    yield visit
    assert complaints == []


def shown(page, selector):
    return page.locator(f".device:not([hidden]) {selector}")


def text(page, selector):
    return " ".join(shown(page, selector).inner_text().split())


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def tab_to(page, selector):
    for _ in range(60):
        press(page, "Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


def steps_in_view(page):
    return [int(step) for step in shown(page, ".plot").get_attribute("data-steps").split("-")]


def test_the_answer_is_on_the_first_screen(visit, leak, reports):
    page, top = visit(leak), reports["evaluation_leaks"]["findings"][0]
    assert page.inner_text("h1") == "Leak on cuda:0"
    source = page.locator("#verdict mark")
    assert source.inner_text().strip().startswith("predictions = model(")
    verdict = page.locator("#verdict")
    for words in [top["summary"], top["holder"]["path"], top["advice"], "predictions ="]:
        box = verdict.get_by_text(words).bounding_box()
        assert box["y"] + box["height"] < 720
    assert re.match(r"Leak ?sights.py:15 .* \+62.0 MiB", text(page, ".growth tbody tr >> nth=0"))


def test_the_timeline_by_keyboard(visit, leak, reports):
    page, report = visit(leak), reports["evaluation_leaks"]
    [error], rows = report["devices"][0]["errors"], report["devices"][0]["timeline"]
    full = rows[-1]["step"] + report["findings"][0]["growth"]["steps_until_full"]
    whole = steps_in_view(page)
    assert whole[0] == 1 and whole[1] >= full
    tab_to(page, ".plot")
    press(page, "Home", "Shift+ArrowRight", "Shift+ArrowRight", "ArrowLeft")
    assert text(page, ".timeline .readout").startswith(
        f"step 20 epoch 1, eval floor {rows[19]['allocated'] / 2**20:.1f} MiB"
    )
    press(page, "n")
    assert re.match(f"step {error['step']} .* 600.0 MiB refused", text(page, ".timeline .readout"))
    press(page, "+", "+", "+")
    first, last = steps_in_view(page)
    assert first < error["step"] < last < first + whole[1] / 7
    press(page, "n")
    assert text(page, ".timeline .readout").startswith(f"step {full} out of memory in about")
    assert steps_in_view(page)[0] > rows[-1]["step"]
    press(page, "Escape")
    assert steps_in_view(page) == whole


def test_the_timeline_by_pointer(visit, leak):
    page = visit(leak)
    shown(page, "[data-view=floor]").click()
    assert steps_in_view(page)[1] < 200
    over = shown(page, ".u-over")
    over.hover()
    assert re.match("step 9[789] epoch 5, train", text(page, ".timeline .readout"))
    box = over.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 50, steps=2)
    page.mouse.up()
    assert steps_in_view(page) == pytest.approx([98, 146], abs=2)


def test_the_flame_graph_by_keyboard(visit, leak):
    page = visit(leak)
    assert re.match(r"evaluate .*sights.py:15 56.0 MiB in 56 blocks", text(page, ".flame .readout"))
    assert "_call_impl" not in text(page, ".graph")
    tab_to(page, "[data-measure=survivors]")
    press(page, "Enter", "Tab", "Space")
    assert "_call_impl" in text(page, ".graph")
    press(page, "Space", "Tab")
    page.keyboard.type("LINEAR.py")
    assert text(page, ".flame output") == "62.0 MiB found"
    press(page, "Tab", "ArrowUp", "ArrowRight")
    assert text(page, ".flame mark").startswith("model = nn.Sequential(")

    def width():
        return shown(page, ".graph .current").bounding_box()["width"]

    before = width()
    press(page, "Enter")
    assert width() == shown(page, ".graph").bounding_box()["width"] > 5 * before
    press(page, "Escape")
    assert re.match(r"everything 78.0 MiB .* 100% of the survivors", text(page, ".flame .readout"))


def test_the_map_shows_what_pins_the_segments(visit, reports):
    page = visit(reports["small_blocks_pin_segments"])
    assert page.inner_text("h1") == "Fragmentation on cuda:0"
    assert "At the error, live blocks pinned 360.0 MiB" in text(page, ".segments .about")
    assert re.match(r"forking.py:\d+ in block .* pins 360.0 MiB", text(page, ".owners"))
    assert "200.0 MiB was refused" in text(page, ".errors details[open] > summary")
    tab_to(page, ".map")
    assert text(page, ".segments .readout").startswith("2.0 MiB in 1 block from forking.py")
    press(page, "End", "ArrowRight")
    assert text(page, ".segments .readout").startswith("18.0 MiB free, but pinned")
    assert shown(page, ".map > div").count() == 20


def test_another_device_is_a_key_away(visit, leak):
    page = visit(leak)
    tab_to(page, "[name=device]")
    press(page, "ArrowRight")
    assert text(page, "nav b") == "cuda:1"
    assert text(page, ".timeline .missing") == "No step had ended, so there is no timeline."
    assert "bystander = torch.empty" in text(page, ".graph")


def test_the_other_ranks_follow_the_verdict(visit, tmp_path):
    well = SAMPLE | {"verdict": "healthy", "summary": "HEALTHY on cuda:0.", "findings": []}
    well["devices"] = [SAMPLE["devices"][0] | {"errors": [], "error_count": 0}]
    ranks = [
        report | {"process": report["process"] | {"rank": rank}}
        for rank, report in enumerate([well, well, SAMPLE, well])
    ]
    page = visit(write_page(tmp_path, *ranks))
    assert page.inner_text("h1") == "Fragmentation on cuda:0"
    assert "rank 2" in page.inner_text("header")
    assert "healthy" in page.inner_text("#verdict + #ranks").lower()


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


def test_the_verdict_needs_no_scripts(browser, leak):
    page = browser.new_page(java_script_enabled=False)
    page.goto(leak.as_uri())
    assert page.locator("#verdict dd.fix").is_visible()
    assert page.locator(".growth:visible").count() == 2
    page.close()


def with_every(kind, change, value, key=None):
    if isinstance(value, dict):
        return {key: with_every(kind, change, child, key) for key, child in value.items()}
    if isinstance(value, list):
        return [with_every(kind, change, child, key) for child in value]
    return change(value) if type(value) is kind and key not in RESTRICTED else value


def test_the_jobs_text_stays_text(visit):
    page = visit(with_every(str, lambda old: old + HOSTILE, SAMPLE))
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 1
    assert HOSTILE_SHOWN in page.title()
    for selector in [".lead", "dd.fix", "#verdict mark", ".notes", "header", "nav", ".growth"]:
        assert HOSTILE_SHOWN in page.locator(selector).first.text_content()
    for chart in ["flame", "segments"]:
        assert HOSTILE_SHOWN in shown(page, f".{chart} .readout").text_content()
    shown(page, ".plot").press("Home")
    assert HOSTILE_SHOWN in text(page, ".timeline .readout")
    assert not re.search("[\x00\x1b\u202e]", page.content())


def test_the_page_may_not_use_the_network(visit, leak, tab):
    page = visit(leak)
    refused = """() => new Promise(done => {
        addEventListener("securitypolicyviolation", event => done(event.effectiveDirective));
        document.body.insertAdjacentHTML("beforeend", "<img src=picture.png>");
        document.body.lastChild.onerror = () => setTimeout(done, 500);
    })"""
    assert page.evaluate(refused) == "img-src"
    tab[1].clear()


@pytest.mark.parametrize("number", [0, 2**64 - 1])
def test_absurd_figures_are_drawn(visit, number):
    report = with_every(int, lambda old: number if old > 100 else old, SAMPLE)
    device = report["devices"][0]
    device["timeline"][0]["step"] = number
    device["sites"][0]["stack"] += [99]
    device["map"]["segments"][0]["stretches"][0]["site"] = 99
    device["map"]["segments"][1]["stretches"] = []
    page = visit(report)
    for view in ["floor", "job"]:
        shown(page, f"[data-view={view}]").click()
    for chart in [".plot", ".map"]:
        shown(page, chart).focus()
        press(page, "Home", "End", "+", "ArrowRight", "n")
    assert shown(page, "[data-chart]").count() == 3
    assert not re.search("NaN|undefined|Infinity", page.inner_text("main"))


def test_an_older_report_says_what_it_lacks(visit):
    report = copy.deepcopy(SAMPLE)
    del report["excerpts"]
    for field in ["lines", "sites", "other_sites", "peak_step", "map"]:
        del report["devices"][0][field]
    page = visit(report | {"running": True})
    assert shown(page, ".missing").all_inner_texts() == [
        *["This report has no table of sites."] * 2,
        "This report has no map of the segments.",
    ]
    assert shown(page, "canvas").is_visible()
    assert "had not exited" in page.inner_text(".notes")
    assert "no source text" in page.inner_text("main")


def test_a_week_on_eight_devices_fits(visit, reports, tmp_path):
    page = visit(week_long(reports["evaluation_leaks"], devices=8))
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    assert page.locator("[name=device]").count() == 8
    shown(page, ".plot").press("End")
    assert text(page, ".timeline .readout").startswith("step 4,194,304 epoch 300")
    assert "about 4,096 steps" in text(page, ".timeline .about")
    page.locator("[name=device]").last.check()
    assert shown(page, ".graph > div").count() > 20
