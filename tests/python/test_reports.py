"""`vramscope report`, `watch`, `diff` and `export`, and the schema. tests/reports has the views."""

import json
import os
import pickle
import pty
import select
import signal
import socket
import subprocess
import sys
import time

import jsonschema
import pytest

from running import JOBS, REPOSITORY, VARIABLE, environment

pytestmark = pytest.mark.xdist_group("reports")
SCHEMA = json.loads((REPOSITORY / "docs/report.schema.json").read_text())
SAMPLES = REPOSITORY / "tests/reports"
SAMPLE = SAMPLES / "format1.json"
TRACE = REPOSITORY / "tests/traces/format1.trace"
VERDICTS = SCHEMA["$defs"]["verdict"]["enum"]
PIPE = subprocess.PIPE


@pytest.fixture
def start(tmp_path):
    """Starts a command where PyTorch cannot be imported."""
    (tmp_path / ".broken").mkdir()
    (tmp_path / ".broken/torch.py").write_text("raise SystemExit('PyTorch was imported')")
    usual = {"PYTHONPATH": str(tmp_path / ".broken"), "LC_ALL": "C.UTF-8", "TERM": "xterm"}
    started = []

    def start(*arguments, env=None, **streams):
        command = subprocess.Popen(
            [sys.executable, "-m", "vramscope", *map(str, arguments)],
            cwd=tmp_path,
            env=environment("host") | usual | {"NO_COLOR": ""} | (env or {}),
            text=True,
            # A shell ignores Ctrl-C for the jobs that it puts in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **{"stdin": subprocess.DEVNULL, "stdout": PIPE, "stderr": PIPE} | streams,
        )
        started.append(command)
        return command

    yield start
    for command in started:
        command.kill()
        command.wait()


@pytest.fixture
def vramscope(start):
    def run(*arguments, code=0, **options):
        """Returns standard output, or for a failure the one line on standard error."""
        command = start(*arguments, **options)
        out, error = command.communicate(timeout=120)
        assert command.returncode == code, error
        assert code in (0, 2) or len(error.splitlines()) == 1
        return error if code else out

    return run


@pytest.fixture(scope="module")
def verdicts(run):
    job = run(JOBS / "verdicts.py", "cuda", on="gpu", card={"gpu_mb": 1024, "gpus": 2})
    paths = {
        name: next(job.folder.rglob(f"*-{pid}/report.json")) for name, pid in job.printed.items()
    }
    return job.folder, paths


