//! One rank's tables for a schedule's routes.
//!
//! All that goes from one rank to another on its nth hop is one *bundle*. In stage n a rank awaits the
//! bundles of the hop before, waits for a slot for each of its own, copies, frees the former and sends
//! the latter. Two ranks list a bundle's members in the same order, that of the flows.
//!
//! No stage can wait for ever. A message that it awaits is sent in the stage before. A FIFO has two
//! slots, and a stage sends one message on it at most, so the slot that it needs was filled at least
//! two stages ago and is freed one stage after that. Every wait is thus for an earlier stage.

use super::Routes;
use msccl_kernels::records::{Bundle, Leg, NO_BUNDLE, RELAY_HEADER_BYTES, Stage};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Stages {
    pub stages: Vec<Stage>,
    pub bundles: Vec<Bundle>,
    pub legs: Vec<Leg>,
    pub members: Vec<u32>,
    /// The most members of any rank's bundle.
    pub widest: u32,
}

/// A leg, with the ranks before and after this one.
type Passing = (Leg, [Option<u16>; 2]);

impl Stages {
    pub fn of(routes: &Routes, rank: usize) -> Stages {
        let mut by_stage: Vec<Vec<Passing>> = Vec::new();
        routes.each_flow(|flow| {
            for stage in (0..flow.ranks.len()).filter(|&it| usize::from(flow.ranks[it]) == rank) {
                let (source, destination) = flow.pair();
                let leg = Leg {
                    from: NO_BUNDLE,
                    to: NO_BUNDLE,
                    source: source.into(),
                    destination: destination.into(),
                    first_chunk: flow.chunks.start,
                    end_chunk: flow.chunks.end,
                    ..Leg::default()
                };
                let neighbours =
                    [stage.wrapping_sub(1), stage + 1].map(|it| flow.ranks.get(it).copied());
                by_stage.resize_with(by_stage.len().max(stage + 1), Vec::new);
                by_stage[stage].push((leg, neighbours));
            }
        });
        let mut stages = Stages { widest: widest_bundle(routes), ..Stages::default() };
        by_stage.iter().filter(|it| !it.is_empty()).for_each(|it| stages.push(it));
        stages
    }

    fn push(&mut self, passing: &[Passing]) {
        let (first_bundle, first_leg) = (self.bundles.len() as u32, self.legs.len() as u32);
        self.legs.extend(passing.iter().map(|it| it.0));
        let [incoming, outgoing] = [0, 1].map(|side| {
            let mut by_peer = BTreeMap::<u16, Vec<u32>>::new();
            for (leg, (_, neighbours)) in (first_leg..).zip(passing) {
                neighbours[side]
                    .into_iter()
                    .for_each(|it| by_peer.entry(it).or_default().push(leg));
            }
            for (&peer, members) in &by_peer {
                let bundle = self.bundles.len() as u32;
                for (seat, &member) in (0..).zip(members) {
                    let leg = &mut self.legs[member as usize];
                    match side {
                        0 => (leg.from, leg.from_seat) = (bundle, seat),
                        _ => (leg.to, leg.to_seat) = (bundle, seat),
                    }
                }
                self.bundles.push(Bundle {
                    peer: peer.into(),
                    first_member: self.members.len() as u32,
                    members: members.len() as u32,
                });
                self.members.extend(members);
            }
            by_peer.len() as u32
        });
        let legs = passing.len() as u32;
        self.stages.push(Stage { first_bundle, incoming, outgoing, first_leg, legs });
    }

    /// The grain of all pieces, and the piece that each member of a bundle can have. `None` if
    /// rounding alone could fill half a slot.
    pub fn pieces(&self, slot_bytes: u32) -> Option<(u32, u32)> {
        let each = (slot_bytes - RELAY_HEADER_BYTES) / self.widest;
        let grain = if each >= 2048 { 128 } else { 16 };
        (each >= 2 * grain).then_some((grain, each / grain * grain))
    }
}

fn widest_bundle(routes: &Routes) -> u32 {
    let mut members = rustc_hash::FxHashMap::<_, u32>::default();
    if !routes.is_one_hop() {
        routes.each_flow(|flow| {
            for (hop, link) in flow.ranks.windows(2).enumerate() {
                *members.entry((hop, link[0], link[1])).or_default() += 1;
            }
        });
    }
    members.into_values().max().unwrap_or(1)
}
