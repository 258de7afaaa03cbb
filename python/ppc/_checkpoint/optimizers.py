"""An optimizer's state by the names of its parameters, so that it loads under any partition."""

import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ppc._base.errors import bad_input
from ppc._base.spreading import is_dtensor
from ppc._checkpoint.files import Key, Reader
from ppc._checkpoint.rank_state import leaves, same
from ppc._cluster.absent import is_absent
from ppc._cluster.team import is_dense

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer] | Mapping[Any, Optimizer] | None

# What a checkpoint says of one optimizer on one rank, in plain types, which any version can read:
# `kind`, `groups` with each one's `keys` and `settings`, and `rest`, the key of its other state.
Record = dict[str, Any]

_MEMBERS = ("params", "param_names")


def _root(count: int) -> str:
    """A parameter may be in several optimizers."""
    return "optimizer" if count == 1 else f"optimizer {count}"


def _within(optimizer: Any) -> list[Any]:
    """It, and the optimizers that it wraps."""
    found = [optimizer]
    for outer in found:
        inner = (each for each in leaves(vars(outer)) if isinstance(each, Optimizer))
        found.extend(each for each in inner if all(each is not known for known in found))
    return found


class Named:
    """One of this rank's optimizers, with a key in the checkpoint for each of its parameters."""

    def __init__(self, outer: Any, keys: dict[torch.Tensor, Key]) -> None:
        self.outer = outer
        self.keys = keys
        zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
        # That one keeps this rank's share of the state in an ordinary optimizer.
        self.core = outer.optim if isinstance(outer, zero) else outer
        self.kind = type(self.core).__name__
        self.groups = [
            [each for each in group["params"] if each in keys] for group in outer.param_groups
        ]

    def pack(self) -> Any:
        try:
            return self.core.state_dict()
        except Exception as error:
            raise bad_input(
                f"the state_dict() of the {self.kind} failed: {error}",
                "pass the optimizers that it wraps instead",
            ) from error

    def numbers(self, packed: Any) -> dict[Any, torch.Tensor] | None:
        """What the numbers in a state dict stand for. None if it has a form of its own."""
        try:
            groups = zip(packed["param_groups"], self.core.param_groups, strict=True)
            pairs = (zip(a["params"], b["params"], strict=True) for a, b in groups)
            numbers = {number: parameter for each in pairs for number, parameter in each}
            return numbers if isinstance(packed["state"], Mapping) else None
        except (KeyError, TypeError, ValueError):
            return None


def name_all(given: Optimizers, model: nn.Module) -> list[Named]:
    if isinstance(given, Mapping):
        given = given.values()
    is_several = isinstance(given, Iterable) and not hasattr(given, "param_groups")
    listed: list[Any] = list(given) if is_several else [given]  # type: ignore[arg-type]
    names = {parameter: name for name, parameter in model.named_parameters()}
    counts: Counter[torch.Tensor] = Counter()
    named = []
    for optimizer in (each for each in listed if each is not None):
        if not all(hasattr(optimizer, each) for each in ("param_groups", "load_state_dict")):
            raise bad_input(
                f"a {type(optimizer).__name__} is not an optimizer",
                "pass one, or a list of them; the state_dict() of anything else goes in `extra`",
            )
        every = dict.fromkeys(each for group in optimizer.param_groups for each in group["params"])
        # One that was made from the unsplit model also lists the other ranks' parameters.
        own = [each for each in every if each in names or (each.numel() and not is_absent(each))]
        if any(each not in names for each in own):
            raise bad_input(
                f"the {type(optimizer).__name__} has parameters that the model lacks",
                "pass the two that belong together, or put its state_dict() in `extra`",
            )
        own = [each for each in own if each.numel()]
        counts.update(own)
        named.append(Named(optimizer, {each: (_root(counts[each]), names[each]) for each in own}))
    return named


