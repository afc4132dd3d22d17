"""The census and the largest batch of healthy jobs. tests/diagnosis covers the rules themselves."""

import pytest

from running import JOBS, MIB

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("census")]

# Each job, and a role that must have a tenth of its peak or, for a wrapper, be there at all.
JOBS_AND_ROLES = {
    "plain": "activations",
    "autocast": "activations",
    "checkpointing": "activations",
    "low_rank": "activations",
    "compiled": "activations",
    "ddp": "communication",
    "fsdp": "communication",
    "generation": "kv_cache",
}


@pytest.fixture(scope="module")
def outcomes(run):
    return run(
        JOBS / "census.py", on="gpu", card={"gpu_mb": 1024}, env={"GLOO_SOCKET_IFNAME": "lo"}
    ).printed


@pytest.mark.parametrize(("name", "role"), JOBS_AND_ROLES.items())
def test_every_byte_of_the_peak_has_a_role(outcomes, name, role):
    device = outcomes[name]["device"]
    census, peak = device["census"], device["peak_allocated"]
    roles = census["roles"]
    assert (census["searched"], census["at_error"], sum(roles.values())) == (True, False, peak)
    assert roles.get("other", 0) + roles.get("held", 0) <= peak / 20, roles
    assert roles[role] > (0 if role == "communication" else peak / 10), roles
    for known, size in outcomes[name]["known"].items():
        assert roles[known] == pytest.approx(size, rel=0.02, abs=MIB), roles


def test_modules_and_tensors_have_the_jobs_names(outcomes):
    census = outcomes["autocast"]["device"]["census"]
    modules = {module["name"]: module["roles"] for module in census["modules"]}
    mlp = modules["model.model.layers.*.mlp"]
    assert mlp["parameters"] == pytest.approx(4 * 3 * 512 * 1024 * 4, rel=0.05)
    assert {"optimizer_state", "activations"} <= set(mlp)
    largest = census["tensors"][0]
    assert (largest["shape"][-1], largest["dtype"]) == (8000, "float32")


@pytest.mark.parametrize("name", ["plain", "autocast", "checkpointing"])
def test_the_largest_batch_runs_and_a_quarter_more_does_not(outcomes, name):
    fit, beyond = outcomes[name]["device"]["fit"], outcomes[name]["beyond"]
    assert (fit["batch"], fit["bound"]) == (32, "estimate")
    assert outcomes[name]["error_at_largest"] is None
    assert beyond["error_count"] == 1
    ceiling = beyond["fit"]
    assert fit["largest_batch"] <= ceiling["largest_batch"] * 1.05
    assert ceiling["largest_batch"] < ceiling["batch"]
