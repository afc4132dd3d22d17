"""`trace:True`, `vramscope whatif` and `vramscope bench`. tests/traces/ covers the format."""

import gzip
import json
import lzma
import os
import signal
import sys
from pathlib import Path

import pytest

from running import MIB, REPOSITORY, run_in

# A small block pins the segment of a freed one, so the default needs 220 MiB for 132 live.
PINNED = f"a 0 {100 * MIB} 0\nf 0\na 1 {12 * MIB} 0\na 2 {120 * MIB} 0\ns\n"
PAGES = "expandable_segments:True"


@pytest.fixture
def command(tmp_path):
    def run(*arguments, **options):
        python = [sys.executable, "-m", "vramscope"]
        word = Path(arguments[0])
        return run_in(tmp_path, word, *arguments[1:], settings=None, python=python, **options)

    return run


def result(job, rows, key):
    printed = json.loads(job.stdout)
    return printed, {row[key]: row for row in printed[rows]}


def whatif(command, *arguments):
    return result(command("whatif", "--json", *arguments), "settings", "settings")


def bench(command, *arguments, **options):
    job = command("bench", "--json", "--rounds", 1, *arguments, **options)
    return result(job, "allocators", "name")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_whatif_names_the_setting_that_needs_the_smallest_card(command, tmp_path, pack):
    (tmp_path / "job").write_bytes(pack(PINNED.encode()))
    printed, rows = whatif(command, "job", "--try", "max_split_size_mb:200")
    cards = {name: row["smallest_card"] // MIB for name, row in rows.items()}
    assert [cards[""], cards["max_split_size_mb:200"], cards[PAGES]] == [220, 220, 132]
    assert cards[printed["use"]] == 132
    text = " ".join(command("whatif", "job").stdout.split())
    assert "default (as recorded) 220 MiB 1.667 220 MiB 1.667" in text
    assert f"backend:vramscope,{printed['use']}. It needs 132 MiB, which is 88 MiB less." in text


def test_whatif_advises_no_change_that_would_not_help(command, tmp_path):
    (tmp_path / "job").write_text(f"a 0 {100 * MIB} 0\n")
    printed, _ = whatif(command, "job")
    assert printed["use"] is None and printed["advice"].startswith("Keep the settings")
    printed, _ = whatif(command, REPOSITORY / "tests/traces/format1.trace")
    assert printed["use"] is None and "the job had 100 MiB" in printed["advice"]


@pytest.mark.parametrize("name", ["whatif", "bench"])
def test_a_bad_trace_gets_one_line(command, tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(lzma.compress(PINNED.encode())[:-20])
    (tmp_path / "report.json").write_text('{"format": 1}')
    causes = {
        "missing": "no such file",
        "folder": "run the job with trace:True",
        "empty": "the file is empty",
        "cut": "xz data is cut off",
        "report.json": "not a trace",
    }
    for path, cause in causes.items():
        job = command(name, path, check=False)
        [line] = job.stderr.splitlines()
        assert (job.returncode, job.stdout) == (1, "")
        assert line.startswith(f"vramscope: {path}: ") and cause in line


@pytest.mark.gpu
def test_a_job_that_ran_out_of_memory_is_told_what_would_fit(command, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
        "torch.cuda.set_per_process_memory_fraction((201 << 20) / torch.cuda.mem_get_info()[1])\n"
        "take(100)\n"
        "pin = take(12)\n"
        "take(120)\n"
    )
    job = command("run", "--trace", "job.py", on="gpu", check=False)
    assert "OutOfMemoryError" in job.stderr
    [report] = tmp_path.rglob("report.json")
    assert sorted(os.listdir(report.parent)) == ["cuda0.trace", "report.json"]
    printed, rows = whatif(command, report.parent.parent)
    assert printed["trace"]["out_of_memory"]["requested"] == 120 * MIB
    assert printed["trace"]["peak_live"] == 132 * MIB
    assert not rows[""]["fits_room"] and rows[printed["use"]]["fits_room"]
    assert "may need more beyond it" in printed["notes"][0]


def test_each_process_records_its_own_and_faults_spare_the_job(command, tmp_path):
    job = run_in(
        tmp_path,
        """
        import json, multiprocessing, os, resource, signal, time
        from pathlib import Path
        import torch, vramscope

        def take(mib): return torch.empty(mib << 20, dtype=torch.uint8)
        def idle(): pass
        def steps():
            for _ in range(5):
                take(30)
                vramscope.step()
        def full_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            for size in range(1, 20_000): torch.empty(size * size % 99_991 + 1)
        def killed():
            take(50)
            while not any(b"EVTS" in path.read_bytes() for path in traces_of(os.getpid())):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        def traces_of(pid): return Path().glob(f"vramscope-reports/*/*-{pid}/host.trace")

        inherited = take(20)
        vramscope.install(trace=True, trace_limit_mb=7)
        outcomes = {"variable": os.environ["VRAMSCOPE_CONF"]}
        for work in (idle, steps, full_disk, killed):
            take(1)
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            outcomes[work.__name__] = [child.exitcode, *map(str, traces_of(child.pid))]
        print(json.dumps(outcomes | {"parent": [0, *map(str, traces_of(os.getpid()))]}))
        """,
        settings="max_split_size_mb:48",
    )
    outcomes = job.printed
    assert outcomes["variable"].endswith("trace:True,trace_limit_mb:7")
    assert outcomes["idle"] == [0]
    assert outcomes["full_disk"][0] == 0 and job.stderr.count("vramscope: The job goes on") == 1
    for name, code, peak in [("parent", 0, 21), ("steps", 0, 50), ("killed", -signal.SIGKILL, 70)]:
        printed, rows = whatif(command, outcomes[name][1])
        assert (outcomes[name][0], printed["trace"]["peak_live"] // MIB) == (code, peak)
        assert printed["trace"]["complete"] == (code == 0)
        assert rows["max_split_size_mb:48"]["recorded"]
    assert whatif(command, outcomes["steps"][1])[0]["trace"]["steps"] == 5
    assert whatif(command, "vramscope-reports")[0]["trace"]["path"] == outcomes["killed"][1]


def test_a_rank_that_starts_late_does_not_split_the_run(tmp_path):
    run_in(
        tmp_path,
        """
        import time
        from pathlib import Path
        import torch

        torch.empty(1)
        while not list(Path().rglob("host.trace")):
            time.sleep(0.01)
        Path("vramscope-reports/head-1-2").mkdir()
        """,
        settings="trace:True",
        env={"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "1"},
    )
    assert os.listdir(tmp_path / "vramscope-reports") == ["head-1-2"]
    files = tmp_path.glob("vramscope-reports/head-1-2/rank0-*/*")
    assert sorted(file.name for file in files) == ["host.trace", "report.json"]


def test_bench_without_a_gpu_says_so_and_uses_the_model(command, tmp_path):
    (tmp_path / "job").write_text(PINNED)
    text = " ".join(command("bench", "job").stdout.split())
    assert "No GPU can be used" in text and "PyTorch default" not in text
    assert "vramscope segments 220 MiB 1.00x 220 MiB 1.00x 2.0 1.00x 2.0 1.00x" in text
    assert json.loads(command("bench", "job", "--json").stdout)["gpu"] is None
    job = command("bench", "-m", "platform", check=False)
    assert (job.returncode, job.stdout) == (1, "") and "the job left no trace" in job.stderr


@pytest.mark.gpu
def test_bench_records_a_job_and_replays_it_under_four_allocators(command, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch\n"
        "def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
        "print('this must stay out of the results')\n"
        "with torch.cuda.stream(torch.cuda.Stream()):\n"
        "    take(40).record_stream(torch.cuda.default_stream())\n"
        "torch.cuda.empty_cache()\n"
        "pool = torch.cuda.MemPool()\n"
        "with torch.cuda.use_mem_pool(pool):\n"
        "    private = take(20)\n"
        "take(20)\n"
        "pin = take(12)\n"
        "take(int(sys.argv[1]))\n"
    )
    printed, rows = bench(command, "job.py", 28, on="gpu")
    assert printed["gpu"] and printed["trace"]["peak_live"] == 60 * MIB
    default, expandable, segments, pages = rows.values()
    for figure in ["reserved", "smallest_card", "calls_per_step"]:
        assert segments[figure] == default[figure] and segments["ratios"][figure] == 1
    assert default["reserved"] == default["smallest_card"] == 68 * MIB
    assert expandable["reserved"] == 60 * MIB <= pages["smallest_card"] < 68 * MIB
    assert all(row["seconds"] > 0 for row in rows.values())
    calls = {name: row["calls_per_step"] * printed["trace"]["steps"] for name, row in rows.items()}
    # Four segments are made, and one is freed.
    assert calls["PyTorch default"] == 5
    # Five pages of 20 MiB are made and mapped, access is granted four times, and two pages are
    # unmapped and released.
    assert calls["PyTorch expandable"] == 5 * 2 + 4 + 2 * 2
    assert calls["vramscope pages"] > 5
