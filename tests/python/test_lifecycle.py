"""Frees from other threads, finalizers and dying threads; shutdown; tools that watch Python."""

import pytest

from running import JOBS

PLACES = pytest.mark.parametrize(
    ("on", "device"), [("host", "cpu"), pytest.param("gpu", "cuda", marks=pytest.mark.gpu)]
)


@PLACES
def test_awkward_moments_lose_nothing_and_hide_no_leak(run, on, device):
    job = run(JOBS / "lifecycle.py", device, on=on, card={"gpus": 2, "late": True})
    reports = job.by_name()
    assert len(reports) == 7
    for name, report in reports.items():
        if name.startswith("freed"):
            ends = {(part["tracked"], part["card"]["live"]) for part in report["devices"]}
            assert ends == {(True, 0)}, name
        else:
            [finding] = report["findings"]
            assert [frame["function"] for frame in finding["stack"][:2]] == ["block", "leak"], name
            assert (report["verdict"], finding["bytes_per_step"]) == ("leak", 1 << 20), name
            assert finding["holder"]["path"].startswith("history, a list"), name


@PLACES
def test_tensors_come_and_go_during_and_after_shutdown(run, on, device):
    source = f"""
        import atexit, ctypes, os
        atexit.register(lambda: print(make().numel(), flush=True))
        import torch

        def make(empty=torch.empty):
            return empty(1000, device="{device}")

        class Last:
            def __del__(self, make=make, write=os.write):
                write(1, b"%d\\n" % make().numel())

        last = Last()
        # The C library calls this tensor's deleter once the interpreter is gone.
        api, libc = ctypes.pythonapi, ctypes.CDLL(None)
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        capsule = ctypes.py_object(torch.utils.dlpack.to_dlpack(make()))
        managed = api.PyCapsule_GetPointer(capsule, b"dltensor")
        api.PyCapsule_SetDestructor(capsule, None)
        deleter = ctypes.c_void_p.from_address(managed + 56)
        libc.__cxa_atexit(deleter, ctypes.c_void_p(managed), None)
        raise SystemExit(5)
    """
    job = run(source, on=on, check=False)
    assert (job.returncode, job.stdout) == (5, "1000\n1000\n"), job.stderr
    assert job.report["devices"][0]["card"]["live"] == 4096
    assert "panicked" not in job.stderr
