//! The collectives that take an `ncclCollConfig_t` last, and are otherwise the plain ones.

use crate::calls::{self, RawStream};
use crate::comm::Handle;
use crate::config::CallConfig;
use crate::reductions::{RawOp, RawType};
use crate::status::{Result, Status, entry};
use msccl_devices::DeviceInternals;
use msccl_executor::Address;
use std::ffi::c_int;

/// The launch's event is recorded just before it, as NCCL does where CUDA cannot do better.
///
/// # Safety
/// As for [`CallConfig::read`].
unsafe fn apply(
    config: *const CallConfig,
    count: usize,
    comm: Handle,
    stream: &RawStream,
) -> Result<()> {
    let comm = comm.find()?;
    calls::or_refuse((&comm, calls::collective(count), stream), || {
        // SAFETY: as the caller promises.
        let Some(event) = (unsafe { CallConfig::read(config) })? else { return Ok(()) };
        let gpu = comm.get()?.device().driver().gpu();
        Ok(gpu.map_or(Ok(()), |gpu| gpu.record(event, stream.get()))?)
    })
}

macro_rules! configured {
    ($($name:ident = $plain:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Address,
            output: Address,
            count: usize,
            dtype: RawType,
            $($argument: $type,)*
            comm: Handle,
            stream: RawStream,
            config: *const CallConfig,
        ) -> Status {
            // SAFETY: the header asks this of the caller.
            match entry(stringify!($name), || unsafe { apply(config, count, comm, &stream) }) {
                Status::Success => calls::$plain(input, output, count, dtype, $($argument,)* comm, stream),
                refusal => refusal,
            }
        }
    )*};
}

configured! {
    ncclAllReduceConfig = ncclAllReduce(op: RawOp);
    ncclReduceScatterConfig = ncclReduceScatter(op: RawOp);
    ncclReduceConfig = ncclReduce(op: RawOp, root: c_int);
    ncclAllGatherConfig = ncclAllGather();
    ncclAlltoAllConfig = ncclAlltoAll();
    ncclBroadcastConfig = ncclBroadcast(root: c_int);
    ncclGatherConfig = ncclGather(root: c_int);
    ncclScatterConfig = ncclScatter(root: c_int);
}
