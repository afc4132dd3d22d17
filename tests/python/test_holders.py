"""What the holder search names."""

import collections
import functools
import gc
import sys
import threading
import traceback
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from holding import AMPLE, REGISTRY, Site, collector_off, make_garbage, weight
from vramscope._holders import Group, _loose, _tensors, search
from vramscope._versions import SEES_PACKED_TENSORS

pytestmark = pytest.mark.usefixtures(collector_off.__name__)


def place(function):
    code = function.__code__
    return f"{code.co_name} (test_holders.py:{code.co_firstlineno})"


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Slotted:
    __slots__ = ("kept", "unset")


def in_slot(site):
    owner = Slotted()
    owner.kept = site.many()
    return owner


def in_default(site):
    def remember(tensor, memory=[]):  # noqa: B006
        memory.append(tensor)

    for tensor in site.many():
        remember(tensor)
    return remember


def in_closure(site):
    captured = site.many()
    return lambda: captured


def in_generator(site):
    def produce():
        pending = site.many()
        yield from pending[:0]
        yield

    generator = produce()
    next(generator)
    return generator


def in_thread_local(site):
    local = threading.local()
    local.kept = site.many()
    return local


def in_hook(site):
    model, seen = torch.nn.Sequential(torch.nn.ReLU()), site.many()
    model[0].register_forward_hook(lambda *_: seen.append(None))
    return model


def in_buffer(site):
    model = torch.nn.ModuleDict({"head": torch.nn.Identity()})
    model.head.register_buffer("queue", site.one())
    return model


def in_gradient(site):
    parameter = weight()
    parameter.grad = site.one()
    return parameter


def in_tensor_attribute(site):
    tensor = torch.ones(1)
    tensor.extra = site.many()
    return tensor


def in_cache(site, maxsize):
    cached = functools.lru_cache(maxsize)(lambda _: site.one())
    for key in range(12):
        cached(key)
    return cached


def in_linked_list(site):
    head = None
    for tensor in site.many(300):
        head = Plain(tensor=tensor, previous=head)
    return head


def in_sparse(site):
    sparse = torch.ones(8).to_sparse()
    site.note(sparse._values())
    return sparse


PYTHON_HOLDERS = {
    "list": (Site.many, "owner, a list of 12 tensors, local", "clear it"),
    "deque": (lambda s: collections.deque(s.many()), "owner, a deque of 12 tensors", "maxlen"),
    "set": (lambda s: set(s.many()), "owner, a set of 12 tensors", "discard"),
    "dict": (lambda s: dict(enumerate(s.many())), "owner, a dict of 12 tensors", "entries"),
    "tensor": (Site.one, "owner, local", "if it grows"),
    "storage": (lambda s: s.one().untyped_storage(), "owner, a UntypedStorage", "drop"),
    "sparse": (in_sparse, "owner, local", "if it grows"),
    "attribute": (lambda s: Plain(log={"loss": s.many()}), "owner.log['loss'], a list", "clear it"),
    "index": (lambda s: [0, 1, 2, Plain(kept=s.many())], "owner[3].kept, a list", "clear it"),
    "long key": (lambda s: {"k" * 40: s.many()}, f"owner['{'k' * 29}...'], a", "clear it"),
    "odd key": (lambda s: {torch.ones(1): s.many()}, "owner[<tensor>], a list", "clear it"),
    "slot": (in_slot, "owner.kept, a list", "clear it"),
    "class": (lambda s: type("C", (), {"kept": s.many()}), "owner.kept, a list", "class attribute"),
    "default": (in_default, "owner.__defaults__[0], a list", "default"),
    "closure": (in_closure, "captured, a list of 12 tensors, in the closure of <lam", "captured"),
    "generator": (in_generator, "pending, a list of 12 tensors, local to produce", "close()"),
    "thread-local": (in_thread_local, "owner.kept, a list", "thread-local"),
    "hook": (in_hook, "seen, a list of 12 tensors, in the closure", "remove the hook"),
    "buffer": (in_buffer, "owner.head.queue, local", "buffer"),
    "gradient": (in_gradient, "owner.grad, local", ".grad to None"),
    "tensor attribute": (in_tensor_attribute, "owner.extra, a list", "delete the attribute"),
    "bounded cache": (lambda s: in_cache(s, 64), "the cache of owner, local", "cache_clear"),
    "endless cache": (lambda s: in_cache(s, None), "the cache of owner, local", "cache_clear"),
    "view": (lambda s: [s.one(64)[:2] for _ in range(5)], "owner, a list of 5", ".clone()"),
    "linked list": (in_linked_list, "owner, a Plain, local", "drop"),
}


