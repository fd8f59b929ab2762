//! The machine that a job runs on, and the variables that it is started with.

mod amd;
mod description;
mod placed;

pub use description::Description;

use crate::{Error, Result};
use msccl_algorithms::read_text;
use msccl_compiler::{Form, Protocol, Rank, limits};
use msccl_detect::Detector;
use msccl_selection::{BlockLimits, Fabric, Selector, Settings};
use msccl_topology::inventory::Inventory;
use msccl_topology::{GpuDirectRules, Host, PRESETS, PeerLevel, Topology, split_nodes};
use msccl_wiring::{Path, Paths};

const OVERRIDE: &str = "MSCCL_TOPOLOGY";
const THIS_MACHINE: &str = "this machine";
/// The ranks of a collective on a machine that has no size of its own.
const DEFAULT_RANKS: usize = 8;
const DEFAULT_NODE: &str = "dgx-h100";
const DEFAULT_NODE_RANKS: usize = 8;

/// The hardware that a job runs on, and the variables that it is started with. That is all that the
/// runtime's choice of schedule depends on, besides the call. A call with fewer ranks than the machine has
/// takes the first ones.
///
/// This process's variables have no effect until [`Machine::with_environment`] reads them.
#[derive(Clone, Debug)]
pub struct Machine {
    name: String,
    hardware: Hardware,
    direct: bool,
    ll128: bool,
    settings: Settings,
    peer_level: PeerLevel,
    xgmi_direct: bool,
    limits: Limits,
    /// Variables whose values cannot be honoured.
    warnings: Vec<String>,
}

/// What a job's variables leave every schedule of the machine: its blocks, and GPUDirect.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    blocks: BlockLimits,
    gpu_direct: GpuDirectRules,
}

impl Limits {
    pub fn from_vars(
        lookup: impl Fn(&str) -> Option<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Limits> {
        let blocks = BlockLimits::from_vars(&lookup, warnings)?;
        Ok(Limits { blocks, gpu_direct: GpuDirectRules::from_vars(&lookup, warnings) })
    }
}

#[derive(Clone, Debug)]
enum Hardware {
    Described {
        /// The machine's name without its count of nodes.
        host_name: String,
        host: Box<Host>,
        nodes: Option<usize>,
        /// `None` for a preset that takes its size from the call.
        fixed: Option<Box<Topology>>,
    },
    Assumed {
        processors: Processors,
        nodes: usize,
    },
}

/// What the ranks of an [assumed](Machine::assumed) machine run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processors {
    /// An H100 each, on one switch for each host.
    Gpus,
    /// One H100 for each host.
    SharedGpu,
    /// The CPU back end.
    Cpu,
}

/// The ranks of one communicator on a machine, as the runtime would find them at start-up.
pub(crate) struct Group {
    /// The machine's name.
    pub machine: String,
    pub ranks: usize,
    pub topology: Topology,
    pub paths: Paths,
    pub selector: Selector,
}

fn notes_of(name: &str, notes: &[String]) -> Vec<String> {
    notes.iter().map(|note| format!("{}: {note}", split_nodes(name).0)).collect()
}

impl Machine {
    /// Finds a machine by the name of a preset, such as `dgx-h100`, or reads it from a file: a TOML
    /// description, NCCL's topology XML or the output of `nvidia-smi topo -m`. The suffix `:N` makes a
    /// cluster of N such nodes.
    pub fn find(name: &str) -> Result<Machine> {
        Self::named(name).map_err(|problem| Error::Usage(format!("topology `{name}`: {problem}")))
    }

    /// The machine that MSCCL_TOPOLOGY names, or else the one that is detected.
    pub fn here() -> Result<Machine> {
        Self::here_if_it_has_gpus()?.map_err(|_| {
            let presets = PRESETS.join(", ");
            Error::Usage(format!(
                "this machine has no GPU; name a topology file or one of {presets}"
            ))
        })
    }

