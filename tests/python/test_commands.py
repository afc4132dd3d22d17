"""`vramscope doctor`, `build` and `locate`. `run` is in test_loading.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vramscope
from running import VARIABLE, environment

PACKAGE = Path(vramscope.__file__).parent
NO_COMPILER = {"CXX": "", "PATH": "/nowhere"}


@pytest.fixture
def command(tmp_path):
    def run(*arguments, on="host", card=None, env=None, python=(sys.executable,), **options):
        (tmp_path / "here").mkdir(exist_ok=True)
        return subprocess.run(
            [*python, "-m", "vramscope", *arguments],
            cwd=tmp_path / "here",
            env=environment(on, card) | (env or {}),
            capture_output=True,
            text=True,
            timeout=400,
            **options,
        )

    return run


def rows(done):
    """Each topic's mark and text. The exit code must agree with the marks."""
    lines = re.sub(r"\n +", " ", done.stdout).splitlines()
    found = {topic: (mark, text) for mark, topic, text in (line.split(None, 2) for line in lines)}
    assert done.returncode == any(mark == "PROBLEM" for mark, _ in found.values()), done.stderr
    return found


def problems(done):
    return {topic: text for topic, (mark, text) in rows(done).items() if mark == "PROBLEM"}


def pytorch_of(folder, source=None, version="2.11.0", cuda=None):
    """A PyTorch that can only say what it is, and so imports at once."""
    source = source or (
        f"__version__ = {version!r}\n"
        f"class version: cuda, git_version = {cuda!r}, ''\n"
        "def compiled_with_cxx11_abi(): return True"
    )
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


@pytest.mark.gpu
def test_doctor_on_a_gpu(command, tmp_path):
    found = rows(command("doctor", on="gpu", env={VARIABLE: "max_split_size_mb:64"}))
    topics = "vramscope settings reports Python PyTorch driver compiler adapter trial"
    assert {topic: mark for topic, (mark, _) in found.items()} == dict.fromkeys(
        topics.split(), "ok"
    )
    assert found["settings"][1].endswith("max_split_size_mb:64")
    assert re.match(r"NVIDIA's driver for CUDA 1\d\.\d+: .+ GiB\)", found["driver"][1])
    assert found["trial"][1].endswith("on cuda:0")
    assert not list((tmp_path / "here").iterdir())


def test_doctor_lists_every_problem(command, tmp_path):
    env = {VARIABLE: "colour:red", "VRAMSCOPE_CACHE_DIR": str(tmp_path)} | pytorch_of(tmp_path)
    done = command("doctor", env=env | NO_COMPILER)
    found = problems(done)
    assert list(found) == ["settings", "compiler", "adapter"]
    assert "`colour` is not a setting" in found["settings"]
    assert "install g++" in found["compiler"]
    assert rows(done)["driver"][0] == "warning"
    assert done.stderr == "vramscope: 3 problems to fix\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ModuleNotFoundError(name='torch')", "not installed; run `pip install torch`"),
        ("raise OSError('libcudnn is missing')", "(libcudnn is missing); reinstall it"),
        ("__version__ = '1.13.1'", "1.13.1 is not supported; install PyTorch 2."),
        ("import os; os.kill(os.getpid(), 9)", "Python stopped here (signal: 9"),
    ],
    ids=["missing", "broken", "old", "crashing"],
)
def test_a_bad_pytorch_is_named(command, tmp_path, source, words):
    env = pytorch_of(tmp_path, source)
    [(topic, text)] = problems(command("doctor", env=env)).items()
    assert (topic, words in text) == ("PyTorch", True)
    built = command("build", env=env)
    assert (built.returncode, built.stdout, words in built.stderr) == (1, "", True)