@pytest.mark.parametrize("case", PYTHON_HOLDERS)
def test_python_holder(case):
    build, start, fix = PYTHON_HOLDERS[case]
    site = Site()
    owner = build(site)
    kind, path, advice = site.holder()
    assert kind == "python"
    assert path.startswith(start)
    assert f"local to {place(test_python_holder)}" in path
    assert fix in advice
    del owner


def test_global():
    site = Site()
    REGISTRY["all"] = site.many()
    assert site.holder().path == "REGISTRY['all'], a list of 12 tensors, global in test_holders.py"


@pytest.mark.parametrize("folder", ["/env/site-packages", "/tmp/torchinductor_me/ab"])
def test_a_library_is_blamed_only_if_the_user_has_no_path(monkeypatch, folder):
    site, library = Site(), types.ModuleType("library")
    library.__file__ = f"{folder}/library.py"
    library.cache = site.many()
    monkeypatch.setitem(sys.modules, "library", library)
    assert site.holder().path == "cache, a list of 12 tensors, global in library"
    mine = Plain(deep={"er": library.cache})
    assert site.holder().path.startswith("mine.deep['er'], a list")
    del mine


def test_another_threads_local():
    site, ready, done = Site(), threading.Event(), threading.Event()

    def work():
        batches = site.many()
        ready.set()
        done.wait()
        del batches

    thread = threading.Thread(target=work)
    thread.start()
    try:
        ready.wait()
        assert site.holder().path == f"batches, a list of 12 tensors, local to {place(work)}"
    finally:
        done.set()
        thread.join()


@pytest.fixture
def greenlet():
    return pytest.importorskip("greenlet")


def test_a_suspended_greenlets_local(greenlet):
    site = Site()

    def serve():
        replies = site.many()
        (lambda: greenlet.getcurrent().parent.switch())()
        del replies

    worker = greenlet.greenlet(serve)
    worker.switch()
    where = f"local to {place(serve)} in a suspended greenlet"
    assert site.holder()[:2] == ("python", f"replies, a list of 12 tensors, {where}")
    worker.switch()

    kept = site.many(30)
    assert greenlet.greenlet(site.holder).switch().path.startswith("kept, a list of 30 tensors")
    del kept


def test_one_variable_of_many_greenlets_is_one_holder(greenlet):
    site = Site()

    def handle():
        reply = site.many(2)
        greenlet.getcurrent().parent.switch()
        del reply

    recent, workers = site.many(3), [greenlet.greenlet(handle) for _ in range(12)]
    for worker in workers:
        worker.switch()
    _, path, advice = site.holder()
    assert path.startswith(f"reply, local to {place(handle)}")
    assert path.endswith("in each of 12 unfinished calls")
    assert "let those calls return" in advice
    del recent


def test_the_holder_of_most_blocks_wins():
    site = Site()
    current, everything = site.one(), Plain(kept=site.many(20))
    recent = everything.kept[-14:]
    assert site.holder().path.startswith("everything.kept, a list of 20 tensors")
    del current, recent


def test_groups_with_one_holder_get_one_path():
    many, single, absent = Site(), Site(), Group([], True)
    outputs = [{"logits": tensor} for tensor in many.many()]
    outputs[3]["mask"] = single.one()
    first, second, third = search([many.group, single.group, absent], AMPLE)
    assert first == second
    assert third.kind == "unknown"


def test_a_list_that_is_still_being_built():
    site = Site()
    built = [site.one() if step < 12 else site.holder() for step in range(13)]
    assert built[-1].kind == "python"
    assert built[-1].path.startswith("a list of 12 tensors, in no variable")


def fail(site):
    activations = site.many()
    raise ValueError(len(activations))


