//! RCCL's calls that load a schedule and run it by its handle.

use crate::calls::{RawStream, call};
use crate::comm::Handle;
use crate::reductions::{RawOp, RawType};
use crate::status::{Failure, Out, Result, Status, entry, required};
use msccl_executor::{Address, Algorithm, Operation};
use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

struct Loaded {
    path: String,
    /// Loading names no communicator, so a source is compiled again for each rank count it meets.
    compiled: Vec<Algorithm>,
}

/// A handle is an index. None is used twice.
static LOADED: RwLock<Vec<Option<Loaded>>> = RwLock::new(Vec::new());

fn loaded() -> RwLockWriteGuard<'static, Vec<Option<Loaded>>> {
    LOADED.write().unwrap_or_else(PoisonError::into_inner)
}

fn unknown(handle: c_int) -> Failure {
    Failure::argument(format_args!("{handle} is not the handle of a loaded algorithm"))
}

fn find(handle: c_int, ranks: usize) -> Result<Algorithm> {
    let fitting = |it: &Loaded| it.compiled.iter().find(|it| it.ranks() == ranks).cloned();
    let known = LOADED.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(algorithm) = known.get(handle as usize).and_then(|it| fitting(it.as_ref()?)) {
        return Ok(algorithm);
    }
    drop(known);
    let mut all = loaded();
    let it =
        all.get_mut(handle as usize).and_then(Option::as_mut).ok_or_else(|| unknown(handle))?;
    if let Some(algorithm) = fitting(it) {
        return Ok(algorithm);
    }
    let algorithm = Algorithm::load(&it.path, Some(ranks))?;
    if algorithm.ranks() != ranks {
        return Err(Failure::usage(format_args!("{algorithm:?} cannot run on {ranks}")));
    }
    it.compiled.push(algorithm.clone());
    Ok(algorithm)
}

/// The proof covers all ranks, so it does not matter which one asks.
#[unsafe(no_mangle)]
unsafe extern "C" fn mscclLoadAlgo(
    path: Option<NonNull<c_char>>,
    out: Out<c_int>,
    _rank: c_int,
) -> Status {
    entry("mscclLoadAlgo", || {
        let (path, out) = (required(path, "path")?, required(out, "handle")?);
        // SAFETY: the path is a C string.
        let path = unsafe { CStr::from_ptr(path.as_ptr()) }.to_str();
        let path = path.map_err(|_| Failure::argument("the path is not UTF-8"))?.to_owned();
        let compiled = vec![Algorithm::load(&path, None)?];
        let mut all = loaded();
        out.write(all.len() as c_int);
        all.push(Some(Loaded { path, compiled }));
        Ok(())
    })
}

/// As in RCCL, the schedule alone says what goes where: the lists, the root and the peer do nothing.
#[unsafe(no_mangle)]
extern "C" fn mscclRunAlgo(
    input: Address,
    _sent_counts: *const usize,
    _sent_offsets: *const usize,
    output: Address,
    _received_counts: *const usize,
    _received_offsets: *const usize,
    count: usize,
    dtype: RawType,
    _root: c_int,
    _peer: c_int,
    op: RawOp,
    handle: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call("mscclRunAlgo", (dtype, comm, stream), |comm, dtype| {
        let algorithm = find(handle, comm.get()?.ranks())?;
        Ok(Operation::run(&algorithm, input, output, count, dtype, op.get(comm, dtype)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn mscclUnloadAlgo(handle: c_int) -> Status {
    entry("mscclUnloadAlgo", || {
        let unloaded = loaded().get_mut(handle as usize).and_then(Option::take);
        unloaded.map(drop).ok_or_else(|| unknown(handle))
    })
}
