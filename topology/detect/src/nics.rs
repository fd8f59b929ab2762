//! The ports that can carry traffic between hosts. As in NCCL, RDMA ports count if any is active,
//! and other interfaces only otherwise.

use crate::sysfs::{Sysfs, attribute, bus_id_at, entries};
use msccl_topology::abridge;
use msccl_topology::inventory::{Nic, Parent, leading_number};
use std::path::Path;

/// Interfaces that lead only to this host's own containers and virtual machines.
const LOCAL: [&str; 4] = ["docker", "virbr", "veth", "br-"];

pub fn find(sysfs: &Sysfs, notes: &mut Vec<String>) -> Vec<Nic> {
    let mut ignore = |what: &str, nics: Vec<Nic>| {
        if !nics.is_empty() {
            notes.push(format!(
                "ignored {what}: {}",
                abridge(nics.into_iter().map(|it| it.name), ", ")
            ));
        }
    };
    let (active, inactive) = rdma_ports(sysfs);
    ignore("RDMA ports that are not active", inactive);
    if !active.is_empty() {
        return active;
    }
    let interfaces = interfaces(sysfs);
    let fastest = interfaces.iter().filter_map(|it| it.gbit_per_s).reduce(f64::max);
    let (fast, slow) = interfaces.into_iter().partition(|it| it.gbit_per_s == fastest);
    ignore("interfaces that are slower than others", slow);
    fast
}

pub fn bus_id_of(nic: &Nic) -> Option<&String> {
    match &nic.adapter {
        Some(Parent::Pci(bus_id)) => Some(bus_id),
        _ => None,
    }
}

fn adapter(folder: &Path) -> Option<Parent> {
    bus_id_at(&folder.join("device").canonicalize().ok()?).map(Parent::Pci)
}

/// Those that are active, and the rest.
fn rdma_ports(sysfs: &Sysfs) -> (Vec<Nic>, Vec<Nic>) {
    let (mut active, mut inactive) = (Vec::new(), Vec::new());
    for (device, folder) in entries(&sysfs.0.join("class/infiniband")) {
        let ports = entries(&folder.join("ports"));
        for (number, port) in &ports {
            let name = if ports.len() > 1 { format!("{device}:{number}") } else { device.clone() };
            let gbit_per_s = leading_number(&attribute(port, "rate"));
            let list =
                if attribute(port, "state") == "4: ACTIVE" { &mut active } else { &mut inactive };
            list.push(Nic { name, adapter: adapter(&folder), gbit_per_s });
        }
    }
    (active, inactive)
}

/// The interfaces that are up. A bond or a VLAN only repeats the hardware below it, so virtual ones
/// count only where there is no other, as in a container.
fn interfaces(sysfs: &Sysfs) -> Vec<Nic> {
    let mut found = entries(&sysfs.0.join("class/net"));
    found.retain(|(name, folder)| {
        let is_local = name == "lo" || LOCAL.iter().any(|it| name.starts_with(it));
        // Some drivers never report a state, though their interface works.
        !is_local && matches!(&*attribute(folder, "operstate"), "up" | "unknown")
    });
    let is_hardware = |it: &(String, std::path::PathBuf)| it.1.join("device").exists();
    if found.iter().any(is_hardware) {
        found.retain(is_hardware);
    }
    let nic = |(name, folder): (String, std::path::PathBuf)| {
        let gbit_per_s = leading_number(&attribute(&folder, "speed")).map(|mbit| mbit / 1e3);
        Nic { name, adapter: adapter(&folder), gbit_per_s }
    };
    found.into_iter().map(nic).collect()
}
