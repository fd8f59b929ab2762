//! Host work that waits for other ranks, and the threads on which non-blocking communicators do it.

use crate::comm::Comm;
use crate::status::{Failure, Result, Status, without_panic};
use msccl_base::lock;
use msccl_executor::internal::log_warning;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// One communicator's jobs, which take turns in the order in which they were made.
#[derive(Default)]
pub struct Pending {
    turns: Mutex<Turns>,
    advanced: Condvar,
}

#[derive(Default)]
struct Turns {
    issued: u64,
    ended: u64,
    /// The first job that failed in the background, where no call could give its result.
    failure: Option<Failure>,
}

impl Pending {
    fn issue(&self) -> u64 {
        let mut turns = lock(&self.turns);
        turns.issued += 1;
        turns.issued - 1
    }

    fn await_turn(&self, turn: u64) {
        drop(
            self.advanced
                .wait_while(lock(&self.turns), |it| it.ended < turn)
                .unwrap_or_else(PoisonError::into_inner),
        );
    }

    fn end_turn(&self, failure: Option<&Failure>) {
        let mut turns = lock(&self.turns);
        turns.ended += 1;
        turns.failure = turns.failure.take().or(failure.cloned());
        self.advanced.notify_all();
    }

    /// Until the jobs so far have ended.
    pub fn wait(&self) {
        let issued = lock(&self.turns).issued;
        self.await_turn(issued);
    }

    /// Whether jobs are under way, or the failure of one.
    pub fn poll(&self) -> Result<bool> {
        let turns = lock(&self.turns);
        turns.failure.clone().map_or(Ok(turns.ended < turns.issued), Err)
    }
}

pub struct Job {
    /// The communicator whose ranks meet.
    pub comm: Arc<Comm>,
    /// One that the job completes, if that is another.
    pub child: Option<Arc<Comm>>,
    pub work: Box<dyn FnOnce() -> Result<()> + Send>,
    pub in_background: bool,
}

impl Job {
    /// A job on a communicator that is made already, or that the job itself makes.
    pub fn on(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Result<()> + Send + 'static) -> Job {
        let own = Arc::clone(&comm);
        Job { comm, child: None, work: Box::new(move || work(&own)), in_background: false }
    }

    /// A communicator that the job was to make keeps the reason.
    pub fn fail(&self, failure: &Failure) {
        _ = self.child.as_ref().unwrap_or(&self.comm).complete(Err(failure.clone()));
    }

    /// Takes the job's turn now, and gives the function that waits for it and does the work.
    pub fn queue(mut self) -> impl FnOnce() -> Result<()> + Send {
        let turn = self.comm.pending.issue();
        self.child.iter().for_each(|child| _ = child.pending.issue());
        move || {
            self.comm.pending.await_turn(turn);
            let outcome = without_panic(std::mem::replace(&mut self.work, Box::new(|| Ok(()))));
            let failure = outcome.as_ref().err().inspect(|failure| self.fail(failure));
            let unseen = failure.filter(|_| self.in_background).inspect(|it| log_warning(it));
            // The child's failure is its own, and leaves the parent usable.
            self.child.iter().for_each(|child| child.pending.end_turn(unseen));
            self.comm.pending.end_turn(unseen.filter(|_| self.child.is_none()));
            outcome
        }
    }
}

/// Runs the jobs side by side, since one thread may be driving ranks that wait for each other. It
/// returns when all have ended but those in the background.
pub fn run(mut jobs: Vec<Job>) -> Result<()> {
    if let [Job { in_background: false, .. }] = jobs[..] {
        return jobs.remove(0).queue()();
    }
    let start = |job: Job| {
        // The job takes its turn only once it has a thread, since a turn that never ends would hang.
        let (sender, receiver) =
            std::sync::mpsc::channel::<Box<dyn FnOnce() -> Result<()> + Send>>();
        let thread = std::thread::Builder::new().name("msccl-job".into());
        let thread =
            thread.spawn(move || receiver.recv().map_or(Ok(()), |work| work())).map_err(|cause| {
                Failure::new(Status::System, format_args!("cannot start a thread: {cause}"))
            });
        let awaited = thread.inspect_err(|failure| job.fail(failure))?;
        let awaited = (!job.in_background).then_some(awaited);
        let _ = sender.send(Box::new(job.queue()));
        Ok(awaited)
    };
    let threads: Vec<Result<_>> = jobs.into_iter().map(start).collect();
    let outcomes: Vec<_> = threads
        .into_iter()
        .map(|it| it?.map_or(Ok(()), |it| it.join().unwrap_or(Ok(()))))
        .collect();
    outcomes.into_iter().collect()
}
