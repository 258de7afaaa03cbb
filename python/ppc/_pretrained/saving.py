"""Writes a model, or its adapter, that is spread over ranks. No rank ever holds the whole."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from ppc._base.errors import bad_input
from ppc._cluster import absent, parts
from ppc._cluster.team import Meeting
from ppc._pretrained import adapters, conversions
from ppc._pretrained.catalog import Catalog, state_of, uncompiled
from ppc._pretrained.folder import Shard, not_shared, publish_adapter, publish_model, staging, sync
from ppc._pretrained.source import ADAPTER_CONFIG, WEIGHTS

Tensors = dict[str, torch.Tensor]
Offered = Mapping[torch.Tensor, int]  # what this rank can give, each with the index of its layer


def _share_out(
    state: Tensors, wanted: list[str], offered: Offered, stage: range, meeting: Meeting
) -> Iterator[Tensors]:
    """This rank's share of what rank 0 wants, a layer at a time. The lowest that has a tensor gives
    it, and the other ranks of its stage send it their parts."""

    def judge(offers: list[set[str]]) -> list[list[str]]:
        shares: list[list[str]] = [[] for _ in offers]
        for name in wanted:
            rank = next((rank for rank, each in enumerate(offers) if name in each), None)
            if rank is None:
                raise bad_input(
                    f"`{name}` is on the meta device, and belongs to no layer of the pipeline",
                    "load it with pretrained=, or give it values before you save",
                )
            shares[rank].append(name)
        return [shares[rank - rank % len(stage)] for rank in range(len(offers))]

    names = {name for name, each in state.items() if each in offered and not each.is_meta}
    layers: dict[int, Tensors] = defaultdict(dict)
    for name in meeting.decide(names, judge):
        if state[name] in offered:
            layers[offered[state[name]]][name] = state[name].detach()
    # What no layer holds comes last, since the first rank alone has it.
    ordered = [layers[index] for index in sorted(layers, key=lambda index: (index < 0, index))]
    return parts.made_whole(meeting, ordered, stage)


def save_model(
    catalog: Catalog, offered: Offered, stage: range, folder: Path, limit: int, meeting: Meeting
) -> None:
    model, state = catalog.model, catalog.state
    if catalog.is_transformers:
        _check_savable(catalog, folder)
        names = conversions.names_to_save(catalog)
    else:  # A rank may know only of its own.
        names = meeting.decide(list(state), _joined)
    layers = _share_out(state, names, offered, stage, meeting)

    with staging(folder, meeting) as staged:

        def finish(written: list[list[Shard]]) -> list[None]:
            shards = [shard for each in written for shard in each]
            metadata = {}
            if catalog.is_transformers:
                _check_complete(catalog, names, shards)
                metadata["total_parameters"] = model.num_parameters()
            publish_model(staged, shards, metadata)
            return [None] * len(written)

        if offered and meeting.rank == stage[0] and not staged.is_dir():
            raise not_shared(folder, meeting.rank)
        if meeting.rank == 0 and catalog.is_transformers:
            # With no tensors, it writes only the configuration and what else goes with it.
            type(model).save_pretrained(model, staged, state_dict={})
            (staged / WEIGHTS).unlink(missing_ok=True)
        # A layer at a time, since a conversion copies its tensors.
        tensors = (x for each in layers for x in conversions.on_disk(catalog, each).items())
        shards = [
            _write(staged, f"{meeting.rank}-{index}", each, meeting)
            for index, each in enumerate(_in_shards(tensors, limit))
        ]
        meeting.decide(shards, finish)


def _joined(lists: list[list[str]]) -> list[list[str]]:
    return [list(dict.fromkeys(name for each in lists for name in each))] * len(lists)


def _check_savable(catalog: Catalog, folder: Path) -> None:
    if catalog.adapter:
        raise bad_input(
            "the model has adapters, but is no PeftModel",
            f"add them with peft.get_peft_model; or {absent.STATE_DICT}",
        )
    if getattr(catalog.model, "hf_quantizer", None):
        raise bad_input("the model is quantized", absent.STATE_DICT)
    if (folder / ADAPTER_CONFIG).exists():
        raise bad_input(
            f"`{folder}` holds an adapter, which from_pretrained would add to the model",
            "save to another folder",
        )


def _in_shards(tensors: Iterator[tuple[str, torch.Tensor]], limit: int) -> Iterator[Tensors]:
    """Each is emptied once the next is asked for. A tensor over the limit is alone in one."""
    shard: Tensors = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        # safetensors takes no two tensors that share memory.
        shard[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        size += tensor.nbytes
    if shard:
        yield shard


def _write(staged: Path, name: str, tensors: Tensors, meeting: Meeting) -> Shard:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, staged / name, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(error) from error
    sync(staged / name)
    meeting.progress()
    shapes = {key: tuple(each.shape) for key, each in tensors.items()}
    tensor_bytes = sum(each.nbytes for each in tensors.values())
    return Shard(meeting.rank, name, (staged / name).stat().st_size, shapes, tensor_bytes)


def _check_complete(catalog: Catalog, names: list[str], shards: list[Shard]) -> None:
    """Converting a layer at a time must have given what converting the whole model would."""
    state = {name: torch.empty(catalog.state[name].shape, device="meta") for name in names}
    expected = conversions.on_disk(catalog, state)
    written = [item for each in shards for item in each.shapes.items()]
    if odd := {(key, tuple(each.shape)) for key, each in expected.items()} ^ set(written):
        raise bad_input(
            f"transformers makes `{min(odd)[0]}` from the tensors of several layers",
            absent.STATE_DICT,
        )


def save_adapter(
    catalog: Catalog, offered: Offered, stage: range, folder: Path, meeting: Meeting
) -> None:
    """Its tensors travel to rank 0, where PEFT writes them."""
    peft = catalog.peft
    state = state_of(peft)
    needed = set(catalog.adapter)
    for name in peft.peft_config if meeting.rank == 0 else ():
        with meeting.busy():  # PEFT may ask the hub whether the vocabulary has changed.
            needed.update(adapters.saved_state(peft, name, embeddings="auto").values())
    wanted = [name for name, each in state.items() if each in needed]
    layers = _share_out(state, wanted, offered, stage, meeting)
    share = {name: tensor for each in layers for name, tensor in each.items()}
    senders = meeting.decide(
        bool(share),
        lambda has: [[rank for rank, each in enumerate(has) if each and rank]] * len(has),
    )
    outgoing = {0: share} if meeting.rank in senders else {}
    gathered = share | dict(meeting.exchange(outgoing, senders if meeting.rank == 0 else ()))
    with staging(folder, meeting) as staged:
        if meeting.rank == 0:
            if (card := folder / "README.md").is_file():  # PEFT adds to it.
                shutil.copyfile(card, staged / card.name)
            values = {name: each.cpu().contiguous() for name, each in gathered.items()}
            with absent.only_for_names(), meeting.busy():
                type(peft).save_pretrained(peft, str(staged), state_dict=values)
            if any(name != uncompiled(name) for name in values):
                _drop_compiled_names(staged)
            publish_adapter(staged)
        meeting.decide()


def _drop_compiled_names(staged: Path) -> None:
    """PEFT would pass over such keys when it loads them into a model that is not compiled."""
    from safetensors.torch import load, save_file

    for file in list(staged.rglob("*.safetensors")):
        tensors = {uncompiled(key): each for key, each in load(file.read_bytes()).items()}
        save_file(tensors, file, {"format": "pt"})
