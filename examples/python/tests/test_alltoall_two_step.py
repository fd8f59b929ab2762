"""Keeps a schedule's plan under review: a change to it shows as a diff of the snapshot.

pytest examples/python, or with UPDATE_SNAPSHOTS=1 to accept a change
"""

import os
from pathlib import Path

import numpy as np
from alltoall_two_step import alltoall_two_step

SNAPSHOT = Path(__file__).with_name("two_step_2x2.plan")


def test_the_plan_is_the_one_that_was_reviewed():
    plan = alltoall_two_step(nodes=2, gpus=2).compile(form="written", in_place=False)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        SNAPSHOT.write_text(plan)
    assert plan == SNAPSHOT.read_text()


def test_it_transposes():
    inputs = np.arange(36, dtype=np.int32).reshape(6, 6)
    assert (alltoall_two_step(nodes=2, gpus=3).run(inputs) == inputs.T).all()
