//! The calls that make communicators. Inside a group they give the handle at once, and the ranks
//! meet when the group ends.

use crate::comm::{Comm, Handle, SLOTS};
use crate::config::{Config, Wishes};
use crate::status::{Failure, Out, Result, Status, entry, required, unsigned};
use crate::{device, group};
use msccl_executor::{Backend, Communicator, Device, UniqueId};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

const NO_COLOR: c_int = -1;

/// `ncclUniqueId`.
#[repr(C)]
struct RawId([u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<RawId>) -> Status {
    entry("ncclGetUniqueId", || {
        required(id, "uniqueId")?.write(RawId(UniqueId::new()?.to_bytes()));
        Ok(())
    })
}

/// Gives `out` a handle to what `make` completes, or null if that fails before the call returns.
fn create(out: &mut MaybeUninit<Handle>, make: impl FnOnce(Arc<Comm>) -> Result<()>) -> Result<()> {
    let (handle, comm) = Handle::reserve()?;
    make(comm).inspect_err(|_| _ = handle.remove())?;
    out.write(handle);
    Ok(())
}

/// A caller that cleans up after a failure then finds no stray handle.
fn cleared<'a>(out: Out<'a, Handle>, name: &str) -> Result<&'a mut MaybeUninit<Handle>> {
    let out = required(out, name)?;
    out.write(Handle::NULL);
    Ok(out)
}

fn init(
    out: Out<Handle>,
    (rank, ranks): (c_int, c_int),
    ids: &[RawId],
    wishes: Result<Wishes>,
) -> Result<()> {
    let out = cleared(out, "comm")?;
    let (rank, ranks) = (unsigned(rank, "rank")?, unsigned(ranks, "nranks")?);
    let ids = ids.iter().map(|id| Ok(UniqueId::from_bytes(&id.0)?)).collect::<Result<Vec<_>>>()?;
    let id = *ids.first().ok_or_else(|| Failure::argument("`nId` is 0"))?;
    // The device is that of this thread at this moment, not at the group's end.
    let prepared = wishes.and_then(|wishes| Ok((wishes.options()?, device::current()?)));
    let join = move || {
        let (options, device) =
            prepared.inspect_err(|failure| Communicator::decline(&id, rank, ranks, failure))?;
        // One id serves any number of ranks; the threads behind the others would wait for ever.
        for spare in ids.iter().skip(1).filter(|_| rank == 0) {
            Communicator::decline(spare, 0, 1, &"the first id serves all ranks");
        }
        Ok(Communicator::join(&id, rank, ranks, &device, &options)?)
    };
    create(out, |comm| group::meet(comm, |comm| comm.complete(join())))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<Handle>, ranks: c_int, id: RawId, rank: c_int) -> Status {
    entry("ncclCommInitRank", || init(out, (rank, ranks), &[id], Ok(Wishes::default())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    out: Out<Handle>,
    ranks: c_int,
    id: RawId,
    rank: c_int,
    config: *const Config,
) -> Status {
    entry("ncclCommInitRankConfig", || {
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
    entry("ncclCommInitRankScalable", || {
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
        let communicators = Communicator::local(&devices, &Wishes::default().options()?)?;
        communicators.into_iter().enumerate().try_for_each(|(rank, communicator)| {
            // SAFETY: there is room for a handle for each rank.
            let out = unsafe { out.add(rank).cast().as_mut() };
            create(out, |comm| comm.complete(Ok(communicator)))
        })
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
        unsafe { Wishes::read(config) }?;
        let color = (color != NO_COLOR).then_some(color as u32);
        let split = move |parent: &Comm| Ok(parent.get()?.split(color, key)?);
        if color.is_none() {
            return group::meet(parent, move |parent| split(parent).map(drop));
        }
        create(out, |child| {
            group::meet(parent, move |parent| {
                split(parent).transpose().map_or(Ok(()), |outcome| child.complete(outcome))
            })
        })
    })
}
