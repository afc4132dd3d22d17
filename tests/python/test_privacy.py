"""Reports get shared, so they hold nothing of a job's environment, arguments or data."""

import sys
from pathlib import Path

import pytest

from running import run_in
from vramscope import _privacy

IN_VARIABLE, IN_OPTION, AS_ARGUMENT = "plainpassword", "opensesame", "sw0rdF1sh9x"
IN_FILE, VALUE = "hf_Zx81KqLm0PbT", "31337"
JOB = """
import os, sys, types, torch
password = os.environ.pop("SERVICE_PASSWORD")
*_, option, argument = sys.argv
del sys.argv[:-1]
token, value = open("credentials").read().split()
class Loud:
    def __repr__(self):
        return token
tensor = torch.tensor([int(value)])
keys = [password, option.partition("=")[2], token, tensor, str(tensor), tensor.item(), Loud()]
kept = []
owner = types.SimpleNamespace(**{argument: {"name": kept}})
for key in keys:
    owner = {key: owner}
def train(kept):
    weight = torch.full([256], float(value), requires_grad=True)
    for _ in range(30):
        output = weight * 1
        output.sum().backward()
        kept().append(output.detach())
def inside():
    found = owner
    while type(found) is dict:
        [found] = found.values()
    return getattr(found, argument)["name"]
del kept
train(inside)
"""
COMMAND = [str(Path(sys.executable).with_name("vramscope")), "run", "--trace"]


@pytest.mark.parametrize("start", [[sys.executable, "-c"], [*COMMAND, "-m"]], ids=["-c", "run -m"])
def test_no_secret_is_written_or_printed(tmp_path, start):
    (tmp_path / "credentials").write_text(f"{IN_FILE} {VALUE}")
    (tmp_path / "job.py").write_text(JOB)
    program = f"{JOB}\n# inline-secret" if "-c" in start else "job"
    job = run_in(
        tmp_path,
        Path(f"--token={IN_OPTION}"),
        AS_ARGUMENT,
        python=[*start, program],
        env={"SERVICE_PASSWORD": IN_VARIABLE},
    )
    path = job.report["findings"][0]["holder"]["path"]
    assert path.startswith(
        "owner[<Loud>][<int>][<str>][<tensor>][<str>][<str>][<str>].<attribute>["
    )
    files = [file for file in (tmp_path / "vramscope-reports").rglob("*") if file.is_file()]
    written = job.stderr + "".join(file.read_text(errors="replace") for file in files)
    for secret in (IN_VARIABLE, IN_OPTION, AS_ARGUMENT, IN_FILE, "inline-secret"):
        assert secret not in written
    assert VALUE not in path


@pytest.mark.parametrize("key", ["loss", "val/top5", "layer1.0.conv2", "hiddenStates", "0", "KV"])
def test_a_key_that_is_a_name_is_shown(key, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    assert _privacy.may_show_key(key)


@pytest.mark.parametrize(
    "key",
    [
        "sk-4fT9xQ2mZ7",
        "a@example.org",
        "the user's prompt",
        "9f86d081884c7d65",
        "id_20240131",
        "a_" * 23 + "!",
    ],
)
def test_a_key_that_is_data_is_not(key):
    assert not _privacy.may_show_key(key)
