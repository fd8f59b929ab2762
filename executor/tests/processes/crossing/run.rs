//! Makes one rank's calls of a job, and checks their outputs.

use super::draw::{BANKS, Batch, Call, Manner};
use msccl_executor::internal::Mechanism;
use msccl_executor::{Communicator, Dispatcher, Error, Group, Operation, Result};
use msccl_harness::{Findings, Memory, Rig, Trial};

/// A call, with the pair of the rig's buffers that it has to itself.
struct Banked<'a> {
    rig: &'a Rig,
    bank: usize,
    call: &'a Call,
    dispatcher: Option<Dispatcher>,
}

impl<'a> Banked<'a> {
    fn new(rig: &'a Rig, bank: usize, call: &'a Call) -> Result<Self> {
        let dispatcher = match call {
            Call::Experts(trial, None) => Some(Dispatcher::new(&rig.comm, &trial.config())?),
            Call::Experts(trial, Some(it)) => {
                Some(Dispatcher::along(&rig.comm, &trial.config(), it)?)
            }
            _ => None,
        };
        Ok(Banked { rig, bank, call, dispatcher })
    }

    fn rig(&self) -> &Rig {
        self.rig.use_bank(self.bank);
        self.rig
    }

    fn own(&self, trial: &Trial, placements: &[msccl_compiler::Placement]) -> Trial {
        Trial { placement: placements[self.rig.comm.rank()], ..trial.clone() }
    }

    fn fill(&self, salt: u64) -> Result<()> {
        match self.call {
            Call::Even(trial, by_rank) => {
                self.rig().fill_with_data(&self.own(trial, by_rank), salt)
            }
            Call::Experts(trial, _) => trial.fill(self.rig(), salt),
            Call::Shares(it) | Call::Transfers(it) | Call::PendingSends(it) => {
                it.fill(self.rig(), salt)
            }
        }
    }

    fn check(&self, salt: u64) -> Result<Findings> {
        match self.call {
            Call::Even(trial, by_rank) => self.rig().check(&self.own(trial, by_rank), salt),
            Call::Experts(trial, _) => {
                trial.check(self.rig(), self.dispatcher.as_ref().unwrap(), salt)
            }
            Call::Shares(it) | Call::Transfers(it) | Call::PendingSends(it) => {
                it.check(self.rig(), salt)
            }
        }
    }

    /// Adds the call's groups to those that come before, within and after the batch.
    fn describe(&self, [before, within, after]: &mut [Vec<Vec<Operation>>; 3]) -> Result<()> {
        let rig = self.rig();
        match self.call {
            Call::Even(trial, by_rank) => {
                within.push(vec![rig.operation(&self.own(trial, by_rank))?])
            }
            Call::Shares(trial) => within.push(vec![trial.operation(rig)?]),
            Call::Experts(trial, _) => {
                let (by, (dispatch, combine)) =
                    (self.dispatcher.as_ref().unwrap(), trial.arguments(rig)?);
                for call in [by.dispatch(&dispatch), by.combine(&combine)] {
                    within.push(vec![call]);
                    within.extend(trial.has_halves.then(|| vec![by.wait(dispatch.handle)]));
                }
            }
            Call::Transfers(trial) => within.push(trial.transfers(rig)?.concat()),
            Call::PendingSends(trial) => {
                for (groups, mut half) in [before, after].into_iter().zip(trial.transfers(rig)?) {
                    half.remove(rig.comm.rank());
                    groups.push(half);
                }
            }
        }
        Ok(())
    }
}

fn submit(rig: &Rig, groups: &[Vec<Operation>]) -> Result<()> {
    let stream = rig.stream.stream();
    // SAFETY: the operations are on the rig's buffers, which outlive its communicator's calls.
    groups.iter().try_for_each(|operations| unsafe {
        if let [operation] = &operations[..] {
            return rig.comm.enqueue(operation, stream);
        }
        let mut group = Group::new();
        operations.iter().for_each(|it| group.push(&rig.comm, it.clone(), stream));
        group.submit()
    })
}

/// Gives the number of elements that it checked.
fn run_batch(rig: &Rig, batch: &Batch, first_salt: u64) -> Result<u64> {
    let calls = batch.calls.iter().enumerate().map(|(bank, call)| Banked::new(rig, bank, call));
    let calls = calls.collect::<Result<Vec<_>>>()?;
    let mut parts = Default::default();
    calls.iter().try_for_each(|it| it.describe(&mut parts))?;
    if batch.manner == Manner::Group {
        parts[1] = vec![parts[1].concat()];
    }
    let enqueue = || submit(rig, &parts.concat());
    let graph = (batch.manner == Manner::Graph).then(|| rig.stream.capture(enqueue)).transpose()?;
    // Instantiating a graph may wait for the device, and so for a rank that replays already.
    if graph.is_some() {
        rig.comm.share(())?;
    }

    let mut checked = 0;
    for turn in 0..batch.turns() {
        let salts = || calls.iter().zip(first_salt + turn * BANKS as u64..);
        salts().try_for_each(|(call, salt)| call.fill(salt))?;
        // SAFETY: as in `submit`.
        graph.as_ref().map_or_else(enqueue, |it| unsafe { it.launch() })?;
        rig.wait()?;
        for (call, salt) in salts() {
            let findings = call.check(salt)?;
            if let Some(first) = findings.first {
                return Err(Error::usage(format!("{first}, in call {}", call.bank)));
            }
            checked += findings.checked;
        }
    }
    // Freeing a graph or a workspace may wait for the device, and so for ranks that are still at work.
    // The operations keep their dispatchers alive too.
    if graph.is_some() || calls.iter().any(|it| it.dispatcher.is_some()) {
        rig.comm.share(())?;
        drop((graph, calls, parts));
        rig.comm.share(())?;
    }
    Ok(checked)
}

/// Gives the mechanisms that the calls ran by.
pub fn run_batches(
    comm: Communicator,
    memory: Memory,
    batches: &[Batch],
) -> Result<Vec<Mechanism>> {
    let bytes = batches.iter().flat_map(|it| &it.calls).map(Call::bytes).max().unwrap();
    let rig = Rig::with_banks(comm, bytes, BANKS, memory)?;
    let mut checked = 0;
    for (number, batch) in (0..).zip(batches) {
        let outcome = run_batch(&rig, batch, 2 * BANKS as u64 * number);
        checked +=
            outcome.map_err(|it| Error::usage(format!("{it}, of batch {number}: {batch:?}")))?;
    }
    assert!(rig.comm.share(checked)?.iter().sum::<u64>() > 0);
    Ok(rig.comm.take_mechanisms())
}
