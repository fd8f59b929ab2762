//! The calls that ask about a communicator, and those that pause or end it.

use crate::background::Job;
use crate::comm::{Comm, Handle};
use crate::group;
use crate::status::{Failure, Out, Result, Status, entry, entry_with_status, required};
use msccl_executor::Communicator;
use msccl_executor::internal::Lifecycle;
use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

const SUSPEND_MEMORY: c_int = 1;

fn query(comm: Handle, out: Out<c_int>, ask: fn(&Communicator) -> usize) -> Result<()> {
    required(out, "the place for the answer")?.write(ask(comm.find()?.get()?) as c_int);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Handle, out: Out<c_int>) -> Status {
    entry("ncclCommCount", || query(comm, out, Communicator::ranks))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Handle, out: Out<c_int>) -> Status {
    entry("ncclCommUserRank", || query(comm, out, Communicator::rank))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Handle, out: Out<c_int>) -> Status {
    entry("ncclCommCuDevice", || query(comm, out, |it| it.device().ordinal()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Handle, out: Out<Status>) -> Status {
    entry("ncclCommGetAsyncError", || {
        let (comm, out) = (comm.find()?, required(out, "asyncError")?);
        out.write(state(&comm).unwrap_or_else(|failure| {
            failure.remember();
            failure.status
        }));
        Ok(())
    })
}

/// As in NCCL, a revoked communicator is at rest, whatever became of its calls.
fn state(comm: &Comm) -> Result<Status> {
    if comm.is_revoked.load(SeqCst) {
        return Ok(Status::Success);
    }
    if comm.pending.poll()? {
        return Ok(Status::InProgress);
    }
    Ok(comm.ready()?.poll().map(|()| Status::Success)?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommMemStats(comm: Handle, stat: c_int, out: Out<u64>) -> Status {
    entry("ncclCommMemStats", || {
        let memory = comm.find()?.get()?.memory_use();
        let stats = [
            memory.suspendable,
            memory.is_suspended.into(),
            memory.persistent,
            memory.suspendable + memory.persistent,
        ];
        let value = stats
            .get(stat as usize)
            .ok_or_else(|| Failure::argument(format_args!("{stat} is not a statistic")))?;
        required(out, "value")?.write(*value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSuspend(comm: Handle, flags: c_int) -> Status {
    entry_with_status("ncclCommSuspend", || match flags {
        // With no flag there is nothing to release.
        0 => comm.find().map(|_| Status::Success),
        SUSPEND_MEMORY => group::meet(Job::on(comm.find()?, |comm| Ok(comm.ready()?.suspend()?))),
        _ => Err(Failure::argument(format_args!("`flags` is {flags}, not NCCL_SUSPEND_MEM"))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommResume(comm: Handle) -> Status {
    entry_with_status("ncclCommResume", || {
        group::meet(Job::on(comm.find()?, |comm| Ok(comm.ready()?.resume()?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: Handle) -> Status {
    entry_with_status("ncclCommFinalize", || {
        if handle == Handle::NULL || handle.is_inherited() {
            return Ok(Status::Success);
        }
        let comm = handle.find()?;
        group::meet(Job {
            in_background: comm.non_blocking,
            ..Job::on(comm, |comm| Ok(comm.ready()?.synchronize()?))
        })
    })
}

pub fn revoke(comm: &Comm) -> Result<()> {
    let communicator = comm.get()?;
    comm.is_revoked.store(true, SeqCst);
    Ok(communicator.revoke()?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> Status {
    entry("ncclCommRevoke", || match flags {
        0 if comm == Handle::NULL => Ok(()),
        0 => revoke(&*comm.find()?),
        _ => Err(Failure::argument(format_args!("`revokeFlags` is {flags}, not 0"))),
    })
}

/// As in NCCL, and as with `free`, null is no error. A forked child's destructors may end its parent's
/// communicators, which is left to the parent.
fn end(handle: Handle, abort: bool) -> Result<()> {
    if handle == Handle::NULL || handle.is_inherited() {
        return Ok(());
    }
    let comm = handle.remove()?;
    if abort {
        comm.interrupt.abort();
        comm.ready().into_iter().for_each(Communicator::abort);
    }
    // In a group, a job may wait for one that the group's end starts.
    if !group::is_open() {
        comm.pending.wait();
    }
    group::release(comm)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Handle) -> Status {
    entry("ncclCommDestroy", || end(comm, false))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> Status {
    entry("ncclCommAbort", || end(comm, true))
}