    /// The machine that MSCCL_TOPOLOGY names, if it is set.
    pub fn named_by_environment() -> Result<Option<Machine>> {
        let Some(name) = msccl_base::variables::get(OVERRIDE) else {
            return Ok(None);
        };
        let invalid = |problem| Error::Usage(format!("{OVERRIDE} `{name}`: {problem}"));
        Self::named(&name).map(Some).map_err(invalid)
    }

    /// What the runtime assumes where it finds no topology: equal hosts that share any number of ranks.
    pub fn assumed(processors: Processors, nodes: usize) -> Machine {
        Self::new("an assumed machine", Hardware::Assumed { processors, nodes })
    }

    /// Enough `dgx-h100` nodes for `ranks`.
    pub fn default_for(ranks: usize) -> Result<Machine> {
        match ranks.div_ceil(DEFAULT_NODE_RANKS) {
            0 | 1 => Self::find(DEFAULT_NODE),
            nodes => Self::find(&format!("{DEFAULT_NODE}:{nodes}")),
        }
    }

    /// A machine without a GPU has no topology, and gives what else was detected.
    fn here_if_it_has_gpus() -> Result<Result<Machine, Inventory>> {
        if let Some(machine) = Self::named_by_environment()? {
            return Ok(Ok(machine));
        }
        let inventory = Detector::of_this_process().detect();
        if inventory.gpus.is_empty() {
            return Ok(Err(inventory));
        }
        let machine = inventory.host().and_then(|host| Self::described(THIS_MACHINE, host));
        machine.map(Ok).map_err(|problem| Error::Failed(format!("{THIS_MACHINE}: {problem}")))
    }

    fn named(name: &str) -> Result<Machine, String> {
        let (host_name, _) = split_nodes(name);
        Self::described(name, Host::preset(host_name, 1).map_or_else(|| read(host_name), Ok)?)
    }

    fn described(name: &str, host: Host) -> Result<Machine, String> {
        let (host_name, nodes) = split_nodes(name);
        let topology = host.cluster(nodes)?;
        let follows = PRESETS.contains(&host_name) && topology.ranks() == topology.nodes();
        let (host_name, fixed) = (host_name.to_owned(), (!follows).then(|| Box::new(topology)));
        Ok(Self::new(name, Hardware::Described { host_name, host: Box::new(host), nodes, fixed }))
    }

    fn new(name: &str, hardware: Hardware) -> Machine {
        Machine {
            name: name.to_owned(),
            hardware,
            direct: true,
            ll128: true,
            settings: Settings::default(),
            peer_level: PeerLevel::default(),
            xgmi_direct: true,
            limits: Limits::default(),
            warnings: Vec::new(),
        }
    }

    /// Obeys this process's variables, such as MSCCL_ALGO_DIR and NCCL_PROTO, as the runtime would.
    pub fn with_environment(self) -> Result<Machine> {
        self.with_variables(msccl_base::variables::get)
    }

    /// As [`Machine::with_environment`], with each variable's value from `lookup`.
    pub fn with_variables(mut self, lookup: impl Fn(&str) -> Option<String>) -> Result<Machine> {
        let (peer_level, mut warnings) = match PeerLevel::from_vars(&lookup) {
            Ok(level) => (level.unwrap_or_default(), Vec::new()),
            Err(problem) => (PeerLevel::default(), vec![problem]),
        };
        match peer_level.admits_nvlink_domains(&lookup) {
            Ok(true) => {}
            Ok(false) => self.part_nvlink_domains()?,
            Err(problem) => warnings.push(problem),
        }
        let xgmi_direct =
            msccl_devices::xgmi_direct(&lookup).map_err(|it| Error::Usage(it.to_string()))?;
        let limits = Limits::from_vars(&lookup, &mut warnings)?;
        let settings = Settings::from_vars(lookup)?;
        Ok(Machine { settings, peer_level, xgmi_direct, limits, warnings, ..self })
    }

    /// Takes `limits` in place of its own, if there are any.
    pub(crate) fn limited_to(self, limits: Option<Limits>) -> Machine {
        Machine { limits: limits.unwrap_or(self.limits), ..self }
    }

