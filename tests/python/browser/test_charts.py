"""The timeline, the flame graph and the map, by keyboard and by pointer."""

import copy
import re

import pytest

from running import MIB

from .browsing import MARKS, press, shown, steps_in_view, tab_to, text

pytestmark = MARKS


def axis_top(page):
    return float(shown(page, ".plot").get_attribute("data-top"))


def drag(page, start, pixels):
    """Drags across the timeline from the fraction `start` of its width."""
    shown(page, ".u-over").scroll_into_view_if_needed()
    box = shown(page, ".u-over").bounding_box()
    x, y = box["x"] + start * box["width"], box["y"] + 50
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + pixels, y, steps=2)
    page.mouse.up()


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


def test_a_zoom_fits_the_axis_and_outlasts_a_change_of_view(visit, leak):
    page = visit(leak)
    whole = steps_in_view(page)
    assert axis_top(page) > 512 * MIB
    drag(page, 0.2, 80)
    zoomed = steps_in_view(page)
    assert 60 < zoomed[0] < zoomed[1] < 190 and axis_top(page) < 350 * MIB
    for view in ["floor", "job", "room"]:
        shown(page, f"[data-view={view}]").click()
        assert steps_in_view(page) == zoomed
    assert axis_top(page) > 512 * MIB
    shown(page, ".timeline [data-do=reset]").click()
    assert steps_in_view(page) == whole


def test_the_buttons_zoom_around_the_middle_or_a_clicked_step(visit, leak):
    page = visit(leak)
    shown(page, "[data-view=job]").click()
    whole = steps_in_view(page)
    shown(page, ".u-over").hover(position={"x": 20, "y": 50})
    shown(page, "[data-do=in]").click()
    assert sum(steps_in_view(page)) == pytest.approx(sum(whole), abs=4)
    shown(page, "[data-do=out]").click()
    drag(page, 0.1, 1)
    assert steps_in_view(page) == whole
    step = int(text(page, ".timeline .readout b >> nth=0").removeprefix("step "))
    for _ in range(3):
        shown(page, "[data-do=in]").click()
    first, last = steps_in_view(page)
    assert first <= step <= last < 50


# The heights, in bytes, between which the canvas is red beside the last step's dotted line.
RED_BAR = """plot => {
    const [canvas, over] = ["canvas", ".u-over"].map((it) => plot.querySelector(it));
    const { offsetTop, offsetLeft, offsetWidth, offsetHeight } = over;
    const x = offsetLeft + offsetWidth * (12.5 / 13) + 3;
    const { data } = canvas.getContext("2d").getImageData(x, offsetTop, 1, offsetHeight);
    const isRed = (y) => data[4 * y + 3] > 80 && data[4 * y] > 3 * data[4 * y + 1];
    const red = [...Array(offsetHeight).keys()].filter(isRed);
    return [red.at(-1), red[0]].map((y) => plot.dataset.top * (1 - y / offsetHeight));
}"""


def test_the_failing_step_has_its_peak_and_its_request(visit, reports):
    report = reports["a_helper_pins_in_the_failing_step"]
    page, [error] = visit(report), report["devices"][0]["errors"]
    live = error["card"]["live"]
    assert text(page, ".timeline .readout") == (
        "step 13 peak 3.0 GiB reserved 3.0 GiB "
        f"2.0 GiB refused with {live / MIB:.1f} MiB live (fragmentation, fatal)"
    )
    bar = shown(page, ".plot").evaluate(RED_BAR)
    assert bar == pytest.approx([live, live + error["requested"]], abs=130 * MIB)
    card, request = (page.locator(f"#verdict {it}").bounding_box() for it in [".bar", ".request"])
    assert request["width"] / card["width"] == pytest.approx(2000 / 4096, abs=0.01)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("validation_keeps_its_graph", "peak 337.1 MiB"),
        ("a_helper_pins_in_the_failing_step", "peak at least 3"),
    ],
)
def test_an_older_report_has_the_failing_peak_only_if_it_was_the_highest(
    visit, reports, name, peak
):
    report = copy.deepcopy(reports[name])
    del report["devices"][0]["failed_step"]
    assert peak in text(visit(report), ".timeline .readout")


