"""Writes pages with `vramscope report --html`, and finds its way around them in Chromium."""

import contextlib
import copy
import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from running import MIB, REPOSITORY, environment

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-component-update"]
# The tests share one browser and one job, and so one worker.
MARKS = [pytest.mark.gpu, pytest.mark.standin, pytest.mark.xdist_group("page")]
SAMPLE = json.loads((REPOSITORY / "tests/page/report.json").read_text())


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


def command(*words):
    program = [sys.executable, "-m", "vramscope", *words]
    return subprocess.run(program, env=environment("host"), capture_output=True, text=True)


def write_run(folder, *reports, name=str):
    for at, report in enumerate(reports):
        (folder / "run" / name(at)).mkdir(parents=True)
        (folder / "run" / name(at) / "report.json").write_text(json.dumps(report))
    return folder / "run"


def write_page(folder, *reports, name=str):
    page = folder / "page.html"
    done = command("report", write_run(folder, *reports, name=name), "--html", page)
    assert done.returncode == 0, done.stderr
    return page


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


def week_long(report, devices):
    """`report` with as many rows, sites, points and segments as a job can leave."""
    report, chance, stride = copy.deepcopy(report), random.Random(0), 4096
    device = report["devices"][0]
    device.update(steps=1024 * stride, epochs=300)
    row = device["timeline"][-1]
    device["timeline"] = [
        row
        | {"step": stride * (at + 1), "epoch": 1 + at * 300 // 1024}
        | {"phase": "eval" if at % 9 == 0 else "train"}
        | {"allocated": 40 * MIB + at * 50_000 + chance.randrange(MIB)}
        | {"peak_allocated": 150 * MIB + at * 50_000 + chance.randrange(30 * MIB)}
        for at in range(1024)
    ]
    device["lines"] = [
        {"file": f"/project/models/part_{at % 200}/layers.py", "line": 1 + at}
        | {"function": f"forward_{at}", "library": at % 4 != 0}
        for at in range(3000)
    ]

    def amount():
        return {"bytes": chance.randrange(1, MIB), "blocks": chance.randrange(1, 5000)}

    device["sites"] = [
        {"stack": [*chance.sample(range(3000), 40), *range(20)], "purpose": "other"}
        | {"at_peak": amount(), "at_end": amount(), "survivors": amount()}
        | {"growth": [[1 + 16 * stride * at, 9000 * at] for at in range(64)]}
        for _ in range(500)
    ]

    def stretch(at):
        free = {"free": MIB, "blocks": 0, "site": None}
        live = {"free": 0, "blocks": 3, "site": chance.randrange(500)}
        return {"bytes": MIB, "pending": 0} | (free if at % 3 == 0 else live)

    segment = device["map"]["segments"][0] | {"bytes": 48 * MIB}
    device["map"]["segments"] = [
        segment | {"stretches": [stretch(at) for at in range(48)]} for _ in range(128)
    ]
    report["devices"] = [device | {"name": f"cuda:{at}"} for at in range(devices)]
    report["findings"] = report["findings"][:1] * 50
    return report
