"""What scripts/demo and scripts/setup print, with small scripts in place of the slow tools."""

import os
import re
import subprocess

import pytest

from running import REPOSITORY

TOOLS = {
    "uv": """
        case $1 in
          pip) echo "Downloading torch"; echo " + torch==2.16.0" ;;
          build) printf "Compiling "; sleep 0.3; printf libc; [ -z "$FAIL" ] && echo ;;
        esac >&2""",
    "vramscope": 'echo "ok $1"',
    "python": 'echo "$PYTORCH_CUDA_ALLOC_CONF $*"',
}


@pytest.fixture
def script(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in TOOLS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run_script(name, *args, **variables):
        variables |= {"PATH": os.environ["PATH"], "VENV": str(tmp_path), "STAGE_PATIENCE": "0.05"}
        command = [REPOSITORY / "scripts" / name, *args]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    return run_script


def test_the_demo_shows_its_stages_and_what_their_tools_say(script):
    done = script("demo", "--fixed")
    assert (done.returncode, done.stdout) == (0, "backend:vramscope examples/leak.py --fixed\n")
    assert re.findall(r"^\[(\d)/5\] ", done.stderr, re.MULTILINE) == list("12345")
    said = set(re.findall(r"^ +\d+:\d\d  (.*)", done.stderr, re.MULTILINE))
    assert said == {"Downloading torch", "still working", "Compiling libc", "ok doctor"}


def test_setup_alone_prints_only_its_titles(script):
    done = script("setup")
    firsts = [line.split()[0] for line in done.stderr.splitlines()]
    assert (done.returncode, done.stdout, firsts) == (0, "", ["Making", "Installing", "Building"])


@pytest.mark.parametrize("name", ["demo", "setup"])
def test_a_stage_that_fails_shows_why_and_ends_the_script(script, name):
    done = script(name, FAIL="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"Compiling libc\nThis failed: Building vramscope\n$", done.stderr)
