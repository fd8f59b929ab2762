//! Calls that start together.

use super::launcher::Work;
use super::world::World;
use super::{Communicator, Refused, cpu_queue};
use crate::mechanism::Mechanism;
use crate::operation::{Action, PerCall, Transfer};
use crate::{DataType, Error, Operation, Result, Stream};
use msccl_base::lock;
use msccl_compiler::CollectiveKind;
use msccl_devices::{DeviceInternals, Event};
use msccl_kernels::records::SEND_RING_NETWORK;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::sync::Arc;

/// Calls that start together, like those between `ncclGroupStart` and `ncclGroupEnd`. They may be on any
/// communicators. Its sends and receives make progress together, whatever their order, and one thread can
/// drive several ranks through it.
#[derive(Debug, Default)]
pub struct Group<'a> {
    calls: PerCall<(&'a Communicator, Operation, Stream)>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call. Nothing is checked or enqueued before [`Group::submit`].
    pub fn push(&mut self, communicator: &'a Communicator, operation: Operation, stream: Stream) {
        self.calls.push((communicator, operation, stream));
    }

    /// Enqueues each communicator's collectives in order, and then its sends and receives. If any
    /// call is invalid, none is enqueued. Where a communicator's calls are on several streams, they
    /// start after the earlier work of each, and each waits for them all.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`], for each call.
    pub unsafe fn submit(self) -> Result<()> {
        let calls: PerCall<_> = self
            .calls
            .iter()
            .map(|(comm, operation, stream)| (*comm, operation, *stream))
            .collect();
        // SAFETY: as the caller promises.
        unsafe { submit(&calls) }
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
pub(super) enum Item {
    /// Orders a stream with the communicator's launches.
    Join,
    /// These two order one stream after another.
    Record(Arc<Event>),
    Await(Arc<Event>),
    Work(Work),
}

pub(super) type Items<'a> = PerCall<(&'a Communicator, Item, Stream)>;

type Calls<'a> = [(&'a Communicator, &'a Operation, Stream)];
pub(super) type Comms<'a> = SmallVec<[&'a Communicator; 8]>;

/// # Safety
/// As for [`Group::submit`].
pub(super) unsafe fn submit(calls: &Calls<'_>) -> Result<()> {
    let (mut comms, mut items) = (Comms::new(), Items::new());
    prepare(calls, &mut comms, &mut items).map_err(|error| refuse_all(calls, error))?;
    // A short group cannot fill a queue, and keeps off the heap.
    if items.spilled() && comms.len() > 1 {
        take_turns(&mut items);
    }
    for (index, (comm, item, stream)) in items.iter().enumerate() {
        // SAFETY: as the caller promises.
        if let Err(error) = unsafe { launch(comm, item, *stream) } {
            // A call may be half launched, so no later one could be matched with the peers'.
            for (comm, ..) in &items[index..] {
                comm.faults.fail(error.clone());
                let _ = comm.check();
            }
            return Err(error);
        }
    }
    comms.retain(|comm| comm.world.budget().is_none());
    // SAFETY: as the caller promises.
    unsafe { cpu_queue::run(comms, &items) }
}

/// Puts each GPU's first item before any GPU's second, and so on. A launch blocks while the driver's queue is full, and
/// one GPU's queue drains only once the others have their launches too.
fn take_turns(items: &mut Items<'_>) {
    let mut counts = FxHashMap::<usize, usize>::default();
    let mut numbered: Vec<_> = items
        .drain(..)
        .map(|it| {
            (*counts.entry(it.0.world.device.ordinal()).and_modify(|it| *it += 1).or_default(), it)
        })
        .collect();
    numbered.sort_by_key(|it| it.0);
    items.extend(numbered.into_iter().map(|it| it.1));
}

/// Gives `error` back.
#[cold]
pub(super) fn refuse_all(calls: &Calls<'_>, error: Error) -> Error {
    for &(comm, operation, stream) in calls {
        Refused::of(operation).into_iter().for_each(|it| comm.refuse(it, stream, &error));
    }
    error
}

