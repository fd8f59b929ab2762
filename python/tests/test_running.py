"""The calls that start the command."""

import json

import numpy as np
import pymsccl
import pytest


def test_an_uneven_call_takes_an_array_or_a_skew():
    bruck = pymsccl.load("alltoall_bruck", ranks=3)
    report = pymsccl.run_uneven(bruck, np.arange(9).reshape(3, 3) * 1000, backend="cpu")
    assert (report["algorithm"], report["counts"]) == ("alltoall_bruck", "counts")
    assert (report["checked"], report["wrong"]) == (36000, 0)
    report = pymsccl.run_uneven("alltoallv", "pair", "4K", dtype="u8", host_counts=True)
    assert (report["checked"], report["host_counts"]) == (4096, True)
    with pytest.raises(ValueError, match="`counts` has 2 rows, and the schedule 3 ranks"):
        pymsccl.run_uneven(bruck, [[1, 2], [3, 4]])


def test_a_bench_has_a_row_for_each_size():
    ring = pymsccl.load("allreduce_ring", ranks=2)
    report = pymsccl.bench(ring, "1K", "4K", backend="cpu", iters=1)
    assert [row["bytes"] for row in report["rows"]] == [1024, 2048, 4096]
    assert (report["ranks"], report["wrong"]) == (2, 0)
    assert pymsccl.bench("allgather", 64, ranks=2, backend="cpu")["collective"] == "allgather"
    with pytest.raises(ValueError, match="--nonsense"):
        pymsccl.bench(ring, nonsense=1)


def test_a_tuned_table_decides_what_runs(tmp_path, monkeypatch):
    table = tmp_path / "tuning.json"
    (row,) = pymsccl.tune(table, "broadcast", "1K", "1K", ranks=[2], backend="cpu")
    assert json.loads(table.read_text())["format"] == "msccl-tuning"
    monkeypatch.setenv("MSCCL_TUNING_FILE", str(table))
    with pytest.warns(pymsccl.ScheduleWarning, match="covers broadcast on 2 ranks"):
        chosen = pymsccl.select("broadcast", None, "1K", ranks=2, cpu=True)
    assert row["best"] == "{algorithm}/{form}/{protocol}".format(**chosen)
