"""Loads this rank's tensors from safetensors. All is checked before the first one changes."""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from ppc._base.errors import Error, bad_input, warn
from ppc._base.spreading import local_of
from ppc._cluster import absent, parts
from ppc._cluster.team import Meeting
from ppc._pretrained import adapters, conversions, origin
from ppc._pretrained.catalog import Catalog, state_of, uncompiled
from ppc._pretrained.conversions import Recipe
from ppc._pretrained.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Source

_SAME_MODEL = "build the model from the configuration that these weights were saved with"
_UNQUANTIZED = "load the weights that it was quantized from, or a copy in a floating-point type"


@dataclass(frozen=True)
class Request:
    source: str | Path | None  # None for the one that from_pretrained was given
    # Of the whole model's tensors, before any rank gave them memory:
    blank: Set[torch.Tensor] = frozenset()  # those with no values
    once_loaded: Set[torch.Tensor] = frozenset()  # those of them that from_pretrained had found


def _some(names: Iterable[str], most: int = 4) -> str:
    names = sorted(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{each}`" for each in names[:most]) + more


class _Transfer:
    """From one source, into the tensors that were asked for."""

    def __init__(self, source: Source, recipes: list[Recipe]) -> None:
        self.source = source
        self.recipes = {name: recipe for recipe in recipes for name in recipe.names}
        self.takers: dict[Recipe, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        self._described: dict[Recipe, dict[str, torch.Tensor]] = {}

    def describe(self, name: str) -> torch.Tensor:
        recipe = self.recipes[name]
        try:
            if recipe not in self._described:
                self._described[recipe] = recipe.make(self._describe_key)
            return self._described[recipe][name]
        except Error:
            raise
        except Exception as error:
            raise bad_input(
                f"`{name}` cannot be made from {_some(recipe.keys)} of `{self.source.name}`: "
                f"{error}",
                _SAME_MODEL,
            ) from error

    def _describe_key(self, key: str) -> torch.Tensor:
        tensor = self.source.describe(key)
        if tensor.is_floating_point() and tensor.element_size() == 1:
            self._refuse_type(key, tensor.dtype)
        return tensor

    def _refuse_type(self, name: str, dtype: torch.dtype) -> NoReturn:
        raise bad_input(f"`{self.source.name}` is quantized: `{name}` is {dtype}", _UNQUANTIZED)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        found = self.describe(name)
        if tensor.is_floating_point() and found.dtype in (torch.int8, torch.uint8, torch.int32):
            self._refuse_type(name, found.dtype)
        if found.shape != tensor.shape:
            raise bad_input(
                f"`{name}` has the shape {list(tensor.shape)}, but {list(found.shape)} in "
                f"`{self.source.name}`",
                _SAME_MODEL,
            )
        self.takers[self.recipes[name]].append((name, tensor))

    def are_equal(self, first: str, second: str) -> bool:
        a, b = (self.recipes[each].make(self.source.read)[each] for each in (first, second))
        return bool(torch.equal(a, b.to(a.dtype)))

    def run(self, wanted: Set[torch.Tensor]) -> None:
        for recipe, listed in self.takers.items():
            if not (takers := [each for each in listed if each[1] in wanted]):
                continue
            values = recipe.make(self.source.read)
            for name, tensor in takers:
                if tensor.is_meta:  # No layer holds it, and it is only kept to be saved again.
                    absent.set_storage(tensor, torch.empty_like(tensor, device="cpu"))
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    local_of(tensor).copy_(parts.part_of(values[name], tensor))


class Loading:
    """Every rank makes one, for the tensors that it holds."""

    def __init__(
        self, catalog: Catalog, own: Set[torch.Tensor], request: Request, meeting: Meeting
    ) -> None:
        self.new: set[torch.Tensor] = set()  # those that the source may lack, and does
        self._catalog = catalog
        self._own = own
        self._request = request
        self._meeting = meeting
        self._transfers: list[_Transfer] = []
        self._filled: set[torch.Tensor] = set()
        self._unexpected: set[str] = set()
        self._adopted: dict[str, Any] = {}  # the model's attributes, as from_pretrained sets them

        source = self._source(request.source)
        adapter = source.settings(ADAPTER_CONFIG)
        if adapter and not catalog.peft:
            raise bad_input(
                f"`{source.name}` holds an adapter, but the model has none",
                "wrap the model with peft.get_peft_model first, with the adapter's settings",
            )
        if not adapter or source.weights():
            self._plan_model(source, is_origin=request.source is None)
        elif any(each in request.blank for each in catalog.names):
            self._plan_base_of(adapter, source)
        if adapter:
            self._plan_adapter(self._source(request.source), adapter)
        self._agree()

    @property
    def tensors(self) -> set[torch.Tensor]:
        """Those that `run` fills."""
        takers = (each for transfer in self._transfers for each in transfer.takers.values())
        return {tensor for each in takers for _, tensor in each}

    def run(self, wanted: Set[torch.Tensor]) -> None:
        """Fills those of these tensors that it has not filled yet."""
        wanted = wanted - self._filled
        self._filled |= wanted
        for transfer in self._transfers:
            transfer.run(wanted)
        vars(self._catalog.model).update(self._adopted)
        if name := self._adopted.get("name_or_path"):
            self._catalog.model.config.name_or_path = name
            for config in adapters.configs_of(self._catalog.peft).values():
                config.base_model_name_or_path = name
                config.revision = self._transfers[0].source.revision

    def _source(self, given: str | Path | None) -> Source:
        model = self._catalog.model
        given = origin.name_of(model) or "" if given is None else given
        # The weights are of the commit that the configuration came from.
        is_same = self._catalog.is_transformers and model.name_or_path == given
        return Source(given, self._meeting, model.config._commit_hash if is_same else None)

    def _plan_base_of(self, adapter: dict[str, Any], source: Source) -> None:
        if self._request.once_loaded and origin.name_of(self._catalog.model):
            self._plan_model(self._source(None), is_origin=True)
        elif base := adapter.get("base_model_name_or_path"):
            self._plan_model(Source(base, self._meeting, adapter.get("revision")), is_origin=False)
        else:
            raise bad_input(
                f"the adapter `{source.name}` does not name its base model, which has no values",
                "pass the base model as pretrained=, and then the adapter to pipe.load_pretrained",
            )

    def _plan_model(self, source: Source, is_origin: bool) -> None:
        catalog, blank = self._catalog, self._request.blank
        adapters.require_plain_base(adapters.configs_of(catalog.peft or catalog.model))
        if source.settings(CONFIG).get("quantization_config"):
            raise bad_input(f"`{source.name}` is quantized, as its {CONFIG} says", _UNQUANTIZED)
        weights = source.weights()
        keys = source.open(weights)
        recipes = [Recipe([key], {key: None}) for key in keys]
        if catalog.is_transformers:
            recipes, self._adopted["_weight_conversions"] = conversions.find_recipes(catalog, keys)
        transfer = _Transfer(source, recipes)
        if is_origin:
            origin.require_unambiguous(source, source.require(weights))
            self._check_untied(transfer)
        elif catalog.is_transformers:
            self._check_types()
            self._adopt(source)
        # What was given values after from_pretrained keeps them.
        wanted = [
            each for each in catalog.names if each in self._own and (each in blank or not is_origin)
        ]
        lacking = [each for each in wanted if not self._take(transfer, each, is_origin)]
        missing = (each for each in lacking if not (is_origin and self._was_new(each)))
        names = (catalog.names[each][0] for each in missing)
        if needed := conversions.worth_telling(
            catalog, (n for n in names if not catalog.is_head(n))
        ):
            raise bad_input(f"`{source.name}` lacks {_some(needed)}", _SAME_MODEL)
        self.new.update(lacking)
        self._unexpected = transfer.recipes.keys() - catalog.tensors.keys()
        self._transfers.append(transfer)

    def _was_new(self, tensor: torch.Tensor) -> bool:
        """Whether from_pretrained had no values for it either."""
        same = (
            each for name in self._catalog.names[tensor] for each in self._catalog.tensors[name]
        )
        return self._request.once_loaded.isdisjoint(same)

    def _take(self, transfer: _Transfer, tensor: torch.Tensor, is_origin: bool) -> bool:
        catalog = self._catalog
        names = [each for each in catalog.names[tensor] if each in transfer.recipes]
        names = (
            names or [each for each in catalog.relatives(tensor) if each in transfer.recipes][:1]
        )
        if not names:
            return False
        first, *others = names
        if is_origin and catalog.is_head(first) and self._was_new(tensor):
            # It was told to ignore_mismatched_sizes, or the head has been replaced. But a buffer
            # also looks new once model.to has converted it.
            fits = transfer.describe(first).shape == tensor.shape
            if isinstance(tensor, torch.nn.Parameter) or not fits:
                return False
        transfer.add(first, tensor)
        for other in others:
            if not transfer.are_equal(first, other):
                raise bad_input(
                    f"the model ties `{other}` to `{first}`, but they differ in "
                    f"`{transfer.source.name}`",
                    'make the model with from_pretrained(..., device_map="meta"), which leaves '
                    "them apart; or give one of them a parameter of its own",
                )
        return True

    def _check_untied(self, transfer: _Transfer) -> None:
        """On the meta device, from_pretrained ties no two tensors that the files both have."""
        for name, root in self._catalog.declared_ties().items():
            ours, theirs = (self._catalog.tensors[each][0] for each in (name, root))
            is_open = ours is not theirs and {ours, theirs} <= self._request.once_loaded
            is_saved = name in transfer.recipes and root in transfer.recipes
            if is_open and is_saved and ours in self._own and transfer.are_equal(name, root):
                raise bad_input(
                    f"from_pretrained ties `{name}` to `{root}`, but not on the meta device",
                    "call model.tie_weights() first; or make the model with from_config, and pass "
                    "pretrained=",
                )

    def _check_types(self) -> None:
        for name, tensor in conversions.too_narrow(self._catalog).items():
            if tensor in self._request.blank:
                raise bad_input(
                    f"`{name}` is {tensor.dtype}, but from_pretrained would keep it in float32",
                    'make the model with from_pretrained(..., device_map="meta"); or convert such '
                    "tensors to float32 before ppc.capture",
                )

    def _adopt(self, source: Source) -> None:
        model = self._catalog.model
        self._adopted["name_or_path"] = source.name
        if model.can_generate() and (saved := source.settings("generation_config.json")):
            kind = type(model.generation_config)
            if model.generation_config == kind.from_model_config(model.config):  # not the user's
                self._adopted["generation_config"] = kind.from_dict(saved)

    def _plan_adapter(self, source: Source, settings: dict[str, Any]) -> None:
        peft = self._catalog.peft
        adapters.require_same_kind(peft, settings, source.name)
        keys = source.open(ADAPTER_WEIGHTS)
        state = state_of(peft)
        needed = adapters.saved_state(peft, peft.active_adapter, embeddings=False)
        if not set(needed.values()) <= set(state.values()):
            raise bad_input(
                f"a {settings['peft_type']} adapter is not saved as the tensors that it trains",
                "load it with PeftModel.from_pretrained, onto a model that has its values",
            )
        needed = {uncompiled(key): each for key, each in needed.items()}
        # Beside the adapter, PEFT may have saved the embeddings.
        known = {uncompiled(key): each for key, each in state.items()} | needed
        remedy = "give the model an adapter with the same target_modules and modules_to_save"
        if missing := needed.keys() - set(keys):
            raise bad_input(f"the adapter `{source.name}` lacks {_some(missing)}", remedy)
        if unexpected := set(keys) - known.keys():
            raise bad_input(f"the model has no {_some(unexpected)} of `{source.name}`", remedy)
        transfer = _Transfer(source, [Recipe([key], {key: None}) for key in keys])
        for key in keys:
            if known[key] in self._own:
                transfer.add(key, known[key])
        self._transfers.append(transfer)
        self.new -= self.tensors

    def _agree(self) -> None:
        sources = [
            each.source.name + (f"@{each.source.commit}" if each.source.commit else "")
            for each in self._transfers
        ]
        new = {self._catalog.names[each][0] for each in self.new}
        for text in self._meeting.decide((sources, new, self._unexpected), self._judge):
            warn(text)

    def _judge(self, reports: list[Any]) -> list[list[str]]:
        """Gives rank 0 the warnings."""
        catalog, source = self._catalog, self._transfers[0].source.name
        for rank, (sources, _, _) in enumerate(reports):
            if sources != reports[0][0]:
                raise bad_input(
                    f"rank {rank} loads {_some(sources)}, but rank 0 loads {_some(reports[0][0])}",
                    "pass every rank the same folder, or the same name and revision",
                )
        texts = []
        if new := conversions.worth_telling(catalog, set().union(*(each[1] for each in reports))):
            texts.append(
                f"`{source}` has no values for {_some(new)}, which are newly initialized; train "
                "the model before you use it"
            )
        unexpected = set.intersection(*(each[2] for each in reports))
        if unexpected and not catalog.is_transformers:
            raise bad_input(f"the model has no {_some(unexpected)} of `{source}`", _SAME_MODEL)
        if unused := conversions.worth_telling(catalog, unexpected=unexpected):
            texts.append(f"the model has no {_some(unused)} of `{source}`, which are left out")
        return [texts] + [[] for _ in reports[1:]]
