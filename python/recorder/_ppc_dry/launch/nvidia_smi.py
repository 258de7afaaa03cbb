"""Stands in for nvidia-smi, which scripts count their GPUs with."""

from __future__ import annotations

from _ppc_dry import hub
from _ppc_dry.launch import cluster

_MIB = 1 << 20
_UNLIMITED_MIB = 80 << 10


def _fields(index: int) -> dict[str, str]:
    device = hub.settings()["device"]
    memory = f"{device['memory_bytes'] // _MIB or _UNLIMITED_MIB} MiB"
    name = f"NVIDIA {device['name'].upper() or 'GPU'}"
    uuid = f"GPU-00000000-0000-0000-{cluster.own_node() or 0:04x}-{index:012x}"
    return {
        **{"index": str(index), "count": str(cluster.devices())},
        **{"name": name, "gpu_name": name, "uuid": uuid, "gpu_uuid": uuid},
        **{"memory.total": memory, "memory.free": memory, "memory.used": "0 MiB"},
        "utilization.gpu": "0 %",
    }


def main(words: list[str]) -> int:
    def value_of(*names: str) -> str | None:
        for position, word in enumerate(words):
            name, equals, value = word.partition("=")
            if name in names:
                return value if equals else "".join(words[position + 1 : position + 2])
        return None

    chosen = value_of("-i", "--id")
    gpus = [_fields(index) for index in range(cluster.devices())]
    gpus = [gpu for gpu in gpus if chosen is None or gpu["index"] in chosen.split(",")]
    query, style = value_of("--query-gpu"), value_of("--format") or ""
    if query is not None:
        names = [name.strip() for name in query.split(",")]
        if "noheader" not in style:
            print(", ".join(names))
        for gpu in gpus:
            line = ", ".join(gpu.get(name, "[N/A]") for name in names)
            print(line.replace(" MiB", "").replace(" %", "") if "nounits" in style else line)
    elif not any(word.startswith("--query") for word in words):
        for gpu in gpus:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
    return 0
