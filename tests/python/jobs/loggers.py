"""Scenarios that run the manual's lines for Trainer and Lightning, with TensorBoard loggers."""

import lightning
import torch
from forking import Scenarios
from lightning.pytorch.loggers import TensorBoardLogger
from manual import line_for
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainingArguments
from transformers.integrations import TensorBoardCallback

import vramscope

scenario = Scenarios()


def samples():
    return [{"inputs": torch.ones(256)}] * 120


@scenario
def with_trainer():
    """It leaks 4 KiB a step."""
    vramscope.install(metrics_file=None)
    kept = []

    class Model(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            kept.append(outputs.detach())
            return {"loss": outputs.sum()}

    args = TrainingArguments(
        "output", per_device_train_batch_size=4, num_train_epochs=1, logging_steps=10
    )
    args._n_gpu = 1
    board = TensorBoardCallback(SummaryWriter("trainer"))
    trainer = Trainer(Model(256, 256), args, train_dataset=samples(), callbacks=[board])
    exec(line_for("Trainer"), {"vramscope": vramscope, "trainer": trainer})
    trainer.train()


@scenario
def with_lightning():
    """It is healthy, although Lightning makes a tensor of every figure."""
    vramscope.install(metrics_file=None)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(256, 256)

        def training_step(self, batch):
            exec(line_for("Lightning"), {"vramscope": vramscope, "self": self})
            return self.layer(batch["inputs"]).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logger = TensorBoardLogger(".", name="", version="lightning")
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=logger, log_every_n_steps=10)
    trainer.fit(Model(), DataLoader(samples(), 4))
