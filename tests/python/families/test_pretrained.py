"""Pretrained T5 and ViT follow one process for five steps. `tools/dev test-pretrained` runs it."""

import os

import ppc
import pytest
import torch
from ranks import run

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(
    os.environ.get("PPC_DOWNLOAD") != "1", reason="needs PPC_DOWNLOAD=1"
)

T5, VIT = "google-t5/t5-small", "google/vit-base-patch16-224"
STEPS = 5
SENTENCES = [
    ("Save often.", "Speichere oft."),
    ("The last batch is often short.", "Der letzte Stapel ist oft kurz."),
    ("Gradients travel the other way.", "Gradienten wandern in die andere Richtung."),
    ("When two ranks wait for each other, the job hangs.", "Wenn beide warten, hängt der Auftrag."),
    ("Shapes must agree.", "Die Formen müssen übereinstimmen."),
    ("Padding carries no weight in the loss.", "Die Füllung zählt nicht."),
]


def translations():
    """Both lengths change from step to step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    samples = [
        tokenizer(f"translate English to German: {english}", text_target=german)
        for english, german in SENTENCES
    ]
    return [collate((samples * 2)[step : step + 3]) for step in range(STEPS)]


def images():
    """The same ones in each step, so that the loss shows what was learnt."""
    pixels = torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": pixels, "labels": torch.tensor([1, 20, 300])}] * STEPS


def load(name):
    if name == T5:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
        return model.train(), translations()
    return transformers.AutoModelForImageClassification.from_pretrained(name).train(), images()


def train(parameters, step, batches):
    optimizer = torch.optim.SGD(parameters, lr=1e-3, momentum=0.9)
    losses = []
    for batch in batches:
        losses.append(step(batch).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def in_one_process(name):
    model, batches = load(name)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        return loss

    losses = train(model.parameters(), step, batches)
    assert model(**batches[0]).loss < losses[0] - 0.01
    return losses


def in_a_pipeline(rank, name):
    model, batches = load(name)
    with ppc.parallelize(model, example=batches[0], pipeline=2, micro=2, accumulation=2) as pipe:
        return train(pipe.parameters(), pipe.train_step, batches)


@pytest.mark.parametrize("name", [T5, VIT])
def test_it_follows_one_process(name):
    expected = in_one_process(name)
    for losses in run(2, in_a_pipeline, name):
        assert losses == pytest.approx(expected, abs=1e-4)
