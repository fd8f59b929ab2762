//! The machine that `--topology` names, or this one, and the loading of a schedule for it.

mod command;

pub use command::{Args, run};

use crate::failure::{Failure, Outcome};
use crate::{input, output};
use msccl_algorithms::{LoadError, LoadOptions, Loaded, read_text};
use msccl_detect::Detector;
use msccl_topology::inventory::Inventory;
use msccl_topology::{Host, PRESETS, Topology, split_nodes};

pub const HELP: &str = "dgx1, dgx-a100, dgx-h100, dgx-b200, mi250, mi300x, pcie, shared-h100, cpu, \
    a TOML file or NCCL's topology XML; add :N for N nodes";
pub const OVERRIDE: &str = "MSCCL_TOPOLOGY";
const THIS_MACHINE: &str = "this machine";

/// A machine as the user named it, or as it was detected.
pub struct Machine {
    pub name: String,
    /// The name without its count of nodes.
    host_name: String,
    host: Host,
    nodes: Option<usize>,
    /// `None` for a preset that takes its size from the schedule.
    fixed: Option<Topology>,
}

fn tell(name: &str, notes: &[String]) {
    notes.iter().for_each(|note| output::note(format_args!("note: {name}: {note}")));
}

impl Machine {
    /// What had to be assumed or ignored goes to standard error.
    pub fn find(name: &str) -> Outcome<Self> {
        Self::named(name).map_err(|problem| Failure::Usage(format!("topology `{name}`: {problem}")))
    }

    /// The machine that MSCCL_TOPOLOGY names, or else the one that is detected.
    pub fn here() -> Outcome<Self> {
        Self::here_if_it_has_gpus()?.map_err(|_| {
            let presets = PRESETS.join(", ");
            Failure::Usage(format!(
                "this machine has no GPU; name a topology file or one of {presets}"
            ))
        })
    }

    /// A machine without a GPU has no topology, and gives what else was detected.
    fn here_if_it_has_gpus() -> Outcome<Result<Self, Inventory>> {
        if let Some(name) = std::env::var_os(OVERRIDE).filter(|name| !name.is_empty()) {
            let name = name.to_string_lossy();
            let invalid = |problem| Failure::Usage(format!("{OVERRIDE} `{name}`: {problem}"));
            return Self::named(&name).map(Ok).map_err(invalid);
        }
        let inventory = Detector::of_this_process().detect();
        if inventory.gpus.is_empty() {
            tell(THIS_MACHINE, &inventory.notes);
            return Ok(Err(inventory));
        }
        let machine =
            inventory.host().and_then(|it| Self::new(THIS_MACHINE, THIS_MACHINE, it, None));
        machine.map(Ok).map_err(|problem| Failure::Failed(format!("{THIS_MACHINE}: {problem}")))
    }

    fn named(name: &str) -> Result<Self, String> {
        let (host_name, nodes) = split_nodes(name);
        let host = Host::preset(host_name, 1).map_or_else(|| read(host_name), Ok)?;
        Self::new(name, host_name, host, nodes)
    }

    fn new(name: &str, host_name: &str, host: Host, nodes: Option<usize>) -> Result<Self, String> {
        tell(host_name, host.notes());
        let topology = host.cluster(nodes)?;
        let follows = PRESETS.contains(&host_name) && topology.ranks() == topology.nodes();
        let fixed = (!follows).then_some(topology);
        Ok(Machine { name: name.into(), host_name: host_name.into(), host, nodes, fixed })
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

    /// All of it. A preset without a size of its own has one rank on each node.
    pub fn whole(&self) -> Result<Topology, String> {
        self.holding(1)
    }

    pub fn holding(&self, ranks: usize) -> Result<Topology, String> {
        let Machine { name, host_name: host, nodes, fixed, .. } = self;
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
    output::protect(path);
    let presets = PRESETS.join(", ");
    let text =
        read_text(path).map_err(|problem| format!("{problem}; the presets are {presets}"))?;
    Host::parse(&text)
}
