"""Blocks are traced once if they differ only in what their code does not read, and else apart."""

import copy
import functools
import operator
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from capturing import capture, error_of, linear, mean
from torch import nn


@dataclass
class Settings:
    index: int
    width: int = 16


class Block(nn.Linear):
    def __init__(self, index, use):
        super().__init__(16, 16)
        self.index, self.name, self.use = index, f"block{index}", use
        self.settings, self.space = Settings(index), SimpleNamespace(index=index)
        self.sizes, self.equal = [16, 16], SimpleNamespace(width=16)
        self.closure = lambda: index
        self.register_forward_hook(lambda module, inputs, output: None)

    def forward(self, x):
        return self.use(self, super().forward(x))

    @property
    def depth(self):
        return self.index

    @functools.cache  # noqa: B019
    def remembered(self):
        return self.index


class GoesAround(Block):
    def hidden(self):
        return object.__getattribute__(self, "index")


def traced(layers):
    model = capture(linear(), *layers, linear(), loss_fn=mean)
    return len({id(each.counted) for each in model.layers[1:-1]})


def test_what_is_only_stored_or_equal_does_not_tell_blocks_apart():
    def use(block, x):
        return x[:, : block.sizes[0]].view(-1, block.settings.width)[:, : block.equal.width]

    assert traced([Block(index, use) for index in range(4)]) == 1
    assert traced([torch.compile(Block(index, use), backend="eager") for index in range(3)]) == 1
    assert not {"__getattribute__", "__hash__"} & {*vars(Block), *vars(nn.Linear)}


READS = {
    "attribute": lambda block: block.index,
    "getattr": lambda block: getattr(block, "".join(["in", "dex"])),
    "attrgetter": operator.attrgetter("index"),
    "vars": lambda block: vars(block)["index"],
    "name": lambda block: int(block.name[-1]),
    "copy": lambda block: vars(copy.copy(block))["index"],
    "property": lambda block: block.depth,
    "helper": lambda block: block.settings.index,
    "helper's text": lambda block: int(repr(block.settings)[15]),
    "namespace": lambda block: block.space.index,
    "closure": lambda block: block.closure(),
    "warm cache": lambda block: block.remembered(),
    "around": lambda block: block.hidden(),
}


@pytest.mark.parametrize("kind", READS)
def test_a_block_that_reads_its_index_is_traced_on_its_own(kind):
    read = READS[kind]

    def use(block, x):
        return x.double() if read(block) == 1 else x

    blocks = [(GoesAround if kind == "around" else Block)(index, use) for index in range(2)]
    assert list(map(read, blocks)) == [0, 1]
    assert error_of(traced, blocks).code == "dtype-mismatch"


def test_so_is_one_that_lacks_an_attribute_or_holds_a_tensor():
    def use(block, x):
        return x.to(getattr(block, "kind", x.dtype))

    blocks = [Block(index, use) for index in range(2)]
    blocks[1].unused = [torch.zeros(100)]
    assert traced(blocks) == 2
    del blocks[1].unused
    blocks[1].kind = torch.float64
    assert error_of(traced, blocks).code == "dtype-mismatch"


@pytest.mark.parametrize("when", [lambda x: x.shape[0] == 7, lambda x: x.sum() > 0])
def test_a_read_counts_on_any_path(when):
    def use(block, x):
        return x * block.index if when(x) else x

    assert traced([Block(index, use) for index in range(2)]) == 2


def test_a_read_counts_in_eval_mode():
    def use(block, x):
        return x if block.training or block.index == 0 else x.double()

    model = capture(linear(), *(Block(index, use) for index in range(2)), linear())
    assert "layer `2` differs from training" in model.eval_fault.message


SHARED = {}


def test_a_read_counts_amid_what_another_layer_leaves():
    def leave(x):
        SHARED["value"] = x
        return x

    def use(block, x):
        return x + SHARED["value"] if "value" in SHARED and block.index == 1 else x

    error = error_of(capture, linear(), leave, *(Block(index, use) for index in range(2)), linear())
    assert "layer `3` uses a value that was left by layer `1`" in str(error)
