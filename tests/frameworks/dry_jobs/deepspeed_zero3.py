"""A Llama under ZeRO-3: sharded as it is built, trained in bf16, saved and resumed.

deepspeed --num_gpus 2 deepspeed_zero3.py
"""

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, LENGTH, MICRO = 32000, 1024, 2
CONFIG = {
    "train_micro_batch_size_per_gpu": MICRO,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "overlap_comm": True},
    "gradient_clipping": 1.0,
}


def train(engine, until):
    while engine.global_steps < until:
        tokens = torch.randint(VOCABULARY, (MICRO, LENGTH)).cuda()
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()


deepspeed.init_distributed("nccl")
sizes = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=2,
    num_attention_heads=16,
    num_key_value_heads=4,
    use_cache=False,
)
with deepspeed.zero.Init(config_dict_or_path=CONFIG):
    model = LlamaForCausalLM(sizes)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
train(engine, until=2)
engine.save_checkpoint("checkpoint")
engine.load_checkpoint("checkpoint")
train(engine, until=3)
