"""From PyTorch's tensors, types and ops to the executor's operations."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Collective, DataType, Device, Operation, Reduction

DATA_TYPES = {
    torch.bool: DataType("u8"),
    torch.int8: DataType("i8"),
    torch.uint8: DataType("u8"),
    torch.int32: DataType("i32"),
    torch.uint32: DataType("u32"),
    torch.int64: DataType("i64"),
    torch.uint64: DataType("u64"),
    torch.float16: DataType("f16"),
    torch.bfloat16: DataType("bf16"),
    torch.float32: DataType("f32"),
    torch.float64: DataType("f64"),
    torch.float8_e4m3fn: DataType("f8e4m3ocp"),
    torch.float8_e5m2: DataType("f8e5m2ocp"),
    torch.float8_e4m3fnuz: DataType("f8e4m3fnuz"),
    torch.float8_e5m2fnuz: DataType("f8e5m2fnuz"),
}
BYTE = DataType("u8")


def _by_hash(*pairs: tuple[ReduceOp.RedOpType, Reduction]) -> dict[int, Reduction]:
    """An op's hash is the number of its kind, and much quicker to get than the kind itself."""
    return {hash(ReduceOp(kind)): reduction for kind, reduction in pairs}


# Only these treat a complex number as its two parts.
_LINEAR_REDUCTIONS = _by_hash((ReduceOp.SUM, Reduction.SUM), (ReduceOp.AVG, Reduction.AVG))
_REDUCTIONS = _LINEAR_REDUCTIONS | _by_hash(
    (ReduceOp.PRODUCT, Reduction.PROD),
    (ReduceOp.MAX, Reduction.MAX),
    (ReduceOp.MIN, Reduction.MIN),
)
# A sum of booleans must stay 0 or 1.
_BOOLEAN_REDUCTIONS = _by_hash(
    *((kind, Reduction.MAX) for kind in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR)),
    *((kind, Reduction.MIN) for kind in (ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND)),
)
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def native_device(device: torch.device) -> Device:
    return Device(device.index if device.type == "cuda" else None)


class Call:
    """Operations that start together, with the tensors that must live until they have ended.

    The executor takes contiguous memory. Any other tensor is copied to or from a stand-in.
    """

    __slots__ = ("after", "before", "device", "operations", "results", "storages", "tensors")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.operations: list[Operation] = []
        self.tensors: list[Tensor] = []
        self.results: list[Tensor] = []
        # Each copy is a destination and a source.
        self.before: list[tuple[Tensor, Tensor]] = []
        self.after: list[tuple[Tensor, Tensor]] = []

    def address(self, tensor: Tensor, reads: bool, writes: bool) -> int:
        self._check(tensor)
        if writes:
            self.results.append(tensor)
        if (
            type(tensor) not in PLAIN_TENSORS
            or not tensor.is_contiguous()
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            original, tensor = (
                tensor,
                torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device),
            )
            if reads:
                self.before.append((tensor, original))
            if writes:
                self.after.append((original, tensor))
        self.tensors.append(tensor)
        return tensor.data_ptr()

    def keep_memory(self) -> None:
        """For an asynchronous call, since the caller may give a tensor other memory meanwhile."""
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]
        if self.before or self.after:
            self.before = [(stand_in, source.detach()) for stand_in, source in self.before]
            self.after = [(target.detach(), stand_in) for target, stand_in in self.after]

    def joined(self, parts: Sequence[Tensor], writes: bool) -> int:
        """The address of a stand-in for tensors of one size, laid end to end."""
        rows = torch.empty(len(parts), parts[0].numel(), dtype=parts[0].dtype, device=self.device)
        for row, part in zip(rows, parts, strict=True):
            self._check(part)
            if writes:
                self.results.append(part)
                self.after.append((part, row.view(part.shape)))
            else:
                self.before.append((row.view(part.shape), part))
        self.tensors.append(rows)
        return rows.data_ptr()

    def move(
        self, kind: Collective, input: int, output: int, like: Tensor, count: int, root: int = 0
    ) -> None:
        """Adds a collective that only copies, so elements of any type can go as bytes."""
        dtype = DATA_TYPES.get(like.dtype)
        if dtype is None:
            dtype, count = BYTE, count * like.element_size()
        self.operations.append(
            Operation.collective(kind, input, output, count, dtype, Reduction.SUM, root)
        )

    def reduce(
        self, kind: Collective, input: int, output: int, like: Tensor, op: ReduceOp, root: int = 0
    ) -> None:
        """Adds a collective that reduces to as many elements as `like` has."""
        dtype, count = like.dtype, like.numel()
        known = _BOOLEAN_REDUCTIONS if dtype is torch.bool else _REDUCTIONS
        if dtype not in DATA_TYPES:
            if not dtype.is_complex:
                raise TypeError(f"msccl cannot reduce {dtype}")
            if hash(op) in _REDUCTIONS.keys() - _LINEAR_REDUCTIONS.keys():
                raise ValueError(f"msccl has no {op.op.name} of {dtype}")  # type: ignore[attr-defined]
            dtype, count = dtype.to_real(), 2 * count
        reduction = known.get(hash(op)) or self._scaled_sum(op, dtype)
        self.operations.append(
            Operation.collective(kind, input, output, count, DATA_TYPES[dtype], reduction, root)
        )

    def _scaled_sum(self, op: ReduceOp, dtype: torch.dtype) -> Reduction:
        kind, factor = cast(tuple[ReduceOp.RedOpType, Tensor | float], op.__getstate__())
        if kind != ReduceOp.PREMUL_SUM or not dtype.is_floating_point:
            raise ValueError(f"msccl has no {kind.name} of {dtype}")
        if isinstance(factor, Tensor) and factor.device == self.device:
            self.tensors.append(factor := factor.to(dtype))
            return Reduction.scaled_by_element_at(factor.data_ptr())
        element = torch.tensor([float(factor)], dtype=torch.float64, device="cpu").to(dtype)
        return Reduction.scaled_by_bits(
            int.from_bytes(element.view(torch.uint8).tolist(), "little")
        )

    def _check(self, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(f"one call has tensors on both {self.device} and {tensor.device}")
        if tensor.layout is not torch.strided:
            raise ValueError(f"msccl takes only dense tensors, not {tensor.layout}")


def copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    # In this mode any tensor may be written, whichever mode made it.
    with torch.inference_mode():
        for destination, source in pairs:
            destination.copy_(source)
