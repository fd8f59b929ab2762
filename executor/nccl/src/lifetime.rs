//! The calls that ask about a communicator, and those that end it.

use crate::comm::Handle;
use crate::group;
use crate::status::{Out, Result, Status, entry, required};
use msccl_executor::Communicator;
use std::ffi::c_int;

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
        let failure = comm.get().and_then(|it| Ok(it.check()?)).err();
        out.write(failure.inspect(|it| it.remember()).map_or(Status::Success, |it| it.status));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Handle) -> Status {
    entry("ncclCommFinalize", || match comm {
        Handle::NULL => Ok(()),
        _ => group::meet(comm.find()?, |comm| Ok(comm.get()?.synchronize()?)),
    })
}

/// As in NCCL, and as with `free`, null is no error.
fn end(handle: Handle, abort: bool) -> Result<()> {
    if handle != Handle::NULL {
        let comm = handle.remove()?;
        if abort && let Ok(communicator) = comm.get() {
            communicator.abort();
        }
        group::release(comm);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Handle) -> Status {
    entry("ncclCommDestroy", || end(comm, false))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> Status {
    entry("ncclCommAbort", || end(comm, true))
}
