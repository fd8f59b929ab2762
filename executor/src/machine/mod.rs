//! What a communicator knows of the machines that it runs on.

mod described;
mod this_host;

pub(crate) use described::Described;
pub(crate) use this_host::ThisHost;

use crate::log::Log;
use crate::network::Hosts;
use crate::{Error, Result};
use msccl_topology::inventory::{Inventory, Member, pool};
use msccl_topology::{GpuDirectRules, PeerLevel, Topology};
use msccl_transport::bootstrap::{Bootstrap, share};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The variables that detection obeys.
const DETECTION_VARIABLES: [&str; 3] = ["NCCL_TOPO_FILE", "NCCL_IB_HCA", "NCCL_IB_DISABLE"];

/// What the environment says of the machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wishes {
    pub described: Option<Arc<Described>>,
    pub peer_level: Option<PeerLevel>,
    pub gpu_direct: GpuDirectRules,
    /// Hosts are to use the network even if they share an NVLink domain.
    shuns_nvlink_domains: bool,
    for_detection: BTreeMap<String, String>,
    gid_index: Option<u8>,
    traffic_class: Option<u8>,
}

impl Wishes {
    /// `set` gives a variable unless it is empty.
    pub fn from_vars(set: impl Fn(&str) -> Option<String>, log: &Log) -> Result<Wishes> {
        let described = set("MSCCL_TOPOLOGY").map(|name| Described::read(&name).map(Arc::new));
        // As in NCCL, -1 leaves the choice to the library.
        let byte = |name: &str| {
            let value = set(name).filter(|it| it.trim() != "-1")?;
            let digits = value.trim();
            let number =
                digits.strip_prefix("0x").map_or(digits.parse(), |it| u8::from_str_radix(it, 16));
            if number.is_err() {
                log.unhonoured(format_args!(
                    "{name}: `{value}` is not a number from 0 to 255; it is passed over"
                ));
            }
            number.ok()
        };
        let for_detection =
            DETECTION_VARIABLES.iter().filter_map(|&it| Some((it.into(), set(it)?)));
        let peer_level =
            PeerLevel::from_vars(&set).inspect_err(|it| log.unhonoured(it)).unwrap_or(None);
        let admits_domains = peer_level.unwrap_or_default().admits_nvlink_domains(&set);
        let mut problems = Vec::new();
        let gpu_direct = GpuDirectRules::from_vars(&set, &mut problems);
        problems.iter().for_each(|it| log.unhonoured(it));
        Ok(Wishes {
            gpu_direct,
            described: described.transpose()?,
            peer_level,
            shuns_nvlink_domains: admits_domains.inspect_err(|it| log.unhonoured(it)) == Ok(false),
            for_detection: for_detection.collect(),
            gid_index: byte("NCCL_IB_GID_INDEX"),
            traffic_class: byte("NCCL_IB_TC"),
        })
    }
}

/// What a rank tells the others of its GPU's place.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    bus_id: String,
    /// Its number among the GPUs that it has detected, and their count.
    place: Option<(usize, usize)>,
    /// A digest of all that it has detected, if anything.
    inventory: Option<u64>,
}

/// Called by all ranks, which all get the same. It is `None` where there is nothing to detect, as on
/// the CPU, and nothing is described. Its NVLink domains are the job's, whatever a description says.
pub(crate) fn topology(
    bootstrap: &mut Bootstrap,
    (hosts, domains, ranks): (&Hosts, &Hosts, &[&Whereabouts]),
    this_host: &ThisHost,
    (wishes, log): (&Wishes, &Log),
) -> Result<Option<Topology>> {
    let rank = bootstrap.rank();
    let tell = |source: &str, notes: &[String]| {
        let notes = notes.iter().filter(|_| hosts.first_with(rank) == rank);
        notes.for_each(|note| log.info(rank, format_args!("{source}: {note}")));
    };
    if let Some(described) = &wishes.described {
        let placed = described.place(hosts, ranks).and_then(|it| with_domains(it, hosts, domains));
        let placed = placed.map_err(|it| described.fault(it));
        // The ranks may have read different files, so one may fail alone.
        share(bootstrap, placed.as_ref().map(drop).map_err(Error::clone))?;
        tell("MSCCL_TOPOLOGY", described.notes());
        return placed.map(Some);
    }
    let Some(digests) = ranks.iter().map(|it| it.inventory).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    // Most ranks see the same as others, so only the first with each inventory sends it.
    let mut senders = BTreeMap::new();
    let sender_of: Vec<usize> =
        (0..).zip(digests).map(|(rank, digest)| *senders.entry(digest).or_insert(rank)).collect();
    let own: Option<Inventory> = (sender_of[rank] == rank).then(|| this_host.inventory.clone());
    let sent = share(bootstrap, Ok(own))?;
    let names: Vec<_> = (0..ranks.len()).map(|it| hosts.first_with(it).to_string()).collect();
    let member = |rank: usize| {
        let inventory = sent[sender_of[rank]].as_ref()?;
        Some(Member { host: &names[rank], gpu: &ranks[rank].bus_id, inventory })
    };
    let members = (0..ranks.len()).map(member).collect::<Option<Vec<_>>>();
    let pooled = pool(&members.ok_or_else(|| Error::remote("a rank has sent no inventory"))?);
    match pooled.and_then(|(it, notes)| Ok((with_domains(it, hosts, domains)?, notes))) {
        Ok((topology, notes)) => {
            let node = topology.graph()[topology.part_of(rank)].node.unwrap_or(0);
            tell("the topology", &notes[node]);
            Ok(Some(topology))
        }
        Err(problem) => {
            log.unhonoured(format_args!(
                "the detected topology is passed over, and H100s on a switch are assumed: {problem}"
            ));
            Ok(None)
        }
    }
}

/// A job on a single host may pose as several described ones, which then stay as they are described.
fn with_domains(
    topology: Topology,
    hosts: &Hosts,
    domains: &Hosts,
) -> std::result::Result<Topology, String> {
    if !hosts.are_several() {
        return Ok(topology);
    }
    let of_rank = |rank| (topology.graph()[topology.part_of(rank)].node, domains.first_with(rank));
    let of_node: BTreeMap<_, _> = (0..topology.ranks()).map(of_rank).collect();
    topology.with_found_domains(|node| of_node.get(&Some(node)).copied())
}
