//! `pymsccl._native`: the Python bindings of the library `msccl` and of the executor. It is private to the
//! package, which gives them their Python shape, and `_native.pyi` describes it.
//!
//! Addresses and streams come as plain numbers, so the module is built against no PyTorch and serves every
//! release. The package takes them from live tensors and streams, and keeps those until the call has ended.

#![cfg(feature = "extension")]
#![allow(unsafe_code)]

mod advice;
mod communicator;
mod device;
mod dispatcher;
mod library;
mod machine;
mod memory;
mod operation;
mod recorder;
mod schedule;

use msccl_executor::ErrorKind;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(_native, Failure, PyRuntimeError, "A communicator or a device failed.");
pyo3::create_exception!(
    _native,
    Fault,
    PyValueError,
    "A schedule is wrong. It holds a `Rejection`."
);

fn raise(error: msccl_executor::Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidArgument => PyValueError::new_err(error.to_string()),
        _ => Failure::new_err(error.to_string()),
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        Failure, Fault,
        advice::advise,
        communicator::{Communicator, unique_id},
        device::{Device, Event, Stream, use_hip},
        dispatcher::Dispatcher,
        library::{Rejection, parse_sizes},
        machine::{Call, Machine, Selection, compare, compare_uneven},
        memory::HostBlock,
        operation::{Collective, DataType, Operation, Reduction},
        recorder::{BufferView, Lines, Recorder},
        schedule::{Proved, Source, builtin_source, builtins, format_source},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