def write(path, *, pid=None, **fields):
    """The sample, as a job writes it. With `pid`, that process is running it."""
    report = json.loads(SAMPLE.read_text()) | {"written": time.time()} | fields
    if pid:
        report["running"] = True
        report["process"] |= {"pid": pid, "host": socket.gethostname()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(".partial").write_text(json.dumps(report))
    path.with_name(".partial").rename(path)
    return report


def closed(schema):
    """The schema with no room for a field that it does not describe."""
    if isinstance(schema, list):
        return [closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    assert all("description" in field for field in schema.get("properties", {}).values())
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(part) for key, part in schema.items()} | extra


def validate(report):
    jsonschema.Draft202012Validator(closed(SCHEMA)).validate(report)


def read_until(stream, words):
    """Reads a descriptor until `words` have come, or with None to its end."""
    text = b""
    while words is None or words.encode() not in text:
        assert select.select([stream], [], [], 120)[0], text
        try:
            more = os.read(stream, 1 << 16)
        except OSError:  # A terminal ends so.
            more = b""
        if not more:
            assert words is None, text
            break
        text += more
    return text.decode(errors="replace")


def on_terminal(start, *arguments, **options):
    ours, theirs = pty.openpty()
    command = start(*arguments, stdout=theirs, stderr=theirs, **options)
    os.close(theirs)
    return command, ours


@pytest.mark.standin
@pytest.mark.parametrize("verdict", VERDICTS)
def test_each_verdict_fits_the_schema_and_five_lines(verdicts, vramscope, verdict):
    path = verdicts[1][verdict]
    report = json.loads(vramscope("report", "--json", path))
    assert (report["verdict"], report) == (verdict, json.loads(path.read_text()))
    validate(report)
    lines = vramscope("report", path).splitlines()
    assert max(map(len, lines)) <= 80
    head, top = " ".join(" ".join(lines[:5]).split()), report["findings"][0]
    title = "OUT OF MEMORY" if verdict == "capacity" else verdict.upper().replace("_", " ")
    assert head.startswith(f"vramscope: {title} on cuda:0.")
    if verdict != "healthy":
        assert f"fix {top['advice'][:40]}" in head
        assert verdict == "outside" or f".py:{top['stack'][0]['line']} in " in head
        assert not top["holder"] or f"held by {top['holder']['path'][:40]}" in head


@pytest.mark.standin
def test_a_run_of_several_processes(verdicts, vramscope, tmp_path):
    folder, paths = verdicts
    merged = json.loads(vramscope("report", "--json", "--html", "page.html", folder))
    validate(merged)
    assert (merged["verdict"], merged["ranks"]["reason"]) == ("garbage", "failed_first")
    assert sorted(group["verdict"] for group in merged["ranks"]["groups"]) == sorted(VERDICTS)
    assert "which failed first of 9" in (tmp_path / "page.html").read_text()
    assert "2 of 9 processes" in vramscope("report", folder, "--fail-on", "leak", code=3)
    assert "NOT JUDGED on cuda:1" in vramscope("report", paths["leak"], "--device", "1")

    changes = json.loads(vramscope("diff", "--json", paths["leak"], paths["healthy"]))["changes"]
    assert (changes[0]["kind"], changes[0]["a"]["bytes_per_step"]) == ("leak_gone", 4 << 20)
    assert changes[0]["a"]["source"].startswith("outputs.append(")
    assert "no site changed" in vramscope("diff", paths["spike"], paths["spike"])


def test_the_schema_takes_the_samples_and_no_undocumented_field():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    for name in ("format1.json", "format1-earliest.json"):
        report = json.loads((SAMPLES / name).read_text())
        validate(report)
    report["devices"][0]["errors"][0]["card"]["surprise"] = 1
    jsonschema.validate(report, SCHEMA)
    with pytest.raises(jsonschema.ValidationError, match="surprise"):
        validate(report)


def test_the_default_is_the_latest_run_in_report_dir(vramscope, tmp_path):
    assert "vramscope-reports: there is no such file or folder" in vramscope("report", code=1)
    write(tmp_path / "vramscope-reports/new/a-1/report.json", summary="The newer.", written=2)
    write(tmp_path / "vramscope-reports/old/a-2/report.json", summary="The older.", written=1)
    write(tmp_path / "my runs/only/a-3/report.json", summary="Elsewhere.")
    for settings, summary in [
        ("", "The newer."),
        ("backend:cudaMallocAsync", "The newer."),
        ("backend:vramscope,report_dir:'my runs'", "Elsewhere."),
    ]:
        assert vramscope("report", env={VARIABLE: settings}).startswith(f"vramscope: {summary}\n")
    assert "did you mean" in vramscope(
        "report", env={VARIABLE: "backend:vramscope,reportdir:x"}, code=2
    )


def test_fail_on(vramscope, tmp_path):
    assert "CAPACITY" in vramscope("report", SAMPLE, "--fail-on", "spike,stream-cache")
    for words, found in [("Capacity", "capacity"), ("spike,leak", "leak"), ("any", "capacity")]:
        assert f"found {found}" in vramscope("report", SAMPLE, "--fail-on", words, code=3)
    assert "it takes leak, garbage" in vramscope("report", SAMPLE, "--fail-on", "leek", code=2)
    write(tmp_path / "run/a/report.json", verdict="healthy", findings=[])
    vramscope("report", "run", "--fail-on", "any")
    (tmp_path / "run/b").mkdir()
    (tmp_path / "run/b/report.json").write_text("{")
    assert "1 unreadable" in vramscope("report", "run")
    assert "could not be checked" in vramscope("report", "run", "--fail-on", "any", code=1)


def test_terminals_pipes_and_locales(start, vramscope):
    def shown(**env):
        return read_until(on_terminal(start, "report", SAMPLE, env=env)[1], None)

    plain = vramscope("report", SAMPLE)
    assert "█" in plain and "\x1b" not in plain
    assert "\x1b[1;31mCAPACITY" in shown()
    assert shown(NO_COLOR="1") == shown(TERM="dumb") == plain.replace("\n", "\r\n")
    latin = vramscope("report", SAMPLE, env={"LC_ALL": "de_DE.ISO-8859-1"})
    assert latin.isascii() and "|####" in latin

    gone, pipe = os.pipe()
    os.close(gone)
    assert start("report", SAMPLE, stdout=pipe).communicate() == (None, "")
    vramscope("report", SAMPLE, "--fail-on", "any", stdout=pipe, code=3)
    with open("/dev/full", "w") as full:
        assert "No space left" in vramscope("report", SAMPLE, stdout=full, code=1)
    assert start("report", "-", stdin=PIPE).communicate(SAMPLE.read_text())[0][:300] == plain[:300]
    assert r"a\x1b[2J b: there is no such" in vramscope("report", "a\x1b[2J\nb", code=1)


def test_long_work_shows_progress_on_a_terminal(start, tmp_path):
    os.mkfifo(tmp_path / "silent")
    _, terminal = on_terminal(start, "report", SAMPLE, "silent")
    assert "] 100%\r\x1b[Kvramscope (" in read_until(terminal, None)


def test_no_output_replaces_what_the_user_has(vramscope, tmp_path):
    write(tmp_path / "a/report.json")
    before = (tmp_path / "a/report.json").read_text()
    (tmp_path / "link").symlink_to("a/report.json")
    assert "it is an input" in vramscope("report", "a", "--html", "link", code=1)
    assert "holds a report" in vramscope("report", SAMPLE, "--html", "a/report.json", code=1)
    assert "it is an input" in vramscope("export", "a", "-o", "link", code=1)
    assert "cannot be written" in vramscope("report", "a", "--html", "no/page.html", code=1)
    assert "No space left" in vramscope("export", "a", "-o", "/dev/full", code=1)
    assert (tmp_path / "a/report.json").read_text() == before
    for _ in range(2):
        vramscope("report", "a", "--html", "page.html")
    assert (tmp_path / "page.html").read_text() == vramscope("report", "a", "--html", "-")
    assert sorted(os.listdir(tmp_path)) == [".broken", "a", "link", "page.html"]


def test_export_takes_the_trace_if_the_run_has_one(vramscope, tmp_path):
    def exported(*path):
        vramscope("export", *path, "-o", "out.pickle")
        return pickle.loads((tmp_path / "out.pickle").read_bytes())

    folder = tmp_path / "vramscope-reports/run/a-1"
    report = write(folder / "report.json")
    mapped = [segment["bytes"] for segment in report["devices"][0]["map"]["segments"]]
    summary = exported()
    assert sorted(segment["total_size"] for segment in summary["segments"]) == sorted(mapped)
    (folder / "cuda0.trace").write_bytes(TRACE.read_bytes())
    history = exported()["device_traces"]
    assert history == exported(TRACE)["device_traces"] != summary["device_traces"]
    for path, origin in [(TRACE, "trace"), ("out.pickle", "snapshot")]:
        report = json.loads(vramscope("report", "--json", path))
        validate(report)
        assert report["origin"] == origin


def test_watch_waits_follows_and_ends_with_the_job(start, tmp_path):
    watch = start("watch", "--fail-on", "capacity")
    out, run = watch.stdout.fileno(), tmp_path / "vramscope-reports/run"
    read_until(watch.stderr.fileno(), "waiting for a job to write to vramscope-reports")
    fine = {"verdict": "healthy", "summary": "Fine.", "findings": [], "devices": []}
    write(run / "a/report.json", pid=os.getpid(), **fine)
    assert "vramscope (running): Fine." in read_until(out, "HEALTHY\n")
    write(tmp_path / "vramscope-reports/later/c/report.json", summary="Another run.")
    write(run / "b/report.json", pid=os.getpid())
    assert "held by" in read_until(out, "2 of 2 running")
    write(run / "a/report.json")
    read_until(out, "1 of 2 running")
    write(run / "b/report.json")
    rest = read_until(out, None)
    assert (watch.wait(), "top sites" in rest, "\x1b" in rest) == (3, True, False)


def test_watch_redraws_a_terminal_and_sees_a_kill(start, tmp_path):
    job = start("watch", "nothing")
    write(tmp_path / "run/a/report.json", pid=job.pid)
    watch, terminal = on_terminal(start, "watch", "run")
    read_until(terminal, "is still running")
    write(tmp_path / "run/a/report.json", pid=job.pid, summary="Later.")
    assert "\x1b[J" in read_until(terminal, "Later.")
    job.kill()
    assert "The job was killed" in read_until(terminal, None)
    assert watch.wait() == 0


def test_watch_stops_at_ctrl_c_and_at_a_silent_host(start, vramscope, tmp_path):
    write(tmp_path / "runs/old/a/report.json", running=True, written=time.time() - 1000)
    assert "on node1 was killed or is idle" in vramscope("watch", "runs")
    watch = start("watch", "runs", "--next")
    read_until(watch.stderr.fileno(), "waiting for a job")
    watch.send_signal(signal.SIGINT)
    assert (watch.communicate(timeout=120), watch.returncode) == (("", ""), -signal.SIGINT)


def test_watch_keeps_to_a_job_whose_process_it_cannot_see(start, tmp_path):
    path, unseen = tmp_path / "run/a/report.json", 2**31
    write(path, pid=unseen)
    watch = start("watch", "run")
    read_until(watch.stdout.fileno(), "step 20")
    write(path, pid=unseen, verdict="healthy", summary="Going on.", findings=[])
    read_until(watch.stdout.fileno(), "(running): Going on.")
    write(path)
    assert "killed" not in read_until(watch.stdout.fileno(), None)
