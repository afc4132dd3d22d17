"""Data checks that need kernels that compute, and take their time."""

import copy
import os

import torch
from forking import DEVICE, Scenarios, run_each
from torch import cuda, distributed, nn

scenario = Scenarios()


@scenario
def a_slow_stream_reads_what_it_was_lent():
    side, sums = cuda.Stream(), []
    for mark in range(50):
        lent = torch.full((1 << 20,), mark, device=DEVICE)
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            cuda._sleep(5_000_000)
            sums.append(lent.sum())
        lent.record_stream(side)
        del lent
        torch.full((1 << 20,), -1, device=DEVICE)
    cuda.synchronize()
    assert [int(total) for total in sums] == [mark << 20 for mark in range(50)]


@scenario
def a_replayed_graph_computes_as_eager_mode_does():
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(DEVICE)
    inputs, graph, side = torch.zeros(64, 256, device=DEVICE), cuda.CUDAGraph(), cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with torch.no_grad():
        with cuda.stream(side):
            model(inputs)
        with cuda.graph(graph, stream=side):
            outputs = model(inputs)
        for _ in range(20):
            cuda.empty_cache()
            bystanders = [torch.full((64, 1024), 7.0, device=DEVICE) for _ in range(20)]
            inputs.normal_()
            graph.replay()
            torch.testing.assert_close(outputs, model(inputs))
            assert all(bystander.eq(7).all() for bystander in bystanders)


@scenario
def cudnn_benchmark_picks_working_algorithms():
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layer = nn.Conv2d(32, 64, 3)
    on_card = copy.deepcopy(layer).to(DEVICE)
    for size in (32, 56, 96):
        images = torch.randn(8, 32, size, size)
        outputs = on_card(images.to(DEVICE))
        outputs.sum().backward()
        torch.testing.assert_close(outputs.cpu(), layer(images), rtol=1e-2, atol=1e-2)


@scenario
def inductor_with_graph_trees_computes_as_eager_mode_does():
    def half(width):
        return nn.Sequential(nn.Linear(width, width), nn.GELU()).to(DEVICE)

    trunk, branches = half(1024), [half(1024), half(1024)]
    fast = [torch.compile(part, mode="reduce-overhead") for part in (trunk, *branches)]
    for branch in [0] * 4 + [1] * 4 + [0, 1]:
        torch.compiler.cudagraph_mark_step_begin()
        inputs = torch.randn(512, 1024, device=DEVICE)
        with torch.no_grad():
            outputs = fast[1 + branch](fast[0](inputs))
            torch.testing.assert_close(outputs, branches[branch](trunk(inputs)), rtol=0, atol=1e-3)


@scenario
def nccl_registers_buffers_and_reduces_them():
    os.environ |= {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1", "NCCL_SOCKET_IFNAME": "lo"}
    device = torch.device("cuda:0")
    distributed.init_process_group(
        "nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=device
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024).to(device))
    for size in range(1, 6):
        values = torch.arange(size << 21, device=device)
        gathered = torch.empty_like(values)
        distributed.all_gather_into_tensor(gathered, values, async_op=True).wait()
        assert torch.equal(gathered, values)
        model.zero_grad()
        model(torch.ones(size, 1024, device=device)).sum().backward()
        assert model.module.weight.grad.eq(size).all()
        cuda.empty_cache()
    distributed.destroy_process_group()


run_each(scenario)
