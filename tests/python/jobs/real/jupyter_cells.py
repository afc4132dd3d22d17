"""Runs cells in a Jupyter kernel, waits for output on both streams, and shuts the kernel down."""

import json
import os

from jupyter_client import KernelManager

TRAIN = """
for _ in range(20):
    losses.append(train_step(model, optimizer, *torch.randn(2, 8, 32).to(device())).detach())
"""
CELLS = [
    """
import torch
from common import device, network, train_step
model = network().to(device())
optimizer, losses = torch.optim.Adam(model.parameters()), []
""",
    TRAIN,
    """
with torch.no_grad():
    for _ in range(12):
        model(torch.randn(8, 32).to(device()))
""",
    TRAIN,
    "print(torch.cuda.get_allocator_backend(), end='')",
]
written = {"stdout": "", "stderr": ""}

# A kernel that sees this variable leaves the output of native code out of the notebook.
os.environ.pop("PYTEST_CURRENT_TEST", None)
kernel = KernelManager(transport="ipc", shutdown_wait_time=300)
kernel.start_kernel(extra_arguments=["--HistoryManager.enabled=False"])
client = kernel.client()
try:
    client.start_channels()
    client.wait_for_ready()
    for cell in CELLS:
        reply = client.execute(cell, reply=True)["content"]
        assert reply["status"] == "ok", reply
    while not all(written.values()):
        message = client.get_iopub_msg(timeout=120)
        if message["msg_type"] == "stream":
            written[message["content"]["name"]] += message["content"]["text"]
finally:
    client.stop_channels()
    kernel.shutdown_kernel()
print(json.dumps({"backend": written["stdout"], "shown": written["stderr"]}))
