"""Finds a model's repeated blocks: modules of one list or class, each feeding the next."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from torch import nn

from ppc._base.errors import bad_input, unknown_name
from ppc._split import hugging_face
from ppc._split.tracing import Event, has_tensors

Blocks: TypeAlias = str | type | nn.Module | Iterable[str | type | nn.Module]
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def named_blocks(model: nn.Module, given: Blocks) -> list[nn.Module]:
    """A name, class or module; a list of modules stands for its members."""
    modules = dict(model.named_modules(remove_duplicate=False))
    is_one = isinstance(given, str | type | nn.Module) or not isinstance(given, Iterable)
    wanted: list[Any] = [given] if is_one else list(given)  # type: ignore[arg-type]
    found: list[nn.Module] = []
    for each in wanted:
        if isinstance(each, str):
            # PEFT puts its own names before the model's.
            matches = [m for path, m in modules.items() if f".{path}".endswith(f".{each}")]
            matches = [modules[each]] if each in modules else matches
            matches = matches or [m for m in modules.values() if type(m).__name__ == each]
            if not matches:
                raise unknown_name("module", each, list(modules))
        else:
            matches = [m for m in modules.values() if m is each or type(m) is each]
        if not matches:
            raise bad_input(
                f"blocks has a {getattr(each, '__name__', type(each).__name__)} that is not in "
                "the model",
                'give the name of its list of blocks, such as "model.layers", or their class',
            )
        for match in matches:
            is_list = isinstance(match, _LISTS) and len(wanted) == len(matches) == 1
            is_list |= isinstance(match, nn.ModuleList | nn.ModuleDict)
            found += match.children() if is_list else [match]
    return found


def calls_by_module(model: nn.Module, calls: list[Event]) -> dict[nn.Module, list[Event]]:
    """For a module that is not called itself, such as a list, those of its outermost members."""
    found: dict[nn.Module, list[Event]] = defaultdict(list)
    for call in calls:
        assert call.module is not None
        found[call.module].append(call)

    def fill(module: nn.Module) -> list[Event]:
        inner = [call for child in module.children() for call in fill(child)]
        if not found[module]:
            found[module] = sorted(set(inner), key=lambda each: each.start)
        return found[module]

    fill(model)
    return found


class Finder:
    def __init__(self, model: nn.Module, calls: list[Event], optional: Collection[Any]) -> None:
        """What only `optional` fields feed, such as a vision tower, may not run in every step."""
        self._model = model
        self._calls = calls_by_module(model, calls)
        self._optional = frozenset(optional)
        self._indivisible = hugging_face.indivisible_classes(model)

    def find(self) -> list[nn.Module]:
        return list(self._within(self._model, True)) or list(self._within(self._model, False))

    def _within(self, module: nn.Module, composite: bool) -> Iterator[nn.Module]:
        chain = self._chain_of(module, composite)
        for child in filter(has_tensors, module.children()):
            if child not in chain or self._is_stage(child):
                yield from self._within(child, composite)
            elif self._always_runs(child):
                yield child

    def _chain_of(self, module: nn.Module, composite: bool) -> list[nn.Module]:
        children = [each for each in module.children() if self._calls[each]]
        candidates = [each for each in children if _is_composite(each) or not composite]
        counts = Counter(map(_class_of, candidates))
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            groups = [candidates]
        elif isinstance(module, nn.Sequential):
            groups = [candidates] if max(counts.values(), default=0) > 1 else []
        else:
            repeated = (kind for kind, count in counts.items() if count > 1)
            groups = [[each for each in candidates if _class_of(each) is kind] for kind in repeated]
            groups += [[each] for each in candidates if len(self._calls[each]) > 2 and composite]
        return [each for group in groups if self._feed_each_other(group) for each in group]

    def _feed_each_other(self, group: list[nn.Module]) -> bool:
        """Experts and the heads of a model stand side by side instead."""
        runs = sorted((self._calls[each] for each in group), key=lambda calls: calls[0].start)
        fed = [_follows(later, earlier) for earlier, later in pairwise(runs)]
        return 2 * sum(fed) >= len(fed)

    def _is_stage(self, module: nn.Module) -> bool:
        """Whether it is mainly a list of blocks itself, as the four parts of a ResNet are."""
        if _class_of(module).__name__ in self._indivisible:
            return False
        inner = 0
        for each in (m for m in module.modules() if isinstance(m, _LISTS)):
            chain = self._chain_of(each, True)
            if len(chain) > len(set(map(_class_of, chain))):
                inner = max(inner, _size(each))
        is_list = isinstance(module, nn.ModuleList) and not self._is_member_of_list(module)
        return is_list or 2 * inner > _size(module)

    def _is_member_of_list(self, module: nn.Module) -> bool:
        lists = (each for each in self._model.modules() if isinstance(each, _LISTS))
        return any(module in each.children() for each in lists)

    def _always_runs(self, block: nn.Module) -> bool:
        given = (each.fields for call in self._calls[block] for each in call.inputs.values())
        fields = frozenset().union(*given)
        return not fields or not fields <= self._optional


def _class_of(module: nn.Module) -> type:
    return type(getattr(module, "_orig_mod", module))  # as torch.compile wraps it


def _is_composite(module: nn.Module) -> bool:
    """PEFT's layers are single ones with an adapter."""
    is_adapter = type(module).__module__.startswith("peft.")
    return not is_adapter and any(map(has_tensors, module.children()))


def _size(module: nn.Module) -> int:
    """Embeddings are large, and no work."""
    layers = (each for each in module.modules() if not isinstance(each, nn.Embedding))
    return sum(each.numel() for layer in layers for each in layer.parameters(recurse=False))


def _follows(later: list[Event], earlier: list[Event]) -> bool:
    waiting = [source for call in later for source in call.sources]
    seen = set(waiting)
    while waiting:
        event = waiting.pop()
        if any(call.start <= event.start <= call.end for call in earlier):
            return True
        if event.start > earlier[0].start:
            waiting += (new := set(event.sources) - seen)
            seen |= new
    return False


def starts_of(blocks: list[nn.Module], model: nn.Module, calls: list[Event]) -> list[Event]:
    """The calls with which a block begins, and after them the one with which the last one ends."""
    by_module = calls_by_module(model, calls)
    owners = {call: block for block in blocks for call in by_module[block]}
    outermost = [
        call for call in calls if call in owners and not any(x in owners for x in call.ancestors())
    ]
    later = [
        call
        for before, call in pairwise(outermost)
        if owners[before] is not owners[call] or call.module is owners[call]
    ]
    return outermost[:1] + later + outermost[-1:]
