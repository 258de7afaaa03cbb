"""The Hugging Face Trainer, in bf16, with evaluation and checkpoints.

accelerate launch --multi_gpu --num_processes 2 trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCABULARY, LENGTH = 32000, 1024


def documents(count):
    rows = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in rows
    ]


arguments = TrainingArguments(
    output_dir="output",
    bf16=True,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=4,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    save_total_limit=1,
)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=2,
    num_attention_heads=16,
    num_key_value_heads=4,
)
trainer = Trainer(
    LlamaForCausalLM(config), arguments, train_dataset=documents(64), eval_dataset=documents(7)
)
trainer.train()
trainer.save_model("final")