    /// Leaves the hosts only the network to reach each other.
    fn part_nvlink_domains(&mut self) -> Result<()> {
        if let Hardware::Described { host, fixed: Some(topology), .. } = &mut self.hardware {
            let parted = Topology::clone(topology).with_found_domains(|_| None);
            let name = &self.name;
            **topology = parted.map_err(|problem| {
                Error::Usage(format!(
                    "topology `{name}`, with its NVLink domains turned off: {problem}"
                ))
            })?;
            **host = Host::clone(host).without_nvlink_domains();
        }
        Ok(())
    }

    /// Has ranks on only these GPUs, which are numbered host by host and listed in rising order.
    pub fn only_gpus(mut self, gpus: &[usize]) -> Result<Machine> {
        let Hardware::Described { fixed: Some(topology), .. } = &mut self.hardware else {
            return Err(Error::Usage(format!("{} has no GPUs of its own to pick from", self.name)));
        };
        **topology = Topology::clone(topology).group(gpus).map_err(Error::Usage)?;
        self.name = format!("{} GPUs of {}", gpus.len(), self.name);
        Ok(self)
    }

    /// Assumes that the ranks cannot reach each other's buffers, which rules out
    /// [`Form::Direct`](crate::Form::Direct).
    #[must_use]
    pub fn without_direct(self) -> Machine {
        Machine { direct: false, ..self }
    }

    /// Assumes that the links do not deliver a cache line whole, which rules out the LL128 protocol.
    #[must_use]
    pub fn without_ll128(self) -> Machine {
        Machine { ll128: false, ..self }
    }

    /// What reports call the machine.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file that it was read from, if any.
    pub fn file(&self) -> Option<&str> {
        let Hardware::Described { host_name, .. } = &self.hardware else { return None };
        Some(&**host_name).filter(|name| !PRESETS.contains(name) && *name != THIS_MACHINE)
    }

    /// What had to be assumed or ignored in reading or detecting it.
    pub fn notes(&self) -> Vec<String> {
        notes_of(&self.name, self.host_notes())
    }

    fn host_notes(&self) -> &[String] {
        match &self.hardware {
            Hardware::Described { host, .. } => host.notes(),
            Hardware::Assumed { .. } => &[],
        }
    }

    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Its ranks and nodes, unless it takes its size from the call.
    pub(crate) fn size(&self) -> Option<(usize, usize)> {
        match &self.hardware {
            Hardware::Described { fixed: Some(it), .. } => {
                Some((it.ranks(), Fabric::on(it, it.ranks()).nodes))
            }
            _ => None,
        }
    }

    /// The ranks of a collective that states no number.
    pub(crate) fn default_ranks(&self) -> Result<usize> {
        Ok(Some(self.whole()?.ranks()).filter(|&ranks| ranks > 1).unwrap_or(DEFAULT_RANKS))
    }

    /// All of it. One without a size of its own has one rank on each node.
    pub(crate) fn whole(&self) -> Result<Topology> {
        match self.hardware {
            Hardware::Described { .. } => self.holding(1),
            Hardware::Assumed { nodes, .. } => self.holding(nodes),
        }
    }

    pub(crate) fn holding(&self, ranks: usize) -> Result<Topology> {
        match &self.hardware {
            Hardware::Described { fixed: Some(topology), .. } if ranks <= topology.ranks() => {
                Ok(Topology::clone(topology).over_transport_of(self.limits.gpu_direct))
            }
            Hardware::Described { fixed: Some(topology), host_name, .. } => {
                let (name, room) = (&self.name, topology.ranks());
                let needed = ranks.div_ceil(room / topology.nodes());
                Err(Error::Usage(format!(
                    "the schedule has {ranks} ranks, and `{name}` holds {room}; try `{host_name}:{needed}`"
                )))
            }
            Hardware::Described { host_name, nodes, .. } => {
                let host = Host::preset(host_name, ranks.div_ceil(nodes.unwrap_or(1)));
                let topology = host.expect("only a preset has no size").cluster(*nodes);
                Ok(topology.map_err(Error::Usage)?.over_transport_of(self.limits.gpu_direct))
            }
            &Hardware::Assumed { processors, nodes } => {
                Ok(processors.fabric(ranks, nodes).topology()?)
            }
        }
    }

