"""Runs many scenarios for the price of one `import torch`, each in a forked process."""

import json
import multiprocessing
import os
import sys

import torch

DEVICE = "cuda" if "cuda" in sys.argv else "cpu"
MIB = 1 << 20
PAGED = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=DEVICE)


def run_each(scenarios):
    """Prints the process id of each scenario, by name. Exits with the names of any that fail."""
    # Building an optimizer imports this, which takes seconds.
    __import__("torch._dynamo")

    pids, failed = {}, []
    for scenario in scenarios:
        child = multiprocessing.get_context("fork").Process(target=scenario, name=scenario.__name__)
        child.start()
        child.join()
        pids[scenario.__name__] = child.pid
        failed += [scenario.__name__] if child.exitcode else []
    print(json.dumps(pids))
    sys.exit(f"failed: {failed}" if failed else 0)


class Scenarios(list):
    def __call__(self, scenario):
        self.append(scenario)
        return scenario
