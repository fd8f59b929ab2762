"""The calls between the start and the end of coalescing, as in `batch_isend_irecv`."""

from ._call import Call
from ._channel import Channel
from ._work import BatchWork, Work


class Batch:
    """What it has for one communicator starts together."""

    def __init__(self) -> None:
        self._calls: dict[Channel, Call] = {}
        self.work = BatchWork()

    def call_on(self, channel: Channel) -> Call:
        return self._calls.setdefault(channel, Call(channel.device))

    def submit(self) -> Work:
        calls = [(channel, call) for channel, call in self._calls.items() if call.operations]
        self.work.parts = parts = [channel.submit(call, True) for channel, call in calls]
        return parts[0] if len(parts) == 1 else self.work

    def refuse_transfers(self, reason: BaseException) -> None:
        for channel in self._calls:
            channel.refuse(reason, transfers=True)
