//! What a communicator is told when it is made.

use crate::communicator::Specialise;
use crate::log::Log;
use crate::machine::Wishes;
use crate::{Error, Result};
use msccl_base::variables;
use msccl_selection::{BlockLimits, Settings};
use std::path::PathBuf;
use std::time::Duration;

/// Long enough for one rank to write a slow checkpoint while the others wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// The kernel counts milliseconds in 32 bits.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);

/// Those of NCCL's variables that are read. NCCL_VERSION and NCCL_HOME only describe an installation.
const NCCL_VARIABLES: &[&str] = &[
    "ALGO",
    "COMM_BLOCKING",
    "COMM_ID",
    "CONF_FILE",
    "CROSS_NIC",
    "CUMEM_ENABLE",
    "DEBUG",
    "DEBUG_FILE",
    "GRAPH_MIXING_SUPPORT",
    "GRAPH_REGISTER",
    "HOME",
    "HOSTID",
    "IB_DISABLE",
    "IB_GID_INDEX",
    "IB_HCA",
    "IB_TC",
    "LAUNCH_ORDER_IMPLICIT",
    "MAX_CTAS",
    "MAX_NCHANNELS",
    "MAX_NRINGS",
    "MSCCL_ENABLE",
    "NET_FORCE_FLUSH",
    "NET_GDR_LEVEL",
    "NET_GDR_READ",
    "P2P_DISABLE",
    "P2P_LEVEL",
    "PROTO",
    "SOCKET_FAMILY",
    "SOCKET_IFNAME",
    "TOPO_FILE",
    "VERSION",
];

/// Those of UCX's that a user may take to steer our data. Ours have the prefix `MSCCL_`.
const OVERRIDDEN_UCX_VARIABLES: &[&str] = &["UCX_NET_DEVICES", "UCX_TLS"];

/// A communicator's settings. The default ignores the environment, and [`Options::from_env`] obeys it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How long any wait for a peer may last.
    pub timeout: Duration,
    /// The most blocks that a launch may have, each of which takes a multiprocessor. It may be above the default.
    pub max_blocks: Option<u32>,
    /// MSCCL_RECORD: the folder in which each rank keeps a record of its calls, for `msccl advise`.
    pub record: Option<PathBuf>,
    #[doc(hidden)]
    pub settings: Settings,
    /// Records when each step ran, for [`crate::Communicator::take_trace`].
    #[doc(hidden)]
    pub trace: bool,
    /// Delays GPU blocks at random, to shake out ordering faults.
    #[doc(hidden)]
    pub jitter: bool,
    /// Where the count of rounds starts, so that a test can reach its wrap-around.
    #[doc(hidden)]
    pub first_round: u64,
    /// NCCL_HOSTID: names this rank's host, in place of what the system says.
    #[doc(hidden)]
    pub host: Option<String>,
    /// NCCL's limits on blocks, from its variables and from a communicator's configuration. They only lower the
    /// default, and ranks may differ in them: the least counts.
    #[doc(hidden)]
    pub block_limit: Option<u32>,
    #[doc(hidden)]
    pub max_ctas: Option<u32>,
    /// Takes the place of the default, which a program that has more blocks of its own may pass.
    #[doc(hidden)]
    pub usual_blocks: Option<u32>,
    /// From which size a call has a gate, so that a test can reach it with little data.
    #[doc(hidden)]
    pub gated_bytes: Option<u64>,
    /// The same for the size above which dispatch and combine go by reference. All ranks must have the same.
    #[doc(hidden)]
    pub copied_bytes: Option<u64>,
    /// Whether replays of graphs keep their order with other calls. `None` means that they do.
    #[doc(hidden)]
    pub mixes_graphs: Option<bool>,
    /// NCCL_LAUNCH_ORDER_IMPLICIT: the calls of all communicators on a GPU start in the order in which they are made.
    #[doc(hidden)]
    pub orders_launches: bool,
    /// What the application calls the communicator.
    #[doc(hidden)]
    pub name: Option<String>,
    #[doc(hidden)]
    pub specialise: Specialise,
    /// A call that has waited this long is logged.
    #[doc(hidden)]
    pub slow_call: Duration,
    /// How long a call that has failed on a GPU waits for the program to ask, before the process is ended.
    #[doc(hidden)]
    pub fault_grace: Duration,
    /// A group with one send to each rank and one receive from each is an uneven all-to-all that all ranks make.
    #[doc(hidden)]
    pub groups_are_all_to_alls: bool,
    /// Treats a device whose memory is the host's as a GPU with GPUDirect, so that a test can reach the puts.
    #[doc(hidden)]
    pub puts_to_host_memory: bool,
    /// Cuts calls as for RDMA even where TCP carries them, so that a test's small call has several slices.
    #[doc(hidden)]
    pub cuts_as_for_rdma: bool,
    /// With GPUDirect, about the most of the GPU's memory that is set aside for the sends of all pairs of ranks.
    #[doc(hidden)]
    pub pair_pool_bytes: u64,
    /// Whether a captured call lets other processes map its buffers.
    pub(crate) graphs_register: bool,
    pub(crate) machine: Wishes,
    pub(crate) log: Log,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            timeout: DEFAULT_TIMEOUT,
            max_blocks: None,
            record: None,
            settings: Settings::default(),
            trace: false,
            jitter: false,
            first_round: 0,
            host: None,
            block_limit: None,
            max_ctas: None,
            usual_blocks: None,
            gated_bytes: None,
            copied_bytes: None,
            mixes_graphs: None,
            orders_launches: false,
            name: None,
            specialise: Specialise::default(),
            slow_call: Duration::from_secs(60),
            fault_grace: Duration::from_secs(30),
            groups_are_all_to_alls: false,
            puts_to_host_memory: false,
            cuts_as_for_rdma: false,
            pair_pool_bytes: 64 << 20,
            graphs_register: true,
            machine: Wishes::default(),
            log: Log::default(),
        }
    }
}

