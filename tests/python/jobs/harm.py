"""Jobs that would notice if they were being watched. Each leaks into a list called `kept`, so that
it is searched and warned. The card has 1 GiB, and a trace is recorded."""

import asyncio
import contextlib
import ctypes
import gc
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from forking import DEVICE, MIB, Scenarios, block, run_each
from watched import HeldSearch, has_ended, in_the_copy, leak, on_thread, status, thread_names, until

import vramscope

scenario = Scenarios()
libc = ctypes.CDLL(None)
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP = 36, 38, 22


class Preempted(Exception):
    pass


@contextlib.contextmanager
def alarms(handler, interval):
    """The next alarm is set only when the handler ends, so that it never interrupts itself."""

    def ring(*_):
        try:
            handler()
        finally:
            signal.setitimer(signal.ITIMER_REAL, interval)

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, interval)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)


@scenario
def a_handler_sees_pytorch_and_the_interpreter_unchanged():
    class Wrapped(torch.Tensor):
        pass

    def state():
        return type(weight.detach()), sys.getswitchinterval(), gc.isenabled()

    weight = torch.ones(2).as_subclass(Wrapped)
    seen = {state()}
    with alarms(lambda: seen.add(state()), 0.002):
        kept = leak()
        vramscope.report()
    assert len(seen) == 1 and kept


@scenario
def no_exception_of_a_handler_is_lost():
    """It comes at any line of a search or of the two wrappers."""
    weight, loader = torch.ones(4, requires_grad=True), torch.utils.data.DataLoader([1])
    kept, armed = [], []

    def handler():
        if armed:
            raise Preempted(armed.pop())

    with alarms(handler, 0.0003):
        for epoch in range(300):
            with contextlib.suppress(Preempted):
                armed.append(epoch)
                leak(1, kept)
                while armed:
                    weight.sum().backward()
                    iter(loader)
                sys.exit("an exception was swallowed")


@scenario
def a_handler_can_end_the_wait_for_a_report():
    search = HeldSearch()
    with pytest.raises(Preempted), alarms(mock.Mock(side_effect=Preempted), 0.1):
        vramscope.report()
    search.release()


@scenario
def the_job_goes_on_and_frees_under_a_search():
    async def serve():
        for _ in range(100):
            await asyncio.to_thread(lambda: block(600).numel())

    cache = block(600)
    search = HeldSearch()
    del cache
    asyncio.run(serve())
    assert not has_ended(search.pid)
    search.release()


@scenario
def the_copy_is_out_of_sight():
    noticed, (reader, writer) = [], os.pipe()
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, lambda *_: noticed.append("SIGCHLD"))
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(before=lambda: noticed.append("Python's hook"))
    native_hook = ctypes.CFUNCTYPE(None)(lambda: noticed.append("a native hook"))
    libc["__register_atfork"](native_hook, None, None, None)
    path = Path(f"output-{os.getpid()}")
    with path.open("w") as output:
        output.write("once")
        search = HeldSearch()
        os.close(writer)
        assert select.select([reader], [], [], 0)[0], "the copy keeps a pipe open"
        assert int(status(search.pid)["PPid"]) != os.getpid()
        assert Path(f"/proc/{search.pid}/oom_score_adj").read_text() == "1000\n"
        assert threading.active_count() == 1
        os.killpg(0, signal.SIGTERM)
        search.release()
        until(lambda: has_ended(search.pid))
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    assert (noticed, path.read_text()) == ([], "once")


@scenario
def a_job_that_adopts_orphans_has_none_to_wait_for():
    noticed = []
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, lambda *_: noticed.append("SIGCHLD"))
    search = HeldSearch()
    with pytest.raises(ChildProcessError):
        os.wait()
    search.release()
    until(lambda: not status(search.pid))
    assert not noticed


@scenario
def the_job_forks_under_a_search():
    search = HeldSearch()
    if (child := os.fork()) == 0:
        os._exit(len(vramscope.report().findings))
    assert os.waitpid(child, 0) == (child, 0)
    search.release()


@scenario
def the_copy_dies_with_the_job():
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, b"%d" % HeldSearch().pid)
        signal.raise_signal(signal.SIGKILL)
    copy = int(os.read(reader, 20))
    os.waitpid(child, 0)
    until(lambda: has_ended(copy))
    leak()


@scenario
def mocks_are_not_called():
    names = ["monotonic", "sleep", "thread_time", "time", "perf_counter"]
    mocks = {name: mock.Mock(side_effect=AssertionError) for name in names}
    with mock.patch.multiple(time, **mocks):
        leak()
    assert not any(each.called for each in mocks.values())


@scenario
def near_the_recursion_limit():
    def descend():
        try:
            return descend()
        except RecursionError:
            return leak()

    descend()


