"""The page with hostile, absurd and huge reports."""

import re

import pytest

from .browsing import MARKS, SAMPLE, press, shown, text, week_long, write_page

pytestmark = MARKS
HOSTILE = "</script><!--<script>'\"><img src=x onerror=alert(1)>{}&amp;\x1b[2J\u202e\x00"
HOSTILE_SHOWN = "</script><!--<script>'\"><img src=x onerror=alert(1)>{}&amp;\\x1b[2J\\u202e\\x00"
# Fields that cannot take any string, or any 64-bit number.
RESTRICTED = {"verdict", "kind", "purpose", "origin", "line", "role", "bound"}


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


def test_another_processs_text_stays_text(visit, reports, tmp_path):
    hostile = with_every(str, lambda old: old + HOSTILE, reports["validation_keeps_its_graph"])
    folders = ["first", "'\"><img src=x onerror=alert(1)>"]
    page = visit(write_page(tmp_path, SAMPLE, hostile, name=folders.__getitem__))
    for folder in folders:
        page.locator("#ranks a", has_text=folder).click()
        page.locator("#ranks [aria-current]", has_text=folder).wait_for()
    assert page.locator("img").count() == 0
    assert HOSTILE_SHOWN in page.title()
    for selector in ["header ul", "dd.fix", ".modules", ".tensors", ".caller, figcaption"]:
        assert HOSTILE_SHOWN in page.locator(selector).first.text_content()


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


def test_a_week_on_eight_devices_fits(visit, reports, tmp_path):
    page = visit(week_long(reports["evaluation_leaks"], devices=8))
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    assert page.locator("[name=device]").count() == 8
    shown(page, ".plot").press("End")
    assert text(page, ".timeline .readout").startswith("step 4,194,304 epoch 300")
    assert "about 4,096 steps" in text(page, ".timeline .about")
    page.locator("[name=device]").last.check()
    assert shown(page, ".graph > div").count() > 20
