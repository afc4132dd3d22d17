"""The segments and the live blocks of each device, from whichever allocator is in use.

`src/diagnose/inspection/observed.rs` describes the result.
"""

import contextlib
import inspect
import json
import os
from typing import Any

import torch

from . import _native
from ._holders import _roots
from ._native import Error

Json = dict[str, Any]


def pools(is_ours: bool) -> list[Json]:
    """This starts CUDA on no device."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1" and torch.cuda.is_initialized():
        raise Error("no blocks are listed under PYTORCH_NO_CUDA_MEMORY_CACHING=1")
    if is_ours:
        return list(json.loads(_native.pool_states()))
    return _from_pytorch() if torch.cuda.is_initialized() else []


def add_card(pool: Json) -> None:
    """Asks the driver about a device that has segments, and so a context. After an error in a
    kernel it no longer answers."""
    if pool["name"] != "host" and pool["segments"]:
        with contextlib.suppress(RuntimeError):
            pool["card"] = _, total = torch.cuda.mem_get_info(pool["name"])
            fraction = torch.cuda.get_per_process_memory_fraction(pool["name"])
            pool["limit"] = int(fraction * total) if fraction < 1 else None


def live_blocks(pools: list[Json]) -> list[int]:
    return [it[0] for pool in pools for segment in pool["segments"] for it in segment["live"]]


def _snapshot() -> list[Json]:
    # A history can have millions of entries, and newer releases can leave it out.
    is_optional = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
    try:
        return list(
            torch.cuda.memory_snapshot(**({"include_traces": False} if is_optional else {}))
        )
    except RuntimeError as error:
        raise Error(
            f"the {torch.cuda.get_allocator_backend()} allocator does not list its blocks, so they "
            "cannot be inspected; use PyTorch's default allocator, or backend:vramscope"
        ) from error


def _from_pytorch() -> list[Json]:
    devices: dict[int, tuple[list[Json], dict[tuple[Any, ...], int]]] = {}
    for segment in _snapshot():
        segments, sites = devices.setdefault(segment["device"], ([], {}))
        live = []
        address, sums = segment["address"], {"free": 0, "pending": 0}
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                site = sites.setdefault(_python_frames(block), len(sites))
                live.append((address, block["size"], block["requested_size"], site))
            else:
                sums["free" if block["state"] == "inactive" else "pending"] += block["size"]
            address += block["size"]
        kind = {"is_private": any(segment["segment_pool_id"]), "is_paged": segment["is_expandable"]}
        segments.append(sums | kind | {"live": live})
    return [
        {"name": f"cuda:{index}", "segments": segments, "sites": list(map(_site, sites))}
        for index, (segments, sites) in sorted(devices.items())
    ]


def _python_frames(block: Json) -> tuple[tuple[str, int, str], ...]:
    """A block has frames only while PyTorch's history is being recorded."""
    frames = ((it["filename"], it["line"], it["name"]) for it in block.get("frames", ()))
    return tuple(it for it in frames if it[0].endswith((".py", ">")))


def _site(frames: tuple[tuple[str, int, str], ...]) -> Json:
    stack = [
        {"file": file, "line": line, "function": name, "library": not _roots.is_users(file)}
        for file, line, name in frames
    ]
    return {"stack": stack}
