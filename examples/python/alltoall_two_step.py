"""A two-step all-to-all in MSCCLang's style, where `copy` moves chunks and names their new place.

python alltoall_two_step.py NODES GPUS > alltoall.xml
"""

import sys

import pymsccl
from pymsccl import Chunks


def copy(source: Chunks, destination: Chunks) -> Chunks:
    """MSCCLang's `source.copy(rank, buffer, index)`."""
    destination[:] = source
    return destination


def alltoall_two_step(nodes: int, gpus: int) -> pymsccl.Schedule:
    program = pymsccl.Builder("two_step", "alltoall", ranks=nodes * gpus)
    input, output = program.input, program.output
    outbox = program.scratch(nodes, gpus, name="outbox")

    for node in range(nodes):
        for far_node in range(nodes):
            for rail in range(gpus):
                relay, target = node * gpus + rail, far_node * gpus + rail
                arrived = output[target][node * gpus : (node + 1) * gpus]
                # Within a node, chunks go straight to their place.
                gathered = arrived if far_node == node else outbox[relay][far_node]
                for gpu in range(gpus):
                    copy(input[node * gpus + gpu][target : target + 1], gathered[gpu : gpu + 1])
                # One message takes all that this node has for the target.
                if far_node != node:
                    with program.hints(channel=1):
                        copy(gathered, arrived)
    return program.build()


if __name__ == "__main__":
    nodes, gpus = map(int, sys.argv[1:] or (2, 8))
    print(alltoall_two_step(nodes, gpus).emit("xml"), end="")
