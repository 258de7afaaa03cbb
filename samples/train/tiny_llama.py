"""Trains a tiny Llama from scratch, offline: torchrun --nproc-per-node 2 tiny_llama.py TEXT OUT"""

import argparse
from pathlib import Path

import ppc
import torch
import transformers as hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="one sample on each line; the first 3 are held out")
parser.add_argument("out", type=Path, help="a folder for the trained model")
parser.add_argument("--pipeline", type=int, default=2)
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--zero", type=int, default=0)
args = parser.parse_args()
hf.logging.disable_progress_bar()

tokenizer = hf.ByT5Tokenizer()  # A token for each byte, so there is nothing to download.
collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
data = [tokenizer(line) for line in args.text.read_text().splitlines() if line]
held_out, train = data[:3], data[3:]

torch.manual_seed(0)
config = hf.LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
)
model = hf.LlamaForCausalLM(config)

pipe = ppc.parallelize(
    model,
    example=collate(train[:2]),
    pipeline=args.pipeline,
    tensor=args.tensor,
    zero=args.zero,
    micro=2,
    global_batch=8,
)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
loader = pipe.loader(train, shuffle=True, collate_fn=collate)
is_first = torch.distributed.get_rank() == 0

for epoch in range(4):
    for batch in loader:
        loss = pipe.train_step(batch)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    held_out_loss = pipe.evaluate(pipe.loader(held_out, training=False, collate_fn=collate))
    if is_first:
        print(f"epoch {epoch}: last training loss {loss:.4f}, held-out loss {held_out_loss:.4f}")

pipe.save_pretrained(args.out)
if is_first:
    tokenizer.save_pretrained(args.out)
    saved = hf.AutoModelForCausalLM.from_pretrained(args.out)
    print(f"the saved model, in one process: held-out loss {saved(**collate(held_out)).loss:.4f}")
