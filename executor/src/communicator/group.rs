//! Calls that start together.

use super::Communicator;
use super::launcher::Work;
use crate::cpu::{self, Exchanging, Interpreter, Local, Relaying, Task, Turn};
use crate::network::Network;
use crate::operation::{Action, PerCall, Transfer};
use crate::{Operation, Result, Stream};
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_kernels::records::Watch;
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
    /// call is invalid, none is enqueued.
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

/// # Safety
/// As for [`Group::submit`].
pub(super) unsafe fn submit(calls: &[(&Communicator, &Operation, Stream)]) -> Result<()> {
    let mut comms: SmallVec<[&Communicator; 8]> = SmallVec::new();
    let (mut items, mut unordered) = (Items::new(), PerCall::new());
    for &(comm, operation, stream) in calls {
        if !comms.iter().any(|&it| std::ptr::eq(it, comm)) {
            comm.check()?;
            comms.push(comm);
        }
        let mut emit = |work| items.push((comm, Item::Work(work), stream));
        let state = || lock(&comm.state);
        match &operation.0 {
            Action::Collective(call) => {
                let state = &mut state();
                let Some((routing, launch)) = comm.prepare_call(state, call, stream)? else {
                    continue;
                };
                emit(Work::Collective(routing, launch));
                comm.prepare_bias(state, call)?.into_iter().for_each(emit);
            }
            Action::Transfers(_) => unordered.push((comm, operation, stream)),
            Action::Shares(shares, named) => {
                if !comm.prepare_shares(&mut state(), (shares, named.as_ref()), emit)? {
                    unordered.push((comm, operation, stream));
                }
            }
            Action::DeviceCounts(call, named) => {
                emit(comm.prepare_device_counts(&mut state(), (call, named.as_ref()), stream)?);
            }
            Action::Dispatch(by, call) => {
                comm.prepare_dispatch(&mut state(), (&by.0, call), stream, emit)?
            }
            Action::Combine(by, call) => {
                comm.prepare_combine(&mut state(), (&by.0, call), stream, emit)?
            }
        }
    }
    for &comm in &comms {
        prepare_transfers(comm, &unordered, &mut items)?;
    }

    // A module can be loaded only before the first launch, which may wait for the others.
    for (comm, item, stream) in &items {
        if let (Item::Work(work), Some(_)) = (item, comm.budget) {
            lock(&comm.state).launcher.seek_module(comm, work, *stream)?;
        }
    }
    for (comm, item, stream) in &items {
        let Some(gpu) = comm.device.driver().gpu() else { continue };
        if let (Some(network), Item::Work(work)) = (&comm.network, item) {
            let captured = gpu.capture_id(*stream)?.is_some();
            match work {
                Work::Collective(..) => network.expect(None, captured),
                Work::Exchange(.., messages) => network.expect(Some(messages), captured),
                Work::Uneven(_, it) => network.expect_slices(it.relay.slices, captured),
                Work::Accumulate(..) | Work::Pipes(..) | Work::Dispatch(..) | Work::Combine(..) => {
                }
            }
        }
        let launcher = &mut lock(&comm.state).launcher;
        match item {
            Item::Join => launcher.join(gpu, *stream)?,
            // SAFETY: the caller keeps its buffers, and the communicator its own memory.
            Item::Work(work) => unsafe { launcher.launch(gpu, work, *stream) }?,
        }
    }
    comms.retain(|comm| comm.budget.is_none());
    let mut queues: SmallVec<[_; 1]> =
        comms.iter().map(|&comm| Queue { comm, items: &items, current: None }).collect();
    // Holding the locks keeps another thread's call out of the arena. One order avoids deadlock.
    comms.sort_by_key(|&comm| std::ptr::from_ref(comm));
    let _held: SmallVec<[_; 8]> = comms.iter().map(|comm| lock(&comm.state)).collect();
    // SAFETY: as above.
    unsafe { cpu::drive(&mut queues, comms.iter().any(|comm| comm.crowded)) };
    // A call that has failed may have left its buffers with the network.
    let failed = comms.iter().filter(|comm| comm.network.is_some() && comm.check().is_err());
    failed.flat_map(|comm| &comm.network).for_each(Network::leave);
    comms.iter().try_for_each(|comm| comm.check())
}

/// All of a communicator's transfers share one stream, which the others join before and after.
fn prepare_transfers<'a>(
    comm: &'a Communicator,
    calls: &[(&Communicator, &Operation, Stream)],
    items: &mut Items<'a>,
) -> Result<()> {
    let (mut transfers, mut streams) = (PerCall::<Transfer>::new(), PerCall::new());
    for &(_, operation, stream) in calls.iter().filter(|call| std::ptr::eq(call.0, comm)) {
        match &operation.0 {
            Action::Transfers(more) => transfers.extend_from_slice(more),
            Action::Shares(shares, _) => transfers.extend(shares.transfers()),
            _ => {}
        }
        streams.extend(Some(stream).filter(|it| !streams.contains(it)));
    }
    let Some((&first, others)) = streams.split_first() else { return Ok(()) };
    let joins = || others.iter().map(|&stream| (comm, Item::Join, stream));
    items.extend(joins());
    comm.prepare_transfers(&mut lock(&comm.state), &mut transfers, first, |work| {
        items.push((comm, Item::Work(work), first))
    })?;
    items.extend(joins());
    Ok(())
}

#[allow(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
enum Running<'a> {
    Collective(Interpreter<'a>),
    Exchange(Exchanging<'a>),
    Relay(Relaying<'a>),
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
                    Work::Exchange(_, exchange, messages) => Some(Running::Exchange(
                        Exchanging::new(*exchange, comm.layout.clone(), messages),
                    )),
                    Work::Uneven(_, it) => Some(Running::Relay(Relaying::new(it))),
                    Work::Pipes(..) => unreachable!("the CPU has no packets"),
                    Work::Dispatch(_, it) => Some(Running::Experts(Local::Dispatch(it))),
                    Work::Combine(_, it) => Some(Running::Experts(Local::Combine(it))),
                    Work::Accumulate(to, it) => {
                        // SAFETY: as the caller promises.
                        unsafe {
                            cpu::accumulate(
                                to.spec.dtype,
                                to.spec.combine,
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
