//! What a communicator is told when it is made.

use crate::log::Log;
use crate::{Error, Result};
use msccl_algorithms::Settings;
use std::time::Duration;

/// Long enough for one rank to write a slow checkpoint while the others wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// The kernel counts milliseconds in 32 bits.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);

/// The default ignores the environment; [`Options::from_env`] obeys it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How long any wait for a peer may last.
    pub timeout: Duration,
    /// The most GPU blocks that one call may use for data.
    pub max_blocks: Option<u32>,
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
    pub(crate) log: Log,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            timeout: DEFAULT_TIMEOUT,
            max_blocks: None,
            settings: Settings::default(),
            trace: false,
            jitter: false,
            first_round: 0,
            host: None,
            log: Log::default(),
        }
    }
}

impl Options {
    pub fn from_env() -> Result<Self> {
        Self::from_vars(|name| std::env::var(name).ok())
    }

    /// As [`Options::from_env`], with variables from elsewhere.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let set = |name: &str| var(name).filter(|value| !value.trim().is_empty());
        let invalid =
            |name, value, wanted| Error::usage(format!("{name}: `{value}` is not {wanted}"));
        let mut options = Options {
            settings: Settings::from_vars(&var).map_err(Error::usage)?,
            host: set("NCCL_HOSTID"),
            log: Log::from_vars(set)?,
            ..Options::default()
        };
        if let Some(value) = set("MSCCL_TIMEOUT") {
            let seconds = value.trim().parse().ok().filter(|&seconds: &f64| seconds > 0.0);
            options.timeout = (seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()))
                .ok_or_else(|| invalid("MSCCL_TIMEOUT", value, "a positive number of seconds"))?;
        }
        if let Some(value) = set("MSCCL_MAX_BLOCKS") {
            let blocks = value.trim().parse().ok().filter(|&blocks| blocks > 0);
            options.max_blocks = Some(
                blocks.ok_or_else(|| invalid("MSCCL_MAX_BLOCKS", value, "a positive number"))?,
            );
        }
        Ok(options)
    }

    pub(crate) fn bounded_timeout(&self) -> Duration {
        self.timeout.min(LONGEST_TIMEOUT)
    }
}
