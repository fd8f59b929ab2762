//! The all-to-alls whose shares differ in length, and dispatch and combine.

use crate::calls::{RawStream, call, or_refuse};
use crate::comm::{Comm, Handle};
use crate::group;
use crate::numbered::Numbered;
use crate::reductions::RawType;
use crate::status::{Failure, Out, Result, Status, entry, required, unsigned};
use msccl_base::lock;
use msccl_executor::internal::Refused;
use msccl_executor::{Address, Combine, DataType, DeviceCounts, Dispatch, Dispatcher};
use msccl_executor::{DispatcherConfig, Operation, Tokens};
use smallvec::SmallVec;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

/// A number for each rank.
pub type PerRank = Option<NonNull<usize>>;
/// A communicator's own.
pub type Dispatchers = Mutex<Numbered<Dispatcher>>;

/// One side of an uneven all-to-all: its buffer, its counts and its offsets.
pub type Side = (Address, PerRank, PerRank);

/// # Safety
/// Each list is null, or has an entry for each rank.
pub unsafe fn all_to_all_v(
    comm: &Comm,
    sent: Side,
    received: Side,
    dtype: DataType,
) -> Result<Operation> {
    let ranks = comm.get()?.ranks();
    let shares = |(_, counts, offsets): Side, [counts_name, offsets_name]: [&str; 2]| {
        let (offsets, counts) = (required(offsets, offsets_name)?, required(counts, counts_name)?);
        // SAFETY: as the caller promises.
        let share = |peer| unsafe { (offsets.add(peer).read(), counts.add(peer).read()) };
        Ok::<SmallVec<[_; 64]>, Failure>((0..ranks).map(share).collect())
    };
    let (to, from) =
        (shares(sent, ["sendcounts", "sdispls"])?, shares(received, ["recvcounts", "rdispls"])?);
    Ok(Operation::all_to_all_v(sent.0, &to, received.0, &from, dtype))
}

/// RCCL has deprecated the first spelling for the second.
macro_rules! all_to_all_v {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Address,
            sent_counts: PerRank,
            sent_offsets: PerRank,
            output: Address,
            received_counts: PerRank,
            received_offsets: PerRank,
            dtype: RawType,
            comm: Handle,
            stream: RawStream,
        ) -> Status {
            let name = (stringify!($name), Some(Refused::Collective));
            call(name, (dtype, comm, stream), |comm, dtype| {
                let sent = (input, sent_counts, sent_offsets);
                // SAFETY: the header asks this of the caller.
                unsafe { all_to_all_v(comm, sent, (output, received_counts, received_offsets), dtype) }
            })
        }
    )*};
}

all_to_all_v!(ncclAllToAllv ncclAlltoAllv);

fn optional(address: Address) -> Option<Address> {
    (address != 0).then_some(address)
}

#[unsafe(no_mangle)]
extern "C" fn mscclAllToAllvDevice(
    input: Address,
    input_rows: usize,
    sent_counts: Address,
    sent_offsets: Address,
    output: Address,
    capacity: usize,
    received_counts: Address,
    received_offsets: Address,
    row_elements: usize,
    dtype: RawType,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("mscclAllToAllvDevice", Some(Refused::Collective)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::all_to_all_v_device(&DeviceCounts {
            input,
            input_rows,
            sent_counts,
            sent_offsets: optional(sent_offsets),
            output,
            capacity,
            received_counts,
            received_offsets: optional(received_offsets),
            row_elements,
            dtype,
        }))
    })
}

/// `mscclDispatcherConfig_t`.
#[repr(C)]
struct RawConfig {
    size: usize,
    max_tokens: usize,
    capacity: usize,
    max_row_bytes: usize,
    max_scale_bytes: usize,
    experts: c_int,
    top_k: c_int,
    id_type: RawType,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mscclDispatcherCreate(
    config: Option<NonNull<RawConfig>>,
    comm: Handle,
    out: Out<c_int>,
    handle_bytes: Out<usize>,
) -> Status {
    entry("mscclDispatcherCreate", || {
        let (config, comm) = (required(config, "config")?, comm.find()?);
        let (out, handle_bytes) =
            (required(out, "dispatcher")?, required(handle_bytes, "handleBytes")?);
        // SAFETY: every version of the structure starts with its size.
        let (size, expected) = (unsafe { config.cast::<usize>().read() }, size_of::<RawConfig>());
        if size != expected {
            return Err(Failure::argument(format_args!(
                "`config.size` is {size}, and sizeof(mscclDispatcherConfig_t) is {expected}"
            )));
        }
        // SAFETY: it has the size that it says.
        let raw = unsafe { config.read() };
        let config = DispatcherConfig {
            max_tokens: raw.max_tokens,
            capacity: Some(raw.capacity).filter(|&it| it != 0),
            max_row_bytes: raw.max_row_bytes,
            max_scale_bytes: raw.max_scale_bytes,
            experts: unsigned(raw.experts, "config.experts")?,
            top_k: unsigned(raw.top_k, "config.topK")?,
            id_type: raw.id_type.get()?,
        };
        let dispatcher = Dispatcher::new(comm.get()?, &config)?;
        handle_bytes.write(dispatcher.handle_bytes());
        out.write(lock(&comm.dispatchers).insert(dispatcher)?);
        Ok(())
    })
}

fn unknown(handle: c_int) -> Failure {
    Failure::argument(format_args!("{handle} is not a dispatcher that this communicator made"))
}

fn own(comm: &Comm, handle: c_int) -> Result<Dispatcher> {
    lock(&comm.dispatchers).get(handle).cloned().ok_or_else(|| unknown(handle))
}

#[unsafe(no_mangle)]
extern "C" fn mscclDispatcherDestroy(dispatcher: c_int, comm: Handle) -> Status {
    entry("mscclDispatcherDestroy", || {
        let removed = lock(&comm.find()?.dispatchers).remove(dispatcher);
        removed.map(drop).ok_or_else(|| unknown(dispatcher))
    })
}

#[unsafe(no_mangle)]
extern "C" fn mscclDispatch(
    rows: Address,
    scales: Address,
    ids: Address,
    weights: Address,
    tokens: usize,
    row_bytes: usize,
    scale_bytes: usize,
    received_rows: Address,
    received_scales: Address,
    received_ids: Address,
    received_weights: Address,
    received_counts: Address,
    handle: Address,
    dispatcher: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    entry("mscclDispatch", || {
        let comm = comm.find()?;
        let place = (&*comm, Some(Refused::Collective), &stream);
        let dispatcher = or_refuse(place, || own(&comm, dispatcher))?;
        let operation = dispatcher.dispatch(&Dispatch {
            sent: Tokens { rows, scales, ids, weights },
            tokens,
            row_bytes,
            scale_bytes,
            has_weights: received_weights != 0,
            received: Tokens {
                rows: received_rows,
                scales: received_scales,
                ids: received_ids,
                weights: received_weights,
            },
            received_counts,
            handle,
        });
        // SAFETY: see `RawStream`.
        unsafe { group::enqueue(comm, operation, stream.get()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn mscclCombine(
    results: Address,
    weights: Address,
    output: Address,
    tokens: usize,
    row_elements: usize,
    dtype: RawType,
    handle: Address,
    dispatcher: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("mscclCombine", Some(Refused::Collective)), (dtype, comm, stream), |comm, dtype| {
        let weights = optional(weights);
        let call = Combine { results, weights, output, tokens, row_elements, dtype, handle };
        Ok(own(comm, dispatcher)?.combine(&call))
    })
}
