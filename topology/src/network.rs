//! The switches between hosts: one that never blocks, or leaves under a spine that never blocks.

use crate::{GPU_LIMIT, Link};
use serde::Deserialize;

/// The `[network]` table of a description.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Network {
    /// A host's links to the network are shared out in order among this many leaves.
    pub rails: usize,
    /// The hosts that share their leaves. All do, if it is not given.
    pub nodes_per_leaf: Option<usize>,
    /// The rate of a full leaf's links to hosts, over the rate of its link to the spine.
    pub oversubscription: f64,
    /// From a leaf to the spine.
    pub latency_us: f64,
}

impl Default for Network {
    fn default() -> Self {
        Network { rails: 1, nodes_per_leaf: None, oversubscription: 1.0, latency_us: 0.3 }
    }
}

impl Network {
    /// `ports` counts a host's links to the network.
    pub fn check(&self, ports: usize) -> Result<(), String> {
        let Network { rails, nodes_per_leaf, oversubscription, latency_us } = *self;
        if ![rails, nodes_per_leaf.unwrap_or(1)].iter().all(|it| (1..=GPU_LIMIT).contains(it)) {
            Err(format!("`rails` and `nodes_per_leaf` go from 1 to {GPU_LIMIT}"))
        } else if !(1.0..=1e6).contains(&oversubscription) {
            Err("`oversubscription` must be from 1 to 1e6".into())
        } else if !(0.0..=1e9).contains(&latency_us) {
            Err("`latency_us` must be from 0 to 1e9".into())
        } else if !self.has_leaves() && *self != Network::default() {
            Err("it needs `rails` or `nodes_per_leaf`, which say what shares a leaf".into())
        } else if self.has_leaves() && (ports == 0 || !ports.is_multiple_of(rails)) {
            Err(format!("a host's {ports} links to `network` do not divide among {rails} rails"))
        } else {
            Ok(())
        }
    }

    pub fn has_leaves(&self) -> bool {
        self.rails > 1 || self.nodes_per_leaf.is_some()
    }

    /// The name of the leaf that one of a node's links to the network leads to.
    pub fn leaf(&self, node: usize, port: usize, ports: usize) -> String {
        let rail = port * self.rails / ports;
        match self.nodes_per_leaf {
            None => format!("rail{rail}"),
            Some(nodes) if self.rails == 1 => format!("leaf{}", node / nodes),
            Some(nodes) => format!("rail{rail}/leaf{}", node / nodes),
        }
    }

    /// The link to the spine of a leaf to which each host has links of this rate.
    pub fn spine_link(&self, host_gb_per_s: f64, nodes: usize) -> Link {
        let full = host_gb_per_s * self.nodes_per_leaf.unwrap_or(nodes) as f64;
        Link {
            gb_per_s: full / self.oversubscription,
            latency_us: self.latency_us,
            message_us: 0.0,
        }
    }
}