    /// The one place where this crate makes the runtime's [`Selector`]. A form or protocol that is
    /// given binds every call, whatever the variables say.
    pub(crate) fn group(
        &self,
        ranks: usize,
        form: Option<Form>,
        protocol: Option<Protocol>,
    ) -> Result<Group> {
        if !(1..=limits::RANKS).contains(&ranks) {
            let most = limits::RANKS;
            return Err(Error::Usage(format!("there can be 1 to {most} ranks, not {ranks}")));
        }
        let settings = self.settings.clone().with_form(form).with_protocol(protocol);
        let topology = self.with_block_limits(self.holding(ranks)?);
        let mut paths = msccl_cost::paths_at_level(&topology, ranks, self.peer_level);
        if let Hardware::Described { host_name, .. } = &self.hardware {
            amd::narrow(&mut paths, (host_name, &topology), ranks, self.xgmi_direct);
        }
        let fabric = match self.hardware {
            Hardware::Described { .. } => Fabric::on(&topology, ranks),
            Hardware::Assumed { processors, nodes } => processors.fabric(ranks, nodes),
        };
        let multiprocessors = topology.parameters.multiprocessors;
        let fabric = multiprocessors.map_or(fabric, |it| fabric.limited(it, self.limits.blocks));
        let has_whole_lines = |path| matches!(path, Path::Peer { whole_lines: true, .. });
        let fabric = Fabric {
            direct: self.direct && allows(&paths, ranks, Path::is_direct),
            ll128: self.ll128 && !fabric.cpu && allows(&paths, ranks, has_whole_lines),
            ..fabric
        };
        let is_poor = |path: Path| path != Path::IDEAL && !path.is_network();
        let selector = match self.hardware {
            Hardware::Assumed { .. } if !paths.any(is_poor) => Selector::new(&settings, fabric),
            _ => Selector::along(&settings, fabric, topology.clone(), paths.clone()),
        }?;
        Ok(Group { machine: self.name.clone(), ranks, topology, paths, selector })
    }

    /// Tells the simulator how many blocks a call has under this machine's variables.
    pub(crate) fn with_block_limits(&self, mut topology: Topology) -> Topology {
        let fabric = Fabric::on(&topology, topology.ranks());
        let blocks =
            |multiprocessors| fabric.limited(multiprocessors, self.limits.blocks).blocks as u32;
        topology.parameters.job_blocks = topology.parameters.multiprocessors.map(blocks);
        topology
    }
}

/// Whether `holds` is true of some path within a host. [`Paths::any`] also counts the hosts' usual path
/// where every pair has another.
fn allows(paths: &Paths, ranks: usize, holds: impl Fn(Path) -> bool) -> bool {
    let peers = |rank| paths.on_host_of(rank).filter(move |&peer| peer != rank);
    let from = |rank| peers(rank).map(move |peer| paths.between(rank, peer));
    let mut all = (0..ranks).map(Rank::new).flat_map(from).peekable();
    if all.peek().is_some() { all.any(holds) } else { paths.any(holds) }
}

impl Processors {
    fn fabric(self, ranks: usize, nodes: usize) -> Fabric {
        let host = match self {
            Processors::Gpus => Fabric::new,
            Processors::SharedGpu => Fabric::shared_gpu,
            Processors::Cpu => Fabric::cpu,
        };
        Fabric { ranks, nodes, ..host(ranks / nodes.max(1)) }
    }
}

fn read(path: &str) -> Result<Host, String> {
    let presets = PRESETS.join(", ");
    let text =
        read_text(path).map_err(|problem| format!("{problem}; the presets are {presets}"))?;
    Host::parse(&text)
}
