"""Which variables and exceptions the census takes for done with. It runs in process, with vramscope
off, and follows each release's bytecode."""

import json
import runpy
import textwrap
import threading

import pytest
import torch

from holding import collector_off  # noqa: F401
from vramscope._census import take_stock

pytestmark = pytest.mark.usefixtures("collector_off")


class Card:
    """Makes tensors that count as blocks, each of a site of its own."""

    def __init__(self):
        self.blocks, self.inventory = [], None

    def note(self, tensor):
        self.blocks.append((tensor.data_ptr(), tensor.nbytes, len(self.blocks), False))
        return tensor

    def new(self):
        return self.note(torch.ones(256))

    def fail(self, *_):
        """Takes stock from another thread, as a copy does."""

        def work(thread):
            self.inventory = self.inventory or json.loads(take_stock(self.blocks, [], thread, True))

        worker = threading.Thread(target=work, args=[threading.get_ident()])
        worker.start()
        worker.join()
        return 1

    def keepers(self):
        return [(it["kind"], *sorted(it["names"])) for it in self.inventory["keepers"]]


def run(tmp_path, source, in_function=True):
    card, body = Card(), textwrap.dedent(source).strip()
    text = f"def job():\n{textwrap.indent(body, '    ')}\njob()" if in_function else body
    (tmp_path / "job.py").write_text(text)
    given = {"new": card.new, "note": card.note, "fail": card.fail, "torch": torch}
    runpy.run_path(str(tmp_path / "job.py"), given, "__main__")
    return card


DEAD = {
    "never read again": "x = new(); x.sum()\nfail()",
    "only deleted": "x = new()\nfail()\ndel x",
    "assigned first in the next turn": "for _ in range(2):\n  x = new()\n  x.sum()\n  fail()",
    "read only on a branch that is past": "x = new()\nif x is None: x.sum()\nelse: fail()",
    "in a list": "x = [{'a': new()}]\nfail()",
    "through a view": "x = new()[:2]\nfail()",
    "through a graph": "x = note(torch.ones(9, requires_grad=True).exp()).sum()\nfail()",
}
ALIVE = {
    "read later": "x = new()\nfail()\nx.sum()",
    "read in the next turn": "x = new()\nfor _ in range(2):\n  x.sum()\n  fail()",
    "read in a handler": "x = new()\ntry: fail()\nexcept OSError: x.sum()",
    "read in a finally": "x = new()\ntry: fail()\nfinally: x.sum()",
    "read by this statement": "x = new()\ny = x * fail()",
    "read over several lines": "x = new()\ny = (\n  x\n  * fail()\n)",
    "being iterated": "x = [new(), new()]\nfor _ in map(id, x): fail()",
    "read by a closure": "x = new()\nf = lambda: x\nfail()\nf()",
    "read by reflection": "x = new()\nfail()\nlocals()['x']",
    "also in a live list": "x = new()\nkept = [x]\nfail()\nlen(kept)",
    "also under a live view": "x = new()\nview = x[:2].detach()\nfail()\nview.sum()",
    "saved by a live graph": "x = new()\ny = x * torch.nn.Parameter(x + 1)\nfail()\nlen(y)",
    "kept by a library": "x = new()\ntorch.spare = x\nfail()\ndel torch.spare",
}


@pytest.mark.parametrize("in_function", [True, False], ids=["local", "global"])
@pytest.mark.parametrize("name", DEAD | ALIVE)
def test_a_variable_is_named_only_if_dropping_it_is_safe_and_frees_its_block(
    tmp_path, name, in_function
):
    card = run(tmp_path, (DEAD | ALIVE)[name], in_function)
    assert card.keepers() == ([("variables", "x")] if name in DEAD else [])


def test_all_the_names_of_a_block_must_go_and_a_cycle_needs_the_collector(tmp_path):
    card = run(tmp_path, "a = new()\nb = [a]\nb.append(b)\nfail()")
    assert card.keepers() == [("variables", "a", "b")]
    assert card.inventory["keepers"][0]["in_cycle"]
    assert not run(tmp_path, "a = new()\nb = [a]\nfail()").inventory["keepers"][0]["in_cycle"]


def test_an_exception_keeps_only_what_its_finished_frames_alone_have(tmp_path):
    start = "def attempt(given):\n  own = new()\n  raise OSError\nshared = new()\n"
    handler = run(tmp_path, start + "try: attempt(shared)\nexcept OSError: fail(shared)")
    assert handler.keepers() == [("handler",)]
    assert [site for site, *_ in handler.inventory["keepers"][0]["sites"]] == [1]
    stored = "try: attempt(shared)\nexcept OSError as error: log = [error]\nfail(shared, log)"
    assert run(tmp_path, start + stored).keepers() == [("exception", "log[...]")]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("opt.zero_grad(); loss.backward(); opt.step()", ["zero_grad", "backward", "step"]),
        ("model.train(); torch.autograd.grad(loss, x)", ["train", "backward"]),
        ("scheduler.step(); print(x.grad)", []),
    ],
)
def test_the_calls_that_are_ahead(tmp_path, rest, expected):
    card = run(tmp_path, f"if not new: loss.backward()\nif not fail():\n  {rest}")
    assert card.inventory["ahead"] == expected


def test_none_of_the_jobs_code_runs(tmp_path):
    source = """
    calls = []
    def trap(self, *_):
        calls.append(1)
        raise SystemExit
    traps = dict.fromkeys(["__bool__", "__len__", "__iter__", "__eq__", "__getitem__"], trap)
    Odd = type("Odd", (dict,), traps | {"__hash__": trap, "__class__": property(trap)})
    Layer = type("Layer", (torch.nn.Linear,), traps | {"__hash__": lambda self: 1})
    Wrapped = type("Wrapped", (torch.Tensor,), {"__torch_function__": classmethod(trap)})
    odd, layer = Odd(a=new().as_subclass(Wrapped)), Layer(16, 16)
    note(layer.weight)
    fail(layer)
    assert not calls
    """
    card = run(tmp_path, source)
    assert card.keepers() == [("variables", "odd")]
    assert {it["role"] for it in card.inventory["groups"]} == {"held", "parameters"}
