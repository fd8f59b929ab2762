//! Groups. They belong to a thread and nest; the outermost end does what was recorded in them.

use crate::background::{self, Job};
use crate::comm::Comm;
use crate::status::{Failure, Result, Status, entry_with_status};
use msccl_executor::internal::Refused;
use msccl_executor::{Communicator, Group, Operation, Stream};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

#[derive(Default)]
struct Recorded {
    jobs: Vec<Job>,
    calls: SmallVec<[(Arc<Comm>, Operation, Stream); 16]>,
    released: Vec<Arc<Comm>>,
    failure: Option<Failure>,
}

// Without destructors, these still work while a process exits. Between groups they own nothing.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static RECORDED: ManuallyDrop<RefCell<Recorded>> = ManuallyDrop::default();
}

fn recorded<T>(change: impl FnOnce(&mut Recorded) -> T) -> T {
    RECORDED.with(|group| change(&mut group.borrow_mut()))
}

pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Enqueues a call now, or when the open group ends.
///
/// # Safety
/// As for [`msccl_executor::Communicator::enqueue`].
#[inline]
pub unsafe fn enqueue(comm: Arc<Comm>, operation: Operation, stream: Stream) -> Result<()> {
    let communicator = comm.get()?;
    if is_open() {
        recorded(|group| group.calls.push((comm, operation, stream)));
        return Ok(());
    }
    // SAFETY: as the caller promises.
    Ok(unsafe { communicator.enqueue(&operation, stream) }?)
}

/// Starts `job` now, or beside the others when the open group ends. The status says whether it is
/// still in progress.
pub fn meet(job: Job) -> Result<Status> {
    if !is_open() {
        return start_jobs(vec![job]);
    }
    recorded(|group| group.jobs.push(job));
    Ok(Status::Success)
}

fn start_jobs(jobs: Vec<Job>) -> Result<Status> {
    let status =
        if jobs.iter().any(|it| it.in_background) { Status::InProgress } else { Status::Success };
    background::run(jobs).map(|()| status)
}

/// Freeing GPU memory waits for every running kernel, so a group first aborts all that it names.
pub fn release(comm: Arc<Comm>) -> Result<()> {
    if !is_open() {
        return finish(&[comm]);
    }
    recorded(|group| group.released.push(comm));
    Ok(())
}

/// Waits for the calls of communicators that are about to end. It gives the error of one that has
/// failed without the program's knowing, since nothing could be asked later.
fn finish(released: &[Arc<Comm>]) -> Result<()> {
    let outcomes = released.iter().flat_map(|it| it.ready()).map(Communicator::finish);
    Ok(outcomes.fold(Ok(()), std::result::Result::and)?)
}

/// The open group, if any, will enqueue nothing, and its end gives this failure.
pub fn spoil(failure: Failure) {
    if is_open() {
        recorded(|group| _ = group.failure.get_or_insert(failure));
    }
}

/// Forgets the calls of the open group. They were never meant to run, so they count as no refusals.
pub fn discard_calls() {
    recorded(|group| group.calls.clear());
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

pub fn end() -> Result<Status> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| Failure::usage("no group is open"))?;
    DEPTH.set(depth);
    if depth > 0 {
        return Ok(Status::Success);
    }
    let mut group = recorded(std::mem::take);
    let released = std::mem::take(&mut group.released);
    let status = run(group);
    let finished = finish(&released);
    status.and_then(|status| finished.map(|()| status))
}

fn run(Recorded { jobs, calls, failure, .. }: Recorded) -> Result<Status> {
    let mut group = Group::new();
    let fill = || {
        if let Some(failure) = failure {
            jobs.iter().for_each(|job| job.fail(&failure));
            return Err(failure);
        }
        let status = if jobs.is_empty() { Status::Success } else { start_jobs(jobs)? };
        for (comm, operation, stream) in &calls {
            group.push(comm.get()?, operation.clone(), *stream);
        }
        Ok(status)
    };
    let status = { fill }().inspect_err(|failure| {
        for (comm, operation, stream) in &calls {
            comm.refuse(Refused::of(operation), *stream, failure);
        }
    })?;
    // SAFETY: the callers of `enqueue` promised it.
    unsafe { group.submit() }?;
    Ok(status)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    start();
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    entry_with_status("ncclGroupEnd", end)
}
