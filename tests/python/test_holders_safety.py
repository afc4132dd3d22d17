"""The holder search runs none of the job's code, changes no evidence, and keeps to its budget."""

import gc
import warnings
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from holding import AMPLE, Site, collector_off, make_garbage, weight
from vramscope._holders import Group, _loose, _walk, search
from vramscope._versions import SEES_PACKED_TENSORS

pytestmark = pytest.mark.usefixtures(collector_off.__name__)


def test_nothing_is_kept_alive():
    site = Site(grad_mode=True)
    kept = site.many()
    total = (weight() * site.one()).sum()
    references = [weakref.ref(tensor) for tensor in (*kept, total)]
    gc.collect()
    search([site.group, Group([1], True)], AMPLE)
    del kept, total
    assert [reference() for reference in references] == [None] * 13
    assert gc.collect() == 0


def test_no_user_code_runs(capfd):
    calls, armed = [], []

    def trap(name, base):
        def method(self, *args):
            if armed:
                calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    def hostile(base, metaclass=type):
        names = "__getattribute__ __repr__ __hash__ __eq__ __len__ __iter__ __getitem__ __bool__"
        names += " __instancecheck__ __subclasscheck__ items keys values"
        members = {name: trap(name, base) for name in names.split() if hasattr(base, name)}
        members["__getattr__"] = trap("__getattribute__", base)
        if base is not type:
            members["__class__"] = property(lambda self: calls.append("__class__") or type(self))
        return metaclass("Hostile", (base,), members)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append("__torch_function__")

        grad = grad_fn = property(lambda _: calls.append("property"))

    class FunctionMode(TorchFunctionMode):
        def __torch_function__(self, *_):
            calls.append("function mode")

    class DispatchMode(TorchDispatchMode):
        def __torch_dispatch__(self, *_):
            calls.append("dispatch mode")

    meta, site, packed = hostile(type), Site(), Site(grad_mode=True)
    owner, key = hostile(object, meta)(), hostile(str, meta)("key")
    tensors = hostile(list, meta)(torch.Tensor._make_subclass(Subclass, t) for t in site.many())
    owner.table = hostile(dict, meta)({key: hostile(tuple, meta)([tensors])})
    del tensors
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda _: calls.append("unpack")):
        loss = (weight() * packed.one()).sum()
    sparse = torch.ones(2).to_sparse()
    with warnings.catch_warnings(), FunctionMode(), DispatchMode():
        warnings.simplefilter("error")
        calls.clear()
        armed.append(True)
        holders = search([site.group, packed.group, Group([1], False)], AMPLE)
        armed.clear()
    assert calls == []
    assert holders[0].path.startswith("owner.table[<Hostile>][0], a Hostile of 12 tensors")
    owner = "the autograd graph of loss" if SEES_PACKED_TENSORS else "a list of 1 tensor, in no var"
    assert holders[1].path.startswith(owner)
    assert capfd.readouterr() == ("", "")
    del loss, sparse


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors_pass_in_silence(capfd):
    with torch.inference_mode():
        inferred = torch.ones(4)[:2]
    with torch.no_grad():
        parameter = weight()
        stale = parameter[:2]
        parameter.add_(1)
    spent = weight().exp().sum()
    spent.backward()
    site = Site()
    zoo = [
        *(inferred, stale, spent, weight() * 2, torch.empty(0), torch.empty(2, device="meta")),
        torch.empty(2, device="meta").untyped_storage(),
        torch.eye(2).to_sparse_csr(),
        torch.eye(2).to_sparse().requires_grad_(),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nn.UninitializedParameter(),
        torch._C._functorch._add_batch_dim(torch.ones(2, 2), 0, 1),
        [[[[site.many()]]]],
    ]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert site.holder().path.startswith("zoo[12][0][0][0][0], a list of 12 tensors")
    assert not warned
    assert capfd.readouterr() == ("", "")
    del zoo


def test_tensors_are_not_changed():
    base, lazy = weight() * 2, torch.ones(8)._lazy_clone()
    view = base[:2]
    base.mul_(2)
    nodes_made = torch.autograd._get_sequence_nr()
    site = Site()
    kept = site.many()
    assert site.holder().path.startswith("kept")
    del kept
    assert torch.autograd._get_sequence_nr() == nodes_made
    assert torch._C._is_cow_tensor(lazy)
    assert view.grad_fn is not None
    assert torch.autograd._get_sequence_nr() > nodes_made


def test_a_huge_list_is_sampled(monkeypatch):
    monkeypatch.setattr(_walk, "SAMPLE", 500)
    monkeypatch.setattr(_walk, "MAX_OBJECTS", 40_000)
    site = Site()
    huge = [torch.empty(1) for _ in range(60_000)]
    for index in range(0, len(huge), 30):
        site.note(huge[index])
    temporaries = site.many(40)
    assert site.holder().path.startswith("huge, a list of 60,000 tensors")
    del temporaries


def test_what_a_sample_misses_is_found_later(monkeypatch):
    monkeypatch.setattr(_walk, "SAMPLE", 100)
    site = Site()
    huge = [torch.empty(1) for _ in range(1000)]
    huge[500] = site.one()
    assert site.holder().path.startswith("huge, a list of 1,000 tensors")


def test_a_spent_budget_is_unknown_and_not_an_autograd_cycle(monkeypatch):
    site = Site(grad_mode=True)
    nested = site.many()
    for _ in range(2000):
        nested = [nested]
    assert search([site.group], 0)[0].kind == "unknown"
    assert site.holder().kind == "python"
    assert len(site.holder().path) < 200
    monkeypatch.setattr(_walk, "MAX_OBJECTS", 1000)
    assert site.holder()[:2] == ("unknown", "the search ran out of time or space")
    assert (site.holder().basis, site.holder(scale=1000).basis) == ("unfinished", "found")


def test_garbage_is_found_beside_more_data_than_can_be_visited(monkeypatch):
    monkeypatch.setattr(_walk, "SAMPLE", 100)
    monkeypatch.setattr(_loose, "_NEWEST", 200)
    monkeypatch.setattr(_walk.Walk, "work_off_backlog", _walk.Walk.advance)
    site, dataset = Site(), [[index] for index in range(1000)]
    for _ in range(20):
        make_garbage(site)
    garbage, absent = search([site.group, Group([1], True)], AMPLE)
    assert (garbage.kind, absent.kind) == ("cycle", "unknown")
    del dataset