impl Options {
    /// Takes the variables from the environment, and then from `nccl.conf`.
    pub fn from_env() -> Result<Self> {
        let options = Self::from_vars(variables::get)?;
        variables::problems().iter().for_each(|it| options.log.unhonoured(it));
        let is_unused = |name: &String| match name.strip_prefix("NCCL_") {
            Some(rest) => !NCCL_VARIABLES.contains(&rest),
            None => OVERRIDDEN_UCX_VARIABLES.contains(&name.as_str()),
        };
        let names = variables::all().into_keys().filter(|name| variables::get(name).is_some());
        let unused: Vec<_> = names.filter(is_unused).collect();
        if !unused.is_empty() {
            options.log.unused(format_args!(
                "these variables have no effect on msccl: {}",
                unused.join(", ")
            ));
        }
        Ok(options)
    }

    /// As [`Options::from_env`], with variables from elsewhere.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let set = |name: &str| var(name).filter(|value| !value.trim().is_empty());
        let invalid =
            |name, value, wanted| Error::usage(format!("{name}: `{value}` is not {wanted}"));
        let mut options = Options {
            settings: Settings::from_vars(&var).map_err(Error::usage)?,
            record: set("MSCCL_RECORD").map(PathBuf::from),
            host: set("NCCL_HOSTID"),
            graphs_register: set("NCCL_GRAPH_REGISTER").is_none_or(|it| it.trim() != "0"),
            orders_launches: set("NCCL_LAUNCH_ORDER_IMPLICIT").is_some_and(|it| it.trim() != "0"),
            log: Log::from_vars(set),
            ..Options::default()
        };
        options.machine = Wishes::from_vars(set, &options.log)?;
        if let Some(value) = set("NCCL_GRAPH_MIXING_SUPPORT") {
            options.mixes_graphs = value.trim().parse::<i64>().ok().map(|it| it != 0);
            if options.mixes_graphs.is_none() {
                options.log.unhonoured(format_args!(
                    "NCCL_GRAPH_MIXING_SUPPORT: `{value}` is not a number; it is taken for 1"
                ));
            }
        }
        if let Some(value) = set("MSCCL_TIMEOUT") {
            let seconds = value.trim().parse().ok().filter(|&seconds: &f64| seconds > 0.0);
            options.timeout = (seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()))
                .ok_or_else(|| invalid("MSCCL_TIMEOUT", value, "a positive number of seconds"))?;
        }
        if let Some(value) = set("MSCCL_GROUPS_ARE_ALLTOALLS") {
            let is_on = variables::switch(&value)
                .map_err(|it| Error::usage(format!("MSCCL_GROUPS_ARE_ALLTOALLS: {it}")))?;
            options.groups_are_all_to_alls = is_on == Some(true);
        }
        let mut problems = Vec::new();
        BlockLimits { own: options.max_blocks, nccl: options.block_limit } =
            BlockLimits::from_vars(set, &mut problems).map_err(Error::usage)?;
        problems.iter().for_each(|it| options.log.unhonoured(it));
        Ok(options)
    }

    pub(crate) fn bounded_timeout(&self) -> Duration {
        self.timeout.min(LONGEST_TIMEOUT)
    }
}
