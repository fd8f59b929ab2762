"""A mixture-of-experts layer of Megatron-Core and of torchtitan, on its stock dispatcher and ours.

    LD_PRELOAD=/path/to/libnccl.so.2 torchrun --nproc-per-node 8 benches/moe_layer.py

The group is PyTorch's "nccl" one. Processes that share a GPU run at once only under NVIDIA's MPS,
and NCCL then needs 2.30.3 or later and NCCL_MULTI_RANK_GPU_ENABLE=1. Without a GPU the group is
msccl's, and a run with small sizes only shows that the script works.

megatron, torchtitan
    The framework's own layer in bfloat16, forwards and backwards, with nothing compiled. The two
    dispatchers must first give the same output and gradients. "Outside the experts" is the layer
    with an identity in place of its experts, so the router, the rows and their gradients are as
    before. Subtracting the experts' own time would not do, since they slow down beside a waiting
    rank that shares their GPU. Megatron runs without Transformer Engine's fused permutations.
layouts
    Rows grouped by expert, beside rows by sender that PyTorch then sorts by expert. The number of
    rows is known to both, so neither makes the host wait.

A round is a few steps and a wait for the GPU. A figure is the median of the rounds, each of which
counts as long as its slowest rank took.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from pymsccl.torch import Dispatcher, GroupedDispatcher, Shape
from torch import Tensor, nn

DTYPE = torch.bfloat16
# The stock dispatchers round each partial sum to bfloat16, whose last place is 0.4% to 0.8%.
TOLERANCE = 0.02
MOST_ROUNDS, MOST_STEPS, ROUND_SECONDS = 15, 20, 0.02
# With more tokens the GPU is slower than the host, so a graph changes nothing.
MOST_TOKENS_IN_A_GRAPH = 1024


@dataclass
class Job:
    args: argparse.Namespace
    device: torch.device
    # The ranks meet on the host, so that their meetings take nothing of the GPU.
    side: dist.ProcessGroup

    def random(self, *shape: int, seed: int) -> Tensor:
        dice = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=dice, dtype=DTYPE, device=self.device)

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def free_memory(self) -> None:
        """What one rank's allocator keeps is lost to the others that share its GPU."""
        self.settle()
        torch.cuda.empty_cache()

    def largest(self, value: float) -> float:
        values = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.side)
        return float(values)

    def seconds(self, step: Callable[[], object], least_rounds: int = 3) -> float:
        """The first round has one step, and counts only if the steps are too slow to spare it."""
        times: list[float] = []
        steps, spent = 1, 0.0
        while len(times) < least_rounds or (spent < self.args.seconds and len(times) < MOST_ROUNDS):
            self.settle()
            dist.barrier(self.side)
            start = time.perf_counter()
            for _ in range(steps):
                step()
            self.settle()
            spent += (took := self.largest(time.perf_counter() - start))
            times.append(took / steps)
            steps = min(max(int(ROUND_SECONDS / times[-1]), 1), MOST_STEPS)
        return statistics.median(times[1:] if len(times) > least_rounds else times)

    def difference(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        """The largest of any tensor on any rank, as a share of that tensor's norm."""
        shares = [
            (one - other).float().norm() / other.float().norm().clamp(1e-30)
            for one, other in zip(found, expected, strict=True)
        ]
        return self.largest(float(torch.stack(shares).nan_to_num(torch.inf).max()))


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


@dataclass
class Layer:
    """What differs between the frameworks."""

    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    route: Callable[[Tensor], Tensor]
    use_ours: Callable[[], None]
    without_experts: Callable[[], contextlib.AbstractContextManager[object]]


class PassRows(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Megatron's experts apply the weights, so the identity must give those a gradient too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:  # noqa: ANN401
        ctx.save_for_backward(weights)
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:  # noqa: ANN401
        return gradients[0], ctx.saved_tensors[0]


@contextlib.contextmanager
def megatron_on_cpu() -> Iterator[None]:
    """Megatron asks for the current GPU and its streams, and lists only splits from a GPU."""
    real = dist.all_to_all_single

    def all_to_all(*tensors: Tensor, group: dist.ProcessGroup, **splits: Tensor) -> None:
        real(*tensors, group=group, **{name: it.tolist() for name, it in splits.items()})

    streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams),
        mock.patch.object(dist, "all_to_all_single", all_to_all),
    ):
        yield


