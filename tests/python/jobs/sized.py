"""What the jobs of remedies.py and census.py are made of, and how each runs in its own process."""

import json
import multiprocessing
import pathlib

import torch
from torch import nn

torch.backends.cudnn.enabled = False


def rand(*shape, **options):
    return torch.empty(*shape, device="cuda", **options)


def network(width, depth, device="cuda"):
    layers = [(nn.Linear(width, width, device=device), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def language_model(layers=2, width=256, vocabulary=512, attention="sdpa"):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        num_attention_heads=width // 64,
        max_position_embeddings=1 << 14,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tokens(*shape):
    return torch.zeros(*shape, dtype=torch.long, device="cuda")


def generate(model, prompts, length):
    """The stand-in cannot compute when to stop, so an exception ends the generation."""

    def stop(ids, scores, **_):
        if ids.shape[1] >= length:
            raise StopIteration
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    try:
        model.generate(prompts, max_new_tokens=length, pad_token_id=1, stopping_criteria=[stop])
    except StopIteration:
        return


def attempt(job, *arguments):
    """Runs `job` in a forked process. Returns the text of its out-of-memory error or None, what it
    returned, and its report."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        try:
            sender.send((None, job(*arguments)))
        except torch.OutOfMemoryError as error:
            sender.send((str(error), None))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0, (job, arguments)
    [path] = pathlib.Path().glob(f"vramscope-reports/*/*-{process.pid}/report.json")
    return *receiver.recv(), json.loads(path.read_text())
