"""What the jobs of test_harm.py share: a leak, and ways to reach into the copy that searches."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from forking import block

import vramscope


def leak(steps=40, kept=None):
    kept = [] if kept is None else kept
    for _ in range(steps):
        kept.append(block(0.25))
        vramscope.step()
    return kept


def until(condition):
    """Returns its first true result."""
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.01)
    sys.exit(f"never came true: line {condition.__code__.co_firstlineno}")


def on_thread(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def in_the_copy(work):
    """Has each search begin with `work`, through the one hook of the job's that it calls."""
    job = os.getpid()

    def hook(event, _):
        if event == "sys._current_frames" and os.getpid() != job:
            work()

    sys.addaudithook(hook)


class HeldSearch:
    """Starts a search, and keeps it from going on until `release`."""

    def __init__(self):
        started, self._gate = Path(f"started-{os.getpid()}"), Path(f"gate-{os.getpid()}")

        def wait():
            started.write_text(str(os.getpid()))
            until(self._gate.exists)

        in_the_copy(wait)
        self.kept = leak()
        self.pid = int(until(lambda: started.exists() and started.read_text()))

    def release(self):
        self._gate.touch()


def status(pid):
    """The fields of a process's status, or none if it is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return dict(line.replace("\t", "").split(":", 1) for line in lines)
    return {}


def has_ended(pid):
    return status(pid).get("State", "Z").startswith("Z")


def thread_names():
    """As the kernel has them, cut to 15 characters."""
    return {status(thread).get("Name") for thread in os.listdir("/proc/self/task")}
