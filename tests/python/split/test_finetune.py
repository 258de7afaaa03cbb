"""The fine-tuning sample follows one process, also across a kill.

It uses a small random model, unless PPC_FINETUNE_MODEL names one such as distilbert/distilgpt2.
"""

import contextlib
import io
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
from ranks import outcomes, run

transformers = pytest.importorskip("transformers")

SAMPLE = Path(__file__).parents[3] / "samples" / "finetune"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if name := os.environ.get("PPC_FINETUNE_MODEL"):
        return name
    folder = tmp_path_factory.mktemp("model")
    characters = sorted(set((SAMPLE / "text.txt").read_text().replace(" ", "Ġ")))
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *characters])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_layer=2, n_embd=16, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


class Log(io.StringIO):
    """Kills its process when a step is reported."""

    def __init__(self, fatal_step):
        super().__init__()
        self.fatal = f"step {fatal_step} "

    def write(self, text):
        if text.startswith(self.fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write(text)


def finetune(rank, model, arguments, fatal_step=None):
    rate = [] if "PPC_FINETUNE_MODEL" in os.environ else ["--lr", "0.01"]
    sys.argv = ["finetune.py", str(SAMPLE / "text.txt"), "--model", model, *rate, *arguments]
    with contextlib.redirect_stdout(Log(fatal_step)) as log:
        runpy.run_path(str(SAMPLE / "finetune.py"), run_name="__main__")
    return {
        int(step): float(loss)
        for step, loss in re.findall(r"step (\d+) loss (\S+)", log.getvalue())
    }


@pytest.fixture(scope="module")
def expected(model):
    curve = run(1, finetune, model, ["--single"])[0]
    assert len(curve) == 10 and curve[10] < curve[1] - 0.1
    return curve


def test_it_follows_one_process(model, expected):
    assert run(2, finetune, model, ["--schedule", "zb_v"])[0] == pytest.approx(expected, abs=1e-4)


def test_killed_and_resumed_with_replicas_it_continues_the_curve(model, expected, tmp_path):
    arguments = ["--checkpoints", str(tmp_path), "--save-every", "6"]
    killed, other = outcomes(2, finetune, model, arguments, 7)
    assert (killed.kind, other.culprit) == ("killed", 0)
    resumed = run(4, finetune, model, arguments)[0]
    assert resumed == pytest.approx({step: expected[step] for step in range(7, 11)}, abs=1e-4)
