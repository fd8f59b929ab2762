//! The calls that move data. A buffer comes as a pointer, and is only ever used as an address.

use crate::comm::{Comm, Handle};
use crate::group;
use crate::reductions::{RawOp, RawType};
use crate::status::{Result, Status, entry, unsigned};
use msccl_executor::internal::Refused;
use msccl_executor::{Address, DataType, Operation, Stream};
use std::ffi::{c_int, c_void};

/// A `cudaStream_t` or `hipStream_t`. Only C makes one, and by passing it vouches for the stream and
/// for the call's buffers.
#[repr(transparent)]
pub struct RawStream(*mut c_void);

impl RawStream {
    pub fn get(&self) -> Stream {
        // SAFETY: see above.
        unsafe { Stream::from_raw(self.0) }
    }
}

/// Where a collective of `count` elements has its place. One of no elements has none.
pub fn collective(count: usize) -> Option<Refused> {
    (count != 0).then_some(Refused::Collective)
}

/// Runs a part of a call that comes before the executor. If that fails, the call is counted as refused
/// in its `queue`, so that no peer takes this rank's next call for it.
#[inline]
pub fn or_refuse<T>(
    (comm, queue, stream): (&Comm, Option<Refused>, &RawStream),
    part: impl FnOnce() -> Result<T>,
) -> Result<T> {
    part().inspect_err(|failure| comm.refuse(queue, stream.get(), failure))
}

#[inline]
pub fn call(
    (name, queue): (&str, Option<Refused>),
    (dtype, comm, stream): (RawType, Handle, RawStream),
    describe: impl FnOnce(&Comm, DataType) -> Result<Operation>,
) -> Status {
    entry(name, || {
        let comm = comm.find()?;
        let operation = or_refuse((&comm, queue, &stream), || describe(&comm, dtype.get()?))?;
        // SAFETY: see `RawStream`.
        unsafe { group::enqueue(comm, operation, stream.get()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllReduce(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    op: RawOp,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclAllReduce", collective(count)), (dtype, comm, stream), |comm, dtype| {
        Ok(Operation::all_reduce(input, output, count, dtype, op.get(comm, dtype)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduceWithBias(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    op: RawOp,
    comm: Handle,
    stream: RawStream,
    bias: Address,
) -> Status {
    call(("ncclAllReduceWithBias", collective(count)), (dtype, comm, stream), |comm, dtype| {
        Ok(Operation::all_reduce_with_bias(input, output, bias, count, dtype, op.get(comm, dtype)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclReduceScatter(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    op: RawOp,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclReduceScatter", collective(count)), (dtype, comm, stream), |comm, dtype| {
        Ok(Operation::reduce_scatter(input, output, count, dtype, op.get(comm, dtype)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclReduce(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    op: RawOp,
    root: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclReduce", collective(count)), (dtype, comm, stream), |comm, dtype| {
        Ok(Operation::reduce(
            input,
            output,
            count,
            dtype,
            op.get(comm, dtype)?,
            unsigned(root, "root")?,
        ))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllGather(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclAllGather", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::all_gather(input, output, count, dtype))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAlltoAll(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclAlltoAll", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::all_to_all(input, output, count, dtype))
    })
}

/// RCCL's spelling.
#[unsafe(no_mangle)]
extern "C" fn ncclAllToAll(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclAllToAll", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::all_to_all(input, output, count, dtype))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclBroadcast(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    root: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclBroadcast", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::broadcast(input, output, count, dtype, unsigned(root, "root")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclBcast(
    buffer: Address,
    count: usize,
    dtype: RawType,
    root: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclBcast", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::broadcast(buffer, buffer, count, dtype, unsigned(root, "root")?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGather(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    root: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclGather", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::gather(input, output, count, dtype, unsigned(root, "root")?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclScatter(
    input: Address,
    output: Address,
    count: usize,
    dtype: RawType,
    root: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(("ncclScatter", collective(count)), (dtype, comm, stream), |_, dtype| {
        Ok(Operation::scatter(input, output, count, dtype, unsigned(root, "root")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    buffer: Address,
    count: usize,
    dtype: RawType,
    peer: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(
        ("ncclSend", peer.try_into().ok().map(Refused::Send)),
        (dtype, comm, stream),
        |_, dtype| Ok(Operation::send(buffer, count, dtype, unsigned(peer, "peer")?)),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    buffer: Address,
    count: usize,
    dtype: RawType,
    peer: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    call(
        ("ncclRecv", peer.try_into().ok().map(Refused::Receive)),
        (dtype, comm, stream),
        |_, dtype| Ok(Operation::receive(buffer, count, dtype, unsigned(peer, "peer")?)),
    )
}