def test_the_flame_graph_by_keyboard(visit, leak):
    page = visit(leak)
    assert re.match(r"evaluate .*sights.py:18 56.0 MiB in 56 blocks", text(page, ".flame .readout"))
    assert "_call_impl" not in text(page, ".graph")
    tab_to(page, "[data-measure=survivors]")
    press(page, "Enter", "Tab", "Space")
    assert "_call_impl" in text(page, ".graph")
    press(page, "Space", "Tab")
    page.keyboard.type("LINEAR.py")
    assert text(page, ".flame output") == "62.0 MiB found"
    press(page, "Tab", "Tab", "ArrowUp", "ArrowRight")
    assert text(page, ".flame mark").startswith("model = nn.Sequential(")

    def width():
        return shown(page, ".graph .current").bounding_box()["width"]

    before = width()
    press(page, "Enter")
    assert width() == shown(page, ".graph").bounding_box()["width"] > 5 * before
    press(page, "Escape")
    assert text(page, ".flame output") == ""
    press(page, "Home")
    assert re.match(r"everything 78.0 MiB .* 100% of the survivors", text(page, ".flame .readout"))


def test_the_flame_graph_finds_what_it_shows_and_resets(visit, leak):
    page = visit(leak)
    whole = text(page, ".graph")
    for label in shown(page, ".graph > div:has(b)").all_inner_texts():
        for words in [label.split("…")[0], label[-16:].split("…")[-1]]:
            shown(page, "[type=search]").fill(words)
            assert label in shown(page, ".graph > .found").all_inner_texts()
    shown(page, "[type=search]").fill("predictions = model")
    assert text(page, ".flame output") == "56.0 MiB found"
    shown(page, ".graph > .found").click()
    assert text(page, ".graph") != whole
    shown(page, ".flame [data-do=reset]").click()
    assert text(page, ".graph") == whole and shown(page, "[type=search]").input_value() == ""


def test_the_flame_graph_does_not_open_on_a_sliver(visit, reports):
    report = copy.deepcopy(reports["evaluation_leaks"])
    for site in report["devices"][0]["sites"]:
        if site["survivors"]["blocks"] > 50:
            site["at_peak"]["bytes"] = site["survivors"]["bytes"] = 4096
    page = visit(report)
    graph, current = (shown(page, it).bounding_box() for it in [".graph", ".graph .current"])
    assert current["width"] > graph["width"] / 10


def test_the_map_shows_what_pins_the_segments(visit, reports):
    page = visit(reports["small_blocks_pin_segments"])
    assert page.inner_text("h1") == "Fragmentation on cuda:0"
    assert "At the error, live blocks pinned 360.0 MiB" in text(page, ".segments .about")
    assert re.match(r"forking.py:\d+ in block .* pins 360.0 MiB", text(page, ".owners li >> nth=0"))
    assert "200.0 MiB was refused" in text(page, ".errors details[open] > summary")
    tab_to(page, ".map")
    assert text(page, ".segments .readout").startswith("2.0 MiB in 1 block from forking.py")
    press(page, "End", "ArrowUp", "ArrowRight")
    assert text(page, ".segments .readout").startswith("18.0 MiB free, but pinned")
    assert shown(page, ".map > div").count() == 21


def test_choosing_a_line_brings_up_its_segments(visit, reports):
    page = visit(reports["small_blocks_pin_segments"])
    assert shown(page, ".map i.hue1").count() == 0
    choice = shown(page, ".owners button").filter(has_text="table = torch.empty")
    choice.click()
    assert shown(page, ".map > div").count() == shown(page, ".map .current i.hue1").count() == 1
    assert text(page, ".segments .readout").startswith("20.0 MiB in 1 block from sights.py")
    choice.click()
    assert shown(page, ".map > div").count() == 12


def test_a_lines_figures_count_the_segments_beyond_the_map(visit, reports):
    report = copy.deepcopy(reports["a_helper_pins_in_the_failing_step"])
    [device] = report["devices"]
    assert device["map"]["omitted_segments"] > 10
    live = device["errors"][0]["live_by_site"][0]
    assert live["blocks"] == 150
    amounts = text(visit(report), ".owners .amounts >> nth=0")
    assert amounts == f"pins 2.6 GiB with {live['bytes'] / MIB:.1f} MiB live"
    del device["failed_step"]
    assert text(visit(report), ".owners .amounts >> nth=0").endswith("at least 256.0 MiB live")


@pytest.mark.parametrize("width", [1280, 375])
def test_the_keyboard_keeps_a_readout_in_the_window(visit, leak, width):
    page = visit(leak, width=width)
    for section, chart in [("timeline", ".plot"), ("flame", ".graph"), ("segments", ".map")]:
        readout = shown(page, f".{section} .readout")
        tab_to(page, chart)
        for key in ["Shift", "ArrowDown" if chart == ".map" else "ArrowLeft"]:
            press(page, key)
            box = readout.bounding_box()
            assert 0 <= box["y"] <= 720 - box["height"], (section, key)
            # The chart is now the last thing in the window.
            shown(page, chart).evaluate("chart => chart.scrollIntoView({block: 'end'})")
