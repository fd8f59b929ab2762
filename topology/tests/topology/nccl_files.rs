//! NCCL's and RCCL's XML, read as they read it.

use crate::{assert_mentions, assert_written_whole, rate, route};
use msccl_topology::{Host, Kind, PathKind, Topology};

fn system(cpus: &[&str]) -> Result<Host, String> {
    let cpus =
        cpus.iter().zip(0..).map(|(inside, node)| format!("<cpu numaid='{node}'>{inside}</cpu>\n"));
    Host::parse(&format!("<system version='1'>\n{}</system>", cpus.collect::<String>()))
}

/// The topology of one such host, and its notes.
fn read(cpus: &[&str]) -> (Topology, String) {
    let host = system(cpus).unwrap();
    assert_written_whole(&host, 1);
    (host.cluster(None).unwrap(), host.notes().join("\n"))
}

fn pci(bus: u8, inside: &str) -> String {
    format!(
        "<pci busid='0000:{bus:02x}:00.0' link_speed='32.0 GT/s PCIe' link_width='16'>{inside}</pci>"
    )
}

fn gpu(rank: u8, links: &str) -> String {
    format!("<gpu dev='{rank}' sm='90' rank='{rank}'>{links}</gpu>")
}

fn nics(topology: &Topology) -> Vec<&str> {
    let nics = topology.graph().node_weights().filter(|part| part.kind == Kind::Nic);
    nics.map(|part| &*part.name).collect()
}

#[test]
fn chip_to_chip_links_take_the_place_of_pcie() {
    let (topology, _) = read(&[&pci(1, &gpu(0, "<c2c bw='44712' count='10'/>"))]);
    assert!((rate(&topology, "gpu0 -> cpu0").unwrap() - 447.12).abs() < 1e-9);
}

#[test]
fn an_architecture_may_be_a_number_and_sets_the_rate_of_a_link() {
    for (gcn, gb_per_s) in [("942", 64.0), ("gfx942:sramecc+", 64.0), ("910", 50.0)] {
        // Only one end tells of the links.
        let first = format!(
            "<gpu rank='0' sm='304' gcn='{gcn}'><xgmi target='0000:0A:00.0' count='2'/></gpu>"
        );
        let (topology, notes) =
            read(&[&(pci(1, &first) + &pci(10, &format!("<gpu rank='1' gcn='{gcn}'/>")))]);
        assert_eq!(rate(&topology, "gpu1 -> gpu0"), Some(2.0 * gb_per_s));
        let rate = format!("assumed {gb_per_s} GB/s for each NVLink or xGMI link");
        assert_eq!(notes, rate + "\nassumed typical latencies");
    }
}

#[test]
fn ranks_on_one_device_share_its_links() {
    let link = "<nvlink target='fffffff:ffff:ff' count='18' tclass='0x068000'/>";
    let devices = |[a, b, c, d]: [u8; 4]| {
        pci(1, &(gpu(a, link) + &gpu(b, link))) + &pci(2, &(gpu(c, link) + &gpu(d, link)))
    };
    let (topology, _) = read(&[&devices([3, 2, 0, 1])]);
    assert_eq!((topology.ranks(), topology.gpus().len()), (4, 2));
    assert_eq!(rate(&topology, "gpu0 -> nvswitch"), Some(450.0));
    assert_mentions(&system(&[&devices([0, 2, 1, 3])]).unwrap_err(), &["not in a row"]);
    let uneven = devices([0, 1, 2, 3]) + &pci(3, &gpu(4, ""));
    assert_mentions(&system(&[&uneven]).unwrap_err(), &["0000:01:00.0 has 2 and 0000:03:00.0 1"]);
}

#[test]
fn a_port_counts_once_and_only_if_nccl_would_use_it() {
    let ports = "<nic><net name='a' dev='0' speed='25000' guid='0x0'/>
        <net name='b' dev='1' guid='0x0'/><net name='off' dev='2' net='0'/><net name='fused'/>
        <net name='c' dev='3' speed='8000' guid='0x5' port='1'/><net name='twin' dev='4' guid='0x5' port='1'/></nic>";
    let (topology, notes) = read(&[&(pci(1, &gpu(0, "")) + ports), &(pci(2, &gpu(1, "")) + ports)]);
    assert_eq!(nics(&topology), ["a", "b", "c"]);
    assert_eq!(
        [rate(&topology, "a -> network"), rate(&topology, "b -> network")],
        [Some(3.125), Some(12.5)]
    );
    assert_mentions(
        &notes,
        &[
            "net=\"0\", as NCCL does: off",
            "`dev`, as NCCL does: fused",
            "a, b, c, twin",
            "no rate: b",
        ],
    );

    let unused = "<pci busid='0000:05:00.0' class='0x020700'><nic><net name='off' dev='0' net='0'/></nic></pci>";
    assert_eq!(nics(&read(&[&(pci(1, &gpu(0, "")) + unused)]).0), [""; 0]);
}

