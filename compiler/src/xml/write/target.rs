//! The runtimes that XML is written for, and what each one takes.

use crate::{CollectiveKind, Protocol, limits};
use std::fmt;

/// The runtime that MSCCL XML is written for. Each has its own limits and types of step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[warn(missing_docs)]
pub enum Target {
    /// This project, which has none of the others' limits.
    #[default]
    Native,
    /// ROCm/rccl 2.21.
    Rccl,
    /// Azure/msccl-executor-nccl.
    Azure,
    /// microsoft/msccl 0.7.
    Msccl,
}

/// The largest value that a target takes for each thing.
pub(super) struct Limits {
    pub ranks: usize,
    pub blocks: usize,
    /// In one block, with each `nop` and each `re` counted.
    pub steps: usize,
    /// What the parser keeps for one rank: `algo`, every `gpu`, and the rank's `tb`s and `step`s.
    pub elements: usize,
    pub awaited_block: usize,
    pub channels: u32,
    /// Blocks of one rank that send on one channel, and likewise those that receive.
    pub channel_blocks: usize,
    pub count: u32,
    pub offset: u32,
}

/// A connection's buffer upstream.
pub(super) struct Fifo {
    pub piece_bytes: u64,
    pub pieces: u32,
}

#[warn(missing_docs)]
impl Target {
    /// Every target.
    pub const ALL: [Target; 4] = [Target::Native, Target::Rccl, Target::Azure, Target::Msccl];

    /// The word for it on the command line, such as `rccl`.
    pub fn name(self) -> &'static str {
        match self {
            Target::Native => "native",
            Target::Rccl => "rccl",
            Target::Azure => "azure",
            Target::Msccl => "msccl",
        }
    }

    /// The most blocks on one rank.
    pub fn block_limit(self) -> usize {
        self.limits().blocks
    }

    pub(super) fn limits(self) -> Limits {
        let upstream = Limits {
            ranks: 1024,
            blocks: 1024,
            steps: 64,
            elements: 4095,
            awaited_block: 127,
            channels: 32,
            channel_blocks: 32,
            count: 71,
            offset: 32767,
        };
        match self {
            Target::Azure => upstream,
            Target::Rccl => Limits { blocks: 64, channels: 128, ..upstream },
            Target::Msccl => Limits { blocks: 216, steps: 256, ..upstream },
            Target::Native => Limits {
                ranks: limits::RANKS,
                blocks: limits::BLOCKS,
                steps: limits::STEPS,
                elements: usize::MAX,
                awaited_block: usize::MAX,
                channels: u32::MAX,
                channel_blocks: usize::MAX,
                count: limits::CHUNKS,
                offset: limits::CHUNKS,
            },
        }
    }

    /// Whether `rcs`, `rrs`, `rrc` and `rrcs` run. RCCL loads them, then fails the call.
    pub(super) fn runs_fused_steps(self) -> bool {
        self != Target::Rccl
    }

    /// The value of `coll`, or `None` if the target's parser refuses the collective.
    pub(super) fn collective_name(self, kind: CollectiveKind) -> Option<&'static str> {
        match (self, kind) {
            (Target::Msccl, CollectiveKind::ReduceScatter) => Some("reduce_scatter"),
            (Target::Msccl, CollectiveKind::Gather | CollectiveKind::Scatter)
            | (Target::Rccl | Target::Azure, CollectiveKind::Custom) => None,
            _ => Some(kind.name()),
        }
    }

    /// At the default buffer sizes. `None` where the executor makes room for what a program needs.
    pub(super) fn fifo(self, protocol: Protocol, kind: CollectiveKind) -> Option<Fifo> {
        use CollectiveKind::{Broadcast, Reduce};
        let (piece_bytes, pieces) = match (self, protocol) {
            (Target::Native, _) => return None,
            (_, Protocol::Simple) if matches!(kind, Broadcast | Reduce) => (512 << 10, 2),
            (_, Protocol::Simple) => (2 << 20, 2),
            (Target::Rccl, Protocol::Ll) => (16 << 10, 8),
            (Target::Rccl, Protocol::Ll128) => (50_176, 8),
            (_, Protocol::Ll) => (32 << 10, 8),
            (_, Protocol::Ll128) => (576_000, 8),
        };
        Some(Fifo { piece_bytes, pieces })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Target {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word)).ok_or_else(|| {
            let valid = Self::ALL.map(Self::name).join(", ");
            format!("`{word}` is not a target; the targets are {valid}")
        })
    }
}
