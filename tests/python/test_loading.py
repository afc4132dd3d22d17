"""Switching vramscope on: the variables, the command, `install`, children, and every refusal."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from running import MIB, VARIABLE

COMMAND = [str(Path(sys.executable).with_name("vramscope")), "run"]
SHOW = """
import json, sys, torch
torch.empty(8, device="cuda")
split = torch.cuda.memory_stats()["max_split_size"]
print(json.dumps([torch.cuda.get_allocator_backend(), split >> 20, sys.argv[1:]]))
"""
OURS = ["vramscope", 64, []]


def setting(value):
    return f"import os; os.environ[{VARIABLE!r}] = {value!r}\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "prelude"),
    [
        ({VARIABLE: " 'Backend : VRAMscope , MAX_SPLIT_SIZE_MB:\"64\", ' "}, ""),
        ({"PYTORCH_ALLOC_CONF": "backend:vramscope,max_split_size_mb:64"}, ""),
        (
            {},
            "import importlib.util as u; u.find_spec('torch')\n"
            + setting("backend:vramscope,max_split_size_mb:64"),
        ),
        ({VARIABLE: "backend:vramscope"}, setting("max_split_size_mb:64")),
        (
            {VARIABLE: "backend:vramscope"},
            "import torch\n" + setting("backend:vramscope,max_split_size_mb:64"),
        ),
        ({}, "import torch, vramscope; vramscope.install(max_split_size_mb=64)\n"),
        ({}, "import vramscope; vramscope.install(); vramscope.install('max_split_size_mb:64')\n"),
    ],
    ids=["typed", "other name", "by script", "overwritten", "after import", "install", "twice"],
)
def test_ways_to_switch_on(run, env, prelude):
    job = run(prelude + SHOW, on="gpu", settings=None, env=env)
    assert job.printed == OURS
    assert job.report["format"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "prelude"),
    [({}, ""), ({VARIABLE: "backend:vramscope"}, setting("backend:native"))],
    ids=["unset", "overruled"],
)
def test_off_means_nothing_happens(run, env, prelude):
    check = "assert bool(sys.argv[1:]) == ('vramscope' in sys.modules)"
    job = run(prelude + SHOW + check, *env, on="gpu", settings=None, env=env)
    assert job.printed[:2] == ["native", -1]
    assert [path.name for path in job.folder.iterdir()] == ["job.py"]
    assert job.stderr.count("vramscope: ") == job.stderr.count("runs without vramscope") == len(env)


def test_marks_do_nothing_while_off(run):
    source = """
    import sys, vramscope
    vramscope.step(), vramscope.epoch(), vramscope.phase("train")
    print("torch" in sys.modules)
    """
    job = run(source, settings=None)
    assert (job.stdout, job.stderr, job.reports) == ("False\n", "", [])


@pytest.mark.gpu
def test_children_inherit_and_report_into_one_folder(run):
    source = f"""
    import multiprocessing, os, subprocess, sys, torch
    def work():
        exec({SHOW!r}, {{}})
    if __name__ == "__main__":
        os.chdir("/")
        subprocess.run([sys.executable, "-c", {SHOW!r}], check=True)
        for method in ("spawn", "fork"):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start(), child.join()
    """
    job = run(source, on="gpu", settings="max_split_size_mb:64,report_dir:'My, reports'")
    assert job.stdout.splitlines() == ['["vramscope", 64, []]'] * 3
    assert len(job.reports) == 3, "the parent allocated nothing"
    [folder] = (job.folder / "My, reports").iterdir()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "how", [[], ["-m", "runpy", "job"], ["python"]], ids=["script", "module", "command"]
)
def test_the_run_command(run, how):
    command = [*COMMAND, "--report-dir", "it's here", "--max-split-size-mb", "64", *how]
    job = run(
        SHOW + "sys.exit(7)", "--driver", "-m", python=command, on="gpu", settings=None, check=False
    )
    assert (job.returncode, job.printed[:2], job.printed[2][-2:]) == (
        7,
        OURS[:2],
        ["--driver", "-m"],
    )
    assert len(list((job.folder / "it's here").rglob("report.json"))) == 1


def test_torchrun_gives_each_rank_a_report(run):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*COMMAND, "torchrun", *options, "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    job = run("import torch; torch.ones(8)", python=command, settings=None)
    assert [report["process"]["rank"] for report in job.reports] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--set", "colour:red", "x.py"], 2, "`colour` is not a setting"),
        (["--driver", "tpu", "x.py"], 2, "auto, cuda or host"),
        (["no-such-command"], 127, "cannot run no-such-command"),
        ([], 2, "Usage: vramscope run"),
    ],
)
def test_the_run_command_refuses(arguments, code, words):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == code
    assert words in done.stderr


def refusal(job):
    assert (job.returncode, job.stdout) == (1, "")
    [line] = [line for line in job.stderr.splitlines() if "compiling the" not in line]
    assert line.startswith("vramscope: ")
    return line


GUARDED = "try: import torch\nexcept Exception: pass\nprint('went on')"


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        (
            "max_split_size:64",
            {},
            f"in {VARIABLE}, `max_split_size` is not a setting; did you mean",
        ),
        ("max_split_size_mb:1GB", {}, "a whole number of MiB"),
        ("", {"PYTORCH_ALLOC_CONF": "backend:native"}, "remove backend:native"),
        ("", {"PYTORCH_ALLOC_CONF": "backend:vramscpe"}, "did you mean `backend:vramscope`"),
        ("", {"CXX": "", "PATH": "/nowhere"}, "no C++ compiler is found"),
        ("", {"CXX": "/nowhere/c++"}, "named by CXX, is not found"),
        ("", {"CXX": "false"}, "name a C++20 compiler"),
    ],
)
def test_start_up_stops_with_one_line(run, tmp_path, settings, env, words):
    env = env | {"VRAMSCOPE_CACHE_DIR": str(tmp_path)}
    assert words in refusal(run(GUARDED, settings=settings, env=env, check=False))


def test_an_old_pytorch_is_refused(run, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("__version__ = '1.13.1'")
    line = refusal(run(GUARDED, env={"PYTHONPATH": str(tmp_path)}, check=False))
    assert "PyTorch 1.13.1 is not supported; install PyTorch 2.8" in line


@pytest.mark.gpu
def test_install_after_cuda_has_started_leaves_the_job_as_it_was(run):
    source = """
    import os, pytest, torch, vramscope
    kept, before = torch.empty(8, device="cuda"), dict(os.environ)
    with pytest.raises(vramscope.Error, match="CUDA has already started.*before the first"):
        vramscope.install()
    assert dict(os.environ) == before
    print(torch.cuda.get_allocator_backend())
    """
    assert run(source, on="gpu", settings=None).stdout == "native\n"


def test_a_setting_that_is_not_built_is_announced(run):
    job = run("import torch; torch.ones(8)", settings="release_lock_on_cudamalloc:true")
    assert "vramscope: release_lock_on_cudamalloc:True is not built yet" in job.stderr
    assert "release_lock_on_cudamalloc" in job.report["notes"][0]


def test_eight_ranks_compile_once_and_a_damaged_cache_heals(run, tmp_path):
    def start(_=None):
        source = "import torch; print(int(torch.ones(8).sum()))"
        job = run(source, env={"VRAMSCOPE_CACHE_DIR": str(tmp_path / "cache")})
        assert (job.stdout, job.report["devices"][0]["peak_reserved"]) == ("8\n", 2 * MIB)
        return job.stderr.count("compiling the host adapter")

    with ThreadPoolExecutor(8) as ranks:
        assert sum(ranks.map(start, range(8))) == 1
    [library] = (tmp_path / "cache").glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert (start(), start()) == (1, 0)


def test_a_cache_that_others_can_write_is_refused(run, tmp_path):
    tmp_path.chmod(0o777)
    job = run(GUARDED, env={"VRAMSCOPE_CACHE_DIR": str(tmp_path)}, check=False)
    assert "can be changed by other users" in refusal(job)


def test_an_unwritable_report_folder_costs_only_the_file(run):
    job = run("import torch; torch.ones(8)", settings="report_dir:job.py/reports")
    assert "NOT JUDGED" in job.stderr
    assert "Set report_dir to a writable folder" in " ".join(job.stderr.split())