def describe(optimizers: list[Named], rank: int) -> tuple[list[Record], dict[Key, Any]]:
    """A record of each, and the entries with their state."""
    records = []
    entries: dict[Key, Any] = {}
    saved: list[Any] = []
    for index, optimizer in enumerate(optimizers):
        packed = optimizer.pack()
        saved += leaves(packed)
        groups = optimizer.outer.param_groups
        attributes = {k: v for k, v in vars(optimizer.core).items() if type(v) in (int, float)}
        if (numbers := optimizer.numbers(packed)) is None:
            rest = {"whole": packed}
        else:
            groups = [{**a, **b} for a, b in zip(packed["param_groups"], groups, strict=True)]
            others = {k: v for k, v in packed.items() if k not in ("state", "param_groups")}
            rest = {"state": {}, "others": others}
            for number, state in packed["state"].items():
                if number not in numbers or not _has_names(state):
                    rest["state"][number] = state
                elif key := optimizer.keys.get(numbers[number]):
                    entries |= {(*key, name): _summed(value) for name, value in state.items()}
        rest = {name: each for name, each in {**rest, "attributes": attributes}.items() if each}
        where = ("ranks", rank, f"optimizer {index}") if rest else None
        if where:
            entries[where] = rest
        described = [
            {
                "keys": [optimizer.keys[each] for each in members],
                "settings": {k: v for k, v in group.items() if k not in _MEMBERS},
            }
            for group, members in zip(groups, optimizer.groups, strict=True)
        ]
        records.append({"kind": optimizer.kind, "groups": described, "rest": where})
    _check_nothing_is_left(optimizers, saved)
    return records, entries


def _summed(value: Any) -> Any:
    """A norm or a mean along a dimension that is cut may be only a term on each rank."""
    if is_dtensor(value) and any(each.is_partial() for each in value.placements):
        return value.full_tensor()
    return value


def _beside(parameter: Any, value: Any) -> Any:
    """An optimizer cannot mix plain tensors with a parameter that is a DTensor."""
    if not is_dtensor(parameter) or not is_dense(value) or not value.dim():
        return value
    return type(parameter).from_local(value.to(parameter.device), parameter.device_mesh)


def _has_names(state: Any) -> bool:
    return isinstance(state, Mapping) and all(isinstance(each, str) for each in state)


def _check_nothing_is_left(optimizers: list[Named], saved: list[Any]) -> None:
    """A wrapper's state_dict() may pass over the optimizer inside it, or over its own tensors."""
    tensors = {id(each): each for each in saved if isinstance(each, torch.Tensor)}
    for optimizer in optimizers:
        for holder in _within(optimizer.core):
            for name, value in vars(holder).items():
                for tensor in leaves(value) if name not in ("defaults", "param_groups") else ():
                    if (
                        isinstance(tensor, torch.Tensor)
                        and not isinstance(tensor, nn.Parameter)
                        and (tensor.is_floating_point() or name == "state")
                        and id(tensor) not in tensors
                        and not any(same(tensor, each) for each in tensors.values())
                    ):
                        kind = type(holder).__name__
                        raise bad_input(
                            f"the state_dict() of the {optimizer.kind} leaves out `{name}` of "
                            + ("its own" if holder is optimizer.core else f"the {kind} inside it"),
                            "have state_dict() and load_state_dict() cover it"
                            + ("" if holder is optimizer.core else ", or pass both in a list"),
                        )


def records_of_first_format(reader: Reader) -> list[Record]:
    """Such a checkpoint has one optimizer, and keeps a group's settings with each parameter."""
    found = reader.read(("optimizer", name, "settings") for name in reader.members("optimizer"))
    groups = [{"keys": [key[:2]], "settings": pickle.loads(each)} for key, each in found.items()]
    return [{"kind": None, "groups": groups, "rest": None}] if groups else []


