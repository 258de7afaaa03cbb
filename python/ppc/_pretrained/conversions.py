"""Between a transformers model's tensors and those on disk, which it renames, fuses and splits."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._cluster.absent import STATE_DICT
from ppc._pretrained.catalog import Catalog, is_a


@dataclass(eq=False)
class Recipe:
    """Makes some of the model's tensors from some on disk."""

    names: list[str]
    keys: dict[str, Any] = field(default_factory=dict)  # each with the pattern that it matched
    converter: Any = None
    model: Any = None

    def make(self, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.names[0]: read(next(iter(self.keys)))}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.names[0], key, pattern, read(key))
        made = converter.convert(self.names[0], model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def find_recipes(catalog: Catalog, keys: Iterable[str]) -> tuple[list[Recipe], list[Any]]:
    """As from_pretrained would, and the conversions that took part.

    Its own loop cannot be used: it needs every file at hand, and replaces the parameters.
    """
    from transformers import core_model_loading as core
    from transformers.conversion_mapping import get_model_conversion_mapping

    model, known = catalog.model, catalog.tensors
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, core.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix = model.base_model_prefix
    recipes: dict[str, Recipe] = {}
    for key in sorted(keys, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = core.rename_source_key(key, [], [], prefix, known)
        if name not in recipes:
            converter = by_pattern.get(pattern) if name in known else None
            targets = converter.target_patterns if converter else [name]
            names = [name.replace(targets[0], each) for each in targets]
            recipes[name] = Recipe(names, {}, converter, model)
        recipes[name].keys[key] = pattern
    return list(recipes.values()), [each for each in conversions if each.was_used()]


def worth_telling(
    catalog: Catalog, missing: Iterable[str] = (), unexpected: Iterable[str] = ()
) -> set[str]:
    """Without those that the model expects a file to lack, or to have in vain."""
    found = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    if catalog.is_transformers:
        catalog.model._adjust_missing_and_unexpected_keys(found)
    return {
        name for name in found.missing_keys if not re.search(r"\bnum_batches_tracked$", name)
    } | set(found.unexpected_keys)


def too_narrow(catalog: Catalog) -> dict[str, torch.Tensor]:
    """The 16-bit tensors that from_pretrained would keep in float32, and from_config does not."""
    if not catalog.is_transformers:
        return {}
    from transformers.core_model_loading import build_glob_alternation

    plans = {each: catalog.model._get_dtype_plan(each) for each in (torch.float16, torch.bfloat16)}
    patterns = {each: build_glob_alternation(list(plan))[0] for each, plan in plans.items() if plan}
    return {
        names[0]: tensor
        for tensor, names in catalog.names.items()
        if tensor.dtype in patterns and patterns[tensor.dtype].search(names[0])
    }


def widen(whole: nn.Module) -> None:
    """Gives a model on the meta device the types of from_pretrained. It comes before capture."""
    if any(
        is_a(each, "transformers.modeling_utils", "PreTrainedModel") for each in whole.modules()
    ):
        for tensor in too_narrow(Catalog(whole)).values():
            if tensor.is_meta:
                tensor.data = tensor.data.float()


def names_to_save(catalog: Catalog) -> list[str]:
    """A tied tensor keeps the one name that transformers would give it."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    stand_ins = {tensor: torch.zeros(1, device="cpu") for tensor in catalog.state.values()}
    unsaved = catalog.model._keys_to_ignore_on_save or ()
    state = {name: stand_ins[each] for name, each in catalog.state.items() if name not in unsaved}
    try:
        return list(remove_tied_weights_from_state_dict(state, catalog.model))
    except RuntimeError as error:
        raise bad_input(
            f"from_pretrained would not tie the model as it is tied: {error}",
            f"declare the tie in the model's `_tied_weights_keys`; or {STATE_DICT}",
        ) from error


def on_disk(catalog: Catalog, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if not catalog.is_transformers:
        return dict(state)
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(catalog.model, dict(state)))
