//! Other people's files, from the folder that MSCCL_TOPOLOGIES names.

use crate::{assert_mentions, assert_written_whole};
use msccl_topology::PathKind::{self, *};
use msccl_topology::{Host, Kind};
use std::collections::BTreeSet;
use std::path::PathBuf;

/// A file; its GPUs and NICs; the path from rank 0 to rank 1 and its GB/s; rank 0's GB/s to the
/// network; and a part of its notes.
type Expected = (&'static str, [usize; 2], (PathKind, f64), Option<f64>, &'static str);

const FILES: [Expected; 9] = [
    ("aws-p4d-24xl-topo.xml", [8, 4], (Pix, 15.75), Some(12.5), "8 GPUs only by PCI class"),
    ("azhpc-ncv4-topo.xml", [4, 1], (Sys, 15.75), Some(12.5), "12 of gpu0"),
    ("azhpc-ndv4-topo.xml", [8, 8], (Pix, 31.51), Some(25.0), "assumed 200 Gb/s"),
    ("azhpc-ndv5-topo.xml", [8, 8], (Phb, 63.02), Some(50.0), "assumed 400 Gb/s"),
    ("rccl-topo_16p1h.xml", [16, 8], (Nvl, 200.0), Some(15.75), "between CPUs"),
    ("rccl-topo_8p6l.xml", [8, 1], (Nvl, 50.0), Some(20.0), "gfx908"),
    ("rccl-topo_8p_940.xml", [8, 8], (Nvl, 64.0), Some(50.0), "between CPUs"),
    ("rccl-topo_8p_pcie.xml", [8, 1], (Pxb, 15.75), Some(12.5), "gfx906"),
    ("two_pairs.toml", [4, 0], (Pix, 25.0), None, ""),
];
/// It has only PCI structure.
const REFUSED: &str = "aws-g5.48xl-topo.xml";

#[test]
#[ignore = "needs MSCCL_TOPOLOGIES"]
fn every_file_has_the_parts_and_rates_of_its_machine() {
    let folder = PathBuf::from(std::env::var_os("MSCCL_TOPOLOGIES").expect("it names a folder"));
    let read = |name: &str| Host::parse(&std::fs::read_to_string(folder.join(name)).unwrap());
    let rounded = |gb_per_s: f64| (gb_per_s * 100.0).round() / 100.0;
    for (name, counts, between, out, note) in FILES {
        let host = read(name).unwrap();
        assert_mentions(&host.notes().join("\n"), &[note]);
        assert_written_whole(&host, if out.is_some() { 2 } else { 1 });
        let topology = host.cluster(None).unwrap();
        let count = |kind| topology.graph().node_weights().filter(|it| it.kind == kind).count();
        assert_eq!([Kind::Gpu, Kind::Nic].map(count), counts, "{name}");
        let gpus = topology.gpus();
        let path = topology.path(&topology.routes_from(gpus[0]).to(gpus[1]));
        assert_eq!((path.kind, rounded(path.gb_per_s)), between, "{name}");
        let uplink = Some(topology.uplink(gpus[0])).filter(|it| !it.is_empty());
        assert_eq!(uplink.map(|it| rounded(topology.path(it).gb_per_s)), out, "{name}");
        let used: BTreeSet<_> = gpus.iter().filter_map(|&it| topology.uplink(it).last()).collect();
        assert_eq!(used.len(), counts[1], "{name} leaves a NIC idle");
    }
    assert_mentions(&read(REFUSED).unwrap_err(), &["NCCL_TOPO_FILE"]);

    for entry in std::fs::read_dir(&folder).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if (name.ends_with(".xml") || name.ends_with(".toml")) && name != REFUSED {
            read(&name).and_then(|host| host.cluster(None)).expect(&name);
        }
    }
}
