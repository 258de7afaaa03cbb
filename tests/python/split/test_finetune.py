"""The fine-tuning sample follows one process, also across a kill, and saves a usable model.

It uses a small random model, unless PPC_FINETUNE_MODEL names one.
"""

import contextlib
import io
import os
import re
import runpy
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import ppc
import pytest
import torch
from ranks import outcomes, run
from torch.nn.utils.rnn import pad_sequence

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SAMPLE = Path(__file__).parents[3] / "samples" / "finetune"
LINES = (SAMPLE / "text.txt").read_text().splitlines()
RATE = 5e-5 if "PPC_FINETUNE_MODEL" in os.environ else 3e-3
EPOCHS, STEPS = 3, 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if name := os.environ.get("PPC_FINETUNE_MODEL"):
        return name
    folder = tmp_path_factory.mktemp("model")
    characters = sorted(set("".join(LINES).replace(" ", "Ġ")))
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *characters])}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return str(folder)


class Log(io.StringIO):
    """Kills its process when a line begins in a given way."""

    def __init__(self, fatal):
        super().__init__()
        self.fatal = fatal

    def write(self, text):
        if self.fatal and text.startswith(self.fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write(text)


@dataclass
class Run:
    """What one rank printed, and what ppc drew: the order, and the adapters' first values."""

    curve: dict
    steps: list
    adapters: dict


def finetune(rank, model, lora, out, fatal=None):
    options = ["--model", model, "--lr", str(RATE), *(["--lora", str(lora)] if lora else [])]
    sys.argv = ["finetune.py", str(SAMPLE / "text.txt"), str(out), *options]
    steps, adapters, parallelize = [], {}, ppc.parallelize

    def watched(*arguments, **keywords):
        pipe = parallelize(*arguments, **keywords)
        train_step = pipe.train_step
        adapters.update(
            {name: p.tolist() for name, p in pipe.named_parameters() if "lora_A" in name}
        )

        def watched_step(batch):
            rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
            steps.append([ids[mask.bool()].tolist() for ids, mask in rows])
            return train_step(batch)

        pipe.train_step = watched_step
        return pipe

    with contextlib.redirect_stdout(Log(fatal)) as log, mock.patch("ppc.parallelize", watched):
        runpy.run_path(str(SAMPLE / "finetune.py"), run_name="__main__")
    curve = {}
    for epoch, what, figures in re.findall(r"epoch (\d+) (step \d+|held-out) (.*)", log.getvalue()):
        for name, value in re.findall(r"(\w+) (\S+)", figures):
            curve[int(epoch), what, name] = float(value)
    return Run(curve, steps, adapters)


def batch_of(samples):
    labels = pad_sequence([torch.tensor(each) for each in samples], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def generate(model, tokenizer):
    prompt = tokenizer("A pipeline", return_tensors="pt")
    tokens = model.eval().generate(**prompt, min_new_tokens=12, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0])


@torch.no_grad()
def evaluate(whole, batch):
    output = whole.eval()(**batch)
    labels = batch["labels"][:, 1:]
    is_right = output.logits[:, :-1].argmax(-1) == labels
    return output.loss.item(), is_right[labels >= 0].float().mean().item()


def one_process(model, lora, steps, adapters):
    """The curve of plain PyTorch, and the text that its model then generates."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = tokenizer(LINES)["input_ids"]
    whole = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if lora:
        whole = peft.get_peft_model(whole, peft.LoraConfig(r=lora, task_type="CAUSAL_LM"))
        for name, parameter in whole.named_parameters():
            if "lora_A" in name:
                parameter.data = torch.tensor(adapters[name])
    optimizer = torch.optim.AdamW(whole.parameters(), lr=RATE)
    curve = {}
    for epoch in range(EPOCHS):
        own = steps[epoch * STEPS : (epoch + 1) * STEPS]
        assert sorted([*samples[::10], *(row for rows in own for row in rows)]) == sorted(samples)
        for step, rows in enumerate(own):
            loss = whole.train()(**batch_of(rows)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            curve[epoch, f"step {step}", "loss"] = loss.item()
        figures = evaluate(whole, batch_of(samples[::10]))
        curve[epoch, "held-out", "loss"], curve[epoch, "held-out", "accuracy"] = figures
    return curve, generate(whole, tokenizer)


@dataclass
class Expected:
    lora: int | None
    curve: dict
    text: str
    printed: dict  # by the sample, in the run whose order and adapters the reference took
    out: Path

    def assert_saved_in(self, out):
        kind = peft.AutoPeftModelForCausalLM if self.lora else transformers.AutoModelForCausalLM
        saved = kind.from_pretrained(out / "model", dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
        assert generate(saved, tokenizer) == self.text
        loss, _ = evaluate(saved, batch_of(tokenizer(LINES[::10])["input_ids"]))
        assert loss == pytest.approx(self.curve[EPOCHS - 1, "held-out", "loss"], abs=1e-4)


@pytest.fixture(scope="module", params=[None, 4], ids=["full", "lora"])
def expected(model, request, tmp_path_factory):
    lora, out = request.param, tmp_path_factory.mktemp("out")
    first, second = run(2, finetune, model, lora, out)
    curve, text = one_process(model, lora, first.steps, first.adapters | second.adapters)
    assert abs(curve[EPOCHS - 1, "held-out", "loss"] - curve[0, "held-out", "loss"]) > 1e-3
    return Expected(lora, curve, text, first.curve, out)


def test_it_follows_one_process(expected):
    assert expected.printed == pytest.approx(expected.curve, abs=1e-4)
    expected.assert_saved_in(expected.out)


def test_killed_and_resumed_with_replicas_it_continues_the_curve(model, expected, tmp_path):
    killed, other = outcomes(2, finetune, model, expected.lora, tmp_path, "epoch 2 step 1")
    assert (killed.kind, other.culprit) == ("killed", 0)
    resumed = run(4, finetune, model, expected.lora, tmp_path)[0]
    last_epoch = {key: value for key, value in expected.curve.items() if key[0] == 2}
    assert resumed.curve == pytest.approx(last_epoch, abs=1e-4)
    expected.assert_saved_in(tmp_path)


def test_the_recipe_is_short():
    assert len((SAMPLE / "finetune.py").read_text().splitlines()) < 60
