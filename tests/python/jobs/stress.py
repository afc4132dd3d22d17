"""Threads fill blocks of many sizes, and check every byte before they free them.

On a GPU each thread has a stream, and runs far ahead of it. `spread` is how many bytes of
addresses were used, which only windows can make much larger than the memory.
"""

import contextlib
import json
import random
import threading

import torch
from forking import DEVICE, MIB

ON_GPU = DEVICE == "cuda"
TURNS, LARGEST = (1500, 400 * MIB) if ON_GPU else (240, 40 * MIB)
errors, addresses = [], set()
# The threads keep abreast, or one chance peak would leave room for all that follows.
abreast = threading.Barrier(4, timeout=120)


def work(seed):
    pick, held, wrong = random.Random(seed), [], []
    with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext():
        for turn in range(TURNS):
            if not ON_GPU:
                abreast.wait()
            size = int(MIB * (LARGEST / MIB) ** pick.random())
            tensor = torch.full((size // 4,), seed * TURNS + turn, dtype=torch.int32, device=DEVICE)
            start = tensor.data_ptr()
            addresses.update(range(start // MIB, (start + size) // MIB))
            held.append((tensor, seed * TURNS + turn))
            if ON_GPU and turn % 50 == 0:
                torch.cuda._sleep(20_000_000)
            if ON_GPU and pick.random() < 0.002:
                torch.cuda.empty_cache()
            while len(held) > pick.randrange(2, 30):
                tensor, mark = held.pop(pick.randrange(len(held)))
                low, high = tensor.aminmax()
                wrong.append((low != mark) | (high != mark))
            del tensor
        errors.extend(torch.stack(wrong).tolist())


threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(json.dumps({"wrong": sum(errors), "checked": len(errors), "spread": len(addresses) * MIB}))
