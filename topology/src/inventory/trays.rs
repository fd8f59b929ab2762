//! Makes one host, with its count, of the hosts in NCCL's dump of an NVLink domain.

use super::Inventory;
use crate::{Host, Kind, abridge, cluster};

/// NCCL puts several hosts in one dump only if they share a domain. The one with the most links stands for all,
/// and the NVLinks that another lacks are dead there.
pub(crate) fn host_of(trays: &[Inventory]) -> Result<Host, String> {
    cluster::check_gpus(trays.iter().map(|it| it.gpus.len()).sum())?;
    let build = |(node, tray): (usize, &Inventory)| {
        tray.host().map_err(|problem| format!("host {node} of {}: {problem}", trays.len()))
    };
    let hosts = trays.iter().enumerate().map(build).collect::<Result<Vec<_>, _>>()?;
    let shape = |host: &Host| (host.count(Kind::Gpu), host.ranks_per_gpu);
    if let Some(node) = hosts.iter().position(|it| shape(it) != shape(&hosts[0])) {
        let [first, other] = [0, node].map(|it| shape(&hosts[it]));
        return Err(format!(
            "its hosts must be alike, but the first has {} ranks on {} GPUs, and host {node} has {} on {}; \
             for a part of a rack, name the preset `nvl72` and list the GPUs with --group",
            first.0 * first.1,
            first.0,
            other.0 * other.1,
            other.0
        ));
    }
    let fullness =
        |&node: &usize| (nvlinks(&hosts[node]).iter().flatten().count(), hosts[node].links.len());
    let model = (0..hosts.len()).rev().max_by_key(fullness).unwrap_or(0);
    let mut host =
        Host { nodes: hosts.len(), nodes_per_domain: hosts.len(), ..hosts[model].clone() };
    let Some(switch) = host.nvswitch() else {
        return Err(format!(
            "it has {} hosts, by `host_hash`, and no NVSwitch joins them; give the dump of one host, as FILE:NODES",
            hosts.len()
        ));
    };
    let (usual, mut unlike) = (nvlinks(&host), Vec::new());
    for (node, other) in hosts.iter().enumerate() {
        let own = nvlinks(other);
        let lost: Vec<_> =
            (0..own.len()).filter(|&it| own[it].is_none() && usual[it].is_some()).collect();
        host.dead.extend(lost.iter().map(|gpu| (Some(node), [1 + gpu, switch])));
        if own.contains(&None) {
            let gpus = (0..own.len()).filter(|&it| own[it].is_none()).map(|it| format!("gpu{it}"));
            host.notes.push(format!(
                "node{node} is outside the NVLink domain, since these GPUs have no link to it: {}",
                abridge(gpus, ", ")
            ));
        } else if rates(other) != rates(&host) {
            unlike.push(format!("node{node}"));
        }
    }
    if !unlike.is_empty() {
        host.notes.push(format!(
            "assumed the links of node{model} for hosts with others: {}",
            abridge(unlike, ", ")
        ));
    }
    if !trays.iter().flat_map(|it| &it.gpus).flat_map(|it| &it.ranks).is_sorted() {
        host.notes.push(
            "assumed that the ranks are numbered host by host, though the file's are not".into(),
        );
    }
    Ok(host)
}

/// For each GPU, the rate of its links to the NVSwitch, if it has any. The GPUs take the places from 1 on.
fn nvlinks(host: &Host) -> Vec<Option<f64>> {
    let (switch, mut rates) = (host.nvswitch(), vec![None; host.count(Kind::Gpu)]);
    for it in host.merged_links().into_iter().filter(|it| Some(it.ends[1]) == switch) {
        rates[it.ends[0] - 1] = Some(it.link.gb_per_s);
    }
    rates
}

/// Those of all links, in an order that does not depend on the hosts' bus ids.
fn rates(host: &Host) -> Vec<f64> {
    let mut rates: Vec<_> = host.merged_links().iter().map(|it| it.link.gb_per_s).collect();
    rates.sort_by(f64::total_cmp);
    rates
}
