//! Dispatch and combine.

use crate::calls::{RawStream, or_refuse};
use crate::comm::{Comm, Handle};
use crate::group;
use crate::numbered::Numbered;
use crate::reductions::RawType;
use crate::status::{Failure, Out, Result, Status, entry, required, unsigned};
use crate::uneven::optional;
use msccl_base::lock;
use msccl_executor::internal::Refused;
use msccl_executor::{Address, Combine, Crossing, Dispatch, Dispatcher, DispatcherConfig};
use msccl_executor::{Operation, RowLayout, Tokens};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

/// A communicator's own.
pub type Dispatchers = Mutex<Numbered<Dispatcher>>;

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

/// `mscclDispatcherOptions_t`.
#[repr(C)]
#[derive(Default)]
struct DispatcherOptions {
    size: usize,
    slots_per_rank: usize,
    alignment: usize,
    crossing: c_int,
}

/// `mscclExpertOptions_t`.
#[repr(C)]
#[derive(Default)]
struct CallOptions {
    size: usize,
    slots: Address,
    grouped_rows: usize,
    received_offsets: Address,
    send_only: c_int,
}

/// # Safety
/// The structure starts with its size, as every version of each of these does.
unsafe fn read_sized<T>(structure: NonNull<T>, [name, type_name]: [&str; 2]) -> Result<T> {
    // SAFETY: as the caller promises.
    let (size, expected) = (unsafe { structure.cast::<usize>().read() }, size_of::<T>());
    if size != expected {
        return Err(Failure::argument(format_args!(
            "`{name}.size` is {size}, and sizeof({type_name}) is {expected}"
        )));
    }
    // SAFETY: it has the size that it says.
    Ok(unsafe { structure.read() })
}

/// # Safety
/// As for [`read_sized`].
unsafe fn read_options<T: Default>(options: Option<NonNull<T>>, type_name: &str) -> Result<T> {
    // SAFETY: as the caller promises.
    options.map_or_else(|| Ok(T::default()), |it| unsafe { read_sized(it, ["options", type_name]) })
}

