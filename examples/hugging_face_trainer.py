"""Hugging Face's Trainer, with one callback: `python examples/hugging_face_trainer.py`."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from otelprof.transformers import OtelprofCallback

model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=32))
data = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 80
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=10, save_strategy="no", report_to=[])
    Trainer(model, arguments, train_dataset=data, callbacks=[OtelprofCallback()]).train()
