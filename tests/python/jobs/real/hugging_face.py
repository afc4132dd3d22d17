"""Hugging Face's Trainer with memory metrics: 3 epochs of 10 batches, each followed by 4 more."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from common import LEAK, finish


class LoggingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        if model.training:
            predictions.append(outputs.logits.detach())
        return (loss, outputs) if return_outputs else loss


def texts(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (count, 16))]


predictions = []
config = GPT2Config(vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2)
trainer = (LoggingTrainer if LEAK else Trainer)(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        output_dir="output",
        num_train_epochs=3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        logging_steps=4,
        skip_memory_metrics=False,
        disable_tqdm=True,
        report_to=[],
    ),
    train_dataset=texts(40),
    eval_dataset=texts(16),
)
finish(**trainer.train().metrics)
