"""A DeepSpeed pipeline of two stages with tied embeddings, in fp16 with dynamic loss scaling.

deepspeed --num_gpus 4 deepspeed_fp16_pipeline.py
"""

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

VOCABULARY, WIDTH, LENGTH = 32000, 2048, 512


def logits_of(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


deepspeed.init_distributed("nccl")
layers = [
    TiedLayerSpec("embedding", nn.Embedding, VOCABULARY, WIDTH),
    *(LayerSpec(nn.TransformerEncoderLayer, WIDTH, 16, batch_first=True) for _ in range(4)),
    TiedLayerSpec("embedding", nn.Embedding, VOCABULARY, WIDTH, forward_fn=logits_of),
]
model = PipelineModule(layers, num_stages=2, loss_fn=token_loss)
torch.manual_seed(0)
tokens = torch.randint(VOCABULARY, (128, LENGTH + 1))
data = torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])
engine, *_ = deepspeed.initialize(
    model=model,
    model_parameters=model.parameters(),
    training_data=data,
    config={
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
        "fp16": {"enabled": True, "initial_scale_power": 12},
        "gradient_clipping": 1.0,
        "steps_per_print": 1,
    },
)
for _ in range(3):
    engine.train_batch()
loss = engine.eval_batch(iter(torch.utils.data.DataLoader(data, batch_size=2)))
print(f"validation loss {loss.item():.3f}")
