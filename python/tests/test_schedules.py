"""Loaded schedules give what the command gives."""

import html
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pymsccl
import pytest

SHIFT = """
algorithm shift(order = [0, 1], ranks = len(order)): custom {
    for k in 0..ranks {
        ensure output[order[(k + 1) % ranks]] == input[order[k]]
        output[order[(k + 1) % ranks]] = input[order[k]]
    }
}
"""
WRONG = "algorithm wrong(ranks = 2): allreduce {\n    for r in 0..ranks { output[r] = input[r] }\n}"


def msccl(line):
    command = [sys.executable, "-m", "pymsccl", *line.split()]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def ring():
    return pymsccl.load("allreduce_ring", ranks=4)


def test_a_built_in_takes_parameters(ring):
    assert (ring.collective, ring.ranks, ring.root, ring.result_checked) == (
        "allreduce",
        4,
        None,
        True,
    )
    tree = pymsccl.load("broadcast_tree", ranks=np.int64(5), root=3, protocol="LL")
    assert (tree.ranks, tree.root, tree.protocol) == (5, 3, "LL")
    assert "allreduce_ring" in [it["name"] for it in pymsccl.builtins("allreduce")]


def test_text_takes_lists():
    shift = pymsccl.loads(SHIFT, order=np.array([2, 0, 1]))
    assert shift.run([[10], [11], [12]]).tolist() == [[12], [10], [11]]


def test_a_file_is_read_once_however_it_was_saved(tmp_path):
    path = tmp_path / "shift.msccl"
    path.write_bytes(b"\xef\xbb\xbf" + SHIFT.replace("\n", "\r\n").encode())
    schedule = pymsccl.load(path)
    path.unlink()
    assert schedule.emit("json") == pymsccl.loads(SHIFT).emit("json")


def test_a_schedule_stays_what_was_proved_when_an_import_changes(tmp_path):
    (tmp_path / "size.msccl").write_text("let size = 2")
    (tmp_path / "main.msccl").write_text(
        'import "size.msccl"\nalgorithm main: allgather {\nranks size\n'
        "for r in 0..ranks, p in 0..ranks { output[p][r] = input[r] } }"
    )
    schedule = pymsccl.load(tmp_path / "main.msccl")
    (tmp_path / "size.msccl").write_text("let size = 3")
    assert schedule.ranks == pymsccl.loads(schedule.emit("json")).ranks == 2
    assert 'ngpus="2"' in schedule.emit(in_place=False)
    assert schedule.simulate("dgx1", 1024)["ranks"] == 2


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--emit plan", {"format": "plan"}),
        ("--emit short", {"format": "short"}),
        (
            "--emit json --form direct --in-place",
            {"format": "json", "form": "direct", "in_place": True},
        ),
        ("--target rccl --out-of-place", {"target": "rccl", "in_place": False}),
    ],
)
def test_emit_is_the_commands(ring, arguments, options):
    assert ring.emit(**options) == msccl(f"compile allreduce_ring -D ranks=4 {arguments}")


@pytest.mark.parametrize("name", ["ring.xml", "ring.json"])
def test_a_saved_schedule_loads(ring, tmp_path, name):
    ring.save(tmp_path / name)
    assert [it.name for it in tmp_path.iterdir()] == [name]
    assert pymsccl.load(tmp_path / name).ranks == 4


def test_a_schedule_can_go_to_another_process(ring):
    assert pickle.loads(pickle.dumps(ring)).compile() == ring.compile()


def test_simulate_is_the_commands(ring):
    line = "simulate allreduce_ring -D ranks=4 --topology dgx1 --json --bytes"
    assert ring.simulate("dgx1", "1M") == json.loads(msccl(f"{line} 1M"))
    assert ring.simulate("dgx1", [1024, "4K"]) == json.loads(msccl(f"{line} 1K,4K"))
    selected = json.loads(msccl("simulate allgather --topology dgx1 --bytes 1K --json"))
    assert pymsccl.simulate("allgather", "dgx1", 1024) == selected


