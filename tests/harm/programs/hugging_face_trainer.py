"""`Trainer` evaluates, generates and saves in the middle of a window."""

import tempfile

import torch
import transformers as hf

hf.set_seed(0)
hf.logging.disable_progress_bar()
sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 32, (20, 6))]
with tempfile.TemporaryDirectory() as folder:
    arguments = hf.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=9,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=6,
        predict_with_generate=True,
        generation_max_length=40,
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    )
    trainer = hf.Seq2SeqTrainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda result: {"tokens": int(result.predictions.sum())},
    )
    trainer.remove_callback(hf.PrinterCallback)
    print(trainer.train().training_loss)
print([(entry.get("eval_loss"), entry.get("eval_tokens")) for entry in trainer.state.log_history])
