//! Works out from a launch's arguments which [`Mechanism`]s will carry the call. The few that the kernel
//! chooses itself are collected in `watch/mechanisms.rs`.

use super::Communicator;
use super::launcher::Work;
use super::routes::LoadedFlows;
use super::watch::Faults;
use super::world::{Context, World};
use crate::mechanism::Mechanism::{self, *};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::{Connection, Crossing, Path};

fn note_path(world: &World, faults: &Faults, peer: usize) {
    match world.path_to(peer) {
        Path::Peer { .. } => {}
        Path::HostMemory => faults.note(HostMemory),
        Path::Network(Crossing::Tcp) => {
            [Network, CutForTcp].into_iter().for_each(|it| faults.note(it))
        }
        Path::Network(_) => faults.note(Network),
    }
}

impl Communicator {
    /// The mechanisms that calls have run by since this was last asked. It needs `NCCL_DEBUG=INFO`.
    #[doc(hidden)]
    pub fn take_mechanisms(&self) -> Vec<Mechanism> {
        self.faults.take_mechanisms()
    }

    /// `is_specialised` says whether the work runs in the module for its type and op, if it has one.
    #[cold]
    pub(super) fn note_mechanisms(&self, work: &Work, is_specialised: bool) {
        let note = |mechanism| self.faults.note(mechanism);
        let note_if = |holds: bool, mechanism| _ = holds.then(|| note(mechanism));
        note_if(!is_specialised, GeneralKernel);
        note_if(
            work.config().grid.is_gated,
            if matches!(work, Work::Sends(..)) { SendGate } else { Gate },
        );
        match work {
            Work::Collective(config, launch) => {
                note_if(launch.first.tiles > launch.first.in_flight.into(), SeveralTiles);
                note_if(launch.flags & LAUNCH_ZERO_COPY != 0, ZeroCopy);
                match config.routine_in(is_specialised) {
                    // The kernel tells, since the ranks may agree on the fallback.
                    _ if launch.flags & LAUNCH_DIRECT != 0 => {}
                    Routine::ShortLl => note(ShortLl),
                    Routine::ShortLl128 => note(ShortLl128),
                    Routine::Ll => note(Ll),
                    Routine::Ll128 => note(Ll128),
                    _ => note(Simple),
                }
            }
            Work::Sends(_, call, messages) => {
                note_if(call.flags & SENDS_BY_WARPS != 0, SendsByWarps);
                note_if(call.flags & LAUNCH_ADMITS_NEXT != 0, OverlappedSends);
                for it in messages.iter().filter(|it| it.kind == MESSAGE_SEND) {
                    let by_ring = [LlSend, Ll128Send, SimpleSend, SimpleSend][usize::from(it.ring)];
                    note(if it.flags & MESSAGE_IS_OFFERED == 0 { by_ring } else { WindowSend });
                    let in_outbox = it.remote + call.rings[usize::from(it.ring)].offsets.slots;
                    note_if(it.ring == SEND_RING_NETWORK && it.data != in_outbox, GpuDirectSend);
                    note_path(&self.world, &self.faults, it.peer.into());
                }
            }
            Work::Dispatch(config, _) => note(match config.routine {
                Routine::EagerDispatch => EagerDispatch,
                Routine::SlowPairDispatch => SlowPairDispatch,
                _ => DirectDispatch,
            }),
            Work::Combine(config, it) => match config.routine {
                Routine::EagerCombine => note(EagerCombine),
                Routine::SlowPairCombine => note(SlowPairCombine),
                _ => note_if(it.is_direct != 0, DirectCombine),
            },
            Work::Flows(config, ..) => {
                note_if(config.routine == Routine::OneHopFlows, OneHopShares)
            }
            Work::Accumulate(..) | Work::Sort(..) => {}
        }
    }
}

impl Context<'_> {
    #[cold]
    pub(super) fn note_paths(&self, connections: impl Iterator<Item = (Rank, Connection)>) {
        for (peer, connection) in connections {
            note_path(self.world, self.faults, peer.index());
            match (self.world.path_to(peer.index()), connection) {
                (Path::Network(_), Connection::Messages(Protocol::Ll)) => {
                    self.faults.note(NetworkLl)
                }
                (Path::GPU_DIRECT, _) => self.faults.note(GpuDirect),
                _ => {}
            }
        }
    }

    #[cold]
    pub(super) fn note_flows(&self, LoadedFlows { flows, table, .. }: &LoadedFlows) {
        let rings = table
            .carriers
            .keys()
            .map(|it| [LlShare, Ll128Share, SimpleShare][it.protocol() as usize]);
        rings
            .chain((!flows.routes.is_one_hop()).then_some(Relay))
            .chain(table.leg_order.is_some().then_some(FlowsInTurn))
            .for_each(|it| self.faults.note(it));
        let links = flows.links[self.world.rank].iter();
        self.note_paths(links.map(|it| (it.to, Connection::Messages(it.carrier.protocol()))));
    }
}
