//! Every step and message of a simulated call.

use crate::{Step, by_name};
use msccl_compiler::Protocol;
use serde::Serialize;

/// Of the tiles that were played out. Further ones are taken to follow at the same pace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timeline {
    pub steps: Vec<StepTime>,
    pub messages: Vec<MessageTime>,
    /// Over all tiles, for each pair of ranks that has any.
    pub traffic: Vec<PairTraffic>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepTime {
    pub at: Step,
    pub tile: u32,
    /// When its block came to it. It waits from here until it starts.
    pub began_us: f64,
    pub started_us: f64,
    pub ended_us: f64,
}

/// What one step hands to a step of another block.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MessageTime {
    pub from: Step,
    pub to: Step,
    pub tile: u32,
    /// Without flags.
    pub bytes: f64,
    /// `None` for a wait that carries no data.
    #[serde(serialize_with = "by_name::optional")]
    pub protocol: Option<Protocol>,
    pub sent_us: f64,
    pub arrived_us: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PairTraffic {
    pub from: usize,
    pub to: usize,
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