/// Does all that can fail or take long. It launches nothing.
fn prepare<'a>(calls: &Calls<'a>, comms: &mut Comms<'a>, items: &mut Items<'a>) -> Result<()> {
    let mut streams = PerCall::<(&Communicator, Stream)>::new();
    for &(comm, _, stream) in calls {
        if !comms.iter().any(|&it| std::ptr::eq(it, comm)) {
            comm.check()?;
            comms.push(comm);
        }
        if !streams.iter().any(|it| std::ptr::eq(it.0, comm) && it.1 == stream) {
            streams.push((comm, stream));
        }
    }
    // As in NCCL, a communicator's calls start after the earlier work of all their streams, and all
    // those streams wait for the last of them.
    let has_others = |&&(comm, stream): &&(&Communicator, Stream)| {
        streams.iter().any(|it| std::ptr::eq(it.0, comm) && it.1 != stream)
    };
    let joins = || streams.iter().filter(has_others).map(|it| (it.0, Item::Join, it.1));
    items.extend(joins());
    for &(comm, operation, stream) in calls {
        let mut emit = |item, stream| items.push((comm, item, stream));
        if let Action::Wait(by, handle) = &operation.0 {
            by.0.halves.wait(*handle)?.into_iter().for_each(|item| emit(item, stream));
        } else if let Some((by, handle)) = operation.first_half() {
            let mut works = Vec::new();
            prepare_collective(comm, operation, stream, |work| works.push(work))?;
            comm.faults.note(Mechanism::TwoHalves);
            by.0.halves.start(&comm.world.device, (handle, stream), works, emit)?;
        } else {
            prepare_collective(comm, operation, stream, |work| emit(Item::Work(work), stream))?;
        }
    }
    for &comm in comms.iter() {
        prepare_transfers(comm, calls, items)?;
    }
    items.extend(joins());

    // A module can be loaded only before the first launch, which may wait for the others.
    for (comm, item, stream) in items.iter() {
        if let (Item::Work(work), Some(_)) = (item, comm.world.budget()) {
            lock(&comm.state).resources.launcher.seek_module(
                (&comm.world, &comm.faults),
                work,
                *stream,
            )?;
        }
    }
    Ok(())
}

/// For any call that all ranks make, whether even or uneven.
fn prepare_collective(
    comm: &Communicator,
    operation: &Operation,
    stream: Stream,
    mut emit: impl FnMut(Work),
) -> Result<()> {
    let (state, algorithm) = (&mut *lock(&comm.state), operation.algorithm());
    let (mut cx, calls) = comm.begin(state, algorithm)?;
    let cx = &mut cx;
    algorithm.map_or(Ok(()), |it| calls.keep_if_captured(cx, it, stream))?;
    match &operation.0 {
        Action::Transfer(_) | Action::Wait(..) => Ok(()),
        Action::Collective(call) => {
            if let Some((config, launch)) = calls.collectives.prepare(cx, call, stream)? {
                emit(Work::Collective(config, launch));
                cx.prepare_bias(call)?.into_iter().for_each(emit);
            }
            Ok(())
        }
        Action::Shares(shares, _) => calls.uneven.prepare_host_counts(
            (cx, &mut calls.sends),
            (&mut shares.transfers(comm.world.ranks), shares.dtype),
            algorithm,
            stream,
            emit,
        ),
        Action::DeviceCounts(call, _) => {
            calls.uneven.prepare_device_counts(cx, (call, algorithm), stream).map(emit)
        }
        Action::Dispatch(by, call) => by.0.prepare_dispatch(cx, call, stream, &mut emit),
        Action::Combine(by, call) => by.0.prepare_combine(cx, call, stream, &mut emit),
    }
}

