//! The `--topology` option, and the loading of a schedule that is to run there.

use crate::failure::{Failure, Outcome};
use crate::input;
use msccl_algorithms::{LoadError, LoadOptions, Loaded, read_text};
use msccl_cost::{Host, PRESETS, Topology};

pub const HELP: &str = "dgx1, dgx-a100, dgx-h100, dgx-b200, mi250, mi300x, pcie, shared-h100, cpu, \
    a TOML file or NCCL's topology dump; add :N for N nodes";

/// A machine as the user named it.
pub struct Machine {
    pub name: String,
    host: String,
    nodes: Option<usize>,
    /// `None` for a preset that takes its size from the schedule.
    fixed: Option<Topology>,
}

impl Machine {
    pub fn find(name: &str) -> Outcome<Self> {
        let split = name.rsplit_once(':').and_then(|(host, it)| Some((host, it.parse().ok()?)));
        let (host, nodes) = split.map_or((name, None), |(host, nodes)| (host, Some(nodes)));
        let invalid = |problem| Failure::Usage(format!("topology `{name}`: {problem}"));
        let sized = |ranks| {
            let host = Host::preset(host, ranks).map_or_else(|| read(host), Ok)?;
            host.cluster(nodes)
        };
        let topology = sized(1).map_err(invalid)?;
        let follows = PRESETS.contains(&host) && topology.ranks() == topology.nodes();
        Ok(Machine {
            name: name.into(),
            host: host.into(),
            nodes,
            fixed: (!follows).then_some(topology),
        })
    }

    /// Loads a schedule and gives the topology that holds it. A source whose size the user did not
    /// set is made to fill the machine, if it can.
    pub fn load(&self, file: &str, options: &LoadOptions) -> Result<(Loaded, Topology), LoadError> {
        let sized = options.defines.iter().any(|it| ["ranks", "nodes", "gpus"].contains(&&*it.0));
        let loaded = match self.fixed.as_ref().filter(|_| !sized) {
            Some(topology) => {
                let (ranks, nodes) = (Some(topology.ranks()), Some(topology.nodes()));
                LoadOptions { ranks, nodes, ..options.clone() }
                    .or_own_size(|options| input::load(file, options))?
            }
            None => input::load(file, options)?,
        };
        let topology =
            self.holding(loaded.schedule.header().shape.ranks).map_err(LoadError::Usage)?;
        Ok((loaded, topology))
    }

    pub fn holding(&self, ranks: usize) -> Result<Topology, String> {
        let Machine { name, host, nodes, fixed } = self;
        match fixed {
            Some(topology) if ranks <= topology.ranks() => Ok(topology.clone()),
            Some(topology) => {
                let needed = ranks.div_ceil(topology.ranks() / topology.nodes());
                Err(format!(
                    "the schedule has {ranks} ranks, and `{name}` holds {}; try `{host}:{needed}`",
                    topology.ranks()
                ))
            }
            None => {
                let host = Host::preset(host, ranks.div_ceil(nodes.unwrap_or(1)));
                host.expect("only a preset has no size").cluster(*nodes)
            }
        }
    }
}

fn read(path: &str) -> Result<Host, String> {
    crate::output::protect(path);
    let presets = PRESETS.join(", ");
    let text =
        read_text(path).map_err(|problem| format!("{problem}; the presets are {presets}"))?;
    if text.trim_start().starts_with('<') {
        Host::from_nccl_xml(&text)
    } else {
        Host::from_toml(&text)
    }
}
