"""Schedules that Python's loops and assignments build."""

import linecache
import random

import numpy as np
import pymsccl
import pytest
from pymsccl import Builder, ScheduleError


def blamed_lines(error):
    labels = [label for fault in error.diagnostics for label in fault.labels]
    assert {label.file for label in labels} == {__file__}
    return [linecache.getline(__file__, label.line).strip() for label in labels]


def test_a_ring_is_the_program_that_the_language_makes():
    ranks = 5
    ring = Builder("ring", "allreduce", ranks, chunks=ranks)
    input, output = ring.input, ring.output
    for c in range(ranks):
        hop = [(c + k) % ranks for k in range(2 * ranks)]
        output[hop[1]][c] = input[hop[0]][c] + input[hop[1]][c]
        for k in range(2, ranks):
            output[hop[k]][c] = output[hop[k - 1]][c] + input[hop[k]][c]
        for k in range(ranks, 2 * ranks - 1):
            output[hop[k]][c] = output[hop[k - 1]][c]
    source = """algorithm ring(ranks = 5): allreduce {
        chunks ranks
        for c in 0..ranks {
            let hop(k) = (c + k) % ranks
            output[hop(1)][c] = input[hop(0)][c] + input[hop(1)][c]
            for k in 2..ranks { output[hop(k)][c] = output[hop(k - 1)][c] + input[hop(k)][c] }
            for k in ranks..2 * ranks - 1 { output[hop(k)][c] = output[hop(k - 1)][c] }
        }
    }"""
    assert ring.build().emit("xml") == pymsccl.loads(source).emit("xml")
    page = ring.build(instances=2).view().html
    assert "output[hop[k]][c] = output[hop[k - 1]][c]" in page


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_reduce(seed):
    dice, ranks = random.Random(seed), 6
    tree = Builder("tree", "reduce", ranks, chunks=2, root=0)
    partial = tree.scratch(2)
    for rank in range(ranks):
        partial[rank] = tree.input[rank]
    for chunk in np.arange(2):
        for child in reversed(range(1, ranks)):
            partial[dice.randrange(child)][chunk] += partial[child][chunk]
    tree.output[0] = partial[0]
    inputs = np.random.default_rng(seed).integers(1000, size=(ranks, 7))
    assert (tree.build().run(inputs, backend="cpu")[0] == inputs.sum(axis=0)).all()


def test_a_custom_collective_states_its_result():
    scan = Builder("scan", "custom", 3, sizes=(16, 4096))
    for rank, output in enumerate(scan.output):
        scan.ensure(output, sum(scan.input[peer] for peer in range(rank + 1)))
        output[:] = scan.input[rank] + (scan.output[rank - 1] if rank else 0)
    schedule = scan.build()
    assert (schedule.min_bytes, schedule.max_bytes) == (16, 4096)
    assert schedule.run([[1], [2], [4]], backend="cpu").tolist() == [[1], [3], [7]]


def test_indices_are_pythons():
    program = Builder("any", "alltoall", 4)
    assert (
        repr(program.input[-1][1:-1] + program.scratch(3, 2, name="held")[0][-1])
        == "input[3][1..3] + held[0][2]"
    )
    assert [len(program.input), len(program.input[0][1:])] == [4, 3]


def test_hints_hold_within_their_block():
    program = Builder("hinted", "allgather", 2)
    with program.hints(channel=3), program.hints(instances=1):
        program.output[0][1] = program.input[1]
    program.output[1][0] = program.input[0]
    for rank in range(2):
        program.output[rank][rank] = program.input[rank]
    assert program.build().emit("xml", in_place=False).count('chan="3"') == 2


def test_a_wrong_result_points_at_the_line_that_made_it():
    program = Builder("short", "allreduce", 2)
    program.output[0] = program.input[0] + program.input[1]
    program.output[1] = program.input[1] + program.input[1]  # é
    with pytest.raises(ScheduleError, match=r"test_builder\.py:\d+") as caught:
        program.build()
    assert caught.value.diagnostics[0].code == "msccl::wrong_result"
    assert "program.output[1] = program.input[1] + program.input[1]  # é" in blamed_lines(
        caught.value
    )
    program.output[1] = program.output[0]
    assert program.build().ranks == 2


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        (lambda it: it.output[2], "out_of_bounds"),
        (lambda it: it.output[-3], "out_of_bounds"),
        (lambda it: it.output[0][1:3], "out_of_bounds"),
        (lambda it: it.output[0][0][0], "type"),
        (lambda it: it.output.__setitem__(0, it.input), "type"),
        (lambda it: it.output.__setitem__(0, it.input[0][0]), "shape"),
        (lambda it: it.output.__setitem__(0, it.input[0] + it.input[1][0]), "shape"),
        (lambda it: it.output.__setitem__(0, it.output[1]), "uninitialized"),
        (lambda it: it.input.__setitem__(0, it.input[1]), "clobbered_input"),
        (lambda it: it.ensure(it.output[0], it.input[0]), "shape"),
        (lambda it: it.scratch(1 << 20, 1 << 20), "limit"),
        (lambda _: Builder("vast", "alltoall", 1 << 20), "limit"),
        (lambda _: Builder("rooted", "alltoall", 2, root=1), "shape"),
    ],
)
def test_a_wrong_statement_raises_at_its_line(statement, code):
    with pytest.raises(ScheduleError) as caught:
        statement(Builder("any", "alltoall", 2))
    assert caught.value.diagnostics[0].code == f"msccl::{code}"
    assert all(line.endswith(f'"{code}"),') for line in blamed_lines(caught.value))


def test_code_without_a_file_still_has_line_numbers():
    with pytest.raises(ScheduleError) as caught:
        exec("\n\nprogram.output[5]", {"program": Builder("any", "alltoall", 2)})
    assert caught.value.diagnostics[0].labels[0].line == 3


def test_only_a_builders_own_chunks_are_assigned():
    one, other = Builder("one", "allreduce", 2), Builder("other", "allreduce", 2)
    with pytest.raises(ValueError, match="another schedule"):
        one.output[0] = other.input[0]
    with pytest.raises(TypeError, match="expected chunks"):
        one.output[0] = 3
    with pytest.raises(TypeError):
        one.input[0] + 1
    with pytest.raises(ValueError, match="allreduse"):
        Builder("typo", "allreduse", 2)
