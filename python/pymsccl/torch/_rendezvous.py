"""Hands a communicator's unique id from rank 0 to the others, through PyTorch's store.

The store outlives a group, and a job that torchrun restarts, so the id in it may be an old one.
Each rank therefore signs for the id that it reads, and rank 0 confirms its id once all have signed.
An old id was either never confirmed, or has this rank's signature already.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from torch._C._distributed_c10d import Store

from .. import _native

_LONGEST_PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class Membership:
    """How a rank finds the others, and what they must agree on."""

    store: Store
    name: str
    rank: int
    ranks: int
    timeout: timedelta
    schedules: list[_native.Proved]


def share_id(it: Membership, check_for_abort: Callable[[], None]) -> bytes:
    store, latest = it.store, f"{it.name}/id for {it.ranks}"

    def key(unique_id: bytes, entry: object) -> str:
        return f"{it.name}/{hashlib.sha256(unique_id).hexdigest()[:32]}/{entry}"

    def poll(has_come: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        # A blocking read would lock the store against the process's other threads.
        seconds = it.timeout.total_seconds()
        deadline, pause = time.monotonic() + seconds, 1e-4
        while not has_come():
            check_for_abort()
            if time.monotonic() > deadline and (ranks := absent()):
                who = ", ".join(f"rank {rank}" for rank in ranks[:8])
                who += f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
                raise _native.Failure(f"{who} of {it.name} made no call within {seconds:g}s")
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))

    def unsigned(unique_id: bytes) -> list[int]:
        return [rank for rank in range(1, it.ranks) if not store.check([key(unique_id, rank)])]

    if it.rank == 0:
        made = _native.unique_id()
        store.set(latest, made)  # type: ignore[arg-type]
        signatures = [key(made, rank) for rank in range(1, it.ranks)]
        poll(lambda: not signatures or store.check(signatures), lambda: unsigned(made))
        store.set(key(made, "confirmed"), "yes")
        return made

    read, is_new = b"", False

    def is_confirmed() -> bool:
        nonlocal read, is_new
        if store.check([latest]) and (current := store.get(latest)) != read:
            read, is_new = current, store.add(key(current, it.rank), 1) == 1
        return is_new and store.check([key(read, "confirmed")])

    poll(is_confirmed, lambda: (unsigned(read) if is_new else []) or [0])
    return read