class Loader:
    """Puts together a state dict for each of this rank's optimizers, and changes none yet."""

    def __init__(
        self,
        reader: Reader,
        model: nn.Module,
        records: Sequence[Record],
        own_records: Sequence[Record],
    ) -> None:
        """`records` are all ranks', the likeliest first, and `own_records` this rank's, if any."""
        self.used: set[Key] = set()
        self.same_groups = True
        self._reader = reader
        self._records = records
        self._own_records = own_records
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._saved: dict[tuple[str, torch.Tensor], tuple[Record, int, Key]] = {}
        self._aliases: dict[tuple[str, torch.Tensor], set[Key]] = {}
        for record in records:
            for index, group in enumerate(record["groups"]):
                for root, name in group["keys"]:
                    if name in self._parameters:
                        slot = root, self._parameters[name]
                        self._saved.setdefault(slot, (record, index, (root, name)))
                        self._aliases.setdefault(slot, set()).add((root, name))

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise bad_input(f"the checkpoint `{self._reader.folder}` {what}", remedy)

    def _find(self, optimizer: Named, parameter: torch.Tensor) -> tuple[Record, int, Key]:
        root, name = optimizer.keys[parameter]
        if (root, parameter) not in self._saved:
            self._refuse(
                f"has no state of the {optimizer.kind} for `{name}`",
                "pass the optimizers that were saved, or none to load only the model",
            )
        record, index, key = self._saved[root, parameter]
        if record["kind"] not in (None, optimizer.kind):
            self._refuse(
                f"has the state of a {record['kind']} for `{name}`, and not of a {optimizer.kind}",
                "pass the optimizers that were saved, or none to load only the model",
            )
        self.used |= self._aliases[root, parameter]
        return record, index, key

    def prepare(self, optimizer: Named, position: int) -> "Prepared":
        found = {each: self._find(optimizer, each) for each in optimizer.keys}
        records = list({id(record): record for record, _, _ in found.values()}.values())
        if not records:  # It has no parameters here, but a scheduler may still follow its groups.
            own = self._own_records[position : position + 1]
            records = [each for each in own if self._matches(each, optimizer)]
        twin = records[0] if len(records) == 1 and self._matches(records[0], optimizer) else None
        settings = []
        for index, members in enumerate(optimizer.groups):
            if twin:
                settings.append(twin["groups"][index]["settings"])
            elif members:
                settings.append(self._settings(optimizer, index, [found[each] for each in members]))
            else:  # A scheduler goes on from this rate too, and reports it.
                shape = optimizer.kind, len(optimizer.groups)
                alike = (
                    each for each in self._records if (each["kind"], len(each["groups"])) == shape
                )
                settings.append(next((each["groups"][index]["settings"] for each in alike), {}))
        rest = self._rest(optimizer, records, twin)

        packed = optimizer.pack()
        if "whole" in rest:
            return Prepared(optimizer, rest["whole"], settings, rest, {})
        if (numbers := optimizer.numbers(packed)) is None:
            self._refuse(
                f"does not have the state of the {optimizer.kind} in the form that it takes",
                "pass the optimizers that were saved, or none to load only the model",
            )
        keys = {number: found[each][2] for number, each in numbers.items() if each in found}
        read = self._reader.read(keys.values(), {key: numbers[x] for x, key in keys.items()})
        state, exact = dict(rest.get("state", {})), {}
        for number, key in keys.items():
            if found[numbers[number]][0]["kind"] is None:
                del read[key]["settings"]
            if read[key]:
                read[key] = {x: _beside(numbers[number], each) for x, each in read[key].items()}
                state[number] = read[key]
                if self._reader.dtype("model", key[1]) == numbers[number].dtype:
                    exact[numbers[number]] = read[key]
        groups = [{**a, **b} for a, b in zip(packed["param_groups"], settings, strict=True)]
        packed = {**packed, **rest.get("others", {}), "state": state, "param_groups": groups}
        return Prepared(optimizer, packed, settings, rest, exact)

    def _matches(self, record: Record, optimizer: Named) -> bool:
        saved = [
            [id(self._parameters.get(name)) for _, name in group["keys"]]
            for group in record["groups"]
        ]
        present = [list(map(id, members)) for members in optimizer.groups]
        return record["kind"] == optimizer.kind and saved == present

    def _settings(
        self, optimizer: Named, index: int, found: list[tuple[Record, int, Key]]
    ) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for record, position, key in found:
            if record["kind"] and (position, len(record["groups"])) != (
                index,
                len(optimizer.groups),
            ):
                self.same_groups = False
            theirs = record["groups"][position]["settings"]
            settings = settings or theirs
            if theirs is not settings and not same(theirs, settings):
                name = next(
                    k for k in settings | theirs if not same(settings.get(k), theirs.get(k))
                )
                self._refuse(
                    f"has another `{name}` for `{key[1]}` than for `{found[0][2][1]}`, but the "
                    f"{optimizer.kind} has them in one group",
                    "group the parameters as they were when it was saved",
                )
        return settings

    def _rest(self, optimizer: Named, records: list[Record], twin: Record | None) -> dict[str, Any]:
        """Under another partition only plain numbers that all ranks agreed on still hold."""
        rests = [self._reader.one(*each["rest"]) if each["rest"] else {} for each in records]
        if not twin and not all(same(each, rests[0]) and _is_portable(each) for each in rests):
            self._refuse(
                f"has state of the {optimizer.kind} that belongs to no single parameter, and the "
                "optimizer now has other parameters",
                "load it under the partition that it was saved with, or pass no optimizer",
            )
        return rests[0] if rests else {}


