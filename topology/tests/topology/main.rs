//! Descriptions, NCCL's files and detection, judged by the graphs and routes that they give.

mod descriptions;

use msccl_topology::Topology;

/// The parts that traffic from one rank to another passes, both ends included.
fn route(topology: &Topology, from: usize, to: usize) -> String {
    let source = topology.part_of(from);
    let links = topology.routes_from(source).to(topology.part_of(to));
    let parts = [source].into_iter().chain(links.into_iter().map(|link| topology.ends(link).1));
    parts.map(|part| &*topology.graph()[part].name).collect::<Vec<_>>().join(" ")
}

/// The rate of the link with a name such as `gpu0 -> gpu1`, if there is one.
fn rate(topology: &Topology, name: &str) -> Option<f64> {
    let link = topology.graph().edge_indices().find(|&link| topology.link_name(link) == name)?;
    Some(topology.graph()[link].gb_per_s)
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}
