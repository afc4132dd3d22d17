"""PyTorch on the plain route. Arguments: `cuda`, the library's path, and the shim's."""

import ctypes
import gc
import os
import sys
import threading

import pytest
import torch
from forking import MIB, Scenarios, block, run_each
from torch.cuda.memory import CUDAPluggableAllocator, change_current_allocator

from running import REAL_GPU
from standin import control

LIBRARY, SHIM = sys.argv[2:]
TOO_MUCH = 1 << 20
scenario = Scenarios()
standin_scenario = (lambda function: None) if REAL_GPU else scenario


def by_path():
    assert "vramscope" not in sys.modules
    return CUDAPluggableAllocator(LIBRARY, "vramscope_malloc", "vramscope_free")


def by_helper(**settings):
    import vramscope

    return vramscope.pluggable_allocator(**settings)


def by_shim():
    return CUDAPluggableAllocator(SHIM, "shim_malloc", "shim_free")


def train_and_leak():
    model, kept = torch.nn.Linear(512, 512).cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        optimizer.zero_grad(set_to_none=False)
        model(torch.ones(512, 512, device="cuda")).sum().backward()
        optimizer.step()
        kept.append(block(1))


@scenario
def leak_by_path():
    change_current_allocator(by_path())
    train_and_leak()


@scenario
def leak_by_helper():
    change_current_allocator(by_helper(native_stacks=True))
    train_and_leak()


@scenario
def full():
    change_current_allocator(by_path())
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory. Tried to allocate"):
            block(TOO_MUCH)
        assert block(1).data_ptr()
    assert block(0).data_ptr() == 0
    assert threading.enumerate() == [threading.main_thread()]


@scenario
def first_from_a_side_thread():
    change_current_allocator(by_path())
    thread = threading.Thread(target=train_and_leak)
    thread.start()
    thread.join()


@scenario
def limits():
    change_current_allocator(by_helper())
    kept = block(1)
    for call in (torch.cuda.memory_allocated, torch.cuda.memory_snapshot):
        with pytest.raises(RuntimeError, match="CUDAPluggableAllocator does not yet support"):
            call()
    del kept


@scenario
def fraction():
    change_current_allocator(by_helper())
    torch.cuda.set_per_process_memory_fraction(64 * MIB / torch.cuda.mem_get_info()[1])
    kept = block(40)
    with pytest.raises(torch.OutOfMemoryError, match="allowed"):
        block(40)
    del kept


@scenario
def capture():
    change_current_allocator(by_path())
    kept, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept.add_(1)
        with pytest.raises(RuntimeError, match="cannot allocate while its stream is captured"):
            block(1)
    graph.replay()
    assert not REAL_GPU or kept.tolist() == [1] * 4


@scenario
def host_driver():
    change_current_allocator(by_helper(driver="host"))
    with pytest.raises(RuntimeError, match="host driver cannot serve CUDA tensors"):
        block(1)


def reuse_after_record_stream():
    """Whether the block came back at once. The stand-in aborts if that was unsafe."""
    source, target, side = block(16), block(16), torch.cuda.Stream()
    control.hold(side.cuda_stream)
    with torch.cuda.stream(side):
        target.copy_(source)
    source.record_stream(side)
    address, waits = source.data_ptr(), control.calls("cuCtxSynchronize")
    del source
    waits = control.calls("cuCtxSynchronize") - waits
    again = block(16).copy_(block(16))
    return again.data_ptr() == address, waits


@standin_scenario
def record_stream_by_path():
    change_current_allocator(by_path())
    assert reuse_after_record_stream() == (False, 0)
    torch.cuda.empty_cache()
    assert control.used() == 0


@standin_scenario
def record_stream_by_shim():
    change_current_allocator(by_shim())
    assert reuse_after_record_stream() == (True, 1)
    with pytest.raises(torch.OutOfMemoryError):
        block(TOO_MUCH)


@standin_scenario
def record_stream_promised():
    wrapper, library = by_shim(), ctypes.CDLL(LIBRARY)
    address = ctypes.cast(library.vramscope_record_stream, ctypes.c_void_p).value
    wrapper.allocator().set_record_stream_fn(address)
    library.vramscope_promise_record_stream()
    change_current_allocator(wrapper)
    assert reuse_after_record_stream() == (False, 0)


@scenario
def mem_pool():
    wrapper = by_path()
    pool = torch.cuda.MemPool(wrapper.allocator())
    with torch.cuda.use_mem_pool(pool):
        kept = block(64).fill_(3)
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
            block(TOO_MUCH)
    assert torch.cuda.get_allocator_backend() == "native"
    assert torch.cuda.memory_allocated() == 64 * MIB
    assert not REAL_GPU or kept[-1].item() == 3
    del kept, pool
    gc.collect()
    torch.cuda.empty_cache()
    assert REAL_GPU or control.used() == 0


@scenario
def mem_pool_in_a_graph():
    wrapper = by_helper()
    pool, graph = torch.cuda.MemPool(wrapper.allocator()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        kept = block(32).fill_(5)
    graph.replay()
    assert not REAL_GPU or kept[-1].item() == 5
    del kept, graph, pool


os.environ["VRAMSCOPE_CONF"] = "report_dir:plain"
run_each(scenario)