def _is_portable(rest: dict[str, Any]) -> bool:
    def is_plain(value: Any) -> bool:
        if isinstance(value, Mapping):
            return _has_names(value) and all(map(is_plain, value.values()))
        if isinstance(value, torch.Tensor):
            return bool(value.dim() == 0)
        return isinstance(value, int | float | str | None)

    return "whole" not in rest and is_plain(rest)


class Prepared:
    def __init__(
        self,
        optimizer: Named,
        packed: Any,
        settings: list[dict[str, Any]],
        rest: dict[str, Any],
        exact: dict[torch.Tensor, dict[str, Any]],
    ) -> None:
        self._optimizer = optimizer
        self._packed = packed
        self._settings = settings
        self._attributes = rest.get("attributes", {})
        self._exact = exact

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """It is undone if the body raises."""
        outer, core = self._optimizer.outer, self._optimizer.core
        packed, groups = core.state_dict(), [dict(each) for each in outer.param_groups]
        attributes = {name: getattr(core, name, None) for name in self._attributes}
        try:
            self._load(self._packed, self._settings, self._attributes)
            self._undo_casts()
            yield
        except BaseException:
            self._load(packed, groups, attributes)
            raise

    def _load(
        self, packed: Any, settings: list[dict[str, Any]], attributes: dict[str, Any]
    ) -> None:
        outer, core = self._optimizer.outer, self._optimizer.core
        # Loading makes new groups, which a wrapper that shares the old ones would not see.
        holders = [each for each in _within(core) if "param_groups" in vars(each)]
        before = [(each, each.param_groups) for each in holders]
        core.load_state_dict(packed)
        for holder, groups in before:
            for old, new in zip(groups, holder.param_groups, strict=True):
                old.update(new)
            holder.param_groups = groups
        vars(core).update(attributes)
        if outer is not core:
            for group, each in zip(outer.param_groups, settings, strict=True):
                group.update(each)

    def _undo_casts(self) -> None:
        """PyTorch casts all state to its parameter's type, even fp32 moments and counts."""
        state = getattr(self._optimizer.core, "state", {})
        for parameter, saved in self._exact.items():
            for name, value in saved.items():
                if (
                    name != "step"
                    and name in state.get(parameter, ())
                    and any(
                        isinstance(each, str)
                        or getattr(each, "dtype", None) not in (None, parameter.dtype)
                        for each in leaves(value)
                    )
                ):
                    state[parameter][name] = _moved(value, parameter.device)


def _moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.to(device), value)
