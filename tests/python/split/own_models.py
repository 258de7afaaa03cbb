"""Models as people write them for one process."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

WIDTH, WORDS = 12, 30


class Block(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index = index
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None):
        h = self.mix(self.norm(x)).tanh()
        if mask is not None:
            h = (mask.softmax(-1) @ h).tanh()
        return x + h


class Gpt(nn.Module):
    """Its positions and its head's weight are used in its own forward."""

    def __init__(self, block=Block):
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.randn(16, WIDTH))
        self.blocks = nn.ModuleList(block(index) for index in range(4))
        self.norm = nn.LayerNorm(WIDTH)

    def body(self, x, ids):
        length = ids.shape[1]
        mask = torch.full((length, length), -1e9).triu(1)
        for block in self.blocks:
            x = block(x, mask)
        return x

    def more_loss(self):
        return 0

    def forward(self, ids, targets):
        rows, length = ids.size()
        assert length <= 16
        x = self.body(self.tokens(ids) + self.places[:length], ids)
        logits = F.linear(self.norm(x), self.tokens.weight)
        loss = F.cross_entropy(logits.view(rows * length, -1), targets.reshape(-1), ignore_index=-1)
        return logits, loss + self.more_loss()


def text(rows=5, length=7):
    generator = torch.Generator().manual_seed(length)
    ids, targets = torch.randint(WORDS, (2, rows, length), generator=generator)
    targets[0, 2:] = -1
    return ids, targets


class ResidualsOutside(Gpt):
    def __init__(self):
        super().__init__(lambda _: nn.ModuleList([Block(), nn.Linear(WIDTH, WIDTH)]))

    def body(self, x, ids):
        for first, second in self.blocks:
            x = first(x) + x
            x += second(x.tanh())
        return x


class Dense(Gpt):
    """Every block's output reaches the head, through a tensor that starts as data."""

    def body(self, x, ids):
        gathered = torch.zeros(4, *x.shape)
        for index, block in enumerate(self.blocks):
            x = block(x + gathered.sum(0))
            gathered[index] = x
        return gathered.mean(0)


class SharedBlock(Gpt):
    def body(self, x, ids):
        for _ in range(3):
            x = self.blocks[0](x)
        return x


class Checkpointed(Gpt):
    def body(self, x, ids):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=block.index % 2 == 0)
        return x


class CheckpointedInPairs(Gpt):
    def body(self, x, ids):
        return checkpoint_sequential(list(self.blocks), 2, x, use_reentrant=False)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Reversed(Gpt):
    def body(self, x, ids):
        first = Reversal.apply(x)
        for block in self.blocks:
            x = Reversal.apply(block(x))
        return x + first


class Checked(Gpt):
    def body(self, x, ids):
        for block in self.blocks:
            x = block(x)
            assert not x.isnan().any()
        return x


class SharingBlock(Block):
    def forward(self, x, shared):
        shared.setdefault("first", self.mix(x))
        return super().forward(x) * shared["first"].sigmoid()


class SharesADict(Gpt):
    def __init__(self):
        super().__init__(SharingBlock)

    def body(self, x, ids):
        shared = {}
        for block in self.blocks:
            x = block(x, shared)
        return x


class Hooked(Gpt):
    """Its hooks collect what the head reads."""

    def __init__(self):
        super().__init__()
        self.seen = []
        for block in self.blocks:
            block.mix.register_forward_hook(self.collect)

    def collect(self, module, inputs, output):
        self.seen.append(output)

    def body(self, x, ids):
        self.seen = []
        return super().body(x, ids) + self.seen[1]


class Penalized(Gpt):
    def more_loss(self):
        return 0.01 * sum(each.square().sum() for each in self.blocks[1].parameters())


class Experts(nn.Module):
    """It leaves its auxiliary loss in an attribute, and its sizes depend on the data."""

    def __init__(self, index):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, mask):
        flat = x.flatten(0, 1)
        scores = self.gate(flat).softmax(-1)
        weight, chosen = scores.max(-1)
        self.aux_loss = (F.one_hot(chosen, 3).float().mean(0) * scores.mean(0)).sum()
        output = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            if (picked := chosen == index).any():
                output[picked] += expert(flat[picked]) * weight[picked, None]
        return x + output.view_as(x)


class Moe(Gpt):
    def __init__(self):
        super().__init__(Experts)

    def more_loss(self):
        return 0.3 * sum(block.aux_loss for block in self.blocks) if self.training else 0


class Convolutions(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU(True)
        )


