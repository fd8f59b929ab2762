//! Short programs, which the host links into a launch's arguments, so that the kernel has no page to
//! load and decode. Most schedules of one or two hops on up to eight ranks are such.
//!
//! A short routine uses the slots and progress words that the interpreter would, so each rank may
//! choose between the two by itself.

mod direct;
mod messages;

use super::Encoder;
use crate::Tile;
use crate::wired::{Move, Wired};
use direct::Visits;
use messages::Hops;
use msccl_compiler::{Form, Protocol};
use msccl_kernels::Routine;
use msccl_kernels::records::{DirectPlan, Entry, Launch, ShortPlan, Tiling};
use serde::{Deserialize, Serialize};

/// An [`Entry`] that has no address yet.
type Words = [u64; 2];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Short {
    Messages(Hops<EncodedMove>),
    Direct(Visits),
}

/// A short program for one size, and the routine that takes it.
#[derive(Clone, Copy, Debug)]
pub enum Linked {
    Messages(Routine, ShortPlan),
    Direct(DirectPlan),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EncodedMove {
    sources: Vec<Words>,
    destinations: Vec<Words>,
    position: u32,
    flags: u8,
}

impl EncodedMove {
    fn new(encoder: &Encoder, it: &Move) -> Self {
        let super::Move { operands, sources, position, flags } = encoder.encode_move(it);
        let mut entries: Vec<_> = operands.into_iter().map(bytemuck::cast).collect();
        let destinations = entries.split_off(sources);
        EncodedMove { sources: entries, destinations, position, flags }
    }
}

/// If every rank's program is short: the most chunks that one reads, where that limits the routine.
pub(crate) fn short_loads(wired: &Wired) -> Option<u32> {
    let mut ranks = wired.ranks.iter();
    match (wired.footprint.protocol, wired.variant.form()) {
        (Protocol::Simple, Form::Direct) => {
            ranks.try_fold(0, |most, rank| Some(most.max(direct::loads(rank)?)))
        }
        (Protocol::Simple, _) => None,
        _ => ranks.all(|rank| Hops::of(wired, rank).is_some()).then_some(0),
    }
}

impl Short {
    pub(super) fn of(encoder: &Encoder) -> Option<Short> {
        match encoder.wired.footprint.short_loads.map(|_| encoder.wired.footprint.protocol)? {
            Protocol::Simple => Visits::of(encoder).map(Short::Direct),
            _ => {
                Hops::of(encoder.wired, encoder.body).map(|it| Short::Messages(it.encode(encoder)))
            }
        }
    }

    /// `place` gives an entry its address.
    pub(super) fn link(
        &self,
        (launch, threads): (&Launch, u32),
        protocol: Protocol,
        place: impl Fn(&Words) -> Entry,
    ) -> Option<Linked> {
        let routine = if protocol == Protocol::Ll { Routine::ShortLl } else { Routine::ShortLl128 };
        match self {
            Short::Messages(hops) => Some(Linked::Messages(routine, hops.link(launch, place)?)),
            Short::Direct(visits) => visits.link(launch, threads, place).map(Linked::Direct),
        }
    }
}

/// The first slice's slots, and chunks from their start to their end.
fn whole_chunks(launch: &Launch) -> Tile {
    Tile::cut(launch, &Tiling { tile_bytes: u32::MAX, ..launch.first }, 0, 0)
}
