//! Every step and message of a simulated call.

use crate::{Step, by_name};
use msccl_compiler::Protocol;
use serde::Serialize;

/// Every step and message of a simulated call, with times in microseconds from its start. A long call is
/// simulated for its first tiles only, and the rest are taken to follow at the same pace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timeline {
    /// Each step, once for each simulated tile.
    pub steps: Vec<StepTime>,
    /// Each message and each wait between blocks, once for each simulated tile.
    pub messages: Vec<MessageTime>,
    /// The bytes of the whole call, for each pair of ranks that has any.
    pub traffic: Vec<PairTraffic>,
}

/// When one step ran on one tile.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepTime {
    /// The step.
    pub at: Step,
    /// The tile's number.
    pub tile: u32,
    /// When its block came to it, and began to wait for what it needs.
    pub began_us: f64,
    /// When those waits were over, and it started to move data.
    pub started_us: f64,
    /// When it had moved its data.
    pub ended_us: f64,
}

/// What one step hands to a step of another block.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MessageTime {
    /// The step that sends or signals.
    pub from: Step,
    /// The step that waits for it.
    pub to: Step,
    /// The tile's number.
    pub tile: u32,
    /// The bytes of data, without the protocol's flags.
    pub bytes: f64,
    /// The protocol that carries it. `None` stands for a wait that carries no data.
    #[serde(serialize_with = "by_name::optional")]
    pub protocol: Option<Protocol>,
    /// When it left the sender.
    pub sent_us: f64,
    /// When it reached the receiver.
    pub arrived_us: f64,
}

/// What one rank sends to another during a call.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PairTraffic {
    /// The sending rank.
    pub from: usize,
    /// The receiving rank.
    pub to: usize,
    /// The bytes, over all tiles.
    pub bytes: f64,
}

impl Timeline {
    pub(super) fn of(timeline: &msccl_cost::Timeline) -> Timeline {
        let step = |&msccl_cost::StepTime { at, tile, began_us, started_us, ended_us }| StepTime {
            at: at.into(),
            tile,
            began_us,
            started_us,
            ended_us,
        };
        let message =
            |&msccl_cost::Message { from, to, tile, protocol, bytes, sent_us, arrived_us }| {
                MessageTime {
                    from: from.into(),
                    to: to.into(),
                    tile,
                    bytes,
                    protocol,
                    sent_us,
                    arrived_us,
                }
            };
        let traffic = timeline.traffic.iter();
        Timeline {
            steps: timeline.steps.iter().map(step).collect(),
            messages: timeline.messages.iter().map(message).collect(),
            traffic: traffic
                .map(|&(from, to, bytes)| PairTraffic { from: from.index(), to: to.index(), bytes })
                .collect(),
        }
    }
}