class Down(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = Convolutions(inputs, outputs)

    def forward(self, x):
        return self.body(F.max_pool2d(x, 2))


class Up(Down):
    def forward(self, x, skip):
        return self.body(torch.cat([F.interpolate(x, size=skip.shape[2:]), skip], 1))


class UNet(nn.Module):
    """With no list of blocks, and no loss."""

    def __init__(self):
        super().__init__()
        self.first = Convolutions(3, 4)
        self.down1, self.down2 = Down(4, 6), Down(6, 8)
        self.up1, self.up2 = Up(14, 6), Up(10, 4)
        self.last = nn.Conv2d(4, 3, 1)

    def forward(self, image):
        x1 = self.first(image)
        x2 = self.down1(x1)
        x = self.up2(self.up1(self.down2(x2), x2), x1)
        return image + self.last(x)


class FlagBlock(Block):
    def forward(self, x, notes):
        if self.index == 0:
            notes["scale"] = 3.0
        return super().forward(x) * notes.get("scale", 1.0)


class PassesAFlag(SharesADict):
    def __init__(self):
        Gpt.__init__(self, FlagBlock)


class Counts(Gpt):
    steps = 0

    def body(self, x, ids):
        self.steps += 1
        return super().body(x, ids) * (2 if self.steps > 100 else 1)


class Mixup(Gpt):
    def body(self, x, ids):
        share = random.random()
        return super().body(x * share, ids) / share


class DropsLayers(Gpt):
    def body(self, x, ids):
        for block in self.blocks:
            x = x if torch.rand(()) < 0.1 else block(x)
        return x


class ReadsANumber(Gpt):
    def body(self, x, ids):
        return super().body(x, ids) / x.norm().item()


class SharesStatistics(SharedBlock):
    def __init__(self):
        super().__init__(lambda _: nn.Sequential(nn.BatchNorm1d(7), Block()))


class Pruning(Block):
    def forward(self, x, mask):
        return super().forward(x)[:, self.norm(x).mean((0, 2)) > 0]


class PrunesTokens(Gpt):
    def __init__(self):
        super().__init__(Pruning)

    def body(self, x, ids):
        return x + super().body(x, ids).sum(1, keepdim=True)


class Advancing(Block):
    def forward(self, x, position):
        position += 1
        return super().forward(x) * position


class WritesToData(Gpt):
    def __init__(self):
        super().__init__(Advancing)

    def body(self, x, ids):
        position = torch.zeros(())
        for block in self.blocks:
            x = block(x, position)
        return x


COLLECTED = []


class Collecting(Block):
    def forward(self, x, mask):
        COLLECTED.append(self.mix(x).square().mean())
        return super().forward(x, mask)


class ClearsAtTheEnd(Gpt):
    def __init__(self):
        super().__init__(Collecting)

    def more_loss(self):
        total = sum(COLLECTED)
        COLLECTED.clear()
        return total


class HasAGenerator(Gpt):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def forward(self, ids, targets):
        if self.generator.random() < 0.01:
            ids, targets = ids.flip(1), targets.flip(1)
        return super().forward(ids, targets)


class HooksLate(Gpt):
    def body(self, x, ids):
        output = super().body(x, ids)
        x.register_hook(lambda gradient: 0.1 * gradient)
        return output


class NoisyLater(Gpt):
    noise = 0

    def body(self, x, ids):
        mask = torch.zeros(ids.shape[1], ids.shape[1])
        mask = mask + self.noise * torch.randn(mask.shape) if self.noise else mask
        for block in self.blocks:
            x = block(x, mask)
        return x


class AddsASum(Gpt):
    """As a variational autoencoder does."""

    def forward(self, ids, targets):
        z = self.blocks[0](self.tokens(ids))
        penalty = 0.01 * z.square().sum()
        for block in self.blocks[1:]:
            z = block(z)
        logits = F.linear(z, self.tokens.weight)
        return logits, F.cross_entropy(logits.mT, targets, ignore_index=-1) + penalty


class TwoHeads(Gpt):
    """It forms one term of the loss before it calls the other head."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(WIDTH, 1)
        self.register_buffer("weights", torch.rand(WORDS))

    def forward(self, ids, targets):
        x = self.norm(self.body(self.tokens(ids), ids))
        logits = F.linear(x, self.tokens.weight)
        loss = F.cross_entropy(logits.mT, targets, self.weights, ignore_index=-1)
        return logits, loss + F.mse_loss(self.score(x[:, 0]), ids[:, :1] / WORDS)


class CountsActivations(Gpt):
    def body(self, x, ids):
        count = len(x[x > 0])
        return super().body(x, ids) / count


class BranchesOnData(Gpt):
    def body(self, x, ids):
        first = x
        x = super().body(x, ids)
        return x + first if (ids == WORDS - 1).all() else x


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class DoublingBlock(Block):
    def forward(self, x, mask):
        return Doubling.apply(super().forward(x, mask))


class EndsInFunctions(Gpt):
    def __init__(self):
        super().__init__(DoublingBlock)


def is_rare(ids):
    return bool((ids == WORDS - 1).all())


class PartsFromItsSkip(Gpt):
    def body(self, x, ids):
        x = skip = self.blocks[0](x)
        x = x * 2 if is_rare(ids) else x
        for block in self.blocks[1:]:
            x = block(x)
        return x + skip


class ChangesWhatBlocksShare(Gpt):
    def body(self, x, ids):
        mask = x @ x.mT
        for index, block in enumerate(self.blocks):
            mask = mask * 2 if index == 2 and is_rare(ids) else mask
            x = block(x, mask)
        return x


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, ids):
        for block in self.blocks:
            x = block(x)
        return x * 2 if is_rare(ids) else x


class ChangesAResult(Gpt):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def body(self, x, ids):
        encoded = self.encoder(x, ids)
        return super().body(encoded.tanh(), ids) + encoded
