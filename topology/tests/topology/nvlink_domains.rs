//! NVLink domains of several hosts, in descriptions and in NCCL's dumps.

use crate::{assert_mentions, assert_written_whole, rate, route};
use msccl_topology::inventory::Inventory;
use msccl_topology::{Cuts, Host, PathKind, Topology};

fn kind(topology: &Topology, from: usize, to: usize) -> PathKind {
    topology.path(&topology.routes_from(topology.part_of(from)).to(topology.part_of(to))).kind
}

fn racks(trays: Option<usize>) -> Topology {
    Host::preset("nvl72", 0).unwrap().cluster(trays).unwrap()
}

/// Each tray has a GPU for each of its numbers, with so many NVLinks. All have the same bus ids, and the
/// file lists the last tray first, with a CPU of each tray in turn.
fn dump(trays: &[&[usize]]) -> String {
    let gpu = |tray: usize, dev: usize| {
        let rank = trays[..tray].iter().map(|it| it.len()).sum::<usize>() + dev;
        let links = trays[tray].get(dev)?;
        Some(format!(
            "<cpu host_hash='0x{tray}' numaid='{dev}'>\
             <pci busid='000{dev}:01:00.0'><gpu dev='{dev}' sm='100' rank='{rank}'>\
             <nvlink target='fffffff:ff:ff.0' count='{links}' tclass='0x068000'/></gpu></pci>\
             <nic><net name='mlx5_{dev}' dev='{dev}' speed='400000'/></nic></cpu>\n"
        ))
    };
    let cpus = (0..2).flat_map(|dev| (0..trays.len()).rev().filter_map(move |it| gpu(it, dev)));
    format!("<system version='1'>\n{}</system>", cpus.collect::<String>())
}

#[test]
fn traffic_takes_nvlink_within_a_rack_and_the_network_between_racks() {
    assert_eq!((racks(None).ranks(), racks(None).nvlink_domain_sizes()), (72, vec![18]));
    let two = racks(Some(20));
    assert_eq!(two.nvlink_domain_sizes(), [18, 2]);
    assert_eq!(
        route(&two, 1, 70),
        "node0/gpu1 node0/nvswitch domain0/nvswitch node17/nvswitch node17/gpu2"
    );
    assert_eq!(
        route(&two, 0, 72),
        "node0/gpu0 node0/cpu0 node0/nic0 network node18/nic0 node18/cpu0 node18/gpu0"
    );
    let path = |to: usize| two.path(&two.routes_from(two.part_of(0usize)).to(two.part_of(to)));
    assert_eq!(path(71), path(1));
    let cuts = Cuts::new(&two, 80).around_hosts();
    let cuts: Vec<_> = cuts.iter().map(|it| (it.ranks, it.links.len())).collect();
    assert_eq!(cuts, [(72, 72), (8, 8)]);
}

#[test]
fn a_jobs_own_domains_replace_the_described_ones() {
    let found = racks(Some(4)).with_found_domains(|node| Some(node % 2)).unwrap();
    assert_eq!([4, 8].map(|it| kind(&found, 0, it)), [PathKind::Net, PathKind::Nvl]);
    assert_mentions(&found.to_toml_with_places().0, &["nodes_per_domain = 2"]);
    let parted = found.with_found_domains(|_| None).unwrap();
    let never =
        Host::preset("nvl72", 0).unwrap().without_nvlink_domains().cluster(Some(4)).unwrap();
    assert_eq!(format!("{:?}", parted.graph()), format!("{:?}", never.graph()));
    assert_eq!(parted.to_toml_with_places(), never.to_toml_with_places());
}

#[test]
fn a_described_domain_needs_an_nvswitch_but_no_nic() {
    let read = |size: usize, switch: &str| {
        let link =
            format!("{{ between = ['gpu*', '{switch}'], gb_per_s = 900, latency_us = 0.3 }}");
        let text = format!(
            "gpus = 2\nnodes_per_domain = {size}\nswitches = ['{switch}']\nlink = [{link}]"
        );
        Host::parse(&text)?.cluster(Some(3))
    };
    let parted = read(3, "nvswitch").unwrap().with_found_domains(|_| None);
    assert_mentions(&parted.unwrap_err(), &["no links lead from node0/gpu0 to node1/gpu0"]);
    assert_mentions(
        &read(2, "nvswitch").unwrap_err(),
        &["no links lead from node0/gpu0 to node2/gpu0"],
    );
    assert_mentions(&read(3, "hub").unwrap_err(), &["a switch called `nvswitch`"]);
    assert_mentions(&read(0, "nvswitch").unwrap_err(), &["goes from 1"]);
}

#[test]
fn a_dump_of_several_trays_is_one_domain() {
    let text = dump(&[&[18, 18], &[18, 18], &[18, 18]]);
    let host = Host::parse(&text).unwrap();
    assert_written_whole(&host, 3);
    let topology = host.cluster(None).unwrap();
    assert_eq!((topology.ranks(), topology.nvlink_domain_sizes()), (6, vec![3]));
    assert_eq!(rate(&topology, "node2/gpu1 -> node2/nvswitch"), Some(900.0));
    assert_eq!(kind(&topology, 0, 5), PathKind::Nvl);
    assert_eq!(host.cluster(Some(6)).unwrap().nvlink_domain_sizes(), [3, 3]);
    assert_mentions(&Inventory::from_nccl_xml(&text).unwrap_err(), &["3 hosts", "only one"]);
}

#[test]
fn trays_that_differ_are_named() {
    let host = Host::parse(&dump(&[&[18, 0], &[18, 18], &[18, 9]])).unwrap();
    assert_written_whole(&host, 3);
    let topology = host.cluster(None).unwrap();
    assert_eq!([0, 4].map(|it| kind(&topology, 2, it)), [PathKind::Net, PathKind::Nvl]);
    assert_mentions(
        &host.notes().join("\n"),
        &[
            "node0 is outside the NVLink domain",
            "to it: gpu1",
            "of node1 for hosts with others: node2",
        ],
    );
    let uneven = Host::parse(&dump(&[&[18, 18], &[18]])).unwrap_err();
    assert_mentions(&uneven, &["2 ranks on 2 GPUs, and host 1 has 1 on 1", "--group"]);
}
