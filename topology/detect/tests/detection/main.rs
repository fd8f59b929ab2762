//! Detection on made-up machines.

mod amd;
mod nvidia;
mod pooling;
mod pose;

use msccl_topology::inventory::Inventory;
use msccl_topology::{Kind, Topology};
use pose::Machine;

const NIC_CLASS: &str = "0x020700";

fn topology(inventory: &Inventory) -> Topology {
    inventory.host().unwrap().cluster(None).unwrap()
}

fn notes(inventory: &Inventory) -> String {
    inventory.host().map_or(inventory.notes.join("\n"), |host| host.notes().join("\n"))
}

/// The kind and the whole GB/s of the path from a rank to each other GPU, and then to each NIC of
/// its host.
fn row(topology: &Topology, rank: usize) -> String {
    let (graph, source) = (topology.graph(), topology.part_of(rank));
    let routes = topology.routes_from(source);
    let to_gpus = topology.gpus().iter().filter(|&&gpu| gpu != source).map(|&gpu| routes.to(gpu));
    let nics = graph.node_indices().filter(|&part| graph[part].kind == Kind::Nic);
    let paths =
        to_gpus.chain(nics.filter_map(|it| routes.within_host(it))).map(|it| topology.path(&it));
    let cells = paths.map(|it| format!("{} {:.0}", it.kind.name_and_meaning().0, it.gb_per_s));
    cells.collect::<Vec<_>>().join(", ")
}

fn nics(inventory: &Inventory) -> Vec<(&str, Option<f64>)> {
    inventory.nics.iter().map(|nic| (&*nic.name, nic.gbit_per_s)).collect()
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

/// Eight V100s in the hybrid cube mesh. Each two share a PCIe switch and an InfiniBand port.
fn dgx1() -> Machine {
    let mut machine = Machine::new();
    for switch in 0..4 {
        let (node, bus) = (i32::from(switch / 2), 0x1a + 0x20 * switch);
        machine.add_gpu(node, &[bus, bus + 1, bus + 2, bus + 3], 8, 70);
        machine.add_gpu(node, &[bus, bus + 1, bus + 4, bus + 5], 8, 70);
        let adapter = machine.plug(node, &[bus, bus + 1, bus + 6, bus + 7], NIC_CLASS, 8);
        machine.add_rdma(
            &format!("mlx5_{}", 8 + switch),
            &adapter,
            "4: ACTIVE",
            "100 Gb/sec (4X EDR)",
        );
    }
    for (one, other) in [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)] {
        machine.join(one, other, 1);
    }
    for (one, other) in [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)] {
        machine.join(one, other, 2);
    }
    machine
}

/// Four GPUs, each on a port of its CPU, and two to a CPU.
fn four_on_pcie(sm: u32) -> Machine {
    let mut machine = Machine::new();
    (0..4).for_each(|gpu| machine.add_gpu(i32::from(gpu / 2), &[2 * gpu + 1, 2 * gpu + 2], 16, sm));
    machine
}

#[test]
fn a_machine_without_gpus_still_has_its_nics() {
    let machine = Machine::new();
    let [fast, slow, down] = [2, 4, 6].map(|bus| machine.plug(0, &[bus - 1, bus], NIC_CLASS, 16));
    machine.add_interface("lo", None, "unknown", -1);
    machine.add_interface("docker0", None, "up", 10_000);
    machine.add_interface("eth0", None, "up", -1);
    let detect = || machine.detector(&[]).detect();
    assert_eq!(nics(&detect()), [("eth0", None)]);

    machine.add_interface("ens1", Some(&fast), "up", 100_000);
    machine.add_interface("eno1", Some(&slow), "up", 1000);
    machine.add_interface("ens2", Some(&down), "down", 200_000);
    machine.add_rdma("mlx5_0", &down, "1: DOWN", "10 Gb/sec (4X SDR)");
    let inventory = detect();
    assert_eq!((inventory.gpus.len(), nics(&inventory)), (0, vec![("ens1", Some(100.0))]));
    assert_mentions(
        &notes(&inventory),
        &["no NVIDIA GPU", "not active: mlx5_0", "than others: eno1"],
    );
}

#[test]
fn nccl_ib_hca_picks_the_ports_and_each_gpu_has_its_nearest() {
    let machine = dgx1();
    for (wish, expected) in [
        ("", "8 9 10 11"),
        ("mlx5_1", "10 11"),
        ("=mlx5_1,mlx5_9:1", "9"),
        ("^mlx5_8, mlx5_11:1", "9 10"),
        ("mlx5_8:2", ""),
    ] {
        let ports = machine.detector(&[("NCCL_IB_HCA", wish)]).rdma_ports();
        let mut numbers: Vec<u32> =
            ports.iter().map(|it| it.device[5..].parse().unwrap()).collect();
        numbers.sort_unstable();
        assert_eq!(numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(" "), expected);
    }
    assert!(machine.detector(&[("NCCL_IB_DISABLE", "1")]).rdma_ports().is_empty());

    let own_nics = |wish| {
        let topology = topology(&machine.detector(&[("NCCL_IB_HCA", wish)]).detect());
        let nics = topology.gpus().iter().flat_map(|&gpu| topology.nics_of(gpu));
        nics.map(|nic| topology.graph()[nic].name[5..].to_owned()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(own_nics(""), "8 8 9 9 10 10 11 11");
    // The first CPU's GPUs have both ports equally near, and take turns.
    assert_eq!(own_nics("mlx5_1"), "10 11 10 11 10 10 11 11");
}
