//! The machine of one of a job's communicators, with its ranks where they were.

use super::{Hardware, Machine, Processors};
use crate::job::Site;
use crate::{Error, Result};
use msccl_topology::{Host, Topology};

const RECORDED: &str = "the recorded machine";

impl Machine {
    /// As the runtime found it.
    pub(crate) fn recorded(
        ranks: usize,
        nodes: usize,
        found: &msccl_record::Machine,
    ) -> Result<Machine> {
        let machine = match &found.topology {
            Some(recorded) => {
                let invalid = |problem| Error::Usage(format!("{RECORDED}: {problem}"));
                let host = Host::parse(&recorded.description).map_err(invalid)?;
                let topology = host.cluster(None).map_err(invalid)?;
                Machine::placed(RECORDED, host, topology, recorded.gpus.clone()).map_err(invalid)?
            }
            None if found.cpu => Machine::assumed(Processors::Cpu, nodes),
            None if found.ranks_per_gpu == ranks / nodes && ranks > nodes => {
                Machine::assumed(Processors::SharedGpu, nodes)
            }
            None => Machine::assumed(Processors::Gpus, nodes),
        };
        Ok(Machine { name: RECORDED.into(), direct: found.direct, ll128: found.ll128, ..machine })
    }

    /// As many of this machine's hosts as the ranks need. Where the site does not say which GPUs they
    /// had, they take each host's first.
    pub(crate) fn hosting(&self, ranks: usize, site: &Site) -> Result<Machine> {
        let nodes = match *site {
            Site::Recorded { nodes, .. } | Site::Nodes(nodes) => Some(nodes),
            Site::GlobalRanks(_) | Site::Unknown => None,
        };
        let (host_name, host, stated) = match &self.hardware {
            Hardware::Described { host_name, host, nodes, .. } => (host_name, host, *nodes),
            &Hardware::Assumed { processors, nodes: own } => {
                let hardware = Hardware::Assumed { processors, nodes: nodes.unwrap_or(own) };
                return Ok(Machine { hardware, ..self.clone() });
            }
        };
        let invalid = |problem| Error::Usage(format!("topology `{}`: {problem}", self.name));
        let on_host = ranks.div_ceil(nodes.or(stated).unwrap_or(1));
        // Some presets take their size from the job.
        let host = Host::preset(host_name, on_host).unwrap_or_else(|| Host::clone(host));
        let stated = host.cluster(stated).map_err(invalid)?;
        let room = stated.ranks() / stated.nodes();
        // To a job, a node is a whole NVLink domain, which may have more ranks than one host.
        let domain_hosts =
            stated.nvlink_domain_sizes().into_iter().max().filter(|_| on_host > room);
        let node_room = room * domain_hosts.unwrap_or(1);
        let slots: Vec<_> = match (site, nodes) {
            (Site::GlobalRanks(global), _) => global.clone(),
            (_, Some(_)) if on_host > node_room => {
                return Err(invalid(format!(
                    "a host has room for {node_room} ranks, and the job had {on_host} on each"
                )));
            }
            (_, Some(_)) => (0..ranks).map(|it| it / on_host * node_room + it % on_host).collect(),
            (_, None) => (0..ranks).collect(),
        };
        let needed = slots.iter().max().map_or(1, |last| (last / room).saturating_add(1));
        let topology = host.cluster(Some(needed.max(stated.nodes()))).map_err(invalid)?;
        let gpus = slots.iter().map(|it| it / topology.ranks_per_gpu()).collect();
        let hardware = Machine::placed(host_name, host, topology, gpus).map_err(invalid)?.hardware;
        Ok(Machine { hardware, ..self.clone() })
    }

    /// `gpus` has the place of each rank's.
    fn placed(
        name: &str,
        host: Host,
        topology: Topology,
        gpus: Vec<usize>,
    ) -> Result<Machine, String> {
        let mut used = gpus.clone();
        used.sort_unstable();
        used.dedup();
        let places = gpus.iter().map(|gpu| used.partition_point(|it| it < gpu)).collect();
        let fixed = Some(Box::new(topology.group(&used)?.with_ranks_on(places)));
        let (host_name, host) = (name.to_owned(), Box::new(host));
        Ok(Machine::new(name, Hardware::Described { host_name, host, nodes: None, fixed }))
    }
}
