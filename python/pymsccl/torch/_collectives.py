"""PyTorch's collectives, as the operations of one call. Each checks its tensors' sizes."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Collective, Operation
from ._call import BYTE, DATA_TYPES, Call

_ALL_GATHER = Collective("allgather")
_ALL_REDUCE = Collective("allreduce")
_ALL_TO_ALL = Collective("alltoall")
_BROADCAST = Collective("broadcast")
_GATHER = Collective("gather")
_REDUCE = Collective("reduce")
_REDUCE_SCATTER = Collective("reducescatter")
_SCATTER = Collective("scatter")


def _check_size(tensor: Tensor, share: Tensor, shares: int = 1) -> None:
    if tensor.dtype != share.dtype:
        raise TypeError(f"one call has tensors of both {share.dtype} and {tensor.dtype}")
    if tensor.numel() != shares * share.numel():
        wanted = f"{shares} times {share.numel()}" if shares > 1 else share.numel()
        raise ValueError(f"a tensor has {tensor.numel()} elements, where {wanted} are needed")


def _check_list(parts: Sequence[Tensor], ranks: int, like: Tensor) -> None:
    if len(parts) != ranks:
        raise ValueError(f"a list has {len(parts)} tensors, and the group {ranks} ranks")
    for part in parts:
        if part.dtype != like.dtype:
            raise TypeError(f"one call has tensors of both {like.dtype} and {part.dtype}")


def _are_even(parts: Sequence[Tensor]) -> bool:
    return all(part.numel() == parts[0].numel() for part in parts)


def all_reduce(call: Call, tensor: Tensor, op: ReduceOp) -> None:
    address = call.address(tensor, True, True)
    call.reduce(_ALL_REDUCE, address, address, tensor, op)


def broadcast(call: Call, tensor: Tensor, root: int, rank: int) -> None:
    address = call.address(tensor, rank == root, rank != root)
    call.move(_BROADCAST, address, address, tensor, tensor.numel(), root)
    if rank == root:
        call.results.append(tensor)


def reduce(call: Call, tensor: Tensor, op: ReduceOp, root: int) -> None:
    address = call.address(tensor, True, True)
    call.reduce(_REDUCE, address, address, tensor, op, root)


def all_gather(call: Call, output: Tensor, input: Tensor, ranks: int) -> None:
    _check_size(output, input, ranks)
    addresses = call.address(input, True, False), call.address(output, False, True)
    call.move(_ALL_GATHER, *addresses, input, input.numel())


def all_gather_list(
    call: Call, outputs: Sequence[Tensor], input: Tensor, rank: int, ranks: int
) -> None:
    _check_list(outputs, ranks, input)
    _check_size(outputs[rank], input)
    source = call.address(input, True, False)
    if _are_even(outputs):
        call.move(_ALL_GATHER, source, call.joined(outputs, True), input, input.numel())
        return
    _exchange(call, outputs, [(source, input)] * ranks)


def reduce_scatter(call: Call, output: Tensor, input: Tensor, op: ReduceOp, ranks: int) -> None:
    _check_size(input, output, ranks)
    addresses = call.address(input, True, False), call.address(output, False, True)
    call.reduce(_REDUCE_SCATTER, *addresses, output, op)


def reduce_scatter_list(
    call: Call, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, rank: int, ranks: int
) -> None:
    _check_list(inputs, ranks, output)
    _check_size(inputs[rank], output)
    target = call.address(output, False, True)
    if _are_even(inputs):
        call.reduce(_REDUCE_SCATTER, call.joined(inputs, False), target, output, op)
        return
    for root, input in enumerate(inputs):
        # The stand-in makes the call out of place on the root, as it is on the other ranks.
        source = call.joined([input], False) if root == rank else call.address(input, True, False)
        call.reduce(_REDUCE, source, target if root == rank else 0, input, op, root)


def gather(
    call: Call, output: Tensor | Sequence[Tensor] | None, input: Tensor, root: int, ranks: int
) -> None:
    """`output` is None on all ranks but the root."""
    if isinstance(output, Tensor):
        _check_size(output, input, ranks)
        target = call.address(output, False, True)
    else:
        target = _joined_on_root(call, output, input, ranks, True)
    call.move(_GATHER, call.address(input, True, False), target, input, input.numel(), root)


def scatter(
    call: Call, output: Tensor, inputs: Sequence[Tensor] | None, root: int, ranks: int
) -> None:
    """`inputs` is None on all ranks but the root."""
    source = _joined_on_root(call, inputs, output, ranks, False)
    call.move(_SCATTER, source, call.address(output, False, True), output, output.numel(), root)


def _joined_on_root(
    call: Call, parts: Sequence[Tensor] | None, share: Tensor, ranks: int, writes: bool
) -> int:
    if parts is None:
        return 0
    _check_list(parts, ranks, share)
    for part in parts:
        _check_size(part, share)
    return call.joined(parts, writes)


def all_to_all(call: Call, output: Tensor, input: Tensor, ranks: int) -> None:
    _check_size(output, input)
    _even_rows(input, ranks)
    if output is input:
        source = target = call.address(input, True, True)
    else:
        source, target = call.address(input, True, False), call.address(output, False, True)
    call.move(_ALL_TO_ALL, source, target, input, input.numel() // ranks)


def all_to_all_uneven(
    call: Call,
    output: Tensor,
    input: Tensor,
    splits: tuple[Sequence[int], Sequence[int]],
    ranks: int,
) -> None:
    """`splits` has the output's rows from each rank, and then the input's rows for each."""
    if output.dtype != input.dtype:
        raise TypeError(f"one call has tensors of both {input.dtype} and {output.dtype}")
    dtype = DATA_TYPES.get(input.dtype)
    unit = 1 if dtype else input.element_size()
    received, sent = _shares(output, splits[0], ranks, unit), _shares(input, splits[1], ranks, unit)
    source, target = call.address(input, True, False), call.address(output, False, True)
    call.operations.append(Operation.all_to_all_v(source, sent, target, received, dtype or BYTE))


def _even_rows(tensor: Tensor, ranks: int) -> int:
    rows = tensor.shape[0] if tensor.dim() else 1
    if rows % ranks:
        raise ValueError(f"{rows} rows do not divide among {ranks} ranks")
    return rows // ranks


def _shares(tensor: Tensor, splits: Sequence[int], ranks: int, unit: int) -> list[tuple[int, int]]:
    """The offset and the count of each rank's share. An element counts as `unit`."""
    rows = tensor.shape[0] if tensor.dim() else 1
    # They may come as an array of NumPy's.
    splits = list(map(operator.index, splits)) or [_even_rows(tensor, ranks)] * ranks
    if len(splits) != ranks or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"the splits {splits} do not divide {rows} rows among {ranks} ranks")
    width = unit * tensor.numel() // rows if rows else 0
    counts = [split * width for split in splits]
    return list(zip(accumulate(counts, initial=0), counts, strict=False))


def all_to_all_list(
    call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor], ranks: int
) -> None:
    _check_list(inputs, ranks, inputs[0])
    _check_list(outputs, ranks, inputs[0])
    _exchange(call, outputs, [(call.address(input, True, False), input) for input in inputs])


def _exchange(call: Call, outputs: Sequence[Tensor], sent: Sequence[tuple[int, Tensor]]) -> None:
    """An uneven all-to-all with a tensor for each share. Its offsets count from address zero."""
    received = [(call.address(output, False, True), output) for output in outputs]
    dtype = DATA_TYPES.get(outputs[0].dtype)
    unit = outputs[0].element_size() if dtype else 1
    to_each, from_each = (
        [(address // unit, tensor.nbytes // unit) for address, tensor in side]
        for side in (sent, received)
    )
    call.operations.append(Operation.all_to_all_v(0, to_each, 0, from_each, dtype or BYTE))


def send(call: Call, tensor: Tensor, peer: int) -> None:
    call.operations.append(Operation.send(call.address(tensor, True, False), tensor.nbytes, peer))


def receive(call: Call, tensor: Tensor, peer: int) -> None:
    call.operations.append(
        Operation.receive(call.address(tensor, False, True), tensor.nbytes, peer)
    )
