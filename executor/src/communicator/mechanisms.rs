//! Reads from a launch which mechanisms it runs by, as far as the host can tell.

use super::Communicator;
use super::launcher::Work;
use crate::mechanism::Mechanism::{self, *};
use msccl_kernels::Routine;
use msccl_kernels::records::{self, *};
use msccl_wiring::{Executable, Path};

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
        match work {
            Work::Collective(config, launch) => {
                note_if(launch.first.tiles > TILES_IN_FLIGHT, SeveralTiles);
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
            Work::Exchange(_, exchange, messages) => {
                for message in messages.iter().filter(|it| it.kind == MESSAGE_SEND) {
                    note(self.carrier_of(exchange, message));
                    note_if(message.far == FAR_BY_HOST_MEMORY, HostMemory);
                    note_if(message.far == FAR_BY_NETWORK, Network);
                }
            }
            Work::Uneven(_, it) => note_if(it.flags & UNEVEN_ONE_HOP == 0, Mechanism::Relay),
            Work::Pipes(..) => note(Mechanism::Pipes),
            Work::Dispatch(_, it) => match it.mode {
                DISPATCH_DIRECT => note(DirectDispatch),
                DISPATCH_PACK => note(PackedDispatch),
                DISPATCH_COPY => {}
                _ => note(EagerDispatch),
            },
            Work::Combine(config, it) => note(match config.routine {
                Routine::EagerCombine => EagerCombine,
                _ if it.greets != 0 => DirectCombine,
                _ => RelayedCombine,
            }),
            Work::Accumulate(..) => {}
        }
    }

    #[cold]
    pub(super) fn note_paths(&self, executable: &Executable) {
        for &(peer, _) in &executable.connections {
            match self.path_to(peer.index()) {
                Path::Peer { .. } => {}
                Path::HostMemory => self.faults.note(HostMemory),
                Path::Network { .. } => self.faults.note(Network),
            }
        }
    }

    fn carrier_of(&self, exchange: &records::Exchange, send: &Message) -> Mechanism {
        let [eager, in_place, staged] = match exchange.refusals {
            0 => [EagerShare, InPlaceShare, StagedShare],
            _ => [EagerSend, InPlaceSend, StagedSend],
        };
        let has_envelope = self.budget.is_some() && send.far == 0;
        match send.offer {
            0 if has_envelope && send.bytes <= exchange.eager_bytes.into() => eager,
            0 => staged,
            _ => in_place,
        }
    }
}
