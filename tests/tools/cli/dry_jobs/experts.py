"""A mixture of experts, whose router decides the sizes of each all-to-all.

torchrun --nproc-per-node 4 experts.py
"""

import torch
import torch.distributed as dist
from common import WIDTH, Decoder, FeedForward, random_tokens, run, token_loss
from torch import nn

EXPERTS, TOP_K = 8, 2


def exchange(rows, sent, received):
    result = rows.new_empty(sum(received), WIDTH)
    dist.all_to_all_single(result, rows.contiguous(), received, sent)
    return result


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, sent, received):
        context.sizes = (received, sent)
        return exchange(rows, sent, received)

    @staticmethod
    def backward(context, gradient):
        return exchange(gradient, *context.sizes), None, None


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(FeedForward() for _ in range(EXPERTS // dist.get_world_size()))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(dim=1).topk(TOP_K)
        order = choices.flatten().argsort()
        sources = order // TOP_K

        # Rows are ranks, and columns are a rank's experts.
        outgoing = torch.bincount(choices.flatten(), minlength=EXPERTS).view(-1, len(self.experts))
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
        sent, received = outgoing.sum(dim=1).tolist(), incoming.sum(dim=1).tolist()

        rows = AllToAll.apply(tokens[sources], sent, received)
        rows = AllToAll.apply(self.run_experts(rows, incoming), received, sent)
        rows = rows * weights.flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, sources, rows).view_as(x)

    def run_experts(self, rows, counts):
        owners = torch.arange(counts.numel(), device=rows.device) % len(self.experts)
        owners = owners.repeat_interleave(counts.flatten())
        results = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            chosen = owners == index
            results[chosen] = expert(rows[chosen])
        return results


def main():
    torch.manual_seed(dist.get_rank())
    model = Decoder(layers=2, feed_forward=Mixture).cuda()
    shared = [each for name, each in model.named_parameters() if ".experts." not in name]
    for parameter in shared:
        dist.broadcast(parameter.detach(), src=0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens, labels = random_tokens(2)
        (token_loss(model(tokens), labels) / dist.get_world_size()).backward()
        for parameter in shared:
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    run(main)
