"""Stops a Hugging Face model's own `save_pretrained` once its layers are spread over ranks."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Piece
from ppc._cluster.absent import WHOLE_MODEL, is_absent


def guard_saving(layer: nn.Module) -> None:
    """Keeps the model that the layer was cut from, if any, from saving a part as the whole."""
    if isinstance(layer, Piece) and hasattr(layer.whole, "save_pretrained"):
        vars(layer.whole).setdefault("save_pretrained", _SaveWhole(layer.whole))


class _SaveWhole:
    """from_pretrained would fill the layers that a file lacks with random values."""

    def __init__(self, whole: nn.Module) -> None:
        self._whole: Any = weakref.ref(whole)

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
        absent = [name for name, each in own.items() if is_absent(each)]
        writes = state_dict is None or whole.should_save_on_this_rank(is_main_process)
        if absent and writes and not any(name in (state_dict or ()) for name in absent):
            raise bad_input(
                f"save_pretrained would leave out `{absent[0]}` and the rest of the layers that a "
                "ppc.Pipeline put on other ranks",
                WHOLE_MODEL,
            )
        given = None if state_dict is None else dict(state_dict)  # It would empty the caller's.
        return type(whole).save_pretrained(
            whole, save_directory, is_main_process, given, *arguments, **keywords
        )

    def __reduce__(self) -> Any:
        """Only a model with all its values can be copied, and that needs no guard."""
        return functools.partial, (type(self._whole()).save_pretrained, self._whole())
