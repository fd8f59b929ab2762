//! Joins hosts and their network into one graph.

use crate::host::{HostLink, NETWORK, NETWORK_NAME};
use crate::routes::Uplinks;
use crate::{
    GPU_LIMIT, Graph, Hardware, Host, Kind, LINK_LIMIT, Link, Part, PartId, Topology, Transport,
    abridge,
};
use petgraph::unionfind::UnionFind;
use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) fn check_gpus(gpus: usize) -> Result<(), String> {
    match gpus {
        1..=GPU_LIMIT => Ok(()),
        _ => Err(format!("a topology has 1 to {GPU_LIMIT} GPUs")),
    }
}

/// The first host gives the network, the size of NVLink domains, the parameters and the ranks of a GPU.
pub(crate) fn join(hosts: &[&Host]) -> Result<Topology, String> {
    check_gpus(hosts.iter().map(|host| host.count(Kind::Gpu)).sum())?;
    if hosts.iter().map(|it| it.links.len().max(it.parts.len())).sum::<usize>() > LINK_LIMIT {
        return Err(format!("a topology has at most {LINK_LIMIT} links"));
    }
    let (nodes, network) = (hosts.len(), hosts[0].network);
    if let Some((Some(node), _)) = hosts[0].dead.last().filter(|it| it.0 >= Some(nodes)) {
        return Err(format!("a dead link is on node {node}, and the last node is {}", nodes - 1));
    }
    let mut graph = Graph::new();
    let spine = add_network_switch(&mut graph, NETWORK_NAME);
    // Each leaf, with the first node on it and the rate of that node's links to it.
    let mut leaves = BTreeMap::<String, (PartId, usize, f64)>::new();
    for (node, host) in hosts.iter().enumerate() {
        let prefix = if nodes > 1 { format!("node{node}/") } else { String::new() };
        let shift = graph.node_count() - 1;
        for part in &host.parts[1..] {
            let name = format!("{prefix}{}", part.name);
            graph.add_node(Part {
                name,
                kind: part.kind,
                node: Some(node),
                hardware: part.hardware.clone(),
            });
        }
        // The links to the network sort first, so their places number the ports.
        let links = host.merged_links();
        let ports = links.partition_point(|it| it.ends[0] == NETWORK);
        for (port, HostLink { ends, link }) in links.into_iter().enumerate() {
            let first = match ends[0] {
                NETWORK if network.has_leaves() => {
                    let (leaf, first_node, gb_per_s) = leaves
                        .entry(network.leaf(node, port, ports))
                        .or_insert_with_key(|it| (add_network_switch(&mut graph, it), node, 0.0));
                    if *first_node == node {
                        *gb_per_s += link.gb_per_s;
                    }
                    *leaf
                }
                NETWORK => spine,
                part => PartId::new(part + shift),
            };
            if ![None, Some(node)].iter().any(|&on| host.dead.contains(&(on, ends))) {
                connect(&mut graph, PartId::new(ends[1] + shift), first, link);
            }
        }
    }
    for (leaf, _, gb_per_s) in leaves.into_values() {
        connect(&mut graph, leaf, spine, network.spine_link(gb_per_s, nodes));
    }
    let gpus: Vec<_> = graph.node_indices().filter(|&it| graph[it].kind == Kind::Gpu).collect();
    let (ranks_per_gpu, parameters) = (hosts[0].ranks_per_gpu, hosts[0].device.parameters);
    let largest = hosts.iter().rev().max_by_key(|it| it.count(Kind::Gpu)).unwrap_or(&hosts[0]);
    let topology = Topology {
        graph,
        gpus,
        ranks_per_gpu,
        gpu_of_rank: None,
        nodes,
        uplinks: Uplinks::new(nodes),
        memberships: BTreeMap::new(),
        largest_host: Arc::new(Host::clone(largest)),
        transport: Transport::default(),
        parameters,
    };
    let size = hosts[0].nodes_per_domain;
    topology.with_nvlink_domains(|node| (size > 1).then_some(node / size))
}

fn add_network_switch(graph: &mut Graph, name: &str) -> PartId {
    graph.add_node(Part {
        name: name.into(),
        kind: Kind::Network,
        node: None,
        hardware: Hardware::default(),
    })
}

pub(crate) fn connect(graph: &mut Graph, one: PartId, other: PartId, link: Link) {
    graph.add_edge(one, other, link);
    graph.add_edge(other, one, link);
}

pub(crate) fn check_connected(graph: &Graph, gpus: &[PartId]) -> Result<(), String> {
    let mut joined = UnionFind::new(graph.node_count());
    for edge in graph.raw_edges() {
        joined.union(edge.source(), edge.target());
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &gpu in gpus {
        groups.entry(joined.find_mut(gpu)).or_default().push(gpu);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort();
    let [first, second, ..] = &groups[..] else { return Ok(()) };
    let (one, other) = (&graph[first[0]], &graph[second[0]]);
    let names = |group: &Vec<PartId>| abridge(group.iter().map(|&it| graph[it].name.clone()), " ");
    let hint =
        if one.node == other.node { "" } else { "; nodes meet through NICs linked to `network`" };
    Err(format!(
        "no links lead from {} to {}: the GPUs fall into the groups {}{hint}",
        one.name,
        other.name,
        abridge(groups.iter().map(|group| format!("[{}]", names(group))), ", ")
    ))
}
