"""Checks from within a dry run, on two ranks, what a script may take for granted on GPUs."""

import copy
import os
import pickle
import resource
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
device = torch.device("cuda", rank)


def everyones(number):
    numbers = [None, None]
    dist.all_gather_object(numbers, number)
    return numbers


def devices():
    assert (torch.cuda.device_count(), dist.get_backend()) == (2, "nccl")
    assert torch.cuda.get_device_properties(0).total_memory == 80 << 30
    x = torch.ones(3, device=torch.cuda.current_device())
    assert (x.device, x.is_cuda, x.type()) == (device, True, "torch.cuda.FloatTensor")
    assert x.cuda() is x and x.to(device) is x and x.cpu().device.type == "cpu"
    assert [each.device for each in (x + 1, x.new_tensor([1]), copy.deepcopy(x))] == [device] * 3
    assert torch.tensor([1], pin_memory=True).is_pinned() and not torch.ones(1).is_pinned()
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.tensor([2], device="cuda")))
    thread.start()
    thread.join()
    assert made[0].device == device


def errors_of_a_gpu():
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(x.cpu())
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(2)
    with pytest.raises(RuntimeError):
        torch.empty(4096, 64, device=device) @ torch.empty(65, 4096, device=device)


def generators():
    draws = [
        torch.rand(2, device=device, generator=torch.Generator("cuda").manual_seed(seed)).tolist()
        for seed in (1, 1, 2)
    ]
    assert draws[0] == draws[1] != draws[2]
    host = torch.get_rng_state()
    torch.randn(5, device=device)
    assert torch.equal(host, torch.get_rng_state())


def autocast():
    x = torch.randn(64, 4096, device=device)
    with torch.autocast("cuda"):
        y = F.linear(x, x)
        dtypes = [y.dtype, F.layer_norm(y, (64,)).dtype, y.softmax(-1).dtype, y.sum().dtype]
    assert dtypes == [torch.float16, torch.float32, torch.float32, torch.float32]


def true_values():
    lengths = torch.full((4096,), rank + 1, device=device)
    dist.all_reduce(lengths)
    assert lengths.sum().item() == 3 * 4096
    mask = torch.ones(64, 4096, device=device)
    mask[lengths.expand(64, -1).cumsum(1) > 30] = 0
    assert mask.sum().item() == 64 * 10
    assert everyones(b"x" * (3 << 20) + bytes([rank]))[1][-2:] == b"x\1"


def true_values_in_parts():
    labels, weights = torch.ones(8, 2048, dtype=torch.long), torch.ones(8, 2048, device=device)
    labels[:, :512], weights[:, 1500:] = -100, 0
    assert ((labels != -100).sum().item(), weights.sum().item()) == (8 * 1536, 8 * 1500)
    sparse = torch.zeros(2048, 2048, dtype=torch.bool)
    sparse[0, :5] = True
    assert len(sparse.nonzero()) == 5
    padded = torch.zeros(2000, dtype=torch.long)
    padded[3] = 7
    assert [each.sum().item() for each in everyones(padded)] == [7, 7]
    counts = torch.ones(3_000_000, dtype=torch.long).cumsum(0)
    assert torch.equal(counts, torch.arange(1, 3_000_001))
    assert torch.ones(4096).view(torch.int32)[0].item() == 0x3F800000
    save_file({"ones": torch.ones(100_000, dtype=torch.long)}, f"ones-{rank}")
    assert load_file(f"ones-{rank}")["ones"].sum().item() == 100_000


def stand_ins():
    torch.manual_seed(0)
    model = nn.Linear(4096, 4096, device=device)
    loss = model(torch.ones(64, 4096, device=device)).mean()
    assert len(set(everyones(loss.item()))) == 2  # read: although the data is the same
    assert torch.tensor([loss.detach(), 64])[0].item() > 0  # read
    loss.backward()
    flat = torch.cat([model.weight.grad.flatten()] * 2)
    for part, distinct in zip(flat.chunk(2), (2, 1), strict=True):
        dist.all_reduce(part)
        assert len(set(everyones(flat.norm().item()))) == distinct  # read
    nn.init.trunc_normal_(model.weight)
    assert not ((model.weight < -2) | (model.weight > 2)).any()  # read


def large_files():
    weights = {"large": torch.randn(1 << 15, 1 << 15, device=device), "ids": torch.arange(1 << 18)}
    with torch.inference_mode():
        weights["large"].t().reshape(-1).to(torch.float16)
    torch.save(weights, f"{rank}.pt")
    save_file(weights, f"{rank}.safetensors")
    assert max(os.stat(f"{rank}.{kind}").st_blocks for kind in ("pt", "safetensors")) < 1 << 13
    copies = [torch.load(f"{rank}.pt"), pickle.loads(pickle.dumps(weights))]
    copies.append(load_file(f"{rank}.safetensors", device=rank))
    for each in copies:
        assert (each["large"].shape, each["large"].device) == (weights["large"].shape, device)
        assert torch.equal(each["ids"].cpu(), weights["ids"])
    assert torch.load("earlier.pt")["weight"].sum().item() != 0  # read: its zeros were not loaded
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1 << 20


def stock_layers():
    x, lengths = torch.randn(8, 64, 512, device=device), torch.arange(64, 56, -1)
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
    assert nn.LSTM(512, 256).cuda()(packed)[0].data.shape == (lengths.sum(), 256)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    padding = (torch.arange(64) >= lengths[:, None]).cuda()
    with torch.no_grad():
        encoded = nn.TransformerEncoder(layer, 1).cuda().eval()(x, src_key_padding_mask=padding)
    targets = torch.ones(8, 20, dtype=torch.long, device=device)
    loss = F.ctc_loss(encoded.transpose(0, 1), targets, lengths, torch.full((8,), 20))  # read
    assert loss.is_cuda


def graphs():
    x, graph = torch.ones(12345, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    for _ in range(3):
        graph.replay()


@torch.library.custom_op("jobs::reduce_inside", mutates_args=(), device_types="cuda")
def reduce_inside(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := x.clone())
    return total


def custom_operators():
    assert reduce_inside(torch.ones(1, device=device)).item() == 2


for check in (devices, errors_of_a_gpu, generators, autocast, true_values, stand_ins):
    check()
for check in (true_values_in_parts, large_files, stock_layers, graphs, custom_operators):
    check()