def caught(site):
    try:
        fail(site)
    except ValueError as error:
        return error


def test_stored_exceptions():
    site = Site()
    errors = [caught(site) for _ in range(4)]
    kind, path, advice = site.holder()
    assert kind == "traceback"
    assert path.startswith("the traceback of errors, a list of 4 ValueErrors")
    assert "clear_frames" in advice
    del errors


def test_given_frames_count_as_live():
    site = Site()
    error = caught(site)
    assert site.holder().path.startswith("the traceback of error, a ValueError")
    holder = site.holder(frames=(frame for frame, _ in traceback.walk_tb(error.__traceback__)))
    assert holder[:2] == ("python", f"activations, a list of 12 tensors, local to {place(fail)}")


def test_a_running_total_keeps_graphs():
    site, total = Site(grad_mode=True), 0
    for _ in range(300):
        total = total + site.note(weight().exp()).sum()
    kind, path, advice = site.holder()
    assert kind == "autograd"
    assert path.startswith("the autograd graph of total, local to test_a_running_total")
    assert ".detach()" in advice


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, site):
        context.save_for_backward(site.one())
        context.extra = site.one()
        return tensor * 2


@pytest.mark.parametrize(
    "step",
    [
        lambda site: Stash.apply(weight(), site),
        lambda site: (weight() * site.one()).add_(1)[:2],
        lambda site: weight()[site.note(torch.arange(3))],
    ],
    ids=["custom function", "view", "index list"],
)
def test_a_list_of_results_keeps_graphs(step):
    site, results = Site(grad_mode=True), Site(grad_mode=True)
    losses = [results.note(step(site)) for _ in range(6)]
    saved, direct = search([site.group, results.group], AMPLE)
    assert saved.kind == "autograd"
    assert saved.path.startswith("the autograd graph of losses, a list of 6 tensors")
    assert direct == saved
    del losses


def test_a_gradient_keeps_graphs():
    site, parameter = Site(grad_mode=True), weight()
    parameter.grad = weight() * site.one()
    kind, path, advice = site.holder()
    assert kind == "autograd"
    assert path.startswith("the autograd graph of parameter.grad, local")
    assert "create_graph" in advice


def clamp_in_place(site):
    boxes = site.note(weight() * 2)
    boxes[0] = torch.max(boxes[0], boxes[1] + 1)


def add_in_place(site):
    hidden = weight() * 2
    hidden += hidden.sin() * site.one()


def keep_own_gradient(site):
    image = site.one().requires_grad_()
    image.grad = image * image


def capture_in_own_hook(site):
    features = site.note(weight() * 2)
    features.register_hook(lambda gradient: gradient * features)


@pytest.mark.parametrize(
    ("step", "cause", "fix"),
    [
        (clamp_in_place, "in-place write", "in place"),
        (add_in_place, "in-place write", "in place"),
        (keep_own_gradient, ".grad", "create_graph"),
        (capture_in_own_hook, "hook", "remove()"),
    ],
)
def test_a_cycle_inside_autograd(step, cause, fix):
    site = Site(grad_mode=True)
    for _ in range(30):
        step(site)
    kind, path, advice = site.holder()
    assert kind == "autograd"
    assert path.startswith("a cycle inside autograd that no Python variable owns")
    assert cause in path
    assert fix in advice


def test_native_owners_in_grad_mode_are_no_cycle_and_no_autocast_cache():
    """A script list keeps its items in C++. An operation that saves its result makes no cycle."""
    results, plain = Site(grad_mode=True), Site(grad_mode=True)
    owners = []
    for _ in range(12):
        owners.append(torch._C.ScriptList([results.note((weight() * 2).relu_().exp())]))
        owners.append(torch.utils.dlpack.to_dlpack(plain.one()))
    with torch.autocast("cpu"):
        torch.nn.Linear(8, 8)(torch.ones(8))
        holders = search([results.group, plain.group], AMPLE)
    for kind, path, advice in holders:
        assert kind == "unknown"
        assert "cycle" not in path + advice
        assert "autocast" not in path
    del owners