@scenario
def garbage_is_not_finalized_by_the_copy():
    class Cycle:
        def __del__(self):
            path.touch()

    path, garbage = Path(f"finalized-{os.getpid()}"), Cycle()
    # The job makes fewer objects than this before the last line, and its copy more.
    gc.set_threshold(100_000)
    in_the_copy(lambda: [[] for _ in range(200_000)])
    garbage.me = garbage
    del garbage
    kept = leak()
    vramscope.report()
    assert kept and not path.exists()


@scenario
def a_short_leak_on_a_worker_thread():
    on_thread(leak).join()


@scenario
def beside_a_thread_that_holds_the_lock_of_the_loader():
    """`dlopen` holds it while it reads, and a copy has it locked for good."""
    fifo = Path(f"library-{os.getpid()}").resolve()
    os.mkfifo(fifo)
    kept, load = leak(), libc.dlopen
    vramscope.report()
    kept.append(kept[0])
    # The writer is a process, because the GIL's owner may be waiting for that lock too.
    command = ["sh", "-c", 'exec 3>"$0"; echo opened; sleep 1', fifo]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        loader = on_thread(lambda: load(bytes(fifo), os.RTLD_NOW))
        writer.stdout.readline()
        assert f"a list of {len(kept)} " in vramscope.report().findings[0].holder.path
    loader.join()


@scenario
def beside_threads_that_want_the_gil_and_the_heap():
    def churn():
        while not done:
            torch.ones(64).sum()

    done = False
    busy = [on_thread(churn) for _ in range(3)]
    sys.setswitchinterval(0.0005)
    kept = []
    for steps in (40, 1, 1, 1, 1):
        leak(steps, kept)
        finding = vramscope.report().findings[0]
        assert finding.holder.path.startswith(f"kept, a list of {len(kept)} ")
    done = True
    for thread in busy:
        thread.join()


@scenario
def no_thread_of_ours_takes_a_signal():
    search = HeldSearch()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    assert {"vramscope-searc", "vramscope-repor", "vramscope-trace"} <= thread_names()
    os.kill(os.getpid(), signal.SIGUSR1)
    signal.sigwait([signal.SIGUSR1])
    search.release()


@scenario
def stderr_has_no_reader():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)
    leak()


@scenario
def stderr_is_full_and_gets_the_warning_later():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"." * 4096)
    os.set_blocking(writer, True)
    os.dup2(writer, 2)
    leak()
    until(lambda: b"keeps growing" in os.read(reader, MIB))


@scenario
def stderr_is_redirected():
    path = Path(f"log-{os.getpid()}")
    with path.open("w") as log:
        os.dup2(log.fileno(), 2)
    leak()
    until(lambda: "Held by kept" in " ".join(path.read_text().split()))


@scenario
def a_daemon_closes_every_descriptor():
    def open_files():
        return [os.path.realpath(it) for it in Path("/proc/self/fd").iterdir()]

    kept = leak(2)
    until(lambda: any(name.endswith(".trace") for name in open_files()))
    until(lambda: list(Path().glob(f"**/*-{os.getpid()}/report.json")))
    os.closerange(2, 256)
    for number in range(32):
        os.open(f"results-{number}", os.O_WRONLY | os.O_CREAT)
    leak(40, kept)


@scenario
def unknown_since_the_search_crashed():
    in_the_copy(lambda: ctypes.string_at(0))
    leak()


@scenario
def unknown_since_the_search_got_stuck():
    in_the_copy(threading.Event().wait)
    leak()


@scenario
def unknown_since_no_copy_of_the_job_could_be_made():
    """A filter fails each `clone` that has `CLONE_VFORK`, as a limit on processes would."""
    load, if_equal, if_set, give = 0x20, 0x15, 0x45, 0x06
    rules = [(load, 0, 0, 0), (if_equal, 0, 3, 56), (load, 0, 0, 16), (if_set, 0, 1, 0x4000)]
    rules += [(give, 0, 0, 0x5000B), (give, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert libc.prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
    leak()
    with pytest.raises(vramscope.Error, match="cannot judge"), vramscope.no_leaks():
        _result = block(1)


@scenario
def holders_are_off():
    vramscope.install(holders=False)
    in_the_copy(Path("searched").touch)
    kept = leak()
    vramscope.report()
    assert kept and not Path("searched").exists()


@scenario
def temporaries_at_an_error_are_no_cycle():
    weight = torch.ones(1, device=DEVICE, requires_grad=True).expand(150 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        torch.logsumexp(weight, 0).exp() + weight.exp() * weight.sin()
    # This search goes through the whole heap, which on a busy machine outlasts the exit's wait.
    until(lambda: "vramscope-searc" not in thread_names())


run_each(scenario)
