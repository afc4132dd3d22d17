"""Copies and collectives go on before, under and after a search. If the fork left the GPU with a
stale page of pinned memory, the values would show it. Without `cuda`, it runs on the CPU."""

import torch
from forking import DEVICE, MIB
from torch import distributed
from watched import HeldSearch, has_ended, until

ON_GPU = DEVICE == "cuda"
distributed.init_process_group(
    "nccl" if ON_GPU else "gloo", store=distributed.HashStore(), rank=0, world_size=1
)
source, result = (torch.empty(16 * MIB, pin_memory=ON_GPU) for _ in range(2))


def exchange(marks):
    for mark in marks:
        source.fill_(mark)
        tensor = source.to(DEVICE, non_blocking=True, copy=True)
        distributed.all_reduce(tensor)
        result.copy_(tensor + 1, non_blocking=True)
        if ON_GPU:
            torch.cuda.synchronize()
        assert result.min() == result.max() == mark + 1


exchange(range(3))
in_flight = distributed.all_reduce(source.to(DEVICE, non_blocking=True), async_op=True)
search = HeldSearch()
in_flight.wait()
exchange(range(3, 6))
search.release()
until(lambda: has_ended(search.pid))
exchange(range(6, 9))
distributed.destroy_process_group()
