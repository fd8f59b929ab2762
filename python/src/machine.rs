//! Machines, what would run on them, and how long it would take.

use crate::library::{interruptible, named, named_if_given, raise, time_limit, to_json};
use crate::schedule::Proved;
use msccl::{Comparison, DEFAULT_VIEW_BYTES, Description, Goal, Processors, UnevenComparison};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::sync::Arc;

#[pyclass(frozen)]
pub struct Machine(pub msccl::Machine);

/// The report, each file's name and text, and the notes.
type Synthesis = (String, Vec<(String, String)>, Vec<String>);

#[pymethods]
impl Machine {
    /// Without a name, MSCCL_TOPOLOGY's machine or else this one.
    #[staticmethod]
    fn find(py: Python<'_>, name: Option<String>) -> PyResult<Self> {
        let find = move || name.as_deref().map_or_else(msccl::Machine::here, msccl::Machine::find);
        interruptible(py, find).map(Machine)
    }

    #[staticmethod]
    fn named_by_environment() -> PyResult<Option<Self>> {
        Ok(msccl::Machine::named_by_environment().map_err(raise)?.map(Machine))
    }

    #[staticmethod]
    fn default_for(ranks: usize) -> PyResult<Self> {
        msccl::Machine::default_for(ranks).map(Machine).map_err(raise)
    }

    #[staticmethod]
    fn assumed(nodes: usize, shared_gpu: bool, cpu: bool) -> PyResult<Self> {
        let processors = match (shared_gpu, cpu) {
            (false, false) => Processors::Gpus,
            (true, false) => Processors::SharedGpu,
            (false, true) => Processors::Cpu,
            (true, true) => return Err(PyValueError::new_err("ranks on the CPU share no GPU")),
        };
        Ok(Machine(msccl::Machine::assumed(processors, nodes)))
    }

    fn only_gpus(&self, gpus: Vec<usize>) -> PyResult<Self> {
        self.0.clone().only_gpus(&gpus).map(Machine).map_err(raise)
    }

    fn limited(&self, direct: bool, ll128: bool) -> Self {
        let machine = if direct { self.0.clone() } else { self.0.clone().without_direct() };
        Machine(if ll128 { machine } else { machine.without_ll128() })
    }

    fn notes(&self) -> Vec<String> {
        self.0.notes()
    }

    /// Without a machine, as `msccl topology` without a name.
    #[staticmethod]
    fn describe(py: Python<'_>, machine: Option<&Machine>) -> PyResult<String> {
        let machine = machine.map(|it| it.0.clone());
        interruptible(py, move || {
            Ok(to_json(&machine.map_or_else(Description::here, |it| it.describe())?))
        })
    }

    /// Under this process's variables.
    fn select(
        &self,
        py: Python<'_>,
        call: &Call,
        in_place: bool,
        form: Option<&str>,
        protocol: Option<&str>,
    ) -> PyResult<Selection> {
        let call = call.0.clone().in_place(in_place).form(named_if_given(form)?);
        let call = call.protocol(named_if_given(protocol)?);
        let machine = self.0.clone().with_environment().map_err(raise)?;
        interruptible(py, move || machine.select(&call)).map(|it| Selection(Arc::new(it)))
    }

    /// `limits` has the most chunks, the most hops and the seconds.
    fn synthesise(
        &self,
        py: Python<'_>,
        collective: &str,
        sizes: Vec<u64>,
        root: Option<u16>,
        in_place: bool,
        limits: (Option<usize>, Option<usize>, Option<f64>),
    ) -> PyResult<Synthesis> {
        let (max_chunks, max_hops, seconds) = limits;
        let mut goal = Goal::new(named(collective)?, sizes);
        goal.time_limit = time_limit(seconds)?;
        goal.max_chunks = max_chunks.unwrap_or(goal.max_chunks);
        (goal.root, goal.in_place, goal.max_hops) = (root, in_place, max_hops);
        let machine = self.0.clone();
        let found = interruptible(py, move || machine.synthesise(&goal))?;
        let files = found.files.into_iter().map(|file| (file.name, file.text)).collect();
        Ok((to_json(&found.results), files, found.notes))
    }
}

#[pyclass(frozen)]
pub struct Call(msccl::Call);

#[pymethods]
impl Call {
    #[staticmethod]
    fn of(schedule: &Proved) -> Self {
        Call(msccl::Call::of(&schedule.0))
    }

    #[staticmethod]
    fn uneven(ranks: Option<usize>) -> Self {
        Call(msccl::Call::uneven(ranks))
    }

    #[staticmethod]
    fn collective(name: &str, ranks: Option<usize>, root: Option<u16>) -> PyResult<Self> {
        Ok(Call(msccl::Call::rooted(named(name)?, ranks, root.unwrap_or(0))))
    }
}

#[pyclass(frozen)]
pub struct Selection(Arc<msccl::Selection>);

#[pymethods]
impl Selection {
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    fn notes(&self) -> Vec<String> {
        self.0.notes().to_vec()
    }

    fn explain(&self, py: Python<'_>, bytes: u64) -> PyResult<String> {
        let selection = Arc::clone(&self.0);
        interruptible(py, move || Ok(to_json(&selection.explain(bytes)?)))
    }

    fn simulate(&self, py: Python<'_>, bytes: u64, timeline: bool) -> PyResult<String> {
        let selection = Arc::clone(&self.0);
        let simulate = if timeline {
            msccl::Selection::simulate_with_timeline
        } else {
            msccl::Selection::simulate
        };
        interruptible(py, move || Ok(to_json(&simulate(&selection, bytes)?)))
    }

    fn view(&self, py: Python<'_>, bytes: Option<u64>) -> PyResult<String> {
        let (selection, bytes) = (Arc::clone(&self.0), bytes.unwrap_or(DEFAULT_VIEW_BYTES));
        interruptible(py, move || Ok(selection.view(bytes)?.to_string()))
    }
}

/// A skew's name or a file's path, or else the counts themselves.
#[derive(FromPyObject)]
pub enum Counts {
    Named(String),
    Rows(Vec<Vec<f64>>),
}

#[pyfunction]
pub fn compare(
    py: Python<'_>,
    rivals: Vec<PyRef<'_, Selection>>,
    sizes: Vec<u64>,
) -> PyResult<String> {
    let rivals: Vec<_> = rivals.iter().map(|it| Arc::clone(&it.0)).collect();
    interruptible(py, move || Ok(to_json(&Comparison::of(rivals.iter().map(|it| &**it), &sizes)?)))
}

#[pyfunction]
pub fn compare_uneven(
    py: Python<'_>,
    rivals: Vec<PyRef<'_, Selection>>,
    counts: Counts,
    dtype: &str,
    sizes: Vec<u64>,
) -> PyResult<String> {
    let (rivals, dtype): (Vec<_>, _) =
        (rivals.iter().map(|it| Arc::clone(&it.0)).collect(), named(dtype)?);
    interruptible(py, move || {
        let traffic = match counts {
            Counts::Named(name) => msccl::Traffic::find(&name),
            Counts::Rows(rows) => msccl::Traffic::from_rows("counts", &rows),
        }?;
        Ok(to_json(&UnevenComparison::of(rivals.iter().map(|it| &**it), &traffic, dtype, &sizes)?))
    })
}
