"""Scenarios for CUDA's rules on contexts, streams, captures and errors, and for misuse."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
from cuda_calls import DRIVER, current_context, fill, in_each_mode, made_by, use_pages
from forking import MIB, Scenarios, block
from torch import cuda

from standin import control

scenario = Scenarios()
NON_BLOCKING, PER_THREAD = 1, 2


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def lend(tensor, stream):
    control.hold(stream.cuda_stream)
    assert fill(tensor, stream) == 0
    tensor.record_stream(stream)
    return tensor


@in_each_mode(scenario)
def a_new_thread_gets_a_context_with_new_memory(paged):
    cuda.synchronize()
    assert on_a_new_thread(lambda: (block(30), current_context()))[1] == current_context()


@in_each_mode(scenario)
def an_unused_device_gets_no_context(paged):
    cuda.set_per_process_memory_fraction(0.5, 1)
    cuda.memory._record_memory_history(stacks="python")
    block(30)
    for call in (cuda.memory_stats, cuda.reset_peak_memory_stats, cuda.memory._snapshot):
        call(1)
    cuda.empty_cache()
    assert [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)] == [True, False]


@in_each_mode(scenario)
def work_in_a_second_context_is_waited_for(paged):
    cuda.synchronize()
    made_by("cuCtxCreate_v2", 0, 0)
    owner, other = (cuda.ExternalStream(made_by("cuStreamCreate", NON_BLOCKING)) for _ in "ab")
    with cuda.stream(owner):
        for user in (other, cuda.default_stream()):
            address = lend(block(30), user).data_ptr()
            kept = block(30)
            assert kept.data_ptr() != address
            control.release(user.cuda_stream)
            assert block(30).data_ptr() == address
            del kept
        control.hold(owner.cuda_stream)
        fill(block(30), owner)
    DRIVER.cuCtxPopCurrent_v2(None)
    assert control.holdings()["events"] <= 2
    made_by("cuCtxCreate_v2", 0, 0)
    cuda.empty_cache()
    assert control.used() == 0


@scenario
def another_threads_own_stream_is_waited_for():
    with cuda.stream(cuda.Stream()):
        tensors = [block(30)]
        on_a_new_thread(lambda: lend(tensors[0], cuda.ExternalStream(PER_THREAD)).numel())
        address = tensors.pop().data_ptr()
        assert block(30).data_ptr() != address


@scenario
def a_stream_can_be_destroyed_after_empty_cache():
    use_pages()
    kept, handle = [block(3), block(0.5)], made_by("cuStreamCreate", NON_BLOCKING)
    with cuda.stream(cuda.ExternalStream(handle)):
        sharing_a_page = block(1.5)
    assert sharing_a_page.data_ptr() == kept[0].data_ptr() + 3 * MIB
    del sharing_a_page
    cuda.empty_cache()
    DRIVER.cuStreamDestroy_v2(c_void_p(handle))
    with cuda.stream(cuda.Stream()):
        block(50)
    assert block(50).numel() < cuda.memory_reserved() < 70 * MIB


@scenario
def a_reader_with_memory_only_in_a_mem_pool_is_waited_for():
    use_pages()
    owner, reader, taker, pool = cuda.Stream(), cuda.Stream(), cuda.Stream(), cuda.MemPool()
    with cuda.stream(reader), cuda.use_mem_pool(pool):
        block(0.1)
    control.hold(reader.cuda_stream)
    with cuda.stream(owner):
        fill(block(100), reader)
    with cuda.stream(taker):
        fill(block(100), taker)
    assert cuda.memory_reserved() >= 200 * MIB


@scenario
def a_capture_that_pytorch_does_not_know_of_is_left_alone():
    use_pages()
    for flags in (NON_BLOCKING, 0):
        block(30)
        handle = made_by("cuStreamCreate", flags)
        with cuda.stream(cuda.ExternalStream(handle)):
            block(30)
        records = control.calls("cuEventRecord")
        assert DRIVER.cuStreamBeginCapture_v2(c_void_p(handle), 0) == 0
        with cuda.stream(cuda.Stream()):
            block(200)
        assert DRIVER.cuStreamEndCapture(c_void_p(handle), byref(c_void_p())) == 0
        assert cuda.memory_reserved() >= 230 * MIB
        # Any use of the default stream would have ruined the capture of a blocking one.
        assert flags == NON_BLOCKING or control.calls("cuEventRecord") == records
        cuda.empty_cache()


@scenario
def a_new_peer_does_not_disturb_running_work():
    use_pages()
    control.hold(0)
    tensor, values = block(30), torch.arange(200, dtype=torch.uint8)
    tensor[-200:].copy_(values)
    fill(tensor[:8], cuda.default_stream())
    assert torch.equal(tensor[-200:].to("cuda:1").cpu(), values)


@scenario
def a_driver_that_refuses_pages_gets_segments():
    use_pages()
    control.fail("cuMemGetAllocationGranularity", 801)
    block(30)
    assert [segment["is_expandable"] for segment in cuda.memory_snapshot()] == [False]


@ctypes.CFUNCTYPE(c_void_p, c_size_t, ctypes.c_int, c_void_p)
def plain_malloc(size, _device, _stream):
    address = c_void_p()
    DRIVER.cudaMalloc(byref(address), c_size_t(size))
    return address.value


@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, ctypes.c_int, c_void_p)
def plain_free(address, *_):
    DRIVER.cudaFree(c_void_p(address))


@scenario
def a_pools_own_allocator_can_be_refused_and_captured():
    functions = [ctypes.cast(each, c_void_p).value for each in (plain_malloc, plain_free)]
    allocator = torch._C._cuda_customAllocator(*functions)
    pool, graph = cuda.MemPool(allocator), cuda.CUDAGraph()
    with cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        block(1 << 20)
    assert DRIVER.cudaGetLastError() == 0
    with cuda.graph(graph, pool=pool.id):
        tensor = block(30)
    assert control.calls("cudaMalloc") > 1 and tensor.numel() == 30 * MIB
    del graph  # PyTorch 2.8 aborts if a pool goes before a graph that uses it.


@scenario
def a_trace_tracker_that_calls_back_is_refused():
    probe, refusals = ctypes.CDLL(os.environ["PROBE"]), []

    @ctypes.CFUNCTYPE(None)
    def meanwhile():
        with pytest.raises(RuntimeError, match="called back into vramscope") as refusal:
            cuda.memory_stats()
        refusals.append(refusal)

    cuda.init()
    probe.call_from_own_malloc(meanwhile)
    probe.start_tracking()
    assert block(30).numel() == 30 * MIB and refusals


@in_each_mode(scenario)
def a_second_free_and_a_foreign_pointer_are_refused(paged):
    for cache_is_on in (True, False):
        cuda.memory.caching_allocator_enable(True)
        first, kept = cuda.caching_allocator_alloc(4 * MIB), block(4)
        cuda.memory.caching_allocator_enable(cache_is_on)
        cuda.caching_allocator_delete(first)
        foreign = made_by("cudaMalloc", c_size_t(MIB))
        for address in (first, kept.data_ptr() + 512, foreign, 8, (1 << 63) - 1):
            with pytest.raises(RuntimeError, match="invalid device pointer"):
                cuda.caching_allocator_delete(address)
        assert cuda.memory_allocated() == kept.numel()
        assert fill(kept, cuda.default_stream()) == 0
        block(4).record_stream(cuda.Stream())
        del kept


@in_each_mode(scenario)
def extreme_sizes_change_nothing(paged):
    assert block(0).data_ptr() == cuda.caching_allocator_alloc(0) == 0
    cuda.caching_allocator_delete(0)
    for size in (1 << 50, (1 << 60) - 1, 1 << 60, (1 << 63) - 1):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            cuda.caching_allocator_alloc(size)
    assert cuda.memory_reserved() == control.used() == 0
