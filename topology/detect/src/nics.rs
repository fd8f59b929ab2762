//! The ports that can carry traffic between hosts. As in NCCL, RDMA ports count if any is active,
//! and other interfaces only otherwise.

use crate::sysfs::{Sysfs, attribute, bus_id_at, entries};
use msccl_topology::inventory::{Nic, Parent, leading_number};
use msccl_topology::{RdmaRules, abridge};
use std::collections::BTreeMap;
use std::path::Path;

/// Interfaces that lead only to this host's own containers and virtual machines.
const LOCAL: [&str; 4] = ["docker", "virbr", "veth", "br-"];

/// An InfiniBand or RoCE port.
#[derive(Clone, Debug)]
pub struct RdmaPort {
    /// Its name among a topology's parts.
    pub nic: String,
    pub device: String,
    pub number: String,
}

type Variables = BTreeMap<String, String>;

impl RdmaPort {
    /// NCCL_IB_HCA has prefixes of devices between commas, each perhaps with `:PORT`. A leading `^`
    /// rules them out, and `=` makes them whole names.
    fn is_allowed(&self, variables: &Variables) -> bool {
        let value = |name: &str| variables.get(name).map_or("", |it| it.trim());
        let wish = value("NCCL_IB_HCA");
        let (excludes, list) = wish.strip_prefix('^').map_or((false, wish), |it| (true, it));
        let (exact, list) = list.strip_prefix('=').map_or((false, list), |it| (true, it));
        let names_it = |entry: &str| {
            let mut fields = entry.split(':').map(str::trim);
            let device = fields.next().unwrap_or_default();
            (if exact { self.device == device } else { self.device.starts_with(device) })
                && fields.next().is_none_or(|port| port.is_empty() || port == self.number)
        };
        let mut entries = list.split(',').filter(|it| !it.trim().is_empty()).peekable();
        let rules = RdmaRules::from_vars(|name| variables.get(name).cloned(), &mut Vec::new());
        !rules.is_disabled && (entries.peek().is_none() || entries.any(names_it) != excludes)
    }
}

/// The active ports that the variables allow.
pub fn usable_ports(sysfs: &Sysfs, variables: &Variables) -> Vec<RdmaPort> {
    let ports = rdma_ports(sysfs).0.into_iter().map(|it| it.0);
    ports.filter(|it| it.is_allowed(variables)).collect()
}

pub fn find(sysfs: &Sysfs, variables: &Variables, notes: &mut Vec<String>) -> Vec<Nic> {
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
    let (allowed, others): (Vec<_>, _) =
        active.into_iter().partition(|it| it.0.is_allowed(variables));
    let nics = |ports: Vec<(RdmaPort, Nic)>| ports.into_iter().map(|it| it.1).collect();
    ignore("RDMA ports that NCCL_IB_HCA or NCCL_IB_DISABLE rules out", nics(others));
    if !allowed.is_empty() {
        return nics(allowed);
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
fn rdma_ports(sysfs: &Sysfs) -> (Vec<(RdmaPort, Nic)>, Vec<Nic>) {
    let (mut active, mut inactive) = (Vec::new(), Vec::new());
    for (device, folder) in entries(&sysfs.0.join("class/infiniband")) {
        let ports = entries(&folder.join("ports"));
        for (number, port) in &ports {
            let name = if ports.len() > 1 { format!("{device}:{number}") } else { device.clone() };
            let gbit_per_s = leading_number(&attribute(port, "rate"));
            let nic = Nic { name: name.clone(), adapter: adapter(&folder), gbit_per_s };
            if attribute(port, "state") == "4: ACTIVE" {
                let (device, number) = (device.clone(), number.clone());
                active.push((RdmaPort { nic: name, device, number }, nic));
            } else {
                inactive.push(nic);
            }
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
