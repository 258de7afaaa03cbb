"""The choice of a device, with CUDA mocked."""

import ppc
import pytest
import torch
import torch.distributed as dist
from ppc._cluster import devices
from torch import nn

VARIABLES = (*devices._LOCAL_RANKS, *devices._LOCAL_SIZES, "CUDA_VISIBLE_DEVICES")
GPU_WITHOUT_DRIVER = {
    "sys/bus/pci/devices/0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0/class": "0x030200\n",
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up GPUs, files and variables, and returns the list of devices that were made current."""

    def set_up(gpus, files=None, **variables):
        current = []
        for name in VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(devices, "_ROOT", tmp_path)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", current.append)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(current))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
        return current

    return set_up


@pytest.mark.parametrize("asked", [None, "cuda"])
@pytest.mark.parametrize(
    ("gpus", "variables", "index"),
    [
        (8, {}, 0),
        (8, {"LOCAL_RANK": 5, "LOCAL_WORLD_SIZE": 8, "SLURM_LOCALID": 0}, 5),
        (4, {"OMPI_COMM_WORLD_LOCAL_RANK": 3}, 3),
        (4, {"SLURM_LOCALID": 2}, 2),
        (1, {"LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4, "CUDA_VISIBLE_DEVICES": 3}, 0),
        (1, {"LOCAL_RANK": 3, "SLURM_LOCALID": 3, "CUDA_VISIBLE_DEVICES": 0}, 0),
    ],
)
def test_a_rank_takes_its_gpu_and_makes_it_current(machine, asked, gpus, variables, index):
    current = machine(gpus, **variables)
    assert devices.select(asked) == torch.device("cuda", index)
    assert current == [index]


def test_a_gloo_group_without_a_launcher_still_gets_gpus(machine, monkeypatch):
    machine(4)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 6)
    assert devices.select(None) == torch.device("cuda", 2)


def test_the_trainer_may_choose(machine):
    current = machine(8, LOCAL_RANK=1)
    assert devices.select("cpu") == torch.device("cpu") and not current
    torch.cuda.set_device(5)
    assert devices.select(None) == torch.device("cuda", 5)
    assert devices.select("cuda:7") == torch.device("cuda", 7) and current[-1] == 7
    with pytest.raises(ppc.Error, match="sees no GPU 8"):
        devices.select("cuda:8")


@pytest.mark.parametrize(
    ("gpus", "variables"),
    [
        (1, {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}),
        (1, {"LOCAL_RANK": 1}),
        (1, {"LOCAL_RANK": 1, "SLURM_LOCALID": 0, "CUDA_VISIBLE_DEVICES": 0}),
        (2, {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "CUDA_VISIBLE_DEVICES": "2,3"}),
    ],
)
def test_more_ranks_than_gpus_are_refused(machine, gpus, variables):
    machine(gpus, **variables)
    with pytest.raises(ppc.Error, match=r'(?s)ranks run on this node.*device="cpu"'):
        devices.select(None)


@pytest.mark.parametrize("files", [GPU_WITHOUT_DRIVER, {"dev/nvidia0": ""}])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "a CPU build"), ("13.0", "nvidia-smi")])
def test_a_gpu_that_cannot_be_used_is_an_error(machine, monkeypatch, files, cuda, cause):
    machine(0, files)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ppc.Error, match=f'{cause}.*device="cpu"'):
        devices.select(None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.select(None) == torch.device("cpu")


def test_other_hardware_leaves_the_cpu(machine):
    machine(0, GPU_WITHOUT_DRIVER | {"sys/bus/pci/devices/0/class": "0x060400\n"})
    assert devices.select(None) == torch.device("cpu")


def test_capture_and_the_pipeline_both_ask(machine):
    machine(0, GPU_WITHOUT_DRIVER)
    layers, x, loss_fn = [nn.Linear(4, 4)], torch.ones(4, 4), nn.MSELoss()
    with pytest.raises(ppc.Error, match="NVIDIA GPU"):
        ppc.capture(layers, loss_fn, (x, x))
    model = ppc.capture(layers, loss_fn, (x, x), device="cpu")
    plan = ppc.compile(model, world_size=1, micro=2, accumulation=2)
    with pytest.raises(ppc.Error, match="NVIDIA GPU"):
        ppc.Pipeline(plan, layers, loss_fn)
    with ppc.Pipeline(plan, layers, loss_fn, device="cpu") as pipe:
        torch.testing.assert_close(pipe.train_step(x, x), loss_fn(layers[0](x), x))
