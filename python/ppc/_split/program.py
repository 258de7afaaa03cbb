"""How a whole model is called on a batch, and where its loss comes from."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import LossFunction, split_metrics
from ppc._split import hugging_face
from ppc._split.structures import leaves

Fields: TypeAlias = dict[str, Any]  # the model's arguments, by name
_POSITIONAL = "argument"


@dataclass
class Program:
    """With `computes_loss`, a run ends in the loss: that of `loss_fn`, or else the model's own."""

    model: nn.Module
    computes_loss: bool = False
    loss_fn: LossFunction | None = None
    metrics: Callable[[Any, Any], Mapping[Any, Any]] | None = None
    # The fields that travel as the length of an empty tensor, since a plan's constants cannot vary.
    numbers: frozenset[str] = frozenset()
    omitted_if_empty: frozenset[str] = frozenset()
    takes_one: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._signature = inspect.signature(hugging_face.unwrapped(self.model).forward)
        self._settings = hugging_face.training_settings(self.model, self._signature)
        self.parameter_names = list(self._signature.parameters)
        self._names = hugging_face.positional_names(self.model)

    @property
    def has_own_loss(self) -> bool:
        """The batch is then the target too."""
        return self.computes_loss and self.loss_fn is None

    def fit_to(self, x: Any) -> None:
        """A tuple or dict is unpacked into arguments if `forward` takes them."""
        arguments, keywords = _unpacked(x)
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            required = [e for e in self._signature.parameters.values() if e.default is e.empty]
            if len(required) != 1 or required[0].name in keywords:
                raise bad_input(
                    f"the example does not fit {type(self.model).__name__}.forward: {error}",
                    "give what the model is called with: a dict of its keywords, a tuple or a "
                    "tensor; if it returns no loss, pass loss_fn= and example=(x, y)",
                ) from None
            self.takes_one = True

    def is_optional(self, name: str) -> bool:
        parameter = self._signature.parameters.get(name)
        if parameter is None:
            return not name.startswith(_POSITIONAL)
        return parameter.default is not parameter.empty

    def fields_of(self, x: Any) -> Fields:
        arguments, keywords = ((x,), {}) if self.takes_one else _unpacked(x)
        names = [*self._names, *(f"{_POSITIONAL}{at}" for at in range(len(arguments)))]
        return dict(zip(names, arguments, strict=False)) | keywords

    def as_given(self, fields: Fields) -> Fields:
        """Back from the form in which they travel."""
        return {
            name: each.shape[0] if name in self.numbers else each
            for name, each in fields.items()
            if not (name in self.omitted_if_empty and each.shape[0] == 0)
        }

    def call(self, fields: Fields) -> Any:
        given = dict(fields)
        arguments: list[Any] = []
        while (name := f"{_POSITIONAL}{len(arguments)}") in given:
            arguments.append(given.pop(name))
        return self.model(*arguments, **self._settings | given)

    def finish(self, output: Any, target: Any) -> Any:
        if not self.computes_loss:
            return hugging_face.main_output(output)
        result = self.loss_fn(output, target) if self.loss_fn else self._own_loss(output)
        if self.metrics is None:
            return result
        loss, metrics = split_metrics(result)
        return loss, {**metrics, **self.metrics(output, target)}

    def _own_loss(self, output: Any) -> torch.Tensor:
        found = [(path, each) for path, each in leaves(output) if isinstance(each, torch.Tensor)]
        if named := [each for path, each in found if path == ("loss",)]:
            return named[0]
        scalars = [each for _, each in found if not each.dim() and each.is_floating_point()]
        if len(scalars) == 1 and not isinstance(output, Mapping):
            return scalars[0]
        what = "several scalars" if scalars[1:] else "no loss"
        raise bad_input(
            f"{type(self.model).__name__} returns {what} for the example",
            "put its labels in the example; or pass loss_fn= and example=(x, y)",
        )


def _unpacked(x: Any) -> tuple[tuple[Any, ...], Fields]:
    if isinstance(x, Mapping) and all(isinstance(key, str) for key in x):
        return (), dict(x)
    return (tuple(x), {}) if isinstance(x, tuple | list) else ((x,), {})
