"""Sends CUDA tensors to a spawned process, which reads and writes them."""

import json
import os
import sys

import torch
import torch.multiprocessing as multiprocessing

MIB = 1 << 20


def ends(tensor):
    return [tensor[:4].tolist(), tensor[-4:].tolist()]


def mark(tensor, number):
    tensor[:4].copy_(torch.full((4,), number, dtype=torch.uint8))
    tensor[-4:].copy_(torch.full((4,), number + 1, dtype=torch.uint8))
    torch.cuda.synchronize()


def reader(requests, replies):
    while tensors := requests.get():
        seen = [ends(tensor) for tensor in tensors]
        for tensor in tensors:
            mark(tensor, 100)
        del tensor, tensors
        replies.put((torch.cuda.get_allocator_backend(), seen))


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    if "native-reader" in sys.argv:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native"
    context = multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), context.Queue()
    child = context.Process(target=reader, args=(requests, replies), daemon=True)
    child.start()
    scattered = [block(60) for _ in range(6)]
    del scattered[::2]
    for turn in range(3):
        # With pages, the first is stitched together from the three gaps.
        tensors = [block(150), block(3), block(3), block(0.01)]
        for number, tensor in enumerate(tensors):
            mark(tensor, 10 * turn + number)
        expected = [ends(tensor) for tensor in tensors]
        requests.put(tensors)
        backend, seen = replies.get(timeout=120)
        assert seen == expected
        assert [ends(tensor) for tensor in tensors] == [[[100] * 4, [101] * 4]] * 4
        del tensor, tensors
    requests.put(None)
    child.join()
    del scattered
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    print(json.dumps({"reader": backend, "reserved": torch.cuda.memory_reserved()}))
