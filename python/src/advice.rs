//! Advice for a job.

use crate::library::{interruptible, time_limit, to_json};
use crate::machine::Machine;
use msccl::{AdviceOptions, Job};
use pyo3::prelude::*;

/// The report as JSON and as text, and each file's name and text.
type Advice = (String, String, Vec<(String, String)>);

#[pyfunction]
pub fn advise(
    py: Python<'_>,
    paths: Vec<String>,
    machine: Option<&Machine>,
    top: Option<usize>,
    seconds: Option<f64>,
) -> PyResult<Advice> {
    let mut options = AdviceOptions::default();
    (options.machine, options.time_limit) = (machine.map(|it| it.0.clone()), time_limit(seconds)?);
    options.top = top.unwrap_or(options.top);
    let advice = interruptible(py, move || Job::open(paths)?.advise(&options.with_environment()?))?;
    let (report, text) = (to_json(&advice), advice.to_string());
    Ok((report, text, advice.files.into_iter().map(|file| (file.name, file.text)).collect()))
}
