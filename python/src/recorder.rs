//! The language's evaluator, fed by Python's statements. A line of Python is a number here.

use crate::library::raise;
use crate::schedule::Source;
use msccl_compiler::{Diagnostic, FileId, Hints, Sources, Span};
use msccl_dsl::{Declaration, Index};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct BufferView(msccl_dsl::BufferView);

/// The Python that a schedule was built by.
#[pyclass]
#[derive(Default)]
pub struct Lines {
    sources: Sources,
    files: Vec<FileId>,
    spans: Vec<Span>,
}

#[pymethods]
impl Lines {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add_file(&mut self, name: &str, text: &str) -> usize {
        self.files.push(self.sources.add(name, text));
        self.files.len() - 1
    }

    /// `start` and `end` count bytes.
    fn add_line(&mut self, file: usize, start: usize, end: usize) -> usize {
        self.spans.push(Span::new(self.files[file], start..end));
        self.spans.len() - 1
    }
}

impl Lines {
    fn raise(&self, fault: &Diagnostic) -> PyErr {
        raise(msccl::Error::rejected(vec![fault.clone()], &self.sources))
    }
}

#[pyclass(unsendable)]
pub struct Recorder {
    recorder: msccl_dsl::Recorder,
    lines: Py<Lines>,
}

impl Recorder {
    fn record<T>(
        &mut self,
        py: Python<'_>,
        statement: impl FnOnce(&mut msccl_dsl::Recorder, &[Span]) -> Result<T, Diagnostic>,
    ) -> PyResult<T> {
        let lines = self.lines.borrow(py);
        statement(&mut self.recorder, &lines.spans).map_err(|fault| lines.raise(&fault))
    }
}

fn places(terms: &[PyRef<'_, BufferView>]) -> Vec<msccl_dsl::BufferView> {
    terms.iter().map(|it| it.0).collect()
}

#[pymethods]
impl Recorder {
    /// `shape` has the ranks, the chunks, the output's chunks and the root.
    #[new]
    fn new(
        lines: Bound<'_, Lines>,
        collective: &str,
        shape: (i64, i64, Option<i64>, Option<i64>),
        stages: i64,
        sizes: (i64, Option<i64>),
        line: usize,
    ) -> PyResult<Self> {
        let (ranks, chunks, output_chunks, root) = shape;
        let (collective, span) =
            (collective.parse().map_err(PyValueError::new_err)?, lines.borrow().spans[line]);
        let declaration =
            Declaration { collective, ranks, chunks, output_chunks, root, stages, sizes, span };
        let recorder =
            msccl_dsl::Recorder::new(&declaration).map_err(|fault| lines.borrow().raise(&fault))?;
        Ok(Recorder { recorder, lines: lines.unbind() })
    }

    #[staticmethod]
    fn input_and_output() -> (BufferView, BufferView) {
        (BufferView(msccl_dsl::BufferView::INPUT), BufferView(msccl_dsl::BufferView::OUTPUT))
    }

    fn scratch(
        &mut self,
        py: Python<'_>,
        name: &str,
        lengths: Vec<i64>,
        line: usize,
    ) -> PyResult<BufferView> {
        self.record(py, |it, spans| it.scratch(name, &lengths, spans[line]).map(BufferView))
    }

    fn length(&self, place: &BufferView) -> usize {
        self.recorder.length(place.0)
    }

    fn name(&self, place: &BufferView) -> String {
        self.recorder.name(place.0)
    }

    fn index(
        &mut self,
        py: Python<'_>,
        place: &BufferView,
        start: i64,
        end: Option<i64>,
        line: usize,
    ) -> PyResult<BufferView> {
        let index = end.map_or(Index::At(start), |end| Index::Range(start, end));
        self.record(py, |it, spans| it.index(place.0, index, spans[line]).map(BufferView))
    }

    fn assign(
        &mut self,
        py: Python<'_>,
        destination: &BufferView,
        terms: Vec<PyRef<'_, BufferView>>,
        hints: (Option<u16>, Option<u16>, Option<u16>),
        line: usize,
        callers: Vec<usize>,
    ) -> PyResult<()> {
        let hints = Hints { channel: hints.0, block: hints.1, instances: hints.2 };
        self.record(py, |it, spans| {
            let callers: Vec<_> = callers.iter().map(|&caller| spans[caller]).collect();
            it.assign(destination.0, &places(&terms), hints, (spans[line], &callers))
        })
    }

    fn ensure(
        &mut self,
        py: Python<'_>,
        output: &BufferView,
        terms: Vec<PyRef<'_, BufferView>>,
        line: usize,
    ) -> PyResult<()> {
        self.record(py, |it, spans| it.ensure(output.0, &places(&terms), spans[line]))
    }

    fn source(&mut self, py: Python<'_>, name: &str) -> PyResult<Source> {
        let dataflow = self.record(py, |it, _| it.dataflow(name))?;
        let sources = self.lines.borrow(py).sources.clone();
        Ok(Source(msccl::Source::from_dataflow(dataflow, sources)))
    }
}
