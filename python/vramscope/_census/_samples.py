"""The indices of the samples that the job is working on."""

from typing import Any

from .. import _native
from .._holders import _raw
from ._heap import Heap

# The attribute in which a pass over a data loader lists its latest indices, with serial numbers.
RECORD = "_vramscope_indices"
_MAX_SAMPLES = 4096


def latest(heap: Heap) -> list[int]:
    """The batch that was last handed out by the loader that was last read."""
    readers = [it for it in heap.loader_passes if _raw.field(it, RECORD)]
    if not readers:
        return []
    reader = max(readers, key=lambda it: _raw.field(it, RECORD)[-1][0])
    state: Any = dict(_raw.own_items(reader))
    record = state[RECORD]
    if state.get("_in_order") is False:
        return []
    # Workers are sent indices ahead of the job, and accelerate fetches one batch ahead itself.
    ahead = state.get("_send_idx", 0) - state.get("_rcvd_idx", 0) + _is_prefetched(heap, reader)
    indices = record[-1 - ahead][1] if ahead < len(record) else []
    listed = _raw.elements(indices) if type(indices) is list else [indices]
    return [it for it in listed[:_MAX_SAMPLES] if type(it) is int and 0 <= it < 1 << 63]


def _is_prefetched(heap: Heap, reader: object) -> bool:
    for generator in heap.generators:
        frame = generator.gi_frame if "/accelerate/" in generator.gi_code.co_filename else None
        variables = dict(_native.frame_locals(frame)) if frame is not None else {}
        if variables.get("dataloader_iter") is reader and "next_batch" in variables:
            return variables["next_batch"] is not variables.get("current_batch")
    return False
