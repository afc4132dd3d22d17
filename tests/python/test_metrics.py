"""`vramscope.metrics()` in real loggers, and `metrics_file` in Prometheus's own parser."""

import json
import re
import time
from importlib.util import find_spec

import pytest

import vramscope
from running import JOBS, MIB, REAL_GPU, REPOSITORY

if REAL_GPU and not all(map(find_spec, ["prometheus_client", "tensorboard"])):
    pytest.skip("a GPU machine is taken as it is", allow_module_level=True)

from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.xdist_group("metrics")
standin = pytest.mark.standin


@pytest.fixture(scope="module")
def job(run):
    options = {"on": "gpu", "card": {"gpus": 2}, "env": {"HF_HUB_OFFLINE": "1"}}
    return run(JOBS / "dashboards.py", "cuda", settings="metrics_file:textfile/job.prom", **options)


def report_of(job, scenario):
    [report] = [it for it in job.reports if it["process"]["pid"] == job.printed[scenario]]
    return report


def samples(path):
    families = list(text_string_to_metric_families(path.read_text()))
    assert len({family.name for family in families}) == len(families)
    assert all(it.documentation and it.type in ("gauge", "counter") for it in families)
    found = [sample for family in families for sample in family.samples]
    assert all(it.name.startswith("vramscope_") and it.timestamp is None for it in found)
    assert len({(it.name, *it.labels.items()) for it in found}) == len(found)
    return found


def only(path, name):
    [sample] = [it for it in samples(path) if it.name == f"vramscope_{name}"]
    return sample


def scalars(folder):
    board = EventAccumulator(str(folder)).Reload()
    return {tag: [it.value for it in board.Scalars(tag)] for tag in board.Tags()["scalars"]}


def test_it_is_empty_while_vramscope_is_off():
    assert vramscope.metrics() == vramscope.metrics("cuda:1", unknown=-1) == {}
    with pytest.raises(TypeError, match="unknown must be a number"):
        vramscope.metrics(unknown="none")


@standin
def test_tensorboard_gets_every_figure(job):
    logged, board = (
        json.loads((job.folder / "logged.json").read_text()),
        scalars(job.folder / "board"),
    )
    assert board.keys() == logged[-1].keys()
    for key, values in board.items():
        assert values == pytest.approx([it[key] for it in logged if key in it])
    rates = board["vramscope/leak_bytes_per_step"]
    assert (rates[0], rates[-1]) == (0, MIB)
    assert len(board["vramscope/steps_until_full"]) == rates.count(MIB)


@standin
def test_the_manual_lists_every_key(job):
    keys = json.loads((job.folder / "logged.json").read_text())[-1]
    page = (REPOSITORY / "docs/metrics.md").read_text()
    for key in keys:
        assert re.search(f"`{key.rsplit('/', 1)[1]}`", page), key


@standin
def test_the_file_has_the_dicts_figures_and_the_reports(job):
    [path] = (job.folder / "textfile").iterdir()
    assert (path.name, path.stat().st_mode & 0o777) == ("job.prom", 0o644)
    figures = {}
    for name, labels, value, *_ in samples(path):
        name = name.removeprefix("vramscope_").removesuffix("_total")
        figures[f"{name}/{labels['role']}" if "role" in labels else name] = value
    assert figures.pop("running") == 0
    assert 0 < time.time() - figures.pop("written_timestamp_seconds") < 600
    last = json.loads((job.folder / "logged.json").read_text())[-1]
    assert [f"vramscope/{key}" for key in figures] == list(last)
    report = report_of(job, "leak")
    [device], leak = report["devices"], report["findings"][0]
    assert figures["leak_bytes_per_step"] == leak["bytes_per_step"] == MIB
    assert figures["steps_until_full"] == leak["growth"]["steps_until_full"]
    assert figures["peak_bytes"] == device["peak_allocated"] == last["vramscope/peak_bytes"]
    assert (figures["steps"], figures["live_bytes"]) == (device["steps"], device["card"]["live"])


@standin
def test_each_gpu_has_its_uuid(job):
    [path] = job.folder.glob("two*")
    errors = [it for it in samples(path) if it.name == "vramscope_errors_total"]
    assert [(it.labels["device"], it.value) for it in errors] == [("cuda:0", 1), ("cuda:1", 0)]
    uuids = json.loads((job.folder / "uuids.json").read_text())
    assert [it.labels["gpu_uuid"] for it in errors] == uuids and uuids[0] != uuids[1]
    assert errors[0].labels["file"] == path.name
    assert only(job.folder / "late/vramscope.prom", "running").labels["gpu_uuid"] == uuids[0]
    assert only(job.folder / "no_uuid.prom", "running").labels["gpu_uuid"] == ""


@standin
def test_ranks_have_a_file_each(job):
    live = {path.name: only(path, "live_bytes") for path in (job.folder / "ranks").iterdir()}
    assert {name: (it.labels["rank"], it.value) for name, it in live.items()} == {
        "job.rank4.prom": ("4", 2 * MIB),
        "job.rank5.prom": ("5", 4 * MIB),
    }


@standin
def test_children_have_a_file_each_and_a_killed_ones_is_taken_over(job):
    states = {path.name: only(path, "running") for path in job.folder.glob("children/*.prom")}
    assert {name: it.value for name, it in states.items()} == {"job.prom": 0, "job.2.prom": 1}
    assert states["job.prom"].labels["pid"] == str(job.printed["children_and_a_kill"])


@standin
def test_an_unwritable_path_gives_one_warning(job):
    warning = f"vramscope: warning: the metrics were not written to {job.folder}/blocked/job.prom"
    assert job.stderr.count(warning) == job.stderr.count("vramscope: warning: the metrics") == 1
    assert report_of(job, "unwritable")["devices"][0]["error_count"] == 3
    assert "stand-in:" not in job.stderr


@standin
def test_the_manuals_lines_for_trainer_and_lightning(job):
    trainer, lightning = (scalars(job.folder / name) for name in ["trainer", "lightning"])
    assert trainer["train/vramscope/leak_bytes_per_step"][-1] == 4096
    assert len(trainer["train/loss"]) == 3
    assert lightning["vramscope/role_bytes/parameters"] == [257 * 256 * 4] * 3
    assert lightning["vramscope/leak_bytes_per_step"] == [0] * 3
    assert report_of(job, "with_lightning")["verdict"] == "healthy"
