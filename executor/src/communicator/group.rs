//! Calls that start together.

use super::launcher::Work;
use super::{Communicator, Refused};
use crate::cpu::{self, Exchanging, Greeted, Interpreter, Local, Relaying, Task, Turn};
use crate::network::Network;
use crate::operation::{Action, PerCall, Transfer};
use crate::{Error, Operation, Result, Stream};
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_kernels::records::{LAUNCH_GREETS, Watch};
use smallvec::SmallVec;

/// Calls on any communicators. Its sends and receives make progress together, whatever their order,
/// and one thread can drive several ranks through it.
#[derive(Debug, Default)]
pub struct Group<'a> {
    calls: PerCall<(&'a Communicator, Operation, Stream)>,
}

impl<'a> Group<'a> {
    pub fn new() -> Self {
        Self::default()
    }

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
enum Item {
    /// Orders a stream with the communicator's launches.
    Join,
    Work(Work),
}

type Items<'a> = PerCall<(&'a Communicator, Item, Stream)>;

type Calls<'a> = [(&'a Communicator, &'a Operation, Stream)];
type Comms<'a> = SmallVec<[&'a Communicator; 8]>;

/// # Safety
/// As for [`Group::submit`].
pub(super) unsafe fn submit(calls: &Calls<'_>) -> Result<()> {
    let (mut comms, mut items) = (Comms::new(), Items::new());
    prepare(calls, &mut comms, &mut items).map_err(|error| refuse_all(calls, error))?;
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
    comms.retain(|comm| comm.budget.is_none());
    // SAFETY: as the caller promises.
    unsafe { run_on_cpu(comms, &items) }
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
        let emit = |work| items.push((comm, Item::Work(work), stream));
        prepare_collective(comm, operation, stream, emit)?;
    }
    for &comm in comms.iter() {
        prepare_transfers(comm, calls, items)?;
    }
    items.extend(joins());

    // A module can be loaded only before the first launch, which may wait for the others.
    for (comm, item, stream) in items.iter() {
        if let (Item::Work(work), Some(_)) = (item, comm.budget) {
            lock(&comm.state).launcher.seek_module(comm, work, *stream)?;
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
    let state = || lock(&comm.state);
    if let Some(algorithm) = operation.algorithm() {
        comm.keep_if_captured(&mut state(), algorithm, stream)?;
    }
    match &operation.0 {
        Action::Transfer(_) => Ok(()),
        Action::Collective(call) => {
            let state = &mut state();
            if let Some((config, launch)) = comm.prepare_call(state, call, stream)? {
                emit(Work::Collective(config, launch));
                comm.prepare_bias(state, call)?.into_iter().for_each(emit);
            }
            Ok(())
        }
        Action::Shares(shares, named) => {
            comm.prepare_shares(&mut state(), (shares, named.as_ref()), stream, emit)
        }
        Action::DeviceCounts(call, named) => {
            comm.prepare_device_counts(&mut state(), (call, named.as_ref()), stream).map(emit)
        }
        Action::Dispatch(by, call) => {
            comm.prepare_dispatch(&mut state(), (&by.0, call), stream, emit)
        }
        Action::Combine(by, call) => {
            comm.prepare_combine(&mut state(), (&by.0, call), stream, emit)
        }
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
    comm.prepare_transfers(&mut lock(&comm.state), &mut transfers, stream, |work| {
        items.push((comm, Item::Work(work), stream))
    })
}

/// On the CPU, the item runs later.
///
/// # Safety
/// The memory that the item names outlives it.
unsafe fn launch(comm: &Communicator, item: &Item, stream: Stream) -> Result<()> {
    if let (Item::Work(work), true) = (item, comm.faults.notes_mechanisms()) {
        let is_specialised = lock(&comm.state).launcher.is_specialised(work);
        comm.note_mechanisms(work, is_specialised);
    }
    let Some(gpu) = comm.device.driver().gpu() else { return Ok(()) };
    comm.faults.note_launch(stream);
    // A launch blocks while the driver's queue is full, as it may be behind a failed call.
    let Item::Work(work) = item else {
        return comm.faults.asking(|| lock(&comm.state).launcher.join(gpu, stream));
    };
    if let Some(network) = &comm.network {
        let captured = gpu.capture_id(stream)?.is_some();
        match work {
            Work::Collective(..) => network.expect_call(0, captured),
            Work::Uneven(_, it) => network.expect_call(it.relay.slices, captured),
            Work::Exchange(_, it, messages) => network.expect_messages(it, messages, captured),
            Work::Accumulate(..) | Work::Pipes(..) | Work::Dispatch(..) | Work::Combine(..) => {}
        }
    }
    // SAFETY: as the caller promises.
    comm.faults.asking(|| unsafe { lock(&comm.state).launcher.launch(gpu, work, stream) })
}

/// # Safety
/// As for [`launch`], for each item of `comms`.
unsafe fn run_on_cpu(mut comms: Comms<'_>, items: &Items<'_>) -> Result<()> {
    let mut queues: SmallVec<[_; 1]> =
        comms.iter().map(|&comm| Queue { comm, items, current: None }).collect();
    // Holding the locks keeps another thread's call out of the arena. One order avoids deadlock.
    comms.sort_by_key(|&comm| std::ptr::from_ref(comm));
    let _held: SmallVec<[_; 8]> = comms.iter().map(|comm| lock(&comm.state)).collect();
    // SAFETY: as the caller promises.
    unsafe { cpu::drive(&mut queues, comms.iter().any(|comm| comm.crowded)) };
    // A call that has failed may have left its buffers with the network.
    let failed = comms.iter().filter(|comm| comm.network.is_some() && comm.check().is_err());
    failed.flat_map(|comm| &comm.network).for_each(Network::leave);
    comms.iter().try_for_each(|comm| comm.check())
}

#[allow(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
enum Running<'a> {
    Collective(Interpreter<'a>),
    Exchange(Greeted<'a, Exchanging<'a>>),
    Relay(Greeted<'a, Relaying<'a>>),
    Experts(Local<'a>),
}

/// One CPU rank's work, in order.
struct Queue<'a> {
    comm: &'a Communicator,
    /// Those of all ranks that are still to start.
    items: &'a [(&'a Communicator, Item, Stream)],
    current: Option<Running<'a>>,
}

