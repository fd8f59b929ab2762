"""What `pg_options` takes."""

from collections.abc import Sequence

from torch._C._distributed_c10d import Backend

from .._native import Proved
from .._schedule import Schedule


class Options(Backend.Options):
    """All ranks must give equal ones.

    Each of the group's own `schedules` serves the calls that it would as the first loaded file.
    With `mixed_splits`, `all_to_all_single` is always an uneven call, so that some ranks may give
    splits while others give none.
    """

    def __init__(self, schedules: Sequence[Schedule] = (), *, mixed_splits: bool = False) -> None:
        super().__init__("msccl")
        self.schedules, self.mixed_splits = schedules, mixed_splits

    def __copy__(self) -> "Options":
        copy = Options(self.schedules, mixed_splits=self.mixed_splits)
        copy._timeout = self._timeout
        return copy

    def __deepcopy__(self, _: object) -> "Options":
        return self.__copy__()

    def _proved_for(self, ranks: int) -> list[Proved]:
        for schedule in self.schedules:
            if not isinstance(schedule, Schedule):
                raise TypeError(f"a group takes what `pymsccl.load` gives, not {schedule!r}")
            if schedule.ranks != ranks:
                raise ValueError(
                    f"`{schedule.name}` is for {schedule.ranks} ranks, and the group has {ranks}"
                )
            if schedule.collective == "custom":
                raise ValueError(
                    f"`{schedule.name}` is a custom collective, which no call of PyTorch's makes"
                )
        return [schedule._proved for schedule in self.schedules]
