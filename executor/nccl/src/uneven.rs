//! The all-to-alls whose shares differ in length.

use crate::calls::{RawStream, call};
use crate::comm::{Comm, Handle};
use crate::reductions::RawType;
use crate::status::{Failure, Result, Status, required};
use msccl_executor::internal::Refused;
use msccl_executor::{Address, DataType, DeviceCounts, Operation};
use smallvec::SmallVec;
use std::ptr::NonNull;

/// A number for each rank.
pub type PerRank = Option<NonNull<usize>>;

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

pub fn optional(address: Address) -> Option<Address> {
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
