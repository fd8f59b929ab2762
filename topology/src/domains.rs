//! NVLink domains that have several hosts, such as a rack of NVL72 trays.
//!
//! Each host keeps its own `nvswitch`, which stands for its share of the rack's switches. A link that never
//! blocks and takes no time joins that to one more switch, the domain's. So a search for routes still
//! stays within a host.

use crate::cluster::{check_connected, connect};
use crate::{Hardware, Kind, Link, LinkId, Part, PartId, Topology};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The switch through which a host's GPUs reach its domain.
pub(crate) const NVSWITCH: &str = "nvswitch";

/// How a host is joined to its domain.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Membership {
    first_node: usize,
    /// From the host's switch to the domain's.
    uplink: LinkId,
}

impl Topology {
    /// The same machines, where the hosts to which `domain_of_node` gives one number share an NVLink domain,
    /// and no others do. As in a job, a host stays out if any of its GPUs has no link to its `nvswitch`.
    pub fn with_nvlink_domains(
        mut self,
        domain_of_node: impl Fn(usize) -> Option<usize>,
    ) -> Result<Topology, String> {
        self.remove_domains();
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for gpus in self.gpus.chunk_by(|&a, &b| self.graph[a].node == self.graph[b].node) {
            let node = self.graph[gpus[0]].node.unwrap_or(0);
            let Some(domain) = domain_of_node(node) else { continue };
            let links = gpus.iter().map(|&gpu| self.link_to_nvswitch(gpu));
            if let Some(links) = links.collect::<Option<Vec<_>>>() {
                let gb_per_s = links.iter().map(|&it| self.graph[it].gb_per_s).sum::<f64>();
                domains.entry(domain).or_default().push((node, self.ends(links[0]).1, gb_per_s));
            }
        }
        for (number, hosts) in domains.into_values().filter(|it| it.len() > 1).enumerate() {
            let hub = self.graph.add_node(Part {
                name: format!("domain{number}/{NVSWITCH}"),
                kind: Kind::Switch,
                node: None,
                hardware: Hardware::default(),
            });
            for &(node, switch, gb_per_s) in &hosts {
                let uplink = LinkId::new(self.graph.edge_count());
                connect(
                    &mut self.graph,
                    switch,
                    hub,
                    Link { gb_per_s, latency_us: 0.0, message_us: 0.0 },
                );
                self.memberships.insert(node, Membership { first_node: hosts[0].0, uplink });
            }
        }
        check_connected(&self.graph, &self.gpus).map(|()| self)
    }

    /// As [`Self::with_nvlink_domains`], for the domains that a job has found, which its description is to
    /// state too. Where they differ, all are described as the largest.
    pub fn with_found_domains(
        self,
        domain_of_node: impl Fn(usize) -> Option<usize>,
    ) -> Result<Topology, String> {
        let mut topology = self.with_nvlink_domains(domain_of_node)?;
        let sizes = topology.nvlink_domain_sizes();
        let host = Arc::make_mut(&mut topology.largest_host);
        host.nodes_per_domain =
            sizes.into_iter().max().filter(|_| host.nvswitch().is_some()).unwrap_or(1);
        Ok(topology)
    }

    /// The domains' parts and links are the graph's last, so no other changes its index.
    fn remove_domains(&mut self) {
        let links = std::mem::take(&mut self.memberships).into_values().map(|it| it.uplink);
        let Some(first) = links.min() else { return };
        let first_hub = self.ends(first).1;
        for link in (first.index()..self.graph.edge_count()).rev() {
            self.graph.remove_edge(LinkId::new(link));
        }
        for part in (first_hub.index()..self.graph.node_count()).rev() {
            self.graph.remove_node(PartId::new(part));
        }
    }

    fn link_to_nvswitch(&self, gpu: PartId) -> Option<LinkId> {
        let is_nvswitch = |&part: &PartId| {
            let Part { name, kind, .. } = &self.graph[part];
            // With several hosts, the name starts with that of the host.
            let prefix = self.graph[gpu].name.split_inclusive('/').find(|it| it.ends_with('/'));
            *kind == Kind::Switch && name.strip_prefix(prefix.unwrap_or("")) == Some(NVSWITCH)
        };
        self.graph.find_edge(gpu, self.graph.neighbors(gpu).find(is_nvswitch)?)
    }

    /// The first host in the NVLink domain of a part's host. That is the part's own, if it is in none.
    pub fn domain_of(&self, part: PartId) -> Option<usize> {
        let node = self.graph[part].node?;
        Some(self.memberships.get(&node).map_or(node, |it| it.first_node))
    }

    /// The number of hosts in each NVLink domain that has several.
    pub fn nvlink_domain_sizes(&self) -> Vec<usize> {
        let mut sizes = BTreeMap::new();
        self.memberships.values().for_each(|it| *sizes.entry(it.first_node).or_default() += 1);
        sizes.into_values().collect()
    }

    /// The links between two GPUs of different hosts, if those share a domain.
    pub(crate) fn across_domain(&self, from: PartId, to: PartId) -> Option<Vec<LinkId>> {
        let membership = |gpu: PartId| self.memberships.get(&self.graph[gpu].node?);
        let (up, down) =
            membership(from).zip(membership(to)).filter(|it| it.0.first_node == it.1.first_node)?;
        let to_switch = |gpu, uplink| self.graph.find_edge(gpu, self.ends(uplink).0);
        let (first, last) = to_switch(from, up.uplink).zip(to_switch(to, down.uplink))?;
        Some(vec![first, up.uplink, self.reverse(down.uplink), self.reverse(last)])
    }
}