def test_a_source_whose_size_is_open_fills_the_machine(ring):
    assert pymsccl.load("allreduce_ring").simulate("dgx1:2", 1024)["ranks"] == 16
    assert ring.simulate("dgx1:2", 1024)["ranks"] == 4


def test_schedules_are_compared_as_by_the_command():
    rivals = [pymsccl.load("allreduce_ring"), "allreduce"]
    line = "simulate allreduce_ring allreduce --topology dgx-h100 --bytes 1K,64M --json"
    assert pymsccl.simulate(rivals, "dgx-h100", ["1K", "64M"]) == json.loads(msccl(line))


def test_select_is_the_commands_and_obeys_the_variables(monkeypatch):
    line = "select allreduce --bytes 1M --json"
    found = pymsccl.select("allreduce", "dgx-h100", "1M", in_place=True)
    assert found == json.loads(msccl(f"{line} --topology dgx-h100 --in-place"))
    monkeypatch.setenv("MSCCL_ALGO", "allreduce_tree")
    found = pymsccl.select("allreduce", None, "1M", ranks=4, shared_gpu=True, direct=False)
    assert found == json.loads(msccl(f"{line} --ranks 4 --shared-gpu --no-direct"))
    assert (found["algorithm"], found["form"]) == ("allreduce_tree", "staged")


def test_a_group_is_some_of_a_machines_gpus():
    options, rail = "--topology dgx-h100:2 --group 0,8 --bytes 1M --json", range(0, 16, 8)
    for call, command in [(pymsccl.select, "select"), (pymsccl.simulate, "simulate")]:
        found = call("allgather", "dgx-h100:2", "1M", group=rail)
        assert found == json.loads(msccl(f"{command} allgather {options}"))
    assert pymsccl.load("allgather_ring").simulate("dgx-h100:2", 1, group=rail)["ranks"] == 2
    assert pymsccl.synthesise("allgather", "dgx-h100:2", 1024, group=rail).schedules[0].ranks == 2
    with pytest.raises(ValueError):
        pymsccl.select("allgather", "dgx-h100:2", 1, group=[])


def test_counts_are_a_skew_an_array_or_what_numpy_saves(tmp_path):
    direct = pymsccl.load("alltoall_direct", ranks=3)
    line = "simulate alltoall_direct -D ranks=3 --topology dgx1 --json --counts hot --bytes 1M"
    assert direct.simulate("dgx1", "1M", counts="hot") == json.loads(msccl(line))

    counts = np.array([[0, 1, 2], [300, 0, 0], [4, 5, 6]])
    np.save(tmp_path / "short.npy", counts.astype(np.int16))
    np.savez(tmp_path / "plain.npz", counts.astype(float))
    np.savez_compressed(tmp_path / "packed.npz", counts=counts, other=[1])
    np.savetxt(tmp_path / "text.csv", counts, delimiter=",", header="sent")
    for given in [counts, counts.tolist(), *tmp_path.iterdir()]:
        (result,) = direct.simulate("dgx1", counts=given, dtype="bf16")["results"]
        assert (result["moved_bytes"], result["bytes"]) == (2 * 312, 2 * 304), given
    assert pymsccl.simulate("alltoallv", "dgx1", counts=counts, ranks=3)["ranks"] == 3


def test_the_other_commands_have_calls_too():
    assert pymsccl.topology("dgx1") == json.loads(msccl("topology dgx1 --json"))
    assert pymsccl.view("allgather", ranks=2).html == msccl("view allgather -D ranks=2")
    source = pymsccl.builtin_source("allgather_ring")
    assert source == msccl("list --source allgather_ring")
    assert pymsccl.format_source(source.replace("    ", "\t")) == source


def test_a_trace_is_viewed_as_by_the_command(ring, tmp_path):
    schedule, trace = "allreduce_ring -D ranks=4", tmp_path / "trace.json"
    msccl(f"run {schedule} --backend cpu --trace {trace}")
    assert ring.view(trace=trace).html == msccl(f"view {schedule} --trace {trace}")


def test_view_is_the_commands_and_shows_inline(ring):
    page = ring.view()
    assert page.html == msccl("view allreduce_ring -D ranks=4")
    (inline,) = re.fullmatch(
        r'<iframe [^<>]* srcdoc="([^"]*)"></iframe>', page._repr_html_()
    ).groups()
    assert html.unescape(inline) == page.html


