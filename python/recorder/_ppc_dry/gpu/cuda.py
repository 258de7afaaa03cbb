"""torch.cuda and torch.accelerator, answered from the dry run's own books."""

import collections
import types
from typing import Any

import torch

from _ppc_dry import hub, progress
from _ppc_dry.gpu import streams
from _ppc_dry.hollow import places, randomness
from _ppc_dry.hollow.memory import Ledger, ledgers
from _ppc_dry.ranks import graphs

_CUDA = torch.device("cuda")
_UNLIMITED = 80 << 30  # What a script is told where no device was named.
_CAPABILITIES = {"v100": (7, 0), "a100": (8, 0), "l40s": (8, 9), "b200": (10, 0), "mi300x": (9, 4)}
_NOTHING_TO_DO = """_cuda_init _cuda_emptyCache _cuda_resetAccumulatedMemoryStats _cuda_ipc_collect
    _cuda_setMemoryFraction _cuda_record_memory_history _cuda_record_memory_history_legacy
    _cuda_clearCublasWorkspaces _cuda_sleep _cuda_set_sync_debug_mode _host_emptyCache
    _cuda_attach_out_of_memory_observer _accelerator_emptyCache _accelerator_emptyHostCache
    _accelerator_resetAccumulatedStats _accelerator_setAllocatorSettings"""


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _capacity() -> int:
    return int(hub.settings()["device"]["memory_bytes"] or _UNLIMITED)


def _properties(device: Any = None) -> Any:
    name = (hub.settings()["device"]["name"] or "h100").lower()
    major, minor = _CAPABILITIES.get(name.partition("-")[0], (9, 0))
    return types.SimpleNamespace(
        name="NVIDIA " + name.upper(),
        major=major,
        minor=minor,
        total_memory=_capacity(),
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=1 << 16,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
        warp_size=32,
        is_integrated=False,
        is_multi_gpu_board=False,
        gcnArchName=name,
        uuid=f"GPU-{places.current}",
    )


def _set_device(index: int) -> None:
    if index >= 0:
        places.current = places.checked(index)


def _exchange_device(index: int) -> int:
    earlier = places.current
    _set_device(index)
    return earlier if index >= 0 else -1


def _ledger(index: int | None) -> Ledger:
    return ledgers[places.current if index is None else index]


def _statistics(index: int | None = None) -> dict[str, Any]:
    ledger = _ledger(index)
    amounts = {"current": ledger.live, "peak": ledger.recent_peak, "allocated": 0, "freed": 0}
    pools = {"all": amounts, "large_pool": amounts, "small_pool": dict.fromkeys(amounts, 0)}
    sizes = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    unused = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
    return {
        **dict.fromkeys(sizes, pools),
        **dict.fromkeys(unused, dict.fromkeys(pools, pools["small_pool"])),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), pools["small_pool"]),
        **dict.fromkeys(("num_alloc_retries", "num_ooms", "max_split_size"), 0),
    }


def _reset_peak(index: int | None = None) -> None:
    _ledger(index).recent_peak = _ledger(index).live


def _free_and_total(index: int | None = None) -> tuple[int, int]:
    return max(0, _capacity() - _ledger(index).live), _capacity()


def _install_natives() -> None:
    answers = {
        **dict.fromkeys(_NOTHING_TO_DO.split(), _nothing),
        "_cuda_getDeviceCount": lambda: len(places.visible()),
        "_cuda_getDevice": lambda: places.current,
        "_cuda_setDevice": _set_device,
        "_cuda_getCurrentRawStream": lambda index: streams.current().stream_id,
        "_cuda_synchronize": streams.synchronize,
        "_cuda_memoryStats": _statistics,
        "_cuda_resetPeakMemoryStats": _reset_peak,
        "_cuda_memorySnapshot": lambda *args: {"segments": [], "device_traces": []},
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_canDeviceAccessPeer": lambda *args: True,
        "_cuda_getArchFlags": lambda: "sm_80 sm_90 sm_100",
        "_cuda_hasPrimaryContext": lambda index: index == places.current,
        "_get_accelerator": lambda *args: _CUDA,
        "_accelerator_getAccelerator": lambda: _CUDA,
        "_accelerator_getDeviceIndex": lambda: places.current,
        "_accelerator_setDeviceIndex": _set_device,
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_getStream": streams.current,
        "_accelerator_setStream": streams.make_current,
        "_accelerator_synchronizeDevice": streams.synchronize,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _reset_peak,
        "_accelerator_getMemoryInfo": _free_and_total,
        "_nvtx": types.SimpleNamespace(
            **dict.fromkeys(
                ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _nothing
            )
        ),
    }
    for name, answer in answers.items():
        setattr(torch._C, name, answer)


def install() -> None:
    _install_natives()
    cuda = torch.cuda
    runtime = types.SimpleNamespace(
        cudaMemGetInfo=_free_and_total,
        cudaError=types.SimpleNamespace(success=0),
        **dict.fromkeys(
            ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister"),
            lambda *args: 0,
        ),
    )
    answers = {
        "_initialized": True,
        "_cudart": runtime,
        "_is_in_bad_fork": lambda: False,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "_get_device_properties": _properties,
        "is_available": lambda: True,
        "device_count": lambda: len(places.visible()),
        "is_current_stream_capturing": lambda: progress.is_capturing,
        "CUDAGraph": graphs.Graph,
        "graph_pool_handle": graphs.new_pool,
        "default_generators": collections.defaultdict(lambda: randomness.default_generator),
        "manual_seed_all": cuda.manual_seed,
        "Stream": streams.Stream,
        "ExternalStream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current,
        "default_stream": streams.default,
        "set_stream": streams.make_current,
        **dict.fromkeys(("utilization", "temperature", "power_draw", "clock_rate"), lambda *_: 0),
    }
    for name, answer in answers.items():
        for module in (cuda, cuda.random, cuda.streams, cuda.graphs):
            if module is cuda or hasattr(module, name):
                setattr(module, name, answer)
    cuda.nvtx._nvtx = torch._C._nvtx
    cuda.nccl.version = lambda: (2, 28, 9)
    torch.Stream, torch.Event, torch.Generator = streams.Stream, streams.Event, randomness.Generator
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.backends.cuda.is_built = lambda: True
