"""`vramscope.inspect()` in IPython's shell. tests/diagnosis/inspecting.rs covers the rules."""

import json

import pytest

from running import JOBS, MIB, REAL_GPU

pytest.importorskip("IPython")
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("inspect")]
# What cuBLAS keeps on a real card, which the stand-in's handles do not always ask for.
WORKSPACES = 80 * MIB if REAL_GPU else MIB
ON_OURS = ["trained", "recorded", "outputs"]


def inspected(run, *names, **options):
    job = run(JOBS / "inspecting.py", *names, **options)
    return {name: json.loads((job.folder / f"{name}.json").read_text()) for name in job.printed}


@pytest.fixture(scope="module")
def seen(run):
    return inspected(run, "cuda", settings=None, on="gpu", card={"gpu_mb": 2048, "gpus": 2})


@pytest.fixture(scope="module")
def ours(run):
    return inspected(run, "cuda", *ON_OURS, on="gpu", card={"gpu_mb": 2048})


def first(seen, name, part):
    return seen[name]["devices"][0][part][0]


@pytest.mark.parametrize(
    ("name", "holder", "kind", "remedy", "mib"),
    [
        ("a_list", "results, a list of 10 tensors", "python", "release", 180),
        ("many_tensors", "rows, a list of 25,000 tensors", "python", "release", 97),
        ("outputs", "Out[1]", "python", "release", 220),
        ("last_traceback", "the traceback of the last exception", "traceback", "release", 300),
        ("interrupted", "the traceback of the last exception", "traceback", "release", 128),
        ("garbage", "garbage, mostly a reference cycle through a Trial", "cycle", "collect", 200),
        ("trained", "model, a Sequential", "python", "release", 64),
        ("everything_shares_the_model", "model, a Sequential", "python", "release", 64),
        ("graph", "the autograd graph of loss", "autograd", "no_grad", 320),
        ("views", "data", "python", "release", 200),
    ],
)
def test_the_first_remedy_frees_what_it_says(seen, name, holder, kind, remedy, mib):
    held, cure = first(seen, name, "holders"), first(seen, name, "remedies")
    assert held["path"].startswith(holder)
    assert (held["kind"], cure["kind"], cure["enough"]) == (kind, remedy, None)
    assert (cure["bytes"], cure["bytes"] // MIB) == (seen[name]["freed"], mib)


def test_roles_and_holders_add_up_to_pytorchs_count(seen):
    for name, each in seen.items():
        if "live" in each:
            [device] = each["devices"]
            sums = sum(device["census"]["roles"].values()), device["memory"]["live"]
            assert sums == (sum(it["bytes"] for it in device["holders"]), each["live"]), name
            assert each["allocator"] == "pytorch"


def test_a_trained_model_has_its_roles_and_all_that_shares_it(seen):
    [device] = seen["trained"]["devices"]
    roles = device["census"]["roles"]
    assert roles.pop("other", 0) + roles.pop("held", 0) <= WORKSPACES
    assert roles == {"parameters": 64 * MIB, "gradients": 64 * MIB, "optimizer_state": 128 * MIB}
    assert device["census"]["tensors"][0]["shape"] == [2048, 2048]
    assert set(device["holders"][0]["shared_with"]) == {"optimizer", "scheduler", "loss"}
    cells = [it["cells"] for it in device["remedies"]]
    assert ["del optimizer, scheduler\nimport gc; gc.collect()"] in cells


def test_no_gain_is_promised_for_what_a_library_keeps_too(seen):
    assert first(seen, "library_only", "holders")["path"].endswith("global in json")
    for name in ("library_only", "library_too"):
        [remedy] = seen[name]["devices"][0]["remedies"]
        assert (remedy["bytes"], remedy["cells"]) == (None, [])
        assert "CACHE" in remedy["text"]


def test_an_attribute_or_a_cache_is_cleared_before_its_owner_is_dropped(seen):
    assert first(seen, "model_attribute", "remedies")["text"].startswith("For model.seen, ")
    assert "cache_clear()" in first(seen, "memoised", "remedies")["text"]


def test_the_cache_is_told_from_gaps(seen):
    assert (seen["cache"]["reserved"], seen["gaps"]["reserved"]) == (24 * MIB, 400 * MIB)
    assert first(seen, "cache", "remedies")["bytes"] == 400 * MIB
    assert first(seen, "gaps", "remedies")["kind"] == "setting"


def test_a_function_may_inspect_in_its_handler(seen):
    [device] = seen["in_a_handler"]["devices"]
    assert [it["bytes"] // MIB for it in device["remedies"]] == [200, 64]
    assert [it["cells"] for it in device["remedies"]] == [[], []]
    assert "leave the except block" in device["remedies"][0]["text"]
    assert device["holders"][1]["path"].startswith("weights, local to in_a_handler")


def test_it_does_not_start_cuda(seen):
    empty = seen["before_any_tensor"]
    assert (empty["devices"], empty["started"]) == ([], False)
    assert "no memory" in empty["text"]


@pytest.mark.standin
def test_the_fullest_card_comes_first(seen):
    devices = seen["two_cards"]["devices"]
    assert [(it["name"], it["holders"][0]["name"]) for it in devices] == [
        ("cuda:1", "large"),
        ("cuda:0", "small"),
    ]


def test_names_stay_text(seen):
    text, html = seen["names_are_text"]["text"], seen["names_are_text"]["html"]
    assert "<i>$x$\\x1b[2J" in text
    assert "&lt;i&gt;$x$\\x1b[2J" in html
    assert "<i>" not in html and "\x1b" not in text + html


def test_sites_come_from_our_allocator_or_from_pytorchs_history(seen, ours):
    for each in (seen["recorded"], ours["recorded"]):
        [site] = each["devices"][0]["sites"]
        assert (site["line"]["function"], site["line"]["line"]) == ("make", 2)
        assert (site["bytes"], site["blocks"]) == (100 * MIB, 2)
        assert "Cell 2, line 2 in make" in each["text"]
        assert "backend:vramscope" not in each["text"]
    assert seen["trained"]["devices"][0]["sites"] == []
    assert "backend:vramscope" in seen["trained"]["text"]


@pytest.mark.parametrize("name", ON_OURS)
def test_both_allocators_give_the_same_remedies(seen, ours, name):
    assert ours[name]["allocator"] == "vramscope"
    assert first(ours, name, "remedies") == first(seen, name, "remedies")
    assert ours[name]["freed"] == seen[name]["freed"]
