//! Schedules, and the `msccl` command run on them within this process.

use msccl::embedded::{self, Loader};
use msccl_algorithms::{Builtin, import, load, load_text, read_text_within};
use msccl_compiler::{Schedule, limits};
use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
/// That of a main thread, on which the command otherwise runs.
const STACK_BYTES: usize = 8 << 20;

/// What a schedule is compiled from. Each command compiles it with options of its own.
#[pyclass(frozen)]
pub struct Source(pub Loader);

#[pymethods]
impl Source {
    /// A file is read now, so that the schedule stays the same if the file does not.
    #[staticmethod]
    fn open(name: String) -> PyResult<Self> {
        let word = name.split('(').next().unwrap_or_default().trim_end();
        if Builtin::find(word).is_some() || !Path::new(&name).exists() {
            return Ok(Source(Arc::new(move |options| load(&name, options))));
        }
        let text = read_text_within(&name, limits::FILE_BYTES).map_err(PyOSError::new_err)?;
        Ok(Self::of_text(name, &text))
    }

    #[staticmethod]
    fn of_text(name: String, text: &str) -> Self {
        let text: Arc<str> = text.trim_start_matches('\u{feff}').into();
        Source(Arc::new(move |options| load_text(&name, text.clone(), options, &import, &|_| ())))
    }
}

#[pyclass(frozen)]
pub struct Proved(pub Arc<Schedule>);

#[pyclass(frozen, get_all)]
pub struct Transcript {
    status: u8,
    output: String,
    /// As JSON.
    remarks: String,
    files: Vec<(String, String)>,
    proved: Option<Py<Proved>>,
}

/// The command has a thread of its own, so that Ctrl-C can leave it behind.
#[pyfunction]
pub fn run(
    py: Python<'_>,
    arguments: Vec<String>,
    sources: HashMap<String, PyRef<'_, Source>>,
) -> PyResult<Transcript> {
    let given = sources.into_iter().map(|(name, source)| (name, source.0.clone())).collect();
    let (sender, receiver) = mpsc::channel();
    let command = move || drop(sender.send(embedded::run(&arguments, given)));
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(command)?;
    let receiver = Mutex::new(receiver);
    let transcript = loop {
        match py.detach(|| msccl_base::lock(&receiver).recv_timeout(SIGNAL_PERIOD)) {
            Ok(transcript) => break transcript,
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(PyRuntimeError::new_err("msccl failed with an internal error")),
        }
    };
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let files = transcript.files.iter().map(|(path, it)| (path.display().to_string(), text(it)));
    Ok(Transcript {
        status: transcript.status,
        output: text(&transcript.output),
        remarks: serde_json::json!(transcript.remarks).to_string(),
        files: files.collect(),
        proved: transcript.proved.map(|it| Py::new(py, Proved(Arc::new(it)))).transpose()?,
    })
}
