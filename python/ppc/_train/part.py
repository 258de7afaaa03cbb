"""The state of a pipeline: this rank's part of the model, and the way back to the whole."""

import copy
import os
import uuid
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from ppc._base import modes
from ppc._base.errors import bad_input
from ppc._base.layers import Layer, Shell, attach
from ppc._base.spreading import is_dtensor
from ppc._cluster import absent, parts
from ppc._cluster.background import finish_saving
from ppc._cluster.distributed import Rendezvous
from ppc._cluster.team import Meeting, Team, is_dense
from ppc._model.plan import Plan
from ppc._pretrained import saving
from ppc._pretrained.catalog import Catalog, whole_of
from ppc._pretrained.loading import Loading, Request
from ppc._spread.cutting import refuse_distributed
from ppc._spread.spread import Spread
from ppc._train import buffers, materialize, saving_guard
from ppc._train.filling import Filling, Pretrained, finish_loading, read_source
from ppc._train.holding import Holding, has_parameters
from ppc._train.loader import Positions
from ppc._train.unset import Watch, refuse_any

if TYPE_CHECKING:
    from ppc._train.shards import Shards

LOSS = "loss_fn."  # how the names of the loss's own tensors start
_TEAM_KEY = "ppc/team"


class Part(nn.Module):
    """Holds this rank's layers, under their names in the unsplit model."""

    plan: Plan
    device: torch.device
    pipeline_rank: int
    data_rank: int
    tensor_rank: int
    _spread: Spread
    _shards: "Shards | None" = None

    def _place(
        self,
        layers: list[Layer],
        own: list[int],
        where: Rendezvous,
        init: materialize.Initializer | None,
        pretrained: Pretrained | None,
    ) -> None:
        """Gives this rank's layers their values. All ranks have met, and will again after it."""
        if where.rank == 0:
            where.store.set(_TEAM_KEY, uuid.uuid4().hex)
        self._holding = Holding(self.plan, layers, where.rank)
        self._holding.fetch()
        # Before they move to the device, which unties them.
        self._shared_buffers = buffers.find_shared(self.plan, layers, own)
        self._filling = Filling(layers, own, self.device, init, pretrained)
        if self.plan._axes.cuts_parameters:
            from ppc._train.shards import Shards  # DTensor is slow to import.

            self._shards = Shards(self.plan, layers, own, self._spread, self.device)
        else:
            self._filling.place(self._filling.own)
        self._unset = Watch(each for index in own for each in layers[index].modules())

    def _attach(self, layers: list[Layer], own: list[int]) -> None:
        """A tied parameter gets all its names, so checkpoints do not depend on the partition."""
        held = {parameter for index in own for parameter in layers[index].parameters()}
        for index, layer in enumerate(layers):
            members = layer.members.items() if index in own else layer.named_parameters()
            for path, member in members:
                if index in own or member in held:
                    attach(self, path, member)
        self._trained = {each: name for i in own for name, each in layers[i].named_parameters()}
        self._placeholder = [] if held else [nn.Parameter(torch.empty(0, device=self.device))]

    def _register(
        self,
        layers: list[Layer],
        own: list[int],
        ties: dict[nn.Parameter, int],
        where: Rendezvous,
        timeout: float,
    ) -> None:
        self._attach(layers, own)
        self._tables = [module._parameters for i in own for module in layers[i].modules()]
        self._in_eval_mode = self.plan._in_eval_mode(layers, own)
        self._paths = [path for layer in layers for path in _prefixes(layer)]
        self._own_paths = tuple(path for index in own for path in _prefixes(layers[index]))
        loss = layers[-1].loss_fn
        self._loss_learns = isinstance(loss, nn.Module) and has_parameters(loss)
        self._can_drift = self.plan.data > 1 and any(
            buffers.saved_names(module) for layer in layers for module in layer.modules()
        )
        self._own_layers = {index: layers[index] for index in own}
        self.__dict__["_whole"] = whole_of(layers)  # No submodule.
        self._unheld, self._foreign = _compare(self._whole, layers)
        self._loaders = Positions()
        self._has_drifted = False  # since the replicas' buffers were last made equal

        name = where.store.get(_TEAM_KEY).decode()
        self._team = Team(name, where.rank, where.world, where.store_host, timeout)
        if self._shards:
            with self._team.meeting("ppc.Pipeline") as meeting:
                self._fill_and_cut(self._shards, meeting)
                self._shards.finish(ties)
                meeting.decide()
            self._attach(layers, own)
        if self._shared_buffers:
            with self._team.meeting("ppc.Pipeline") as meeting:
                buffers.align(meeting, self._shared_buffers)
        self._unset.resume()
        if self._filling.request and not self._shards:
            with self._team.meeting("ppc.Pipeline") as meeting:
                loading = self._filling.plan_load(self._catalog(), self._held().keys(), meeting)
                self._filling.load(self._own_layers, loading)
                loading.run(loading.tensors)
                self._filling.align(loading.tensors, meeting)
        del self._shared_buffers, self._unset, self._filling
        self._holding.claim(self._team)
        if (self.plan.pipeline > 1 or self._shards) and self._whole is not None:
            saving_guard.guard_saving(self._whole)

    def _fill_and_cut(self, shards: "Shards", meeting: Meeting) -> None:
        """A layer at a time, so that no rank ever holds more than one whole."""
        filling, loading = self._filling, None
        if filling.request:
            loading = filling.plan_load(self._catalog(), self._held().keys(), meeting)
        loaded = loading.tensors if loading else set()
        for index, layer in self._own_layers.items():
            filling.place({index: layer})
            if loading:
                filling.load({index: layer}, loading)
            shards.cut(index, loaded)
            meeting.progress()
        if loading:
            loading.run(loaded)

    def _before_training(self) -> None:
        self._check()
        modes.refuse_training(self._in_eval_mode)
        self._holding.release()
        present = {id(each) for table in self._tables for each in table.values()}
        for parameter, name in self._trained.items():
            if id(parameter) not in present:
                if not self._shards:
                    refuse_distributed(self, "the pipeline")
                raise bad_input(
                    f"`{name}` was replaced by another tensor, which the pipeline would not train",
                    "load with assign=False; or make a new Pipeline, and a new optimizer",
                )
        if self._shards:
            self._shards.check(training=True)
        self._holding.history.has_trained = self._has_drifted = True

    def _before_evaluation(self) -> None:
        self._check()
        if self._shards:
            self._shards.check(training=False)
        if self._can_drift and self._has_drifted:
            with self._team.meeting("an evaluation") as meeting:
                self._align_buffers(meeting)

    def _check(self) -> None:
        self._holding.check()
        refuse_any(self.modules())

    def _align_buffers(self, meeting: Meeting) -> None:
        """Each replica's running statistics follow its own data. The first one's are the model."""
        if self._can_drift:
            buffers.align(meeting, buffers.find_saved(self, self.pipeline_rank))
        self._has_drifted = False

    def __getstate__(self) -> NoReturn:
        raise bad_input("a Pipeline cannot be pickled or copied", absent.WHOLE_MODEL)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """This rank's. With none it gives an empty one, since optimizers refuse an empty list."""
        yield from super().parameters(recurse)
        yield from self._placeholder

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """It also takes the whole model's, and passes over the other ranks' layers.

        If it raises, this rank's layers are as they were.
        """
        with undone_on_error(self):
            return self._load(state_dict, strict, assign)

    def _load(self, state_dict: Mapping[str, Any], strict: bool, assign: bool = False) -> Any:
        if assign:
            raise bad_input("the pipeline holds on to its parameters", "load with assign=False")
        self._holding.check()
        self._holding.release()
        own, kept = self.state_dict(), OrderedDict(state_dict)
        foreign = tuple(path for path in self._paths if path not in self._own_paths)
        for name in state_dict:
            if name not in own and name.startswith(foreign):
                del kept[name]
        for name, like in own.items():
            value: Any = kept.get(name)
            if is_dtensor(like) and is_dense(value) and value.shape == like.shape:
                kept[name] = parts.cut_as(like, parts.part_of(value.detach(), like))
        for name in filter(self._is_loss_constant, own):
            kept.setdefault(name, own[name])
        vars(kept).update(getattr(state_dict, "__dict__", {}))  # the modules' versions
        return super().load_state_dict(kept, strict)

    def _is_loss_constant(self, name: str) -> bool:
        """Such as class weights, which the unsplit model has no place for."""
        return name.startswith(LOSS) and not self._loss_learns

    def _catalog(self) -> Catalog:
        return Catalog(self, (LOSS,)) if self._whole is None else Catalog(self._whole)

    def _held(self) -> dict[torch.Tensor, int]:
        """Each with its layer's index. Rank 0 looks after the model's tensors that are in none."""
        held = {
            tensor: index
            for index, layer in reversed(self._own_layers.items())
            for tensor in (*layer.parameters(), *layer.buffers())
        }
        if self._unheld and self._team.rank == 0:
            state = self._whole.state_dict(keep_vars=True)
            held |= {state[name]: -1 for name in self._unheld}
        return held

    def load_pretrained(self, source: Pretrained) -> None:
        """Every rank calls this, and reads only its own tensors. After a refusal none has changed.

        Args:
            source: A folder or file of safetensors, or a model on the Hugging Face hub as "name"
                or "name@revision". For a PeftModel, it may also hold an adapter.
        """
        with self._team.meeting("pipe.load_pretrained") as meeting:
            finish_saving()
            self._holding.check()
            self._holding.release()
            request = Request(read_source(source))
            loading = Loading(self._catalog(), self._held().keys(), request, meeting)
            finish_loading(loading, self._own_layers, self.device, self._whole)
            loading.run(loading.tensors)
            meeting.decide()

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, max_shard_bytes: int = 2_000_000_000
    ) -> None:
        """Every rank calls this. It writes what `from_pretrained` loads, and gathers no model.

        A PeftModel gives its adapter. Any other model gives safetensors under its own names.

        Args:
            folder: One that all ranks share. Earlier weights in it are replaced.
            max_shard_bytes: The most that a file holds, unless one tensor is larger.
        """
        with self._team.meeting("pipe.save_pretrained") as meeting:
            finish_saving()
            self._check()
            if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes > 0:
                raise bad_input(f"max_shard_bytes is {max_shard_bytes!r}", "give a number of bytes")
            if self._foreign:
                raise bad_input(
                    f"layer `{self._foreign}` is no part of the {type(self._whole).__name__} that "
                    "the other layers were cut from, so its weights would be left out",
                    absent.STATE_DICT,
                )
            catalog, path = self._catalog(), Path(folder).expanduser()
            offered, stage = self._held(), self.plan._ranks_of(self.pipeline_rank)
            if catalog.peft:
                saving.save_adapter(catalog, offered, stage, path, meeting)
            else:
                saving.save_model(catalog, offered, stage, path, max_shard_bytes, meeting)

    def full_state_dict(self) -> dict[str, Any]:
        """Every rank calls this. Rank 0 gets a copy of the whole model's, and the others `{}`.

        Its tensors are on the CPU, under their names in the unsplit model, and tied as there.
        """
        with self._team.meeting("pipe.full_state_dict") as meeting:
            self._check()
            state, stage = self.state_dict(keep_vars=True), self.plan._ranks_of(self.pipeline_rank)
            offered: dict[str, str] = {}  # Each name's value is sent under the first that it has.
            firsts: dict[int, str] = {}
            for name, value in state.items() if meeting.rank == stage[0] else ():
                if not self._is_loss_constant(name):
                    is_tensor = isinstance(value, torch.Tensor)
                    offered[name] = firsts.setdefault(id(value), name) if is_tensor else name
            to_send, names, versions = meeting.decide((offered, state._metadata), _choose_senders)
            to_send = meeting.decide(
                to_send, lambda all_: [all_[x - x % len(stage)] for x in range(len(all_))]
            )
            groups = parts.made_whole(meeting, [{name: state[name] for name in to_send}], stage)
            values = {name: value for each in groups for name, value in each.items()}
            if meeting.rank == 0:
                values = {name: _copy_to_host(each) for name, each in values.items()}
                values.update(meeting.exchange({}, {rank for rank, _ in names.values()} - {0}))
            else:
                list(meeting.exchange({0: values} if values else {}, ()))
            meeting.decide()
        if meeting.rank != 0:
            return {}
        order = {path: index for index, path in enumerate(self._paths)}
        whole: Any = OrderedDict(
            (name, values[names[name][1]])
            for name in sorted(names, key=lambda name: _position(name, order))
        )
        whole._metadata = versions
        return whole  # type: ignore[no-any-return]


