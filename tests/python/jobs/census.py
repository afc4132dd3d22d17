"""Healthy jobs of the usual kinds. Each takes a batch size, and returns its bytes of some roles."""

import json
import sys

import torch
import torch._dynamo
import torch.distributed as dist
from forking import Scenarios
from sized import attempt, generate, language_model, network, rand, tokens, update
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint_sequential
from transformers import LlamaForCausalLM  # noqa: F401

scenario = Scenarios()


def local_bytes(tensors):
    plain = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    return sum(tensor.nbytes for tensor in plain if tensor.is_cuda)


def train(model, loss_of):
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad])
    for _ in range(4):
        update(optimizer, loss_of(model))
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    return {"parameters": local_bytes(model.parameters()), "optimizer_state": local_bytes(state)}


def on_rows(batch):
    return lambda model: model(rand(batch, 64, 512)).sum()


@scenario
def plain(batch):
    return train(network(512, 12), on_rows(batch))


@scenario
def autocast(batch):
    def loss_of(model):
        ids = tokens(batch, 64)
        with torch.autocast("cuda", torch.bfloat16):
            return model(ids, labels=ids, use_cache=False).loss

    return train(language_model(4, 512, 8000), loss_of)


@scenario
def checkpointing(batch):
    def loss_of(model):
        return checkpoint_sequential(model, 4, rand(batch, 64, 512), use_reentrant=False).sum()

    return train(network(512, 24), loss_of)


@scenario
def low_rank(batch):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Parameter(rand(512, 512), requires_grad=False)
            self.down, self.up = nn.Linear(512, 8).cuda(), nn.Linear(8, 512).cuda()

        def forward(self, x):
            return (x @ self.base + self.up(self.down(x))).relu()

    return train(nn.Sequential(*(Adapted() for _ in range(24))), on_rows(batch))


@scenario
def compiled(batch):
    return train(torch.compile(network(512, 12), backend="aot_eager"), on_rows(batch))


@scenario
def ddp(batch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(network(512, 12), init_sync=False)
    return train(model, on_rows(batch))


@scenario
def fsdp(batch):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model = nn.Sequential(*(network(512, 4) for _ in range(6)))
    mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    return train(model, on_rows(batch))


@scenario
def generation(batch):
    model = language_model(4, 512)
    generate(model, tokens(8 * batch, 4), 24)
    return {"parameters": local_bytes(model.parameters())}


def on_small_card(job, batch):
    """A real card is made as small as the stand-in's."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min((1 << 30) / total, 1.0))
    return job(batch)


if __name__ == "__main__":
    outcomes = {}
    for job in [it for it in scenario if it.__name__ in sys.argv[1:] or not sys.argv[1:]]:
        _, known, report = attempt(on_small_card, job, 32)
        outcomes[job.__name__] = outcome = {"known": known, "device": report["devices"][0]}
        if job in (plain, autocast, checkpointing):
            said = outcome["device"]["fit"]["largest_batch"]
            outcome["error_at_largest"] = attempt(on_small_card, job, said)[0]
            outcome["beyond"] = attempt(on_small_card, job, said * 5 // 4 + 1)[2]["devices"][0]
    print(json.dumps(outcomes))
