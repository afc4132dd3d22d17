"""Jobs that die in different ways. Prints each one's process id, exit code and stderr."""

import ctypes
import json
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from forking import Scenarios, block

import vramscope

scenario = Scenarios()


def work(steps, kept=None):
    for _ in range(steps):
        result = block(1)
        if kept is not None:
            kept.append(result)
        vramscope.step()


def wait_for(condition):
    """Until this process's report on disk meets it."""
    for _ in range(1200):
        [path] = Path().glob(f"**/*-{os.getpid()}/report.json")
        if condition(json.loads(path.read_text())):
            return
        time.sleep(0.05)
    sys.exit("the report was not rewritten")


def leak():
    work(40, history := [])
    wait_for(lambda report: report["verdict"] == "leak" and report["findings"][0]["holder"])
    return history


def run_out():
    try:
        block(1 << 20)
    except torch.OutOfMemoryError:
        wait_for(lambda report: report["verdict"] == "capacity")


@scenario
def killed():
    _history = leak()
    signal.raise_signal(signal.SIGKILL)


@scenario
def terminated():
    _history = leak()
    signal.raise_signal(signal.SIGTERM)


@scenario
def terminated_with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
    _history = leak()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


@scenario
def crashed():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _history = leak()
    ctypes.string_at(0)


@scenario
def left_after_an_error():
    run_out()
    os._exit(3)


@scenario
def killed_after_getting_over_an_error():
    run_out()
    work(20)
    wait_for(lambda report: report["verdict"] == "healthy")
    signal.raise_signal(signal.SIGKILL)


@scenario
def killed_while_healthy():
    for steps in (50, 100):
        work(50)
        wait_for(lambda report, steps=steps: report["devices"][0]["steps"] == steps)
    signal.raise_signal(signal.SIGKILL)


@scenario
def waits_for_a_signal():
    """A thread that had not blocked the signal would take it, and end the process."""
    work(3)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    wait_for(lambda report: report["devices"][0]["steps"] == 3)
    signal.sigwait([signal.SIGUSR1])


@scenario
def fills_the_disk():
    work(1)
    wait_for(lambda report: report["devices"][0]["steps"] == 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    work(100, [])


def main():
    results = {}
    for each in scenario:
        with tempfile.TemporaryFile("w+") as errors:
            if (pid := os.fork()) == 0:
                os.dup2(errors.fileno(), 2)
                return each()
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            errors.seek(0)
            results[each.__name__] = {"pid": pid, "code": code, "stderr": errors.read()}
    print(json.dumps(results))


main()
