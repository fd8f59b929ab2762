//! The calls that make communicators. Inside a group they give the handle at once, and the ranks
//! meet when the group ends.

use crate::background::Job;
use crate::comm::{Comm, Handle, SLOTS};
use crate::config::{Config, Wishes};
use crate::status::{Failure, Out, Result, Status, entry, entry_with_status, required, unsigned};
use crate::{device, group};
use msccl_executor::internal::{Lifecycle, Start, id_at};
use msccl_executor::{Backend, Communicator, Device, Options, UniqueId};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// `ncclUniqueId`.
#[repr(C)]
pub struct RawId(pub [u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<RawId>) -> Status {
    entry("ncclGetUniqueId", || {
        let out = required(id, "uniqueId")?;
        let place = msccl_base::variables::get("NCCL_COMM_ID");
        out.write(RawId(place.map_or_else(UniqueId::new, |it| id_at(it.trim()))?.to_bytes()));
        Ok(())
    })
}

/// Gives `out` a handle to what `make` completes, or null if that fails before the call returns.
pub fn create<T>(
    out: &mut MaybeUninit<Handle>,
    non_blocking: bool,
    make: impl FnOnce(Arc<Comm>) -> Result<T>,
) -> Result<T> {
    let (handle, comm) = Handle::reserve(non_blocking)?;
    make(comm).inspect_err(|_| _ = handle.remove()).inspect(|_| _ = out.write(handle))
}

/// A caller that cleans up after a failure then finds no stray handle.
pub fn cleared<'a>(out: Out<'a, Handle>, name: &str) -> Result<&'a mut MaybeUninit<Handle>> {
    let out = required(out, name)?;
    out.write(Handle::NULL);
    Ok(out)
}

pub fn init(
    out: Out<Handle>,
    (rank, ranks): (c_int, c_int),
    ids: &[RawId],
    wishes: Result<Wishes>,
) -> Result<Status> {
    let out = cleared(out, "comm")?;
    let (rank, ranks) = (unsigned(rank, "rank")?, unsigned(ranks, "nranks")?);
    let ids = ids.iter().map(|id| Ok(UniqueId::from_bytes(&id.0)?)).collect::<Result<Vec<_>>>()?;
    let id = *ids.first().ok_or_else(|| Failure::argument("`nId` is 0"))?;
    // The device is that of this thread at this moment, not at the group's end.
    let prepared = wishes
        .clone()
        .and_then(|wishes| Ok((wishes.options(&Options::from_env()?), device::current()?)));
    let join = move |comm: &Comm| {
        let (options, device) = prepared.inspect_err(|failure| {
            Communicator::decline(&id, (rank, ranks), failure, &comm.interrupt)
        })?;
        // One id serves any number of ranks; the others would stay open in their makers.
        for spare in ids.iter().skip(1).filter(|_| rank == 0) {
            Communicator::decline(spare, (0, 1), &"the first id serves all ranks", &comm.interrupt);
        }
        let start = Start { options, interrupt: comm.interrupt.clone() };
        Ok(Communicator::start(&id, (rank, ranks), &device, &start)?)
    };
    let in_background = wishes.is_ok_and(|it| it.non_blocking(false));
    create(out, in_background, |comm| {
        group::meet(Job { in_background, ..Job::on(comm, |comm| comm.complete(join(comm))) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<Handle>, ranks: c_int, id: RawId, rank: c_int) -> Status {
    entry_with_status("ncclCommInitRank", || init(out, (rank, ranks), &[id], Ok(Wishes::default())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    out: Out<Handle>,
    ranks: c_int,
    id: RawId,
    rank: c_int,
    config: *const Config,
) -> Status {
    entry_with_status("ncclCommInitRankConfig", || {
        // SAFETY: the header asks this of the caller.
        init(out, (rank, ranks), &[id], unsafe { Wishes::read(config) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    out: Out<Handle>,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<std::ptr::NonNull<RawId>>,
    config: *const Config,
) -> Status {
    entry_with_status("ncclCommInitRankScalable", || {
        let (ids, id_count) = (required(ids, "commIds")?, unsigned(id_count, "nId")?);
        // SAFETY: the header asks this of the caller.
        let (ids, wishes) =
            unsafe { (std::slice::from_raw_parts(ids.as_ptr(), id_count), Wishes::read(config)) };
        init(out, (rank, ranks), ids, wishes)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    out: Option<std::ptr::NonNull<Handle>>,
    ranks: c_int,
    ordinals: *const c_int,
) -> Status {
    entry("ncclCommInitAll", || {
        let (out, ranks) = (required(out, "comms")?, unsigned(ranks, "ndev")?);
        if ranks > SLOTS {
            return Err(Failure::argument(format_args!("{ranks} ranks are too many")));
        }
        let backend = device::backend()?;
        let open = |rank: usize| {
            let ordinal = match ordinals.is_null() {
                true if backend == Backend::Cpu => 0,
                true => rank,
                // SAFETY: the list has an entry for each rank.
                false => unsigned(unsafe { ordinals.add(rank).read() }, "devlist")?,
            };
            Ok(Device::open(backend, ordinal)?)
        };
        let devices = (0..ranks).map(open).collect::<Result<Vec<_>>>()?;
        let communicators = Communicator::local(&devices, &Options::from_env()?)?;
        communicators.into_iter().enumerate().try_for_each(|(rank, communicator)| {
            // SAFETY: there is room for a handle for each rank.
            let out = unsafe { out.add(rank).cast().as_mut() };
            create(out, false, |comm| comm.complete(Ok(communicator)))
        })
    })
}
