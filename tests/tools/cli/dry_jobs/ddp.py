"""DDP, with what a tuned training loop uses around it.

torchrun --nproc-per-node 2 ddp.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import run
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FEATURES, WIDTH, CLASSES, BATCH = 1024, 4096, 1000, 32


def loader_of(samples):
    data = TensorDataset(torch.randn(samples, FEATURES), torch.randint(CLASSES, (samples,)))
    return DataLoader(data, BATCH, sampler=DistributedSampler(data), num_workers=2, pin_memory=True)


def on_device(loader):
    """Copies each batch on a side stream."""
    side = torch.cuda.Stream()
    for batch in loader:
        with torch.cuda.stream(side):
            batch = [each.cuda(non_blocking=True) for each in batch]
            copied = side.record_event()
        torch.cuda.current_stream().wait_event(copied)
        for each in batch:
            each.record_stream(torch.cuda.current_stream())
        yield batch


def train(model, optimizer, scaler, loader, noise):
    model.train()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for x, labels in on_device(loader):
        x = x + 0.1 * torch.randn(x.shape, device=x.device, generator=noise)
        with torch.autocast("cuda", torch.float16):
            logits = model(x)
            loss = F.cross_entropy(logits, labels)
        assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    end.record()
    end.synchronize()
    rate = len(loader.dataset) / start.elapsed_time(end)
    gib = torch.cuda.max_memory_allocated() / 2**30
    print(f"loss {loss.item():.3f}, {rate:.1f} samples/ms, {gib:.1f} GiB")


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = torch.zeros((), dtype=torch.long, device="cuda")
    for x, labels in on_device(loader):
        correct += (model(x).argmax(dim=1) == labels).sum()
    dist.all_reduce(correct)
    return correct.item() / len(loader.dataset)


def main():
    device = torch.device("cuda", torch.cuda.current_device())
    network = nn.Sequential(
        nn.Linear(FEATURES, WIDTH),
        nn.BatchNorm1d(WIDTH),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(WIDTH, CLASSES),
    )
    network = nn.SyncBatchNorm.convert_sync_batchnorm(network).to(device)
    model = torch.compile(nn.parallel.DistributedDataParallel(network, device_ids=[device.index]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda")
    noise = torch.Generator(device).manual_seed(dist.get_rank())
    training, validation = loader_of(100), loader_of(50)
    saved = {"network": network, "optimizer": optimizer, "scaler": scaler}

    for epoch in range(2):
        if epoch > 0:
            for name, state in torch.load("last.pt", map_location=device).items():
                saved[name].load_state_dict(state)
        training.sampler.set_epoch(epoch)
        train(model, optimizer, scaler, training, noise)
        accuracy = evaluate(model, validation)
        if dist.get_rank() == 0:
            print(f"accuracy {accuracy:.3f}")
            torch.save({name: each.state_dict() for name, each in saved.items()}, "last.pt")
        dist.barrier()


if __name__ == "__main__":
    run(main)
