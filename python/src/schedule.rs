//! Sources and proved schedules.

use crate::library::{diagnostics_to_json, interruptible, named_if_given, raise, to_json};
use crate::machine::Machine;
use msccl::{Emit, Format, Placement, Target, Trace};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::path::PathBuf;

/// A parameter's value.
#[derive(FromPyObject)]
enum Argument {
    Number(i64),
    List(Vec<Argument>),
}

impl From<Argument> for msccl::Argument {
    fn from(argument: Argument) -> Self {
        match argument {
            Argument::Number(number) => number.into(),
            Argument::List(items) => Self::List(items.into_iter().map(Self::from).collect()),
        }
    }
}

#[pyclass(frozen)]
pub struct Source(pub msccl::Source);

#[pymethods]
impl Source {
    #[staticmethod]
    fn open(py: Python<'_>, name: String) -> PyResult<Self> {
        interruptible(py, move || msccl::Source::open(&name)).map(Source)
    }

    #[staticmethod]
    fn from_text(name: &str, text: &str) -> Self {
        Source(msccl::Source::from_text(name, text))
    }

    fn load(
        &self,
        py: Python<'_>,
        parameters: Vec<(String, Argument)>,
        collective: Option<&str>,
        root: Option<u16>,
        instances: Option<u16>,
        protocol: Option<&str>,
    ) -> PyResult<Proved> {
        let source = (self.0.clone().collective(named_if_given(collective)?).root(root))
            .instances(instances)
            .protocol(named_if_given(protocol)?);
        let source =
            parameters.into_iter().fold(source, |it, (name, value)| it.define(&name, value));
        interruptible(py, move || source.load()).map(Proved)
    }
}

#[pyclass(frozen)]
pub struct Proved(pub msccl::Schedule);

#[pymethods]
impl Proved {
    fn summary(&self, py: Python<'_>) -> PyResult<String> {
        let schedule = self.0.clone();
        interruptible(py, move || Ok(to_json(&schedule.summary())))
    }

    fn warnings(&self) -> String {
        diagnostics_to_json(&self.0.warnings())
    }

    fn filling(&self, py: Python<'_>, machine: &Machine) -> PyResult<Proved> {
        let (schedule, machine) = (self.0.clone(), machine.0.clone());
        interruptible(py, move || schedule.filling(&machine)).map(Proved)
    }

    fn check_paths(&self, py: Python<'_>, machine: &Machine, strict: bool) -> PyResult<String> {
        let (schedule, machine) = (self.0.clone(), machine.0.clone());
        let warnings = interruptible(py, move || match strict {
            true => schedule.require_paths(&machine).map(|()| Vec::new()),
            false => schedule.check_paths(&machine),
        });
        Ok(diagnostics_to_json(&warnings?))
    }

    /// Gives the text and the warnings.
    fn emit(
        &self,
        py: Python<'_>,
        format: &str,
        target: Option<&str>,
        form: Option<&str>,
        in_place: Option<bool>,
    ) -> PyResult<(String, String)> {
        let format = match (format, named_if_given(target)?.unwrap_or_default()) {
            ("xml", target) => Format::Xml(target),
            ("plan", Target::Native) => Format::Listing,
            ("short", Target::Native) => Format::ShortListing,
            ("json", Target::Native) => Format::Json,
            ("plan" | "short" | "json", _) => {
                return Err(PyValueError::new_err("only XML has a target"));
            }
            _ => {
                let message =
                    format!("`{format}` is no format; the formats are plan, short, json and xml");
                return Err(PyValueError::new_err(message));
            }
        };
        let placement =
            in_place.map(|it| if it { Placement::InPlace } else { Placement::OutOfPlace });
        let emit = Emit::new(format).form(named_if_given(form)?).placement(placement);
        let schedule = self.0.clone();
        interruptible(py, move || {
            let artifact = schedule.emit(&emit)?;
            Ok((artifact.text(), diagnostics_to_json(&artifact.warnings)))
        })
    }

    fn view_trace(
        &self,
        py: Python<'_>,
        path: PathBuf,
        machine: Option<&Machine>,
    ) -> PyResult<String> {
        let (schedule, machine) = (self.0.clone(), machine.map(|it| it.0.clone()));
        interruptible(py, move || {
            let trace = Trace::read(path)?;
            let machine = machine.map_or_else(|| trace.machine(), Ok)?;
            Ok(trace.view(&trace.fit(schedule), &machine)?.to_string())
        })
    }
}

#[pyfunction]
pub fn builtins(collective: Option<&str>) -> PyResult<String> {
    let wanted: Option<msccl::CollectiveKind> = named_if_given(collective)?;
    let builtins = msccl::builtins().filter(|it| wanted.is_none_or(|kind| kind == it.collective));
    Ok(to_json(&builtins.collect::<Vec<_>>()))
}

#[pyfunction]
pub fn builtin_source(name: &str) -> PyResult<&'static str> {
    let builtin = msccl::builtins().find(|it| it.name == name);
    builtin
        .map(|it| it.text)
        .ok_or_else(|| PyValueError::new_err(format!("`{name}` is not a built-in")))
}

#[pyfunction]
pub fn format_source(name: &str, text: &str) -> PyResult<String> {
    msccl::format_source(name, text).map_err(raise)
}
