"""Stand-ins for the CUDA extensions that frameworks build or load for themselves."""

from typing import Any

import torch

from _ppc_dry import facts, imports


class _Extension:
    """One of DeepSpeed's. An optimizer's kernel changes only values, so it can be left out."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Any:
        if function.startswith("__"):
            raise AttributeError(function)
        return lambda *args, **kwargs: self._call(function)

    def _call(self, function: str) -> Any:
        if not any(each in self._name for each in ("adam", "lion", "lamb", "adagrad")):
            facts.give_up(
                f"DeepSpeed's `{self._name}.{function}` can be neither skipped nor run",
                "turn the feature that uses it off for this run",
            )
        return torch.ones(()) if function == "lamb" else 0


def _pretend_deepspeed_extensions(builder: Any) -> None:
    builder.OpBuilder.load = lambda self, verbose=False: _Extension(self.name)


def install() -> None:
    imports.after_import("deepspeed.ops.op_builder.builder", _pretend_deepspeed_extensions)
