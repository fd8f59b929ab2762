//! Presets, and what TOML can describe.

use crate::{assert_mentions, assert_written_whole, rate, route};
use msccl_topology::{Host, Kind, PRESETS, Topology};

fn read(text: &str) -> Result<Topology, String> {
    Host::from_toml(text)?.cluster(None)
}

/// Four hosts that each have four GPUs on a switch, and a NIC for each GPU.
fn cluster(more: &str) -> Result<Topology, String> {
    read(&format!(
        "gpus = 4\nnics = 4\nnodes = 4\nswitches = ['switch']
link = [
    {{ between = ['gpu*', 'switch'], gb_per_s = 300, latency_us = 0.3 }},
    {{ between = ['gpu*', 'nic*'], gb_per_s = 32, latency_us = 0.5 }},
    {{ between = ['nic*', 'network'], gb_per_s = 25, latency_us = 1 }},
]\n{more}"
    ))
}

fn torus(gpus: usize, sides: &str, more: &str) -> Result<Topology, String> {
    read(&format!(
        "gpus = {gpus}\nlink = [{{ torus = {sides}, gb_per_s = 1, latency_us = 1 }}]\n{more}"
    ))
}

fn neighbours(topology: &Topology, rank: usize) -> String {
    let mut parts: Vec<_> = topology.graph().neighbors(topology.part_of(rank)).collect();
    parts.sort();
    parts.iter().map(|&part| &*topology.graph()[part].name).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_torus_wraps_around_and_sides_of_two_make_a_hypercube() {
    assert_eq!(neighbours(&torus(12, "[3, 4]", "").unwrap(), 3), "gpu0 gpu2 gpu7 gpu11");
    let cube = torus(8, "[2, 1, 2, 2]", "").unwrap();
    assert_eq!(neighbours(&cube, 5), "gpu1 gpu4 gpu7");
    assert_eq!(rate(&cube, "gpu5 -> gpu4"), Some(1.0));
    assert_mentions(&torus(8, "[3, 3]", "").unwrap_err(), &["line 2", "do not multiply to 8"]);
}

#[test]
fn traffic_goes_around_a_dead_link() {
    let ring = |dead: &str| torus(5, "[5]", &format!("dead = [{{ between = {dead} }}]"));
    assert_eq!(route(&ring("['gpu1', 'gpu0']").unwrap(), 0, 1), "gpu0 gpu4 gpu3 gpu2 gpu1");
    assert_mentions(&ring("['gpu0', 'gpu2']").unwrap_err(), &["line 3", "no link joins"]);
    let cut = ring("['gpu0 gpu2', 'gpu1 gpu3']").unwrap_err();
    assert_mentions(&cut, &["[gpu0 gpu3 gpu4], [gpu1 gpu2]"]);

    let dead_nic =
        |node| cluster(&format!("dead = [{{ between = ['nic0', 'network'], node = {node} }}]"));
    assert_eq!(
        route(&dead_nic(1).unwrap(), 0, 4),
        "node0/gpu0 node0/nic0 network node1/nic1 node1/gpu1 node1/switch node1/gpu0"
    );
    assert_mentions(&dead_nic(4).unwrap_err(), &["node 4", "the last node is 3"]);
}

#[test]
fn only_traffic_that_changes_its_rail_or_leaf_crosses_the_spine() {
    let rails = cluster("network = { rails = 4, oversubscription = 5 }").unwrap();
    assert_eq!(route(&rails, 1, 13), "node0/gpu1 node0/nic1 rail1 node3/nic1 node3/gpu1");
    assert_mentions(&route(&rails, 1, 6), &["node0/nic1 rail1 network rail2 node1/nic2"]);
    assert_eq!(rate(&rails, "rail1 -> network"), Some(4.0 * 25.0 / 5.0));

    let racks = cluster("network = { nodes_per_leaf = 2, oversubscription = 4 }").unwrap();
    assert_mentions(&route(&racks, 1, 6), &["node0/nic1 leaf0 node1/nic2"]);
    assert_mentions(&route(&racks, 1, 9), &["node0/nic1 leaf0 network leaf1 node2/nic1"]);
    assert_eq!(rate(&racks, "network -> leaf1"), Some(2.0 * 4.0 * 25.0 / 4.0));

    for (network, complaint) in [
        ("rails = 3", "4 links to `network` do not divide among 3 rails"),
        ("rails = 0", "from 1 to 4096"),
        ("oversubscription = 2", "needs `rails` or `nodes_per_leaf`"),
        ("rails = 2, oversubscription = 0.5", "from 1 to"),
    ] {
        assert_mentions(&cluster(&format!("network = {{ {network} }}")).unwrap_err(), &[complaint]);
    }
}

#[test]
fn gpus_take_turns_among_equally_near_nics() {
    let text = "gpus = 2\nnics = 2\nnodes = 2\nswitches = ['pcie']\nlink = [
        { between = ['gpu* nic*', 'pcie'], gb_per_s = 32, latency_us = 0.5 },
        { between = ['nic*', 'network'], gb_per_s = 25, latency_us = 1 }]";
    let topology = read(text).unwrap();
    assert_mentions(&route(&topology, 0, 3), &["node0/nic0 network node1/nic1"]);
    assert_mentions(&route(&topology, 1, 2), &["node0/nic1 network node1/nic0"]);
}

