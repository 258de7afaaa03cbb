"""Turns the arguments of a c10d operator into the fields of a log line."""

from typing import Any

# By operator: its name in torch.distributed, and the arguments that it reads and fills.
OPERATORS: dict[str, tuple[str, str | None, str | None]] = {
    "send": ("send", "tensors", None),
    "recv_": ("recv", None, "tensors"),
    "recv_any_source_": ("recv", None, "tensors"),
    "broadcast_": ("broadcast", "tensors", None),
    "allreduce_": ("all_reduce", "tensors", None),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors", None),
    "reduce_": ("reduce", "tensors", None),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor", "output_tensor"),
    "allgather_coalesced_": ("all_gather_coalesced", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", "inputs", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "inputs", "outputs"),
    "gather_": ("gather", "input_tensors", "output_tensors"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all_single", "input", "output"),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if hasattr(type(value), "is_sparse") else []


def _type_of(tensor: Any) -> list[Any]:
    return [str(tensor.dtype).rpartition(".")[2], list(tensor.shape)]


def _parts(tensor: Any, splits: list[int], members: int) -> list[list[Any]]:
    """What all_to_all_single exchanges with each member."""
    dtype, shape = _type_of(tensor)
    rows = splits or [(shape[0] if shape else 1) // members] * members
    return [[dtype, [count, *shape[1:]]] for count in rows]


def describe_call(operator: str, arguments: dict[str, Any], ranks: list[int]) -> dict[str, Any]:
    """Peers and roots come out as global ranks, or as -1 if they are outside the group."""
    if operator not in OPERATORS:
        raise NotImplementedError("the recorder does not know this operator")
    name, reads, fills = OPERATORS[operator]
    fields: dict[str, Any] = {"op": name}
    for key, argument in (("in", reads), ("out", fills)):
        if argument is not None and operator == "alltoall_base_":
            splits = arguments[argument + "_split_sizes"]
            fields[key] = _parts(arguments[argument], splits, len(ranks))
        elif argument is not None:
            fields[key] = [_type_of(tensor) for tensor in tensors_in(arguments[argument])]
    for key, argument in (("peer", "dst"), ("peer", "src"), ("root", "root_rank")):
        if argument in arguments:
            index = arguments[argument]
            fields[key] = ranks[index] if 0 <= index < len(ranks) else -1
    if arguments.get("tag"):
        fields["tag"] = arguments["tag"]
    if "reduce_op" in arguments:
        fields["reduce"] = _REDUCTIONS[arguments["reduce_op"].op()]
    return fields
