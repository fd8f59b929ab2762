//! What every call of the library `msccl` needs: a thread, its errors as exceptions, and its reports.

use crate::Fault;
use msccl::{Diagnostic, Error};
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde::Serialize;
use std::io::ErrorKind;
use std::str::FromStr;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
/// That of a main thread, on which the command runs the same code.
const STACK_BYTES: usize = 8 << 20;

/// Why a schedule was rejected. A `Fault` holds one.
#[pyclass(frozen)]
pub struct Rejection(msccl::Rejection);

#[pymethods]
impl Rejection {
    fn diagnostics(&self) -> String {
        diagnostics_to_json(&self.0.diagnostics())
    }

    fn view(&self) -> String {
        self.0.view().to_string()
    }
}

pub fn raise(error: Error) -> PyErr {
    match error {
        Error::Rejected(rejection) => Fault::new_err(Rejection(rejection)),
        Error::Failed(message) => PyRuntimeError::new_err(message),
        // A name that is no file may as well be a misspelt built-in.
        Error::Unreadable { ref cause, .. } if cause.kind() != ErrorKind::NotFound => {
            PyOSError::new_err(error.to_string())
        }
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Runs `work` on a thread of its own, so that Ctrl-C can leave it behind.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> msccl::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work())))?;
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| msccl_base::lock(&receiver).recv_timeout(SIGNAL_PERIOD)) {
            Ok(outcome) => return outcome.map_err(raise),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(PyRuntimeError::new_err("msccl failed with an internal error")),
        }
    }
}

/// A collective, form, protocol, target or type by its name.
pub fn named<T: FromStr<Err = String>>(name: &str) -> PyResult<T> {
    name.parse().map_err(PyValueError::new_err)
}

pub fn named_if_given<T: FromStr<Err = String>>(name: Option<&str>) -> PyResult<Option<T>> {
    name.map(named).transpose()
}

pub fn time_limit(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let limit = seconds.map(Duration::try_from_secs_f64).transpose();
    limit.map_err(|it| PyValueError::new_err(format!("time_limit: {it}")))
}

/// Reports reach Python as JSON, so that their dicts have the keys of the command's `--json`.
pub fn to_json(report: &impl Serialize) -> String {
    serde_json::to_string(report).expect("a report's keys are strings")
}

/// Each also has its `text`, as the command shows it.
pub fn diagnostics_to_json(diagnostics: &[Diagnostic]) -> String {
    to_json(&diagnostics.iter().map(|it| (it, it.to_string())).collect::<Vec<_>>())
}

#[pyfunction]
pub fn parse_sizes(text: &str) -> PyResult<Vec<u64>> {
    msccl::size::parse_list(text).map_err(PyValueError::new_err)
}
