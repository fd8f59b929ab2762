//! The variables that limit the blocks of a launch.

use super::SelectError;
use msccl_wiring::Budget;

const OWN: &str = "MSCCL_MAX_BLOCKS";
/// Each of NCCL's channels is a block.
const NCCL: [&str; 3] = ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS"];

#[derive(Clone, Copy, Debug, Default)]
pub struct BlockLimits {
    /// It takes the place of the default, and so may raise it.
    pub own: Option<u32>,
    /// It only lowers it.
    pub nccl: Option<u32>,
}

impl BlockLimits {
    /// A bad value of one of NCCL's variables is ignored, and added to `problems`.
    pub fn from_vars(
        var: impl Fn(&str) -> Option<String>,
        problems: &mut Vec<String>,
    ) -> Result<Self, SelectError> {
        let read = |name: &'static str| {
            let value = var(name).filter(|it| !it.trim().is_empty())?;
            let blocks = value.trim().parse().ok().filter(|&blocks: &u32| blocks > 0);
            Some(blocks.ok_or(SelectError::Setting {
                name,
                problem: format!("`{value}` is not a positive number"),
            }))
        };
        let limits = NCCL.into_iter().filter_map(read);
        let nccl = limits
            .filter_map(|it| {
                it.map_err(|error| problems.push(format!("{error}; it is ignored"))).ok()
            })
            .min();
        Ok(BlockLimits { own: read(OWN).transpose()?, nccl })
    }

    /// What each of `ranks` ranks on that GPU may take.
    pub fn share_of(self, gpu: Budget, ranks: u32) -> Budget {
        let limit = self.own.into_iter().chain(self.nccl).fold(gpu.limit, u32::min);
        Budget { limit, ..gpu }.shared(ranks, self.own.unwrap_or(gpu.blocks))
    }
}
