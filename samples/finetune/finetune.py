"""Fine-tunes a language model, and resumes: torchrun --nproc-per-node 2 finetune.py TEXT OUT"""

import argparse
from pathlib import Path
from typing import Any

import peft
import ppc
import torch
import transformers as hf


def accuracy(output: Any, batch: Any) -> dict[str, torch.Tensor]:
    guesses, labels = output.logits[:, :-1].argmax(-1), batch["labels"][:, 1:]
    return {"accuracy": (guesses == labels).sum() / (labels != -100).sum()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="one sample on each line; every tenth is held out")
parser.add_argument("out", type=Path, help="a folder for the checkpoints and the trained model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lora", type=int, metavar="RANK")
parser.add_argument("--lr", type=float, default=5e-5)
args = parser.parse_args()

tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
data = [tokenizer(line, truncation=True) for line in args.text.read_text().splitlines() if line]
held_out, train = data[::10], [sample for i, sample in enumerate(data) if i % 10]

torch.manual_seed(0)
with torch.device("meta"):  # Each rank loads only its own weights.
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(args.model)).float()
if args.lora:
    model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, task_type="CAUSAL_LM"))
plan: Any = {"pipeline": 2, "micro": 2, "global_batch": 8, "schedule": "zb_v"}
example = collate(train[:2])
pipe = ppc.parallelize(model, example=example, pretrained=args.model, metrics=accuracy, **plan)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=args.lr)
loader = pipe.loader(train, shuffle=True, collate_fn=collate)
say = print if torch.distributed.get_rank() == 0 else lambda _: None

if saved := sorted(args.out.glob("epoch-*/.metadata")):  # Only a complete checkpoint has it.
    ppc.load_checkpoint(saved[-1].parent, pipe, optimizer)
for epoch in range(loader.epoch, 3):
    for step, batch in enumerate(loader):
        loss, _ = pipe.train_step(batch)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"epoch {epoch} step {step} loss {loss:.6f}")
    saving = ppc.save_checkpoint(args.out / f"epoch-{epoch:04}", pipe, optimizer, background=True)
    loss, metrics = pipe.evaluate(pipe.loader(held_out, training=False, collate_fn=collate))
    say(f"epoch {epoch} held-out loss {loss:.6f} accuracy {metrics['accuracy']:.6f}")
    saving.wait()

pipe.save_pretrained(args.out / "model")
if torch.distributed.get_rank() == 0:
    tokenizer.save_pretrained(args.out / "model")
