"""An all-gather along the shortest paths of any networkx graph, here a torus with a dead link."""

import networkx as nx
import pymsccl


def allgather_on(graph: "nx.Graph[int]") -> pymsccl.Schedule:
    program = pymsccl.Builder("shortest_paths", "allgather", ranks=len(graph))
    for owner in graph:
        program.output[owner][owner] = program.input[owner]
        for sender, receiver in nx.bfs_edges(graph, owner):
            program.output[receiver][owner] = program.output[sender][owner]
    return program.build()


if __name__ == "__main__":
    torus = nx.convert_node_labels_to_integers(nx.grid_2d_graph(3, 4, periodic=True))
    torus.remove_edge(0, 1)
    print(allgather_on(torus).compile(form="written", in_place=False), end="")
