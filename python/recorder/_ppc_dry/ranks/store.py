"""The job's key-value store. It lives in the hub, which so sees a rank that waits in vain."""

import threading
from typing import Any

import torch

from _ppc_dry import facts, hub


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class Store(torch._C._distributed_c10d.Store):
    def __init__(self, scope: str) -> None:
        super().__init__()
        self._scope = scope

    def _ask(self, verb: str, key: str, data: bytes = b"", **fields: Any) -> tuple[Any, bytes]:
        return hub.ask("store", data, scope=self._scope, verb=verb, key=key, **fields)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _bytes(value))

    def get(self, key: str) -> bytes:
        return self._ask("get", key, threads=threading.active_count(), frames=facts.here())[1]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._ask("check", key)[0]["found"] for key in keys)

    def add(self, key: str, amount: int) -> int:
        return int(self._ask("add", key, amount=amount)[0]["value"])

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        old = _bytes(expected)
        return self._ask("compare_set", key, old + _bytes(desired), expected_size=len(old))[1]

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, _bytes(value))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key)[0]["found"])

    def num_keys(self) -> int:
        return int(self._ask("count", "")[0]["value"])

    # C++ calls them by these names, as it does behind a PrefixStore.
    deleteKey, getNumKeys = delete_key, num_keys

    def clone(self) -> "Store":
        return self
