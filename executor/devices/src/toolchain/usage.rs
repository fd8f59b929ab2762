//! A routine's registers and memory, from the compiler's log.

use super::Arch;
use msccl_kernels::Routine;

/// For one thread, but for the last.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Usage {
    pub routine: &'static str,
    pub registers: u32,
    /// Registers that went to memory.
    pub spilled_bytes: u32,
    /// Spills, and arrays that the compiler left in memory.
    pub stack_bytes: u32,
    /// On AMD, for a whole wave.
    pub scalar_registers: Option<u32>,
    /// Scalars that did not fit those, and are held in lanes of `registers`.
    pub scalars_in_lanes: Option<u32>,
    /// For a block.
    pub shared_bytes: u32,
}

impl Usage {
    pub(super) fn from_log(arch: Arch, routine: Routine, log: &str) -> Option<Usage> {
        match arch {
            Arch::Nvidia(_) => Usage::from_ptxas(routine.symbol(), log),
            Arch::Amd(_) => Usage::from_remarks(routine.symbol(), log),
        }
    }

    fn from_ptxas(routine: &'static str, log: &str) -> Option<Usage> {
        let part = part_on(routine, "entry function '", log)?;
        let before = |unit| part.split_once(unit)?.0.split_whitespace().next_back()?.parse().ok();
        Some(Usage {
            routine,
            registers: before(" registers")?,
            spilled_bytes: before(" bytes spill stores")?,
            stack_bytes: before(" bytes stack frame")?,
            scalar_registers: None,
            scalars_in_lanes: None,
            shared_bytes: before(" bytes smem").unwrap_or(0),
        })
    }

    fn from_remarks(routine: &'static str, log: &str) -> Option<Usage> {
        let part = part_on(routine, "Function Name: ", log)?;
        let after = |label| part.split_once(label)?.1.split_whitespace().next()?.parse().ok();
        Some(Usage {
            routine,
            registers: after("VGPRs:")? + after("AGPRs:").unwrap_or(0),
            spilled_bytes: 4 * after("VGPRs Spill:")?,
            stack_bytes: after("ScratchSize [bytes/lane]:")?,
            scalar_registers: Some(after("SGPRs:")?),
            scalars_in_lanes: Some(after("SGPRs Spill:")?),
            shared_bytes: after("LDS Size [bytes/block]:")?,
        })
    }
}

/// Each routine's part starts with `heading` and its name.
fn part_on<'a>(routine: &str, heading: &str, log: &'a str) -> Option<&'a str> {
    log.split(heading).find(|part| part.split(['\'', ' ']).next() == Some(routine))
}
