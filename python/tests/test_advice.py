"""Advice for a job that has not switched to msccl yet."""

import pymsccl
import pytest

LINE = (
    "box:{0}:{0} [{0}] NCCL INFO AllGather: opCount 0 sendbuff 0x10 recvbuff 0x9000000 "
    "count 2097152 datatype 7 op 0 root 0 comm 0xa0 [nranks=8] stream 0x56\n"
)


def test_a_log_gives_a_schedule_that_selection_takes(tmp_path, monkeypatch):
    log = tmp_path / "nccl.log"
    log.write_text(3 * "".join(map(LINE.format, range(8))))
    advice = pymsccl.advise(log, "dgx1")
    (entry,) = advice.report["entries"]
    assert (entry["kind"], entry["bytes"], entry["calls"]) == ("allgather", 64 << 20, 3)
    assert list(advice.sources) == [entry["best"]["file"]] and entry["best"]["file"] in str(advice)

    advice.save(tmp_path / "schedules")
    monkeypatch.setenv("MSCCL_ALGO_DIR", str(tmp_path / "schedules"))
    assert pymsccl.simulate("allgather", "dgx1", "64M")["time_us"] == entry["best"]["time_us"]

    with pytest.warns(pymsccl.ScheduleWarning, match="dgx-h100 is assumed"):
        assert pymsccl.advise([log], top=0).sources == {}
    with pytest.raises(ValueError, match="holds nothing that is a record"):
        pymsccl.advise(tmp_path / "schedules")
