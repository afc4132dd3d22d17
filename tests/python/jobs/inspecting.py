"""Notebooks that have filled a card. Each is inspected, and its first remedy is carried out."""

import contextlib
import gc
import io
import json
import os
import sys

import torch
from forking import DEVICE, MIB, Scenarios, block, run_each
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import vramscope

MODEL = """
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)]).to(DEVICE)
"""
TRAIN = """
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for _ in range(2):
    optimizer.zero_grad()
    loss = model(torch.ones(8, 2048, device=DEVICE)).sum()
    loss.backward()
    optimizer.step()
"""
FAIL = """
def attempt(*arguments):
    scores = block(300)
    raise MemoryError
def wrapped(*arguments):
    try:
        attempt(*arguments)
    except MemoryError as error:
        raise RuntimeError from error
"""
INTERRUPTED = """
def train():
    layer = torch.nn.Linear(4096, 4096, bias=False).to(DEVICE)
    layer(torch.ones(8, 4096, device=DEVICE)).sum().backward()
    raise KeyboardInterrupt
"""
CYCLE = """
class Trial:
    def __init__(self, *kept):
        self.kept, self.callback = kept, self.__init__
"""
NOTEBOOKS = {
    "a_list": ["results = [block(20) for _ in range(10)]\nlast = results[-1]\nmask = block(30)"],
    "many_tensors": ["rows = [block(1 / 256) for _ in range(25_000)]"],
    "outputs": ["block(100)", "block(60)", "block(40)", "block(20)", "kept = block(24)"],
    "last_traceback": [FAIL, "kept = block(24)", "wrapped()"],
    "garbage": [CYCLE, "Trial(block(200));", "kept = block(24)"],
    "interrupted": [INTERRUPTED, "train()"],
    "trained": [MODEL, TRAIN],
    "everything_shares_the_model": [
        *(MODEL, CYCLE, FAIL.replace("300", "0")),
        *("model", "Trial(model);", "first = model[0]", "wrapped(model)"),
    ],
    "graph": [
        MODEL,
        "out = model(torch.ones(8192, 2048, device=DEVICE))\nloss = out.square().sum()",
    ],
    "views": ["data = block(200)\nhead, storage = data[:8], data.untyped_storage()"],
    "model_attribute": [MODEL, "model.seen = [block(40) for _ in range(5)]"],
    "memoised": ["import functools\nmask = functools.cache(block)\nmask(90), mask(80);"],
    "library_only": ["import json\njson.CACHE = [block(40) for _ in range(5)]"],
    "library_too": ["import json\njson.CACHE = data = [block(40) for _ in range(5)]"],
    "cache": ["kept = block(24)\nblock(400);"],
    "gaps": ["block(400);", "kept = block(24)"],
    "names_are_text": ["table = {'x': type('<i>$x$\\x1b[2J', (list,), {})([block(100)])}['x']"],
    "recorded": [
        "if DEVICE == 'cuda': torch.cuda.memory._record_memory_history(stacks='python')",
        "def make():\n    return torch.empty(50 << 20, dtype=torch.uint8, device=DEVICE)",
        "kept = [make(), make()]",
    ],
}
scenarios = Scenarios()
shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
shell.user_ns.update(torch=torch, block=block, DEVICE=DEVICE)


def live():
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()

    return vramscope.inspect().devices[0].memory.live


def state():
    """What an inspection must leave as it is."""
    stats = DEVICE == "cuda" and dict(torch.cuda.memory_stats())
    return stats, live(), gc.isenabled(), dict(os.environ), id(vars(sys).get("last_value"))


def save(name, seen, **more):
    facts = seen.to_dict() | {"text": str(seen), "html": seen._repr_html_()} | more
    with open(f"{name}.json", "w") as file:
        json.dump(facts, file)


def in_notebook(name, cells):
    def scenario():
        gc.disable()

        def run(*cells):
            with contextlib.redirect_stdout(io.StringIO()):
                for cell in cells:
                    shell.run_cell(cell, store_history=True)

        run(*cells)
        before = state()
        run("import vramscope\nseen = vramscope.inspect()")
        assert state() == before
        seen = shell.user_ns["seen"]
        run(*(seen.remedies[0].cells if seen.remedies else ()))
        reserved = torch.cuda.memory_reserved() if DEVICE == "cuda" else None
        save(name, seen, live=before[1], freed=before[1] - live(), reserved=reserved)

    scenario.__name__ = name
    return scenario


scenarios += [in_notebook(*each) for each in NOTEBOOKS.items()]


@scenarios
def in_a_handler():
    def attempt():
        scores = block(200)  # noqa: F841
        raise MemoryError

    weights = block(64)  # noqa: F841
    try:
        attempt()
    except MemoryError:
        save("in_a_handler", vramscope.inspect())


@scenarios
def before_any_tensor():
    save("before_any_tensor", vramscope.inspect(), started=torch.cuda.is_initialized())
    assert gc.isenabled()


@scenarios
def two_cards():
    small = block(24)  # noqa: F841
    large = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda:1")  # noqa: F841
    save("two_cards", vramscope.inspect())


wanted = [it for it in scenarios if it.__name__ in sys.argv]
run_each(wanted or [it for it in scenarios if torch.cuda.device_count() > 1 or it is not two_cards])