@contextlib.contextmanager
def megatron(job: Job, tokens: int) -> Iterator[Layer]:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils
    from pymsccl.torch.megatron import use_msccl

    # Release 0.16 reads this name, and defines it only if Transformer Engine is there.
    vars(moe_utils).setdefault("te_general_gemm", None)
    args, groups = job.args, ProcessGroupCollection()
    # Each further group of all ranks would cost seconds, for a communicator of its own.
    groups.ep = groups.tp_ep = groups.tp_dp_cp = dist.group.WORLD
    alone, _ = dist.new_subgroups(1)
    groups.tp = groups.cp = groups.tp_cp = groups.expt_tp = groups.expt_dp = alone
    config = TransformerConfig(
        num_layers=1,
        hidden_size=args.hidden,
        num_attention_heads=1,
        num_moe_experts=args.experts,
        moe_ffn_hidden_size=args.expert_hidden,
        moe_router_topk=args.top_k,
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type="none",
        expert_model_parallel_size=dist.get_world_size(),
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=DTYPE,
        use_cpu_initialization=True,
        perform_initialization=False,
    )

    def identity(rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        return PassRows.apply(rows, weights), None

    with megatron_on_cpu() if job.device.type == "cpu" else contextlib.nullcontext():
        spec = get_gpt_layer_local_spec(num_experts=args.experts).submodules.mlp
        layer = spec.module(config, spec.submodules, layer_number=1, pg_collection=groups)
        for name, weight in layer.named_parameters():
            fill(job, weight, weight.shape, name)
        yield Layer(
            layer,
            forward=lambda it: layer(it.unsqueeze(1))[0].squeeze(1),
            route=lambda it: layer.router(it.unsqueeze(1))[0],
            use_ours=lambda: use_msccl(layer, max_tokens=tokens, crossing=args.crossing),
            without_experts=lambda: mock.patch.object(layer.experts, "forward", identity),
        )


@contextlib.contextmanager
def torchtitan(job: Job, tokens: int) -> Iterator[Layer]:
    from pymsccl.torch.torchtitan import TokenDispatcher
    from torch.distributed.device_mesh import DeviceMesh
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.common import activation, config_utils

    dense, sparse = (
        DeviceMesh.from_group(dist.group.WORLD, job.device.type, mesh_dim_names=(it,))
        for it in ("dp", "ep")
    )
    set_spmd_meshes(dense_mesh=dense, sparse_mesh=sparse, dense_sp_enabled=False)
    args = job.args
    shape = {"num_experts": args.experts, "top_k": args.top_k}
    config = config_utils.make_moe_config(
        num_experts=args.experts,
        enable_sp=False,
        router=config_utils.make_router_config(
            dim=args.hidden, gate_param_init={}, score_func=activation.Sigmoid.Config(), **shape
        ),
        routed_experts=config_utils.make_routed_experts_config(
            dim=args.hidden, hidden_dim=args.expert_hidden, param_init={}, enable_ep=True, **shape
        ),
    )
    layer = config.build()
    for name, weight in layer.named_parameters():
        parts = dist.get_world_size() if name.startswith("routed_experts") else 1
        fill(job, weight, (len(weight) // parts, *weight.shape[1:]), name)
    experts = layer.to(job.device).routed_experts

    def use_ours() -> None:
        ours = TokenDispatcher.Config(
            num_max_tokens_per_rank=tokens, crossing=args.crossing, **shape
        )
        experts.token_dispatcher = ours.build()

    def identity(rows: Tensor, offsets: Tensor) -> Tensor:
        return rows

    @contextlib.contextmanager
    def without_experts() -> Iterator[None]:
        with (
            mock.patch.object(experts.w13, "forward", identity),
            mock.patch.object(experts, "activation_fn", identity),
            mock.patch.object(experts.w2, "forward", identity),
        ):
            yield

    # torchtitan's trainer does the same, since only this thread knows the meshes.
    with torch.autograd.set_multithreading_enabled(False):
        yield Layer(layer, layer, lambda it: layer.router(it)[0], use_ours, without_experts)


def fill(job: Job, weight: Tensor, shape: Sequence[int], name: str) -> None:
    """All ranks get the same router, and each its own experts."""
    owner = 0 if name.startswith("router") else dist.get_rank()
    weight.data = job.random(*shape, seed=hash((owner, *name.encode())) % 2**32) * shape[-1] ** -0.5


def compare_dispatchers(
    make: Callable[[Job, int], contextlib.AbstractContextManager[Layer]], job: Job, tokens: int
) -> None:
    inputs, slope = job.random(2, tokens, job.args.hidden, seed=dist.get_rank())
    inputs = inputs.detach().requires_grad_()
    title = f"{make.__name__}, {tokens} tokens"
    with make(job, tokens) as layer:
        everything = [inputs, *layer.module.parameters()]
        outside = [inputs, *layer.module.get_submodule("router").parameters()]

        def step(variables: list[Tensor]) -> list[Tensor]:
            output = layer.forward(inputs)
            return [output.detach(), *torch.autograd.grad(output, variables, slope)]

        def route() -> None:
            weights = layer.route(inputs)
            torch.autograd.grad(weights, outside, weights.detach())

        def measure(dispatcher: str) -> float:
            whole = job.seconds(lambda: step(everything), least_rounds=1)
            with layer.without_experts():
                rest = job.seconds(lambda: step(outside))
            report(
                f"{title}, {dispatcher}: {rest * 1e3:.2f} ms outside the experts, "
                f"{whole * 1e3:.2f} ms for the whole layer"
            )
            job.free_memory()
            return rest

        expected = step(everything)
        stock = measure("stock")
        layer.use_ours()
        difference = job.difference(step(everything), expected)
        report(f"{title}: the output and the gradients differ by at most {difference:.2%}")
        ours = measure("msccl")
        report(
            f"{title}: msccl spends {ours / stock:.2f} as long outside the experts, "
            f"and the router alone takes {job.seconds(route) * 1e3:.2f} ms"
        )
    if difference > TOLERANCE:
        raise RuntimeError(f"{title}: the two dispatchers disagree, so their times do not count")


def replay_of(call: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    # The watchdog of PyTorch's NCCL group is another thread, and may query events meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        call()
    replay: Callable[[], object] = graph.replay
    return replay


def compare_layouts(job: Job, tokens: int) -> None:
    args, rank = job.args, dist.get_rank()
    inputs = job.random(tokens, args.hidden, seed=rank)
    scores = job.random(tokens, args.experts, seed=rank + dist.get_world_size())
    weights, ids = scores.float().softmax(1).topk(args.top_k)
    shape: Shape = {
        "experts": args.experts,
        "top_k": args.top_k,
        "hidden": args.hidden,
        "max_tokens": tokens,
        "dtype": DTYPE,
        "device": job.device,
        "crossing": args.crossing,
        "zero_unused": False,
    }
    by_sender = Dispatcher(**shape)
    local = by_sender.slots_per_rank
    rows_of = (ids.cpu() // local).flatten().bincount(minlength=dist.get_world_size())
    dist.all_reduce(rows_of, group=job.side)
    rows = int(rows_of[rank])
    by_expert = GroupedDispatcher(rows=rows, **shape)
    experts = torch.arange(local + 1, dtype=torch.int16, device=job.device)

    def plain(combines: bool) -> list[Tensor]:
        arrived = by_sender.dispatch(inputs, ids, weights)
        return [by_sender.combine(arrived.tokens, arrived.handle)] if combines else []

    def permuted(combines: bool) -> list[Tensor]:
        arrived = by_sender.dispatch(inputs, ids, weights)
        assert arrived.weights is not None
        # The remainder turns -1 into the last key, and short keys need fewer passes of the sort.
        keys, order = (arrived.ids.flatten().short() % (local + 1)).sort(stable=True)
        sources = order[:rows] // args.top_k
        grouped = arrived.tokens.index_select(0, sources)
        if not combines:
            own_weights = arrived.weights.take(order[:rows])
            return [grouped, own_weights, torch.searchsorted(keys, experts)]
        sums = torch.zeros_like(arrived.tokens).index_add_(0, sources, grouped)
        return [by_sender.combine(sums, arrived.handle)]

    def grouped(combines: bool) -> list[Tensor]:
        arrived = by_expert.dispatch(inputs, ids, weights)
        assert arrived.weights is not None
        if not combines:
            return [arrived.tokens, arrived.weights, arrived.offsets]
        return [by_expert.combine(arrived.tokens, arrived.handle)]

    if job.difference(grouped(False), permuted(False)) > 0:
        raise RuntimeError("the two ways to group the rows give different rows")
    if job.difference(grouped(True), permuted(True)) > TOLERANCE:
        raise RuntimeError("the two ways to group the rows give different sums")
    layouts = {"by sender": plain, "by sender and permuted": permuted, "by expert": grouped}
    modes: dict[str, Callable[[Callable[[], object]], Callable[[], object]]] = {
        "eager": lambda it: it
    }
    if job.device.type == "cuda" and tokens <= MOST_TOKENS_IN_A_GRAPH:
        modes["in a graph"] = replay_of
    for mode, prepare in modes.items():
        for name, layout in layouts.items():
            alone, both = (
                job.seconds(prepare(functools.partial(layout, it))) for it in (False, True)
            )
            report(
                f"rows {name}, {tokens} tokens, {mode}: "
                f"{alone * 1e6:.0f} us to dispatch, {both * 1e6:.0f} us with the combine"
            )


PARTS: dict[str, Callable[[Job, int], None]] = {
    "megatron": functools.partial(compare_dispatchers, megatron),
    "torchtitan": functools.partial(compare_dispatchers, torchtitan),
    "layouts": compare_layouts,
}


def start(args: argparse.Namespace) -> Job:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if args.hosts > 1:
        os.environ.update(NCCL_HOSTID=f"host{rank * args.hosts // ranks}", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
        if (sharers := -(-int(os.environ["LOCAL_WORLD_SIZE"]) // gpus)) > 1:
            # Kernels that wait for each other must all fit the GPU at once.
            blocks = torch.cuda.get_device_properties(device).multi_processor_count // sharers
            os.environ.setdefault("NCCL_MAX_CTAS", str(blocks))
    dist.init_process_group("nccl" if gpus else "msccl", timeout=timedelta(seconds=args.timeout))
    side: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
    report(
        f"PyTorch {torch.__version__}, {ranks} ranks on {args.hosts} host(s), "
        f"{torch.cuda.get_device_name() if gpus else 'CPU'}, hidden size {args.hidden}, "
        f"{args.top_k} of {args.experts} experts of width {args.expert_hidden}, "
        f"{args.crossing}, NCCL_MAX_CTAS={os.environ.get('NCCL_MAX_CTAS', '')}"
    )
    return Job(args, device, side)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="of a rank")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--expert-hidden", type=int, default=128)
    parser.add_argument("--hosts", type=int, default=1, help="that the processes pose as")
    parser.add_argument("--crossing", default="once_per_host", help="between those hosts")
    parser.add_argument("--seconds", type=float, default=0.4, help="for a figure's rounds")
    parser.add_argument("--timeout", type=float, default=120, help="in seconds, for a peer")
    args = parser.parse_args()
    # Megatron warns of each optional package that it lacks, and compiles a part of its router.
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    job, failures = start(args), 0
    # A rank that fails alone must not take its peers' next meeting for this one.
    between_parts = dist.new_group(backend="gloo", timeout=timedelta(seconds=args.timeout))
    # The layouts come last, since their dispatchers keep their memory as long as the group.
    cases = [(name, tokens) for tokens in args.tokens for name in args.parts]
    for name, tokens in sorted(cases, key=lambda it: it[0] == "layouts"):
        try:
            PARTS[name](job, tokens)
        except Exception:  # noqa: BLE001 (the other parts may still work)
            print(f"rank {dist.get_rank()}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            failures += 1
        job.free_memory()
        dist.barrier(between_parts)
    dist.destroy_process_group()
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