#[test]
fn each_die_of_an_mi250_has_seven_links() {
    let topology = Host::preset("mi250", 0).unwrap().cluster(None).unwrap();
    let graph = topology.graph();
    for &gpu in topology.gpus() {
        let peers = graph.neighbors(gpu).filter(|&it| graph[it].kind == Kind::Gpu);
        let rates = peers.map(|peer| graph[graph.find_edge(gpu, peer).unwrap()].gb_per_s);
        assert_eq!(rates.sum::<f64>(), 7.0 * 50.0, "{}", graph[gpu].name);
    }
}

#[test]
fn what_is_written_reads_back_the_same() {
    PRESETS.iter().for_each(|name| assert_written_whole(&Host::preset(name, 3).unwrap(), 2));
    let odd = r#"gpus = 2
        nics = 2
        ranks_per_gpu = 3
        device = 'ideal'
        switches = ['a "b"', 'part0']
        link = [{ between = ['gpu* nic* part0', 'a*'], gb_per_s = inf, latency_us = 1e-9 },
            { between = ['nic*', 'network'], gb_per_s = 1e20, latency_us = 1, message_us = 2 }]
        dead = [{ between = ['nic0', 'network'], node = 1 }]
        network = { rails = 2, nodes_per_leaf = 2, oversubscription = 3, latency_us = 4 }
        parameters = { flag_us = [1, 2.5, 3], cache_bytes = inf }"#;
    assert_written_whole(&Host::parse(odd).unwrap(), 3);
}

#[test]
fn a_refusal_names_the_format_of_another_tool() {
    for (text, format) in [
        (r#"{"name": "a", "gpus_per_node": 8, "alpha": 0.3, "links": []}"#, "a TACCL topology"),
        (r#"{"nnodes": 2, "intranode_sketch": {}}"#, "a TACCL sketch"),
        (r#"{"msccl_type": "topology", "links": [[0]]}"#, "a topology of msccl-tools"),
        (r#" {"sccl_type": "algorithm", "steps": []}"#, "(.msccl.json)"),
        (r#"{"protocol": "LL", "gpus": []}"#, "an MSCCL++ execution plan"),
        (r#"{"gpus": 4}"#, "this is JSON"),
        ("\n", "empty"),
        ("<algo name='a'/>", "an MSCCL schedule"),
        ("<graphs version='1'/>", "NCCL_GRAPH_DUMP_FILE"),
        ("<?xml version='1.0'?><topology version='2.0'/>", "hwloc"),
        ("\tGPU0\tGPU1\tCPU Affinity\n", "without its row for GPU0"),
    ] {
        assert_mentions(&Host::parse(text).unwrap_err(), &[format]);
    }
}