impl CallOptions {
    /// Zero is a number of rows like any other, and a dispatcher that does not group takes none.
    fn grouped_rows(&self, dispatcher: &Dispatcher) -> Option<usize> {
        Some(self.grouped_rows)
            .filter(|&it| it != 0 || dispatcher.config().layout != RowLayout::BySender)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mscclDispatcherCreate(
    config: Option<NonNull<RawConfig>>,
    comm: Handle,
    out: Out<c_int>,
    handle_bytes: Out<usize>,
) -> Status {
    // SAFETY: as the header asks of the caller.
    entry("mscclDispatcherCreate", || unsafe { create((config, None), comm, (out, handle_bytes)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mscclDispatcherCreateWith(
    config: Option<NonNull<RawConfig>>,
    options: Option<NonNull<DispatcherOptions>>,
    comm: Handle,
    out: Out<c_int>,
    handle_bytes: Out<usize>,
) -> Status {
    // SAFETY: as the header asks of the caller.
    entry("mscclDispatcherCreateWith", || unsafe {
        create((config, options), comm, (out, handle_bytes))
    })
}

/// # Safety
/// As for [`read_sized`].
unsafe fn create(
    (config, options): (Option<NonNull<RawConfig>>, Option<NonNull<DispatcherOptions>>),
    comm: Handle,
    (out, handle_bytes): (Out<c_int>, Out<usize>),
) -> Result<()> {
    let (config, comm) = (required(config, "config")?, comm.find()?);
    let (out, handle_bytes) =
        (required(out, "dispatcher")?, required(handle_bytes, "handleBytes")?);
    // SAFETY: as the caller promises.
    let (raw, options) = unsafe {
        (
            read_sized(config, ["config", "mscclDispatcherConfig_t"])?,
            read_options(options, "mscclDispatcherOptions_t")?,
        )
    };
    let (experts, top_k) =
        (unsigned(raw.experts, "config.experts")?, unsigned(raw.top_k, "config.topK")?);
    let given = |value: usize| Some(value).filter(|&it| it != 0);
    let mut config = DispatcherConfig::new(experts, top_k, raw.max_tokens, raw.max_row_bytes);
    (config.capacity, config.slots_per_rank) = (given(raw.capacity), given(options.slots_per_rank));
    (config.max_scale_bytes, config.id_type) = (raw.max_scale_bytes, raw.id_type.get()?);
    config.layout = given(options.alignment)
        .map_or(RowLayout::BySender, |alignment| RowLayout::ByExpert { alignment });
    config.crossing = match options.crossing {
        0 => Crossing::OncePerHost,
        1 => Crossing::SummedPerHost,
        2 => Crossing::OncePerRank,
        other => {
            return Err(Failure::argument(format_args!(
                "`options.crossing` is {other}, which is no mscclCrossing_t"
            )));
        }
    };
    let dispatcher = Dispatcher::new(comm.get()?, &config)?;
    handle_bytes.write(dispatcher.handle_bytes());
    out.write(lock(&comm.dispatchers).insert(dispatcher)?);
    Ok(())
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

/// Enqueues what `describe` makes of a dispatcher and the call's options.
///
/// # Safety
/// As for [`read_sized`].
unsafe fn expert_call(
    (name, queue): (&str, Option<Refused>),
    (options, dispatcher, comm, stream): (Option<NonNull<CallOptions>>, c_int, Handle, RawStream),
    describe: impl FnOnce(&Dispatcher, CallOptions) -> Result<Operation>,
) -> Status {
    entry(name, || {
        let comm = comm.find()?;
        let operation = or_refuse((&comm, queue, &stream), || {
            // SAFETY: as the caller promises.
            describe(&own(&comm, dispatcher)?, unsafe {
                read_options(options, "mscclExpertOptions_t")
            }?)
        })?;
        // SAFETY: see `RawStream`.
        unsafe { group::enqueue(comm, operation, stream.get()) }
    })
}

/// Defines a pair of entry points, of which the second also takes options.
macro_rules! with_and_without_options {
    ($plain:ident, $with:ident, ($($argument:ident: $type:ty),*), $describe:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $plain($($argument: $type,)* dispatcher: c_int, comm: Handle, stream: RawStream) -> Status {
            // SAFETY: there are no options to read.
            unsafe { expert_call((stringify!($plain), Some(Refused::Collective)), (None, dispatcher, comm, stream), $describe) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $with(
            $($argument: $type,)* options: Option<NonNull<CallOptions>>, dispatcher: c_int, comm: Handle, stream: RawStream,
        ) -> Status {
            // SAFETY: as the header asks of the caller.
            unsafe { expert_call((stringify!($with), Some(Refused::Collective)), (options, dispatcher, comm, stream), $describe) }
        }
    };
}

with_and_without_options!(
    mscclDispatch,
    mscclDispatchWith,
    (
        rows: Address, scales: Address, ids: Address, weights: Address,
        tokens: usize, row_bytes: usize, scale_bytes: usize,
        received_rows: Address, received_scales: Address, received_ids: Address, received_weights: Address,
        received_counts: Address, handle: Address
    ),
    |dispatcher, options| {
        let mut call = Dispatch::default();
        call.sent = Tokens { rows, scales, ids, weights };
        call.received = Tokens { rows: received_rows, scales: received_scales, ids: received_ids, weights: received_weights };
        (call.tokens, call.row_bytes, call.scale_bytes) = (tokens, row_bytes, scale_bytes);
        (call.has_weights, call.send_only) = (received_weights != 0, options.send_only != 0);
        (call.slots, call.grouped_rows) = (optional(options.slots), options.grouped_rows(dispatcher));
        (call.received_counts, call.handle) = (received_counts, handle);
        call.received_offsets = optional(options.received_offsets);
        Ok(dispatcher.dispatch(&call))
    }
);

with_and_without_options!(
    mscclCombine,
    mscclCombineWith,
    (results: Address, weights: Address, output: Address, tokens: usize, row_elements: usize, dtype: RawType, handle: Address),
    |dispatcher, options| {
        let mut call = Combine::new(handle, results, output, (tokens, row_elements), dtype.get()?);
        (call.weights, call.grouped_rows) = (optional(weights), options.grouped_rows(dispatcher));
        call.send_only = options.send_only != 0;
        Ok(dispatcher.combine(&call))
    }
);

#[unsafe(no_mangle)]
extern "C" fn mscclDispatcherWait(
    handle: Address,
    dispatcher: c_int,
    comm: Handle,
    stream: RawStream,
) -> Status {
    // SAFETY: there are no options to read.
    unsafe {
        expert_call(("mscclDispatcherWait", None), (None, dispatcher, comm, stream), |it, _| {
            Ok(it.wait(handle))
        })
    }
}
