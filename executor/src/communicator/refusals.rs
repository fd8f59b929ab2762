//! Keeps a rank that has refused a call from matching its next call with the one that its peers wait in.
//!
//! Only the refusing rank knows of a refusal, and its peers may well have refused the same call. So a
//! refusal fails nothing by itself. It adds one to a count on the device, in the order of the calls,
//! which also covers the replays of graphs. The next call header or message carries that count, and a
//! peer with another count fails.

use super::Communicator;
use super::launcher::{Handshake, Work};
use crate::operation::Action;
use crate::{DataType, Error, Operation, Result, Stream, cpu};
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_kernels::records::{Accumulate, Counters};
use msccl_kernels::{Reduction, Routine};
use msccl_wiring::Grid;
use std::fmt::Display;

/// The queue in which a refused call would have had its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Refused {
    /// Any call that all ranks make, whether even or uneven.
    Collective,
    Send(usize),
    Receive(usize),
}

impl Refused {
    /// `None` for a collective of no elements and for a wait, which the peers need not make.
    pub fn of(operation: &Operation) -> Option<Refused> {
        match &operation.0 {
            Action::Collective(call) if call.count == 0 => None,
            Action::Wait(..) => None,
            Action::Transfer(it) if it.sends => Some(Refused::Send(it.peer)),
            Action::Transfer(it) => Some(Refused::Receive(it.peer)),
            _ => Some(Refused::Collective),
        }
    }
}

impl Communicator {
    /// Counts a call that this rank was asked to make on `stream`, and does not. [`Self::enqueue`] and
    /// groups do so themselves, so this is for interfaces that refuse a call before it gets there.
    #[doc(hidden)]
    #[cold]
    pub fn refuse(&self, refused: Refused, stream: Stream, reason: &dyn Display) {
        // A refused send or receive may have been part of a group that the peers run as a collective.
        let is_both = refused != Refused::Collective && self.world.options.groups_are_all_to_alls;
        let mut queues = [refused].into_iter().chain(is_both.then_some(Refused::Collective));
        if self.faults.check().is_ok()
            && let Err(error) = queues.try_for_each(|it| self.count_refusal(it, stream, reason))
        {
            let message = format!("{reason}; and its peers cannot be told of that: {error}");
            self.faults.fail(Error::new(error.kind(), message));
        }
    }

    fn count_refusal(&self, refused: Refused, stream: Stream, reason: &dyn Display) -> Result<()> {
        let state = &mut *lock(&self.state);
        let (mut cx, calls) = self.parts(state);
        let is_peer = |peer: usize| peer < self.world.ranks && peer != self.world.rank;
        let target = match refused {
            Refused::Collective if self.world.ranks > 1 => {
                cx.resources.control.counters + std::mem::offset_of!(Counters, refused) as u64
            }
            Refused::Send(peer) if is_peer(peer) => calls.sends.pair(&mut cx, peer)?.send_queue,
            Refused::Receive(peer) if is_peer(peer) => {
                calls.sends.pair(&mut cx, peer)?.receive_queue
            }
            _ => return Ok(()),
        };
        self.faults.remember_refusal(reason.to_string());
        let (dtype, source) = (DataType::U64, state.resources.control.one);
        let Some(gpu) = self.world.device.driver().gpu() else {
            // SAFETY: both words are the communicator's own, and the lock keeps its calls out.
            unsafe { cpu::accumulate(dtype, Reduction::Sum, target, source, dtype.size()) };
            return Ok(());
        };
        let spec = state.resources.launcher.spec(dtype, Reduction::Sum);
        let config = state.resources.launcher.configure(
            &self.world,
            (spec, Routine::Accumulate),
            Grid { threads: gpu.gpu_info().warp_lanes, ..Grid::CPU },
            Handshake::None,
        )?;
        let add = Accumulate { target, source, bytes: 8, ..Accumulate::default() };
        // SAFETY: the communicator keeps both words until its launches have ended.
        unsafe {
            state.resources.launcher.launch(
                (gpu, &self.world),
                &Work::Accumulate(config, add),
                stream,
            )
        }
    }
}
