"""The order in which a rank's layers get their values: from an initializer, files, and PEFT."""

import os
from collections import defaultdict
from collections.abc import Hashable, Set
from pathlib import Path

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._base.layers import Layer
from ppc._cluster import absent
from ppc._cluster.team import Meeting
from ppc._pretrained import adapters, origin
from ppc._pretrained.catalog import Catalog, base_of, whole_of
from ppc._pretrained.loading import Loading, Request
from ppc._train import buffers, materialize, unset

Pretrained = str | os.PathLike[str]


def read_source(given: Pretrained) -> str | Path:
    """Only a string may be a name on the hub."""
    if not isinstance(given, str | os.PathLike):
        raise bad_input(
            f"a {type(given).__name__} does not name pretrained weights",
            "pass a folder, a safetensors file, or a name on the Hugging Face hub",
        )
    return given if isinstance(given, str) else Path(given)


class Filling:
    """Places this rank's layers. If they are to be loaded, they only get memory until `load`.

    A load may take long, and only a meeting lets the other ranks see its progress. Both steps take
    all the layers at once, or some at a time in their order.
    """

    def __init__(
        self,
        layers: list[Layer],
        own: list[int],
        device: torch.device,
        init: materialize.Initializer | None,
        pretrained: Pretrained | None,
    ) -> None:
        self.own = {index: layers[index] for index in own}
        self._device, self._init = device, init
        self._whole = whole = whole_of(layers)
        modules = [module for layer in layers for module in layer.modules()]
        tensors = dict.fromkeys(x for each in modules for x in materialize.own_tensors(each))
        on_meta = {each for each in tensors if each.is_meta and not absent.is_absent(each)}
        blank = on_meta | unset.tensors(modules)
        once_loaded = origin.once_loaded(whole, blank)
        self.request: Request | None = None
        if pretrained is not None:
            self.request = Request(read_source(pretrained), blank, once_loaded)
        elif whole is not None and once_loaded and origin.name_of(base_of(whole)):
            self.request = Request(None, blank, once_loaded)

        # Where this rank keeps each, under a number that is the same on all ranks.
        numbers = {tensor: number for number, tensor in enumerate(tensors)}
        self._slots: dict[Hashable, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module, name in materialize.slots(modules_of(self.own), blank):
            self._slots[numbers[getattr(module, name)]].append((module, name))
        self._on_meta, self._once_loaded = on_meta, once_loaded

    def place(self, layers: dict[int, Layer]) -> None:
        device, on_meta, modules = self._device, self._on_meta, modules_of(layers)
        if self.request:
            materialize.reserve(layers, device, on_meta)
        else:
            awaited = on_meta & (self._once_loaded | adapters.added_tensors(modules))
            materialize.reserve(layers, device, awaited)
            materialize.initialize(layers, device, self._init, on_meta - awaited, awaited)
        self._on_meta = on_meta - {x for each in modules for x in materialize.own_tensors(each)}
        materialize.move(layers, device)
        if not self.request and on_meta:
            _initialize_adapters(layers, device, self._whole)

    def plan_load(self, catalog: Catalog, held: Set[torch.Tensor], meeting: Meeting) -> Loading:
        assert self.request
        loading = Loading(catalog, held, self.request, meeting)
        origin.forget(loading.new)
        return loading

    def load(self, layers: dict[int, Layer], loading: Loading) -> None:
        modules = modules_of(layers)
        blank = unset.tensors(modules)
        once_loaded = self._once_loaded - loading.new
        awaited = blank & (loading.tensors | once_loaded | adapters.added_tensors(modules))
        materialize.initialize(layers, self._device, self._init, blank - awaited, awaited)
        finish_loading(loading, layers, self._device, self._whole)

    def align(self, loaded: Set[torch.Tensor], meeting: Meeting) -> None:
        """Replicas and ties start from the lowest rank's values, whatever the ranks' seeds."""
        made = {key: at for key, at in self._slots.items() if getattr(*at[0]) not in loaded}
        buffers.align(meeting, made if meeting.world > 1 else {})


def modules_of(layers: dict[int, Layer]) -> list[nn.Module]:
    return [module for layer in layers.values() for module in layer.modules()]


def finish_loading(
    loading: Loading, layers: dict[int, Layer], device: torch.device, whole: nn.Module | None
) -> None:
    own = {x for each in modules_of(layers) for x in materialize.own_tensors(each)}
    loading.run(own)
    unset.forget(loading.tensors & own)
    _initialize_adapters(layers, device, whole, loading.tensors)


def _initialize_adapters(
    layers: dict[int, Layer],
    device: torch.device,
    whole: nn.Module | None,
    loaded: Set[torch.Tensor] = frozenset(),
) -> None:
    for index, layer in layers.items():
        modules = layer.modules()
        if adapters.added_tensors(modules):
            blank = unset.tensors(modules)
            # Its numbers must not be those that the layer's own weights were drawn from.
            with materialize.seeded(index + (1 << 20), device):
                done = adapters.initialize(modules, blank, loaded, adapters.configs_of(whole))
            unset.forget(done)