def test_doctor_with_no_pytorch_no_gpu_and_no_hook(command, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "path").mkdir()
    (tmp_path / "path/vramscope").symlink_to(PACKAGE)
    env = {"PYTHONPATH": str(tmp_path / "path"), VARIABLE: "driver:cuda,report_dir:/dev/null/x"}
    done = command("doctor", env=env, python=[tmp_path / "bare/bin/python"])
    found = problems(done)
    assert list(found) == ["Python", "PyTorch", "driver"]
    assert "does not run vramscope-hook.pth" in found["Python"]
    assert "PyTorch is not installed" in found["PyTorch"]
    assert "but driver:cuda is asked for" in found["driver"]
    assert rows(done)["reports"][0] == "warning"


@pytest.mark.standin
@pytest.mark.parametrize(
    ("cuda", "gpus", "mark", "words"),
    [
        ("99.0", 1, "PROBLEM", "PyTorch needs CUDA 99; update the driver"),
        (None, 1, "warning", "PyTorch has no CUDA, so vramscope serves CPU tensors"),
        ("12.0", 0, "warning", "sees no GPU, so vramscope serves CPU tensors"),
    ],
)
def test_doctor_compares_the_driver_with_pytorch(command, tmp_path, cuda, gpus, mark, words):
    env = pytorch_of(tmp_path, version="9.0", cuda=cuda) | NO_COMPILER
    found = rows(command("doctor", on="gpu", card={"gpus": gpus}, env=env))
    assert (found["driver"][0], words in found["driver"][1]) == (mark, True)
    assert (found["PyTorch"][0], "newer than any" in found["PyTorch"][1]) == ("warning", True)


@pytest.mark.gpu
def test_an_image_built_without_a_gpu_runs_without_a_compiler_or_a_cache(command, run, tmp_path):
    """A copy of the package stands for the image's, so that the installed one gains no adapter."""
    site = tmp_path / "site"
    shutil.copytree(PACKAGE, site / "vramscope")
    env = {"PYTHONPATH": str(site), "VRAMSCOPE_CACHE_DIR": "", "XDG_CACHE_HOME": "/dev/null/x"}
    built = command("build", env=env, umask=0o077)
    assert built.returncode == 0, built.stderr
    kinds, paths = zip(*(line.split()[:2] for line in built.stdout.splitlines()), strict=True)
    folder = site / "vramscope-adapters"
    assert (kinds, {Path(path).parent for path in paths}) == (("cuda", "host"), {folder})
    assert {os.stat(path).st_mode & 0o777 for path in (folder, *paths)} == {0o755}

    # To the user of an image, its files are somebody else's and nothing can be written.
    if os.geteuid() == 0:
        for path in (folder, *paths):
            os.chown(path, 12345, 12345)
    env |= NO_COMPILER | {"VRAMSCOPE_CACHE_DIR": "/dev/null/x"}
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    job = run("import torch; torch.empty(8, device='cuda')", on="gpu", env=env)
    assert job.report["devices"][0]["name"] == "cuda:0"
    found = rows(command("doctor", env=env))
    assert found["adapter"] == ("ok", f"host, already built: {paths[1]}")
    assert (found["compiler"][0], found["trial"][0]) == ("ok", "ok")
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}


def test_build_says_why_it_fails(command, tmp_path):
    env = {"CXX": "false", "VRAMSCOPE_CACHE_DIR": str(tmp_path / "new/cache")}
    env |= pytorch_of(tmp_path)
    done = command("build", env=env, umask=0o077)
    assert (done.returncode, done.stdout) == (1, "cuda  not needed: PyTorch 2.11.0 has no CUDA\n")
    assert f"The compiler's output is in {tmp_path}/new/cache/host-" in done.stderr
    assert {(tmp_path / at).stat().st_mode & 0o777 for at in ("new", "new/cache")} == {0o755}
    assert "has no CUDA; install" in command("build", "--driver", "cuda", env=env).stderr
    assert command("build", "--driver", "tpu").returncode == 2


def test_locate(command):
    assert command("locate", "library").stdout == f"{vramscope.library_path()}\n"
    assert command("locate", "include").stdout == f"{vramscope.include_dir()}\n"
