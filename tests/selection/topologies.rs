//! Topology files, presets, and the search for transfers without a direct path.

use crate::{assert_mentions, assert_near, builtin, data};
use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{Protocol, Variant};
use msccl_cost::{Host, SimulateOptions, Topology, check_paths, simulate, wire_on};

fn warnings(name: &str, topology: &Topology) -> Vec<String> {
    let schedule = builtin(name, topology.ranks(), topology.nodes());
    check_paths(schedule.proofs()[0].program(), topology).into_iter().map(|it| it.message).collect()
}

/// The line rate of each link that a shift of all ranks by one place uses.
fn rates(topology: &Topology) -> impl Fn(&str) -> f64 + use<> {
    let topology = &topology.clone().at_line_rates();
    let options = LoadOptions { ranks: Some(topology.ranks()), ..LoadOptions::default() };
    let variant = Variant::written(&load("sendrecv_shift", &options).unwrap().schedule.proofs()[0]);
    // One tile has so few messages that their own cost does not show.
    let options = SimulateOptions { bytes: 1 << 30, tiles: Some(1), ..Default::default() };
    let links =
        simulate(&wire_on(&variant.into(), Protocol::Simple, topology), topology, options).links;
    move |name| {
        let link =
            links.iter().find(|link| link.name == name).unwrap_or_else(|| panic!("{links:?}"));
        link.bytes / link.busy_us / 1e3
    }
}

#[test]
fn only_the_cube_mesh_lacks_direct_paths() {
    let preset = |name, nodes| Host::preset(name, 8).unwrap().cluster(Some(nodes)).unwrap();
    for name in ["dgx-a100", "dgx-h100", "mi300x", "shared-h100"] {
        assert_eq!(warnings("alltoall_direct", &preset(name, 2)), [""; 0]);
    }
    let missing = ["ranks 0 and 7 have no direct path", "ranks 3 and 4 have no direct path"];
    assert_eq!(warnings("allreduce_ring", &preset("dgx1", 1)), missing);
    // Each of eight GPUs lacks a link to three others.
    let all = warnings("alltoall_direct", &preset("dgx1", 1));
    assert_eq!(all[8..], ["4 more pairs of ranks have no direct path"]);
}

#[test]
fn an_nccl_dump_gives_links_and_the_order_of_ranks() {
    let text = std::fs::read_to_string(data("nccl-dump.xml")).unwrap();
    let host = Host::from_nccl_xml(&text).unwrap();
    let topology = host.cluster(None).unwrap();
    assert_eq!(warnings("alltoall_direct", &topology), ["ranks 0 and 1 have no direct path"]);
    let rate = rates(&topology);
    assert_near(rate("gpu2 -> gpu0"), 100.0, 0.01, "four NVLinks");
    assert_near(rate("gpu1 -> 0000:10:00.0"), 15.75, 0.01, "eight lanes of PCIe 4");
    assert_near(
        rates(&host.cluster(Some(2)).unwrap())("node0/mlx5_0 -> network"),
        12.5,
        0.01,
        "NIC",
    );

    let switched = text.replace("tclass=\"0x030200\"", "tclass=\"0x068000\"");
    let rate = rates(&Host::from_nccl_xml(&switched).unwrap().cluster(None).unwrap());
    assert_near(rate("nvswitch -> gpu0"), 200.0, 0.01, "eight NVLinks");

    for (damaged, complaint) in [
        (text.replace("</system>", ""), "ends inside"),
        (text.replace("system", "algo"), "starts with <system>"),
        (text.replace("gpu", "fpga").replace("0x0302", "0x0b40"), "no <gpu>"),
        (text.replace("</nic>", "</pci>"), "line 15"),
    ] {
        assert_mentions(&Host::from_nccl_xml(&damaged).unwrap_err(), &[complaint]);
    }
}

#[test]
fn a_faulty_description_names_the_place_and_the_cause() {
    let text = "version = 1\ngpus = 4\nswitches = ['s0', 's1']\n
[[link]]\nbetween = ['gpu*', 's*']\ngb_per_s = 10\nlatency_us = 1\n
[[link]]\nbetween = ['s0', 's1']\ngb_per_s = 5\nlatency_us = 2\n
[parameters]\nfence_us = 3\n";
    let read = |text: &str| Host::from_toml(text).and_then(|host| host.cluster(None));
    let topology = read(&text.replace('\n', "\r\n")).unwrap();
    assert_eq!(topology.parameters.fence_us, 3.0);
    assert_near(rates(&topology)("s0 -> s1"), 5.0, 1e-9, "the link between the switches");
    for (from, to, complaint) in [
        ("version = 1", "version = 5\nnew = 1", "version 5"),
        ("gpus = 4", "gpu = 4", "line 2"),
        ("gpus = 4", "gpus = 0", "from 1 to 4096"),
        ("gpus = 4", "gpus = 3", "line 5: 3 parts do not divide among 2"),
        ("gpus = 4", "gpus = 4\nnodes = 2", "NICs linked to `network`"),
        ("gpus = 4", "gpus = 4\nnodes = 9999999999999", "1 to 4096 GPUs"),
        ("gpus = 4", "gpus = 4\ndevice = 'tpu'", "h100, cpu, ideal"),
        ("between = ['s0', 's1']", "between = ['s0', 'gpu0']", "no links lead from gpu0 to gpu2"),
        ("between = ['s0', 's1']", "between = ['s0', 's2']", "line 10: `s2` is no"),
        ("between = ['s0', 's1']", "between = ['s0', 's0']", "to itself"),
        ("between = ['s0', 's1']", "between = ['s0']", "two ends"),
        ("['s0', 's1']", "['s0', 'gpu1']", "two parts are called `gpu1`"),
        ("gb_per_s = 5", "gb_per_s = 0", "positive"),
        ("latency_us = 2", "latency_us = nan", "from 0"),
        ("fence_us = 3", "fence_us = -3", "`fence_us` must be"),
        ("fence_us = 3", "link_efficiency = 1.5", "up to 1"),
        ("fence_us = 3", "fense_us = 3", "unknown field `fense_us`"),
    ] {
        assert_mentions(&read(&text.replacen(from, to, 1)).unwrap_err(), &[complaint]);
    }
}

#[test]
fn the_manuals_example_is_a_topology() {
    let manual = include_str!("../../docs/topology.md");
    let example = manual.split("```").find_map(|part| part.strip_prefix("toml")).unwrap();
    let topology = Host::from_toml(example).unwrap().cluster(Some(2)).unwrap();
    let missing = warnings("alltoall_direct", &topology);
    assert_eq!((missing.len(), &*missing[0]), (4, "ranks 0 and 3 have no direct path"));
}