def _compare(whole: nn.Module | None, layers: list[Layer]) -> tuple[list[str], str | None]:
    """The model's tensors that no layer has, and the first layer with a parameter of its own."""
    if whole is None:
        return [], None
    held = {each for layer in layers for each in (*layer.parameters(), *layer.buffers())}
    state = whole.state_dict(keep_vars=True).items()
    unheld = [name for name, x in state if isinstance(x, torch.Tensor) and x not in held]
    known = set(whole.parameters())
    foreign = (each.name for each in layers if not known.issuperset(each.module.parameters()))
    return unheld, next(foreign, None)


def _prefixes(layer: Layer) -> Iterator[str]:
    """How the names of its tensors start."""
    for path, member in layer.members.items():
        prefix = f"{path}." if path else ""
        yield from (
            member.state_dict(prefix=prefix, keep_vars=True)
            if isinstance(member, Shell)
            else [prefix]
        )


def _position(name: str, order: Mapping[str, int]) -> int:
    starts = (name, *(name[: index + 1] for index, letter in enumerate(name) if letter == "."))
    return next((order[each] for each in starts if each in order), len(order))


def _choose_senders(offers: list[tuple[dict[str, str], dict[str, Any]]]) -> list[Any]:
    """Each rank learns what to send, and rank 0 also where each name's value comes from."""
    names: dict[str, tuple[int, str]] = {}
    versions: dict[str, Any] = OrderedDict()
    for rank, (offered, metadata) in enumerate(offers):
        for name, first in offered.items():
            names.setdefault(name, names.get(first, (rank, first)))
        for path, entry in metadata.items():
            # The empty module that only carries a tied parameter's name has the lowest version.
            if entry.get("version", 0) >= versions.get(path, {}).get("version", 0):
                versions[path] = entry
    sends: list[list[str]] = [[] for _ in offers]
    for rank, first in dict.fromkeys(names.values()):
        sends[rank].append(first)
    return [(sends[0], names, versions), *((each, {}, {}) for each in sends[1:])]


def _copy_to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """PyTorch loads all that fits before it complains of the rest."""
    state = model.state_dict(keep_vars=True)
    backup: Any = OrderedDict(
        (name, _copy_to_host(each)) for name, each in state.items() if not absent.is_absent(each)
    )
    backup._metadata = getattr(state, "_metadata", None)
    unset = Watch(model.modules())
    try:
        with absent.removed_again_on_error(model):
            yield
    except BaseException:
        nn.Module.load_state_dict(model, backup, strict=False)
        unset.resume()
        raise
