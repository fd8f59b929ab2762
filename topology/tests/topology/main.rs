//! Descriptions and NCCL's files, judged by the graphs and routes that they give.

mod descriptions;
mod nccl_files;
mod nvlink_domains;
mod real_machines;
mod smi_matrices;

use msccl_topology::{Host, Topology};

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

/// Checks that a host's TOML has the same parts, links, routes and parameters as the host.
#[track_caller]
fn assert_written_whole(host: &Host, nodes: usize) {
    let mut text = Vec::new();
    host.write_toml(Some(nodes), &mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    let [before, after] = [host.cluster(Some(nodes)), Host::parse(&text).unwrap().cluster(None)]
        .map(|it| {
            let it = it.unwrap();
            let graph = it.graph();
            let mut kinds: Vec<_> = graph
                .node_weights()
                .map(|part| format!("{:?} {:?}", part.kind, part.node))
                .collect();
            kinds.sort();
            let routes = it.gpus().iter().flat_map(|&from| {
                let routes = it.routes_from(from);
                it.gpus()
                    .iter()
                    .map(move |&to| routes.to(to).into_iter().map(|link| graph[link]).collect())
            });
            (kinds, graph.edge_count(), routes.collect::<Vec<Vec<_>>>(), it.ranks(), it.parameters)
        });
    assert!(before == after, "{text}");
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}
