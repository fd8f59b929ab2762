//! RCCL's calls that load a schedule and run it by its handle.

use crate::calls::{RawStream, call, collective};
use crate::comm::Handle;
use crate::numbered::Numbered;
use crate::reductions::{RawOp, RawType};
use crate::status::{Failure, Out, Result, Status, entry, required};
use crate::uneven::{PerRank, all_to_all_v};
use msccl_executor::internal::Refused;
use msccl_executor::{Address, Algorithm, Operation};
use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

struct Loaded {
    path: String,
    /// Loading names no communicator, so a source is compiled again for each rank count it meets.
    compiled: Vec<Algorithm>,
}

static LOADED: RwLock<Numbered<Loaded>> = RwLock::new(Numbered::new());

fn loaded() -> RwLockWriteGuard<'static, Numbered<Loaded>> {
    LOADED.write().unwrap_or_else(PoisonError::into_inner)
}

fn unknown(handle: c_int) -> Failure {
    Failure::argument(format_args!("{handle} is not the handle of a loaded algorithm"))
}

fn find(handle: c_int, ranks: usize) -> Result<Algorithm> {
    let fitting = |it: &Loaded| it.compiled.iter().find(|it| it.ranks() == ranks).cloned();
    let known = LOADED.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(algorithm) = known.get(handle).and_then(fitting) {
        return Ok(algorithm);
    }
    drop(known);
    let mut all = loaded();
    let it = all.get_mut(handle).ok_or_else(|| unknown(handle))?;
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
        out.write(loaded().insert(Loaded { path, compiled })?);
        Ok(())
    })
}

/// Where a schedule moves equal shares, lists may only say the same: they are null, or give each rank
/// `count` elements in the order of the ranks.
///
/// # Safety
/// Each list is null, or has an entry for each rank.
unsafe fn check_even(lists: [(&str, PerRank, bool); 4], count: usize, ranks: usize) -> Result<()> {
    for (name, list, are_offsets) in lists {
        for (peer, list) in (0..ranks).filter_map(|peer| Some((peer, list?))) {
            // SAFETY: as the caller promises.
            let given = unsafe { list.add(peer).read() };
            let even = if are_offsets { peer.wrapping_mul(count) } else { count };
            if given != even {
                return Err(Failure::argument(format_args!(
                    "`{name}[{peer}]` is {given}, but this call moves equal shares, which makes it {even}; only an all-to-all with all four lists takes uneven ones"
                )));
            }
        }
    }
    Ok(())
}

/// RCCL passes a peer for its own sends and receives. No schedule has one.
#[unsafe(no_mangle)]
unsafe extern "C" fn mscclRunAlgo(
    input: Address,
    sent_counts: PerRank,
    sent_offsets: PerRank,
    output: Address,
    received_counts: PerRank,
    received_offsets: PerRank,
    count: usize,
    dtype: RawType,
    root: c_int,
    _peer: c_int,
    op: RawOp,
    handle: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    let lists = [
        ("sendcounts", sent_counts, false),
        ("sdispls", sent_offsets, true),
        ("recvcounts", received_counts, false),
        ("rdispls", received_offsets, true),
    ];
    let has_lists = lists.iter().all(|it| it.1.is_some());
    let queue = if has_lists { Some(Refused::Collective) } else { collective(count) };
    call(("mscclRunAlgo", queue), (dtype, comm, stream), |comm, dtype| {
        let algorithm = find(handle, comm.get()?.ranks())?;
        if algorithm.is_all_to_all() && has_lists {
            let (sent, received) =
                ((input, sent_counts, sent_offsets), (output, received_counts, received_offsets));
            // SAFETY: the header asks this of the caller.
            return Ok(unsafe { all_to_all_v(comm, sent, received, dtype) }?.along(&algorithm));
        }
        // SAFETY: the header asks this of the caller.
        unsafe { check_even(lists, count, algorithm.ranks()) }?;
        if let Some(own) =
            algorithm.shape().collective.root().filter(|it| Ok(it.index()) != root.try_into())
        {
            return Err(Failure::argument(format_args!(
                "`root` is {root}, but {algorithm:?} has root {}",
                own.index()
            )));
        }
        Ok(Operation::run(&algorithm, input, output, count, dtype, op.get(comm, dtype)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn mscclUnloadAlgo(handle: c_int) -> Status {
    entry("mscclUnloadAlgo", || {
        let unloaded = loaded().remove(handle);
        unloaded.map(drop).ok_or_else(|| unknown(handle))
    })
}
