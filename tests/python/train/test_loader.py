"""The ranks of a replica must get the same batches, and Pipeline.loader gives them those."""

import itertools
import random

import numpy as np
import ppc
import pytest
import torch
import torch.nn.functional as F
from ranks import assert_same_gradients, run
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, Dataset, DistributedSampler

ALONE = {"world_size": 1, "pipeline": 1}


class Augmented(Dataset):
    """A sample starts with its index."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = torch.tensor([index, torch.rand(()), random.random(), np.random.random()]).float()
        return x, x.flip(0)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def pipeline(**settings):
    layers, x = two_layers(), torch.ones(2, 4)
    model = ppc.capture(layers, F.mse_loss, (x, x))
    return ppc.Pipeline(ppc.compile(model, micro=2, accumulation=2, **settings), layers, F.mse_loss)


def rows(batches):
    return [x.tolist() for x, _ in batches]


def indices(batches):
    return [[int(row[0]) for row in batch] for batch in batches]


def seed_by(rank):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)


def two_stages(rank):
    with pipeline(pipeline=2) as pipe:
        seed_by(rank)
        loader = pipe.loader(Augmented(6), shuffle=True)
        for x, y in loader:
            pipe.train_step(x, y)
        x, y = next(iter(DataLoader(Augmented(8), 4, sampler=DistributedSampler(Augmented(8)))))
        with pytest.raises(ppc.Error, match=r"different values for the field `x`(.|\n)*loader"):
            pipe.train_step(x, y)


def two_replicas(rank):
    results = {}
    with pipeline(pipeline=1) as pipe:
        loader = pipe.loader(Augmented(9), shuffle=True)
        results["epochs"] = [rows(loader) for _ in range(2)]

        # The second step has one sample, so one replica has none.
        samples = [(x, x) for x in torch.randn(9, 4)]
        reference = two_layers()
        for (x, y), (whole, _) in zip(pipe.loader(samples), DataLoader(samples, 8), strict=True):
            pipe.train_step(x, y)
            F.mse_loss(reference(whole), whole).backward()
            assert_same_gradients(pipe, reference)
        whole = torch.stack([x for x, _ in samples])
        loss = pipe.evaluate(pipe.loader(samples, training=False))
        torch.testing.assert_close(loss, F.mse_loss(reference(whole), whole).detach())
    for name, settings in {
        "drop": {"last_batch": "drop"},
        "exact": {"samples": 11, "sharding": "exact"},
        "padded": {"samples": 11},
    }.items():
        with pipeline(pipeline=1, **settings) as pipe:
            batches = list(pipe.loader(Augmented(11)))
            for x, y in batches:
                pipe.train_step(x, y)
            results[name] = indices(rows(batches))
    return results


def on_two_ranks(rank):
    results = two_replicas(rank)
    two_stages(rank)
    return results


def test_replicas_get_their_shares_and_stages_the_same_batches():
    first, second = run(2, on_two_ranks)
    for own, other in zip(first["epochs"], second["epochs"], strict=True):
        assert [len(each) for each in own + other] == [4, 1, 4, 0]
        assert sorted(itertools.chain(*indices(own + other))) == list(range(9))
        assert len({number for batch in own + other for row in batch for number in row[1:]}) == 27
    assert indices(first["epochs"][0]) != indices(first["epochs"][1])
    assert (first["drop"], second["drop"]) == ([[0, 2, 4, 6], [8, 10]], [[1, 3, 5, 7], []])
    assert (first["exact"][1], second["exact"][1]) == ([8, 10], [9])
    assert (first["padded"][1], second["padded"][1]) == ([8, 10], [9, 0])


@pytest.fixture
def pipe():
    with pipeline(**ALONE, samples=10) as made:
        yield made


def test_batches_do_not_depend_on_the_global_generators_or_the_workers(pipe):
    seed_by(1)
    expected = [random.random(), np.random.random(), torch.rand(())]
    seed_by(1)
    loader = pipe.loader(Augmented(10), shuffle=True)
    epochs = [rows(loader), rows(loader)]
    assert [random.random(), np.random.random(), torch.rand(())] == expected
    loader = pipe.loader(Augmented(10), shuffle=True, num_workers=1, persistent_workers=True)
    loader.set_epoch(0)
    assert [rows(loader), rows(loader)] == epochs
    assert rows(pipe.loader(Augmented(10), shuffle=True, seed=1)) != epochs[0]


@pytest.mark.parametrize("steps", [0, 2, 3, 4])
def test_a_loader_resumes(pipe, steps):
    def rest(loader):
        return (batch for _ in range(loader.epoch, 2) for batch in loader)

    first, resumed = (pipe.loader(Augmented(10), shuffle=True, seed=seed) for seed in (5, 6))
    batches = rest(first)
    assert len(rows(itertools.islice(batches, steps))) == steps
    resumed.load_state_dict(first.state_dict())
    expected = rows(batches)
    assert len(expected) == 2 * len(first) - steps
    assert rows(rest(resumed)) == expected


def test_a_pass_that_was_left_is_followed_by_a_whole_new_one(pipe):
    loader, reference = (pipe.loader(Augmented(10), shuffle=True) for _ in range(2))
    next(iter(loader))
    rows(reference)
    assert rows(loader) == rows(reference)


def test_a_loader_that_is_made_anew_goes_on_to_the_next_epoch(pipe):
    loader = pipe.loader(Augmented(10), shuffle=True)
    epochs = [rows(loader) for _ in range(3)]
    loader.set_epoch(0)
    assert [rows(pipe.loader(Augmented(10), shuffle=True)) for _ in range(3)] == epochs


def test_a_checkpoint_keeps_the_place_of_a_loader(pipe, tmp_path):
    loader = pipe.loader(Augmented(10), shuffle=True)
    rows(loader)
    batches = iter(loader)
    next(batches)
    ppc.save_checkpoint(tmp_path, pipe, extra={"step": 4})
    expected = rows(batches) + rows(loader)
    for made_first in (True, False):
        with pipeline(**ALONE, samples=10) as again:
            early = again.loader(Augmented(10), shuffle=True) if made_first else None
            assert ppc.load_checkpoint(tmp_path, again) == {"step": 4}
            resumed = early or again.loader(Augmented(10), shuffle=True)
            assert rows(resumed) + rows(resumed) == expected


def test_refusals(pipe):
    for arguments, text in [
        ({"dataset": ChainDataset([])}, "data_rank"),
        ({"dataset": []}, "makes no batch"),
        ({"dataset": Augmented(11)}, "samples=11"),
        ({"batch_size": 3}, "microbatches of 2"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"drop_last": True}, "last_batch"),
        ({"sampler": range(3)}, "your own DataLoader"),
    ]:
        with pytest.raises(ppc.Error, match=text):
            pipe.loader(**{"dataset": Augmented(10), **arguments})
    with pytest.raises(ppc.Error, match="samples=12"):
        pipe.loader(Augmented(10)).load_state_dict(pipe.loader(Augmented(12)).state_dict())
