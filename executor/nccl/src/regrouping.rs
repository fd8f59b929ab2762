//! The calls that make a communicator from another. As in NCCL, they give `ncclSuccess` even if the
//! new one is non-blocking and has yet to start.

use crate::background::Job;
use crate::comm::{Comm, Handle};
use crate::config::{Config, Wishes};
use crate::creation::{RawId, cleared, create, init};
use crate::group;
use crate::status::{Failure, Out, Result, Status, entry, entry_with_status, required, unsigned};
use msccl_base::lock;
use msccl_executor::internal::{Lifecycle, Start};
use msccl_executor::{Communicator, UniqueId};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Gives `out` the communicator that `make` derives from `parent`.
fn derive(
    (parent, wishes): (Arc<Comm>, Wishes),
    out: &mut MaybeUninit<Handle>,
    make: impl FnOnce(&Communicator, &Start) -> Result<Communicator> + Send + 'static,
) -> Result<()> {
    create(out, wishes.non_blocking(parent.non_blocking), |child| {
        let (in_background, made) = (child.non_blocking, Arc::clone(&child));
        let job = Job::on(parent, move |parent| {
            let parent = parent.ready()?;
            let start = Start {
                options: wishes.options(parent.options()),
                interrupt: made.interrupt.clone(),
            };
            made.complete(make(parent, &start))
        });
        group::meet(Job { child: Some(child), in_background, ..job }).map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: Handle,
    color: c_int,
    key: c_int,
    out: Out<Handle>,
    config: *const Config,
) -> Status {
    entry("ncclCommSplit", || {
        let (out, parent) = (cleared(out, "newcomm")?, parent.find()?);
        // SAFETY: the header asks this of the caller.
        let wishes = unsafe { Wishes::read(config) }?;
        if color == NO_COLOR {
            let in_background = parent.non_blocking;
            let job =
                Job::on(parent, move |parent| Ok(parent.ready()?.split(None, key).map(drop)?));
            return group::meet(Job { in_background, ..job }).map(drop);
        }
        derive((parent, wishes), out, move |parent, start| {
            let child = parent.split_with(Some(color as u32), key, start)?;
            child.ok_or_else(|| Failure::new(Status::Internal, "a split gave no communicator"))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    parent: Handle,
    excluded: Option<NonNull<c_int>>,
    count: c_int,
    out: Out<Handle>,
    config: *const Config,
    flags: c_int,
) -> Status {
    entry("ncclCommShrink", || {
        let (out, parent) = (cleared(out, "newcomm")?, parent.find()?);
        let (excluded, count) =
            (required(excluded, "excludeRanksList")?, unsigned(count, "excludeRanksCount")?);
        // SAFETY: the header asks this of the caller.
        let (excluded, wishes) = unsafe {
            (std::slice::from_raw_parts(excluded.as_ptr(), count), Wishes::read(config)?)
        };
        let excluded = excluded
            .iter()
            .map(|&it| unsigned(it, "an excluded rank"))
            .collect::<Result<Vec<_>>>()?;
        match flags {
            0 => {}
            SHRINK_ABORT => crate::lifetime::revoke(&parent)?,
            _ => {
                return Err(Failure::argument(format_args!(
                    "`shrinkFlags` is {flags}, not 0 or 1"
                )));
            }
        }
        derive((parent, wishes), out, move |parent, start| Ok(parent.shrink(&excluded, start)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: Handle, out: Out<RawId>) -> Status {
    entry("ncclCommGetUniqueId", || {
        let (comm, out, id) = (comm.find()?, required(out, "uniqueId")?, UniqueId::new()?);
        *lock(&comm.growth_id) = Some(id);
        out.write(RawId(id.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGrow(
    parent: Handle,
    ranks: c_int,
    id: Option<&RawId>,
    rank: c_int,
    out: Out<Handle>,
    config: *const Config,
) -> Status {
    entry_with_status("ncclCommGrow", || {
        // SAFETY: the header asks this of the caller.
        let wishes = unsafe { Wishes::read(config) };
        if parent == Handle::NULL {
            return init(
                out,
                (rank, ranks),
                std::slice::from_ref(required(id, "uniqueId")?),
                wishes,
            );
        }
        let (out, parent, ranks) =
            (cleared(out, "newcomm")?, parent.find()?, unsigned(ranks, "nRanks")?);
        if rank != -1 && usize::try_from(rank) != Ok(parent.get()?.rank()) {
            return Err(Failure::argument(format_args!(
                "`rank` is {rank}, not -1: an existing rank keeps its number"
            )));
        }
        let id = id
            .map(|it| UniqueId::from_bytes(&it.0))
            .transpose()?
            .or(lock(&parent.growth_id).take());
        derive((parent, wishes?), out, move |parent, start| Ok(parent.grow(id, ranks, start)?))?;
        Ok(Status::Success)
    })
}
