"""Lightning: 2 batches of sanity check, then 3 epochs of 10 batches and 4 of validation."""

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from common import LEAK, finish, network, pairs


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.outputs = network(), []

    def training_step(self, batch, index):
        outputs = self.model(batch[0])
        loss = mse_loss(outputs, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.outputs.append(outputs.detach())
        return loss

    def on_train_epoch_end(self):
        if not LEAK:
            self.outputs.clear()

    def validation_step(self, batch, index):
        self.log("validation_loss", mse_loss(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(
    max_epochs=3,
    devices=1,
    logger=CSVLogger("logs"),
    log_every_n_steps=5,
    callbacks=[DeviceStatsMonitor(cpu_stats=False)] if torch.cuda.is_available() else [],
    gradient_clip_val=1.0,
    enable_progress_bar=False,
)
trainer.fit(Regression(), DataLoader(pairs(80), 8), DataLoader(pairs(32), 8))
finish(steps=trainer.global_step)