#[test]
fn the_functions_of_an_adapter_share_one_pcie_link() {
    let port = |it| pci(3, &format!("<nic><net name='ib{it}' dev='{it}' speed='400000'/></nic>"));
    let inside = pci(2, &gpu(0, "")) + &port(0) + &port(1).replace("00.0", "00.1");
    let (topology, _) = read(&[&pci(1, &inside)]);
    let uplink = topology.uplink(topology.part_of(0usize));
    assert_eq!(topology.link_name(uplink[1]), "0000:01:00.0 -> 0000:03:00.0");
    assert_eq!(topology.path(&uplink[..3]).kind, PathKind::Pix);
    assert_eq!(rate(&topology, "0000:03:00.0 -> ib1"), Some(f64::INFINITY));
}

#[test]
fn the_two_levels_of_a_broadcom_switch_are_one() {
    let switches = |chip: &str| {
        let ids = format!(
            "vendor='0x1000' device='{chip}' subsystem_vendor='0x1000' subsystem_device='0xa064' busid"
        );
        let switch = |bus, inside: &str| pci(bus, inside).replacen("busid", &ids, 1);
        let lower = switch(2, &pci(3, &gpu(0, ""))) + &switch(4, &pci(5, &gpu(1, "")));
        route(&read(&[&switch(1, &lower)]).0, 0, 1)
    };
    assert_eq!(switches("0xc010"), "gpu0 0000:01:00.0 gpu1");
    assert_eq!(switches("0xc011"), "gpu0 0000:02:00.0 0000:01:00.0 0000:04:00.0 gpu1");
}

#[test]
fn devices_known_only_by_class_load_with_their_assumptions() {
    let device =
        |bus, class: &str| pci(bus, "").replace("busid", &format!("class='{class}' busid"));
    let (topology, notes) =
        read(&[&device(9, "0x030200"), &(device(7, "0x120000") + &device(8, "0x020700"))]);
    assert_eq!(route(&topology, 0, 1), "gpu0 cpu1 cpu0 gpu1");
    assert_eq!(rate(&topology, "nic0 -> network"), Some(50.0));
    assert_mentions(
        &notes,
        &["2 GPUs only by PCI class", "no NVLink", "400 Gb/s", "20 GB/s between CPUs"],
    );
    assert_mentions(&system(&[&pci(1, "")]).unwrap_err(), &["no <gpu>", "NCCL_TOPO_FILE"]);
}

#[test]
fn what_is_ignored_is_said() {
    let bare = "<pci busid='0000:03:00.0' class='0x030200'/>";
    let links = "<nvlink target='0000:01:00.0' count='12'/><optics><gpu rank='7'/></optics>";
    let (topology, notes) = read(&[&(pci(1, &gpu(0, links)) + &pci(2, "<gpu dev='1'/>")), bare]);
    assert_eq!(topology.ranks(), 1);
    assert_mentions(&notes, &["<optics>", "`rank`, as NCCL does: 0000:02:00.0", "12 of gpu0"]);
    assert_mentions(&notes, &["without a <gpu> or a <net>: 0000:03:00.0"]);
}

#[test]
fn a_faulty_file_names_the_place_and_the_cause() {
    let one = pci(1, &gpu(0, ""));
    for (cpus, complaint) in [
        ([&*one, &pci(1, &gpu(1, ""))], "line 3: this GPU has the bus id of an earlier device"),
        ([&one, &pci(2, &gpu(0, ""))], "rank 0 is listed twice"),
        ([&one, &pci(2, "<gpu rank='one'/>")], "line 3: `rank` is `one`"),
        ([&one, &pci(2, &gpu(1, "<c2c count='5'/>"))], "line 3: <c2c> needs"),
        ([&one, &"<pci>".repeat(100)], "64 deep"),
    ] {
        assert_mentions(&system(&cpus).unwrap_err(), &[complaint]);
    }
    let cpu = |rank| format!("<cpu host_hash='0x{rank}'>{}</cpu>", pci(1, &gpu(rank, "")));
    let hosts = format!("<system>{}{}</system>", cpu(0), cpu(1));
    assert_mentions(&Host::parse(&hosts).unwrap_err(), &["the dump of one host"]);
}

#[test]
fn a_gpu_that_has_lost_its_nvlinks_is_named() {
    let notes = |links: [&str; 3]| {
        let gpus = (0..).zip(links).map(|(rank, links)| pci(rank + 1, &gpu(rank, links)));
        read(&[&gpus.collect::<String>()]).1
    };
    let to_switch = "<nvlink target='0000:ff:00.0' count='18' tclass='0x068000'/>";
    assert_mentions(&notes([to_switch, "", to_switch]), &["though others have some: gpu1\n"]);
    for alike in [to_switch, ""] {
        assert!(!notes([alike; 3]).contains("others have some"));
    }
}