/// All of a communicator's sends and receives go on the stream of the first.
fn prepare_transfers<'a>(
    comm: &'a Communicator,
    calls: &Calls<'_>,
    items: &mut Items<'a>,
) -> Result<()> {
    let (mut transfers, mut first) = (PerCall::<Transfer>::new(), None);
    for &(_, operation, stream) in calls.iter().filter(|call| std::ptr::eq(call.0, comm)) {
        if let Action::Transfer(transfer) = operation.0 {
            transfers.push(transfer);
            first = first.or(Some(stream));
        }
    }
    let Some(stream) = first else { return Ok(()) };
    let state = &mut *lock(&comm.state);
    let (mut cx, calls) = comm.begin(state, None)?;
    let emit = |work| items.push((comm, Item::Work(work), stream));
    if is_like_all_to_all(&transfers, comm.world.ranks) {
        if comm.world.options.groups_are_all_to_alls {
            comm.faults.note(Mechanism::GroupAsAllToAll);
            let (parts, shares) = ((&mut cx, &mut calls.sends), (&mut transfers[..], DataType::U8));
            return calls.uneven.prepare_host_counts(parts, shares, None, stream, emit);
        }
        if !std::mem::replace(&mut calls.sends.has_seen_all_to_all, true) {
            warn_if_schedule_is_bypassed(&comm.world);
        }
    }
    calls.sends.prepare(&mut cx, &mut transfers, stream, emit)
}

/// Whether there is exactly one send to each rank and one receive from each, which is how PyTorch makes an all-to-all
/// with splits. A root that scatters and gathers in one group looks the same, so only the user can say which it is.
fn is_like_all_to_all(transfers: &[Transfer], ranks: usize) -> bool {
    if ranks == 1 || transfers.len() != 2 * ranks {
        return false;
    }
    let mut seen = PerCall::from_elem([false; 2], ranks);
    let is_first = |it: &Transfer| {
        seen.get_mut(it.peer)
            .is_some_and(|ways| !std::mem::replace(&mut ways[usize::from(it.sends)], true))
    };
    transfers.iter().all(is_first)
}

#[cold]
fn warn_if_schedule_is_bypassed(world: &World) {
    if world.selector.has_user_schedule(CollectiveKind::AllToAll) {
        world.options.log.unhonoured(
            "a group of sends and receives looks like an all-to-all, as from PyTorch's all_to_all_single with splits, \
             and does not follow your all-to-all schedule; if all ranks make such groups together, set \
             MSCCL_GROUPS_ARE_ALLTOALLS=1",
        );
    }
}

/// On the CPU, the item runs later.
///
/// # Safety
/// The memory that the item names outlives it.
unsafe fn launch(comm: &Communicator, item: &Item, stream: Stream) -> Result<()> {
    if let (Item::Work(work), true) = (item, comm.faults.notes_mechanisms()) {
        let is_specialised = lock(&comm.state).resources.launcher.is_specialised(work);
        comm.note_mechanisms(work, is_specialised);
    }
    let Some(gpu) = comm.world.device.driver().gpu() else { return Ok(()) };
    comm.faults.note_launch(stream);
    // A launch blocks while the driver's queue is full, as it may be behind a failed call.
    let work = match item {
        Item::Work(work) => work,
        Item::Join => {
            return comm.faults.asking(|| lock(&comm.state).resources.launcher.join(gpu, stream));
        }
        Item::Record(event) => return comm.faults.asking(|| gpu.record(event.handle, stream)),
        Item::Await(event) => return comm.faults.asking(|| gpu.wait_for(event.handle, stream)),
    };
    if let Some(network) = comm.network.as_ref().filter(|_| comm.world.layout.is_networked()) {
        match work {
            Work::Sends(_, _, messages) => network.expect(
                messages.iter().filter(|it| it.ring == SEND_RING_NETWORK).count(),
                gpu,
                stream,
            )?,
            // Every handshake posts a notice to the proxy.
            _ if work.config().has_handshake() => network.expect(1, gpu, stream)?,
            _ => {}
        }
    }
    // SAFETY: as the caller promises.
    comm.faults.asking(|| unsafe {
        lock(&comm.state).resources.launcher.launch((gpu, &comm.world), work, stream)
    })
}
