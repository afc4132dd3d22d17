"""A short job that crosses most of the adapter's boundary, for scripts/memcheck."""

import contextlib
import ctypes
import os
import threading

import cuda_rules
import sweep
import torch
from cuda_calls import use_pages
from forking import MIB, block
from torch import cuda

probe = ctypes.CDLL(os.environ["PROBE"])


def ending_thread():
    probe.hold_until_the_thread_ends(ctypes.c_size_t(MIB))
    if hasattr(torch._C, "_cuda_setMemoryMetadata"):
        torch._C._cuda_setMemoryMetadata("a label that is too long to be stored in place")


def tour():
    torch.ones(64, 64, device="cuda", requires_grad=True).relu().sum().backward()
    pool, graph = cuda.graph_pool_handle(), cuda.CUDAGraph()
    with cuda.graph(graph, pool=pool):
        block(3).zero_()
    torch._C._cuda_setCheckpointPoolState(0, torch._C._cuda_getCheckpointState(0, pool), [], [])
    thread = threading.Thread(target=ending_thread)
    thread.start()
    thread.join()
    assert torch.equal(torch.arange(9.0).cuda().to("cuda:1").cpu(), torch.arange(9.0))
    assert cuda.memory_snapshot() and cuda.memory_stats()
    del graph
    cuda.empty_cache()


cuda.init()
probe.start_tracking()
cuda.memory._record_memory_history(stacks="python", max_entries=50)
cuda_rules.a_pools_own_allocator_can_be_refused_and_captured()
tour()
use_pages()
tour()
streams = sweep.start()
assert sweep.fails("cuMemMap", 4, sweep.UNKNOWN, sweep.Job(streams, sweep.UNKNOWN).run)
# Opening it again would need pidfd_open, which Valgrind 3.19 lacks.
block(14).untyped_storage()._share_cuda_()
cuda.ipc_collect()
# An error asks for a copy of the job, which Valgrind would not survive.
with contextlib.suppress(torch.OutOfMemoryError):
    block(1 << 20)
cuda.empty_cache()
