import json

import pytest

import vramscope
from running import JOBS

from .browsing import chromium, write_page


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def reports(browser, run):
    return run(JOBS / "sights.py", "cuda", on="gpu", card={"gpu_mb": 512, "gpus": 2}).by_name()


@pytest.fixture(scope="package")
def leak(reports, tmp_path_factory):
    return write_page(tmp_path_factory.mktemp("page"), reports["evaluation_leaks"])


@pytest.fixture(scope="package")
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
        """Opens a page, or the page of a report."""
        if isinstance(source, dict):
            (tmp_path / "report.json").write_text(json.dumps(source))
            source = tmp_path / "page.html"
            source.write_text(vramscope.report(tmp_path / "report.json").to_html())
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=scheme)
        page.goto(source.as_uri())
        return page

    yield visit
    assert complaints == []
