//! Groups. They belong to a thread and nest; the outermost end does what was recorded in them.

use crate::comm::Comm;
use crate::status::{Failure, Result, Status, entry, without_panic};
use msccl_executor::{Group, Operation, Stream};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// Host work that waits for other ranks, which the same thread may be driving.
type Errand = Box<dyn FnOnce(&Comm) -> Result<()> + Send>;

#[derive(Default)]
struct Recorded {
    /// Those of one communicator, in order.
    errands: Vec<(Arc<Comm>, Vec<Errand>)>,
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

fn is_open() -> bool {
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

/// Runs `errand` now, or beside those of other communicators when the open group ends.
pub fn meet(
    comm: Arc<Comm>,
    errand: impl FnOnce(&Comm) -> Result<()> + Send + 'static,
) -> Result<()> {
    if !is_open() {
        return errand(&comm);
    }
    recorded(|Recorded { errands, .. }| {
        match errands.iter_mut().find(|it| Arc::ptr_eq(&it.0, &comm)) {
            Some((_, earlier)) => earlier.push(Box::new(errand)),
            None => errands.push((comm, vec![Box::new(errand)])),
        }
    });
    Ok(())
}

/// Freeing GPU memory waits for every running kernel, so a group first aborts all that it names.
pub fn release(comm: Arc<Comm>) {
    if is_open() {
        recorded(|group| group.released.push(comm));
    }
}

/// The open group, if any, will enqueue nothing, and its end gives this failure.
pub fn spoil(failure: Failure) {
    if is_open() {
        recorded(|group| _ = group.failure.get_or_insert(failure));
    }
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

pub fn end() -> Result<()> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| Failure::usage("no group is open"))?;
    DEPTH.set(depth);
    if depth > 0 {
        return Ok(());
    }
    let Recorded { errands, calls, released: _released, failure } = recorded(std::mem::take);
    if let Some(failure) = failure {
        // Those that it was to make keep the reason; the others are complete already.
        errands.iter().for_each(|(comm, _)| _ = comm.complete(Err(failure.clone())));
        return Err(failure);
    }
    run_together(errands)?;
    let mut group = Group::new();
    for (comm, operation, stream) in &calls {
        group.push(comm.get()?, operation.clone(), *stream);
    }
    // SAFETY: the callers of `enqueue` promised it.
    Ok(unsafe { group.submit() }?)
}

fn run_together(errands: Vec<(Arc<Comm>, Vec<Errand>)>) -> Result<()> {
    if errands.is_empty() {
        return Ok(());
    }
    std::thread::scope(|scope| {
        let start = |(comm, errands): (Arc<Comm>, Vec<Errand>)| {
            let run = move || without_panic(|| errands.into_iter().try_for_each(|it| it(&comm)));
            std::thread::Builder::new().spawn_scoped(scope, run).map_err(|cause| {
                Failure::new(Status::System, format_args!("cannot start a thread: {cause}"))
            })
        };
        let threads: Vec<_> = errands.into_iter().map(start).collect();
        threads.into_iter().try_for_each(|thread| {
            thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    start();
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    entry("ncclGroupEnd", end)
}