def cast_under_autocast(leaves, casts):
    """Returns a new leaf, whose cast is now in autocast's cache."""
    leaf = leaves.note(torch.ones(2, 2, requires_grad=True))
    casts.note(torch.mm(leaf, leaf).grad_fn._saved_self)
    return leaf


def test_autocast_keeps_dropped_leaves_and_their_casts():
    leaves, casts = Site(grad_mode=True), Site(grad_mode=True)
    with torch.autocast("cpu"):
        for _ in range(12):
            cast_under_autocast(leaves, casts)
        first, second, stray = search([leaves.group, casts.group, Group([1], True)], AMPLE)
    assert first == second
    assert "autocast" not in stray.path
    assert (first.kind, first.path.startswith("autocast's cache")) == ("python", True)
    assert "cache_enabled=False" in first.advice
    assert "clear_autocast_cache()" in first.advice


def test_casts_of_leaves_that_the_job_keeps_are_only_a_possibility():
    leaves, casts = Site(grad_mode=True), Site(grad_mode=True)
    with torch.autocast("cpu"):
        inputs = [cast_under_autocast(leaves, casts) for _ in range(12)]
        first, second = search([leaves.group, casts.group], AMPLE)
    assert first.path.startswith("inputs, a list of 12 tensors")
    assert (second.kind, "autocast's cache" in second.path) == ("unknown", True)
    assert not any(map(_tensors.has_cached_cast, inputs))


def test_objects_in_no_variable_are_not_taken_for_unfinished_calls():
    site = Site()
    hiding = pytest.importorskip("numpy").array([Plain(kept=it) for it in site.many()])
    _, path, advice = site.holder()
    assert "in no variable" in path
    assert "calls" not in path + advice
    del hiding


def test_native_code_is_unknown():
    site = Site()
    capsules = [torch.utils.dlpack.to_dlpack(site.one()) for _ in range(5)]
    kind, path, _ = site.holder()
    assert kind == "unknown"
    assert "native code" in path
    del capsules


def test_a_tensor_that_native_code_drops_during_the_search_stays_whole(monkeypatch):
    site, addresses = Site(), []
    capsules = [torch.utils.dlpack.to_dlpack(site.one())]
    link = _loose.link

    def drop_then_link(pool, *rest):
        capsules.clear()
        tensors = [value for value in pool if type(value) is torch.Tensor]
        addresses.extend(map(_tensors.tensor_address, tensors))
        return link(pool, *rest)

    monkeypatch.setattr(_loose, "link", drop_then_link)
    search([Group([1], False)], AMPLE)
    assert site.group.addresses[0] in addresses


def test_arrays_are_not_taken_for_an_autograd_cycle():
    pytest.importorskip("numpy")
    site = Site(grad_mode=True)
    arrays = [site.one().numpy() for _ in range(5)]
    assert site.holder().kind == "unknown"
    del arrays


@pytest.mark.parametrize("frozen", [False, True])
def test_garbage_is_named_and_not_collected(frozen):
    site, collections_seen = Site(grad_mode=True), []
    if frozen:
        gc.freeze()
    tensors = [make_garbage(site) for _ in range(20)]
    groups, thresholds = [site.group], gc.get_threshold()
    gc.callbacks.append(lambda *_: collections_seen.append(True))
    try:
        (holder,) = search(groups, AMPLE)
        assert not gc.isenabled()
    finally:
        gc.callbacks.pop()
        gc.unfreeze()
    assert holder.kind == "cycle"
    assert "a dict with keys 'features', 'self'" in holder.path
    assert "gc.collect()" in holder.advice
    assert not collections_seen
    assert gc.get_threshold() == thresholds
    assert all(tensor() is not None for tensor in tensors)


def test_a_checkpoint_keeps_its_inputs_and_is_not_recomputed():
    """Last, because it imports the compiler, which doubles the work of each later full search."""
    site, runs = Site(grad_mode=True), []

    def block(tensor):
        runs.append(True)
        return tensor.sin()

    losses = [checkpoint(block, site.note(weight() * 2), use_reentrant=False) for _ in range(6)]
    root = "losses, a list of 6 tensors" if SEES_PACKED_TENSORS else "frame.input_saver"
    assert site.holder().path.startswith(f"the autograd graph of {root}")
    assert len(runs) == len(losses)