def test_synthesise_is_the_commands(tmp_path):
    msccl(f"synth allgather --topology dgx1 --bytes 64M -o {tmp_path}")
    found = pymsccl.synthesise("allgather", "dgx1", "64M")
    assert found.sources == {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found.predictions[0]["time_us"] <= found.predictions[0]["best_builtin_us"]
    inputs = np.arange(8 * 12, dtype=np.int32).reshape(8, 12)
    assert (found.schedules[0].run(inputs, backend="cpu") == inputs.ravel()).all()


def test_check_knows_a_machines_paths():
    direct = pymsccl.load("alltoall_direct")
    assert direct.check() == []
    with pytest.warns(pymsccl.ScheduleWarning):
        assert direct.check("dgx1")[0].severity == "warning"
    with pytest.raises(pymsccl.ScheduleError):
        direct.check("dgx1", strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i1", "u8"])
def test_run_takes_arrays_of_any_type_and_order(ring, dtype):
    inputs = np.asfortranarray(np.arange(28).reshape(4, 7).astype(dtype))
    assert (ring.run(inputs, backend="cpu") == inputs.sum(axis=0)).all()


def test_run_is_no_rank_of_the_callers_job(ring, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ring.run(np.eye(4) * 3, op="max", in_place=True).tolist() == [[3] * 4] * 4


def test_a_fault_carries_its_diagnostic():
    with pytest.raises(pymsccl.ScheduleError, match="msccl::wrong_result") as caught:
        pymsccl.loads(WRONG, "wrong.msccl")
    fault = caught.value.diagnostics[0]
    assert (fault.code, fault.labels[0].file, fault.labels[0].line) == (
        "msccl::wrong_result",
        "wrong.msccl",
        2,
    )
    assert "wrong_result" in caught.value.view().html
    assert pickle.loads(pickle.dumps(caught.value)).diagnostics == caught.value.diagnostics


def test_print_goes_to_standard_error_once(capsys):
    pymsccl.loads(SHIFT.replace("    for k", '    print("hello")\n    for k')).compile()
    assert capsys.readouterr().err == "<text>:3: hello\n"


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda _: pymsccl.load("allreduce_rnig"), ValueError, "did you mean `allreduce_ring`"),
        (lambda _: pymsccl.load("/"), OSError, "cannot read"),
        (lambda _: pymsccl.load("allreduce_ring", rnaks=4), ValueError, "rnaks"),
        (lambda _: pymsccl.load("allreduce_ring", ranks=2.5), TypeError, "`ranks` must be a whole"),
        (lambda ring: ring.emit(target="cray"), ValueError, "cray"),
        (lambda ring: ring.save("ring.txt"), ValueError, "must end in"),
        (lambda ring: ring.save("/no/such/folder.xml"), FileNotFoundError, "/no/such/folder.xml"),
        (lambda ring: ring.simulate("dgx9", 1), ValueError, "the presets are"),
        (lambda ring: ring.simulate("dgx1", "big"), ValueError, "is not a size"),
        (lambda ring: ring.simulate("dgx1"), ValueError, "give a size"),
        (lambda ring: ring.simulate("dgx1", counts="hot"), ValueError, "only an all-to-all"),
        (lambda ring: ring.simulate("dgx1", counts=[1, 2]), TypeError, "a row of numbers"),
        (lambda ring: ring.view(size="1K..4K"), ValueError, "one size"),
        (lambda _: pymsccl.load("broadcast_ring", root=-1), ValueError, "`root` must be from 0"),
        (lambda _: pymsccl.select("allreduce", None, 1), ValueError, "give `ranks`"),
        (lambda ring: ring.run(np.zeros(4)), ValueError, "two axes"),
        (lambda ring: ring.run(np.zeros((3, 4))), ValueError, "3 rows"),
        (lambda ring: ring.run(np.zeros((4, 4), complex)), ValueError, "none of our types"),
    ],
)
def test_wrong_usage_names_its_cause(ring, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(ring)