impl Queue<'_> {
    fn task(&self) -> Option<&dyn Task> {
        Some(match self.current.as_ref()? {
            Running::Collective(task) => task,
            Running::Exchange(task) => task,
            Running::Relay(task) => task,
            Running::Experts(task) => task,
        })
    }
}

impl Task for Queue<'_> {
    fn watch(&self) -> Watch {
        self.task().map_or(self.comm.faults.watch, Task::watch)
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as the caller promises.
        self.task().into_iter().for_each(|task| unsafe { task.awaited(peer) });
    }

    unsafe fn advance(&mut self) -> Turn {
        loop {
            // SAFETY: as the caller promises.
            let turn = unsafe {
                match &mut self.current {
                    Some(Running::Collective(task)) => task.advance(),
                    Some(Running::Exchange(task)) => task.advance(),
                    Some(Running::Relay(task)) => task.advance(),
                    Some(Running::Experts(task)) => task.advance(),
                    None => Turn::Ended,
                }
            };
            let network = self.comm.network.as_ref().filter(|_| self.current.is_some());
            let turn = network.map_or(turn, |network| network.after(turn));
            let (Turn::Ended, Some(((comm, item, _), rest))) = (turn, self.items.split_first())
            else {
                return turn;
            };
            self.items = rest;
            self.current = match item {
                Item::Work(work) if std::ptr::eq(*comm, self.comm) => match work {
                    Work::Collective(to, launch) => {
                        Some(Running::Collective(Interpreter::new(launch, to.spec)))
                    }
                    Work::Exchange(_, it, messages) => {
                        let greets = it.flags & u64::from(LAUNCH_GREETS) != 0;
                        let task = Exchanging::new(it, messages);
                        Some(Running::Exchange(Greeted::new(greets.then_some(&it.greeting), task)))
                    }
                    Work::Uneven(_, it) => {
                        Some(Running::Relay(Greeted::new(Some(&it.launch), Relaying::new(it))))
                    }
                    Work::Pipes(..) => unreachable!("the CPU has no packets"),
                    Work::Dispatch(_, it) => Some(Running::Experts(Local::Dispatch(it))),
                    Work::Combine(_, it) => Some(Running::Experts(Local::Combine(it))),
                    Work::Accumulate(to, it) => {
                        // SAFETY: as the caller promises.
                        unsafe {
                            cpu::accumulate(
                                to.spec.dtype,
                                to.spec.reduction,
                                it.target,
                                it.source,
                                it.bytes as usize,
                            )
                        };
                        None
                    }
                },
                _ => None,
            };
        }
    }
}
