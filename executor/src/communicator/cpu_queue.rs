//! Runs a group's work on the calling thread, for the ranks of the CPU back end.

use super::Communicator;
use super::group::{Comms, Item, Items};
use super::launcher::Work;
use crate::cpu::{self, Flows, Interpreter, Polling, Sends, Sort, Sums, Tally, Task, Turn};
use crate::network::Network;
use crate::{Result, Stream};
use msccl_base::lock;
use msccl_kernels::records::Watch;
use smallvec::SmallVec;

/// # Safety
/// The memory that the items of `comms` name is live.
pub(super) unsafe fn run(mut comms: Comms<'_>, items: &Items<'_>) -> Result<()> {
    let mut queues: SmallVec<[_; 1]> =
        comms.iter().map(|&comm| Queue { comm, items, current: None, tally: None }).collect();
    // Holding the locks keeps another thread's call out of the arena. One order avoids deadlock.
    comms.sort_by_key(|&comm| std::ptr::from_ref(comm));
    let _held: SmallVec<[_; 8]> = comms.iter().map(|comm| lock(&comm.state)).collect();
    // SAFETY: as the caller promises.
    unsafe {
        cpu::drive(
            &mut queues,
            comms.iter().map(|it| it.world.polling).max().unwrap_or(Polling::Spin),
        )
    };
    // A call that has failed may have left its buffers with the network.
    let failed = comms.iter().filter(|comm| comm.network.is_some() && comm.check().is_err());
    failed.flat_map(|comm| &comm.network).for_each(Network::leave);
    comms.iter().try_for_each(|comm| comm.check())
}

/// # Safety
/// The memory that the work names is live.
unsafe fn open_tally(work: &Work) -> Option<Tally> {
    // SAFETY: as the caller promises.
    unsafe {
        match work {
            Work::Collective(_, it) => Tally::of(&it.watch, it.flags),
            Work::Sends(_, it, _) => Tally::of(&it.watch, it.flags),
            Work::Flows(_, it, shares) => Tally::of(&it.launch.watch, it.launch.flags)
                .inspect(|tally| tally.keep_shares(it, shares)),
            // These only pack and sum. Their rows travel as flows.
            Work::Sort(..) | Work::Dispatch(..) | Work::Combine(..) | Work::Accumulate(..) => None,
        }
        .inspect(|it| it.open())
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
enum Running<'a> {
    Collective(Interpreter<'a>),
    Sends(Sends<'a>),
    Flows(Flows<'a>),
    Sort(Sort<'a>),
    Sums(Sums<'a>),
}

/// One CPU rank's work, in order.
struct Queue<'a> {
    comm: &'a Communicator,
    /// Those of all ranks that are still to start.
    items: &'a [(&'a Communicator, Item, Stream)],
    current: Option<Running<'a>>,
    /// That of the current work, if it is recorded.
    tally: Option<Tally>,
}

impl Queue<'_> {
    fn task(&self) -> Option<&dyn Task> {
        Some(match self.current.as_ref()? {
            Running::Collective(task) => task,
            Running::Sends(task) => task,
            Running::Flows(task) => task,
            Running::Sort(task) => task,
            Running::Sums(task) => task,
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
                    Some(Running::Sends(task)) => task.advance(),
                    Some(Running::Flows(task)) => task.advance(),
                    Some(Running::Sort(task)) => task.advance(),
                    Some(Running::Sums(task)) => task.advance(),
                    None => Turn::Ended,
                }
            };
            let network = self.comm.network.as_ref().filter(|_| self.current.is_some());
            let turn = network.map_or(turn, |network| network.after(turn));
            if let Some(tally) = self.tally.take_if(|_| matches!(turn, Turn::Ended)) {
                tally.close();
            }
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
                    Work::Sends(_, it, messages) => Some(Running::Sends(Sends::new(it, messages))),
                    Work::Flows(_, it, shares) => Some(Running::Flows(Flows::new(it, shares))),
                    Work::Sort(_, it) => Some(Running::Sort(Sort(it))),
                    Work::Combine(_, it) => Some(Running::Sums(Sums(it))),
                    Work::Dispatch(..) => {
                        unreachable!("CPU ranks have no windows, and so pack their tokens")
                    }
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
            if let (Item::Work(work), Some(_)) = (item, &self.current) {
                // SAFETY: as the caller promises.
                self.tally = unsafe { open_tally(work) };
            }
        }
    }
}
