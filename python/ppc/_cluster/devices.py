"""Which device a rank runs on. The executor's launch.cc has the same rules."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from ppc._base.errors import bad_input

_ROOT = Path("/")
# Launchers nest, so the innermost comes first.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_USE_THE_CPU = 'to train on the CPU, pass device="cpu" to ppc.capture and ppc.Pipeline'


def read_number(*variables: str) -> int | None:
    """From the first of these environment variables that is set."""
    name = next((each for each in variables if each in os.environ), None)
    if name is None:
        return None
    if not os.environ[name].strip().isdecimal():
        raise bad_input(
            f"the environment variable {name} is `{os.environ[name]}`", "set it to a whole number"
        )
    return int(os.environ[name])


def local_world_size() -> int | None:
    return read_number(*_LOCAL_SIZES)


def _is_nvidia_gpu(pci_device: Path) -> bool:
    try:
        vendor, kind = ((pci_device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith("0x10de") and kind.startswith("0x03")


def _machine_has_gpu() -> bool:
    """The bus shows one without a driver; a sandbox or WSL shows only the driver's files."""
    return (
        any(_ROOT.glob("dev/nvidia[0-9]*"))
        or (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
        or any(map(_is_nvidia_gpu, _ROOT.glob("sys/bus/pci/devices/*")))
    )


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is a CPU build. Install a CUDA build, and ppc again"
    return "CUDA does not start. Check nvidia-smi, CUDA_VISIBLE_DEVICES and the container's GPUs"


def _sees_only_its_own_gpu(local_rank: int) -> bool:
    """Slurm calls each task's own GPU 0. From anyone else, a 0 on a later rank is shared."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or torch.cuda.device_count() != 1:
        return False
    return visible != "0" or local_rank in (0, read_number("SLURM_LOCALID"))


def _own_gpu() -> int:
    if torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return int(torch.cuda.current_device())  # The trainer has chosen.
    count = torch.cuda.device_count()
    local_rank = read_number(*_LOCAL_RANKS)
    if local_rank is None:
        return dist.get_rank() % count if dist.is_initialized() else 0
    if _sees_only_its_own_gpu(local_rank):
        return 0
    ranks = max(local_rank + 1, local_world_size() or 0)
    if ranks > count:
        raise bad_input(
            f"{ranks} ranks run on this node, but they see {count} GPU{'s' * (count != 1)}",
            f"each needs its own, so start no more than {count} on a node; {_USE_THE_CPU}",
        )
    return local_rank


def _default() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _machine_has_gpu():
        raise bad_input(
            "this machine has an NVIDIA GPU, but this process cannot use it",
            f"{_why_no_gpu()}; or, {_USE_THE_CPU}",
        )
    return "cpu"


def select(asked: torch.device | str | None) -> torch.device:
    """None is the CPU only on a machine with no GPU, or whose GPUs the user has hidden."""
    try:
        device = torch.device(_default() if asked is None else asked)
    except (RuntimeError, TypeError):
        raise bad_input(f"{asked!r} is not a device", "use `cpu` or `cuda`") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise bad_input(
            f"this process cannot run on the device `{device}`",
            "use `cpu`, or `cuda` with a GPU and a CUDA build of PyTorch",
        )
    index = _own_gpu() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise bad_input(
            f"this process sees no GPU {index}, only {torch.cuda.device_count()} in all",
            "leave the device out, and each rank takes its own",
        )
    # PyTorch's object collectives and checkpoints go through the current device.
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
