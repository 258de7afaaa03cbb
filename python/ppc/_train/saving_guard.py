"""Stops a Hugging Face model's own `save_pretrained` once its layers are spread over ranks."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from ppc._base.errors import bad_input
from ppc._base.spreading import is_dtensor
from ppc._cluster.absent import WHOLE_MODEL, is_absent, only_for_names
from ppc._pretrained.adapters import added_tensors
from ppc._pretrained.catalog import base_of, is_a, peft_model


def guard_saving(whole: nn.Module) -> None:
    """Keeps the model from saving a part as the whole."""
    if (peft := peft_model(whole)) is not None:
        vars(peft).setdefault("save_pretrained", _SaveAdapter(peft))
    if is_a(model := base_of(whole), "transformers.modeling_utils", "PreTrainedModel"):
        vars(model).setdefault("save_pretrained", _SaveWhole(model))


def _is_elsewhere(tensor: Any) -> bool:
    return is_absent(tensor) or is_dtensor(tensor)


def _require_others(absent: list[str], state_dict: Mapping[str, Any] | None) -> None:
    """from_pretrained would fill the layers that a file lacks with random values."""
    if absent and not any(name in (state_dict or ()) for name in absent):
        raise bad_input(
            f"save_pretrained would leave out `{absent[0]}` and the rest of the layers that a "
            "ppc.Pipeline put on other ranks",
            WHOLE_MODEL,
        )


class _Guard:
    def __init__(self, whole: nn.Module) -> None:
        self._whole: Any = weakref.ref(whole)

    def __reduce__(self) -> Any:
        """Only a model with all its values can be copied, and that needs no guard."""
        return functools.partial, (type(self._whole()).save_pretrained, self._whole())


class _SaveWhole(_Guard):
    def __call__(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Mapping[str, Any] | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        whole = self._whole()
        own = whole.state_dict(keep_vars=True)
        if state_dict is None or whole.should_save_on_this_rank(is_main_process):
            _require_others([name for name, each in own.items() if _is_elsewhere(each)], state_dict)
        given = None if state_dict is None else dict(state_dict)  # It would empty the caller's.
        return type(whole).save_pretrained(
            whole, save_directory, is_main_process, given, *arguments, **keywords
        )


class _SaveAdapter(_Guard):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        peft = self._whole()
        added = added_tensors(list(peft.modules()))
        own = peft.state_dict(keep_vars=True)
        if keywords.get("is_main_process", True):
            absent = [name for name, each in own.items() if each in added and _is_elsewhere(each)]
            _require_others(absent, keywords.get("state_dict"))
        with only_for_names():
            return type(peft).save_pretrained(peft, *arguments, **keywords)
