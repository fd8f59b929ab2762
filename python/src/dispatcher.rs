//! Dispatch and combine.

use crate::communicator::Communicator;
use crate::operation::{DataType, Operation};
use msccl_executor::{self as executor, Address, Crossing, DispatcherConfig, RowLayout, Tokens};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub struct Config<'py> {
    max_tokens: usize,
    capacity: Option<usize>,
    max_row_bytes: usize,
    max_scale_bytes: usize,
    experts: usize,
    top_k: usize,
    id_type: Bound<'py, DataType>,
    slots_per_rank: Option<usize>,
    /// `None` for rows by sender.
    alignment: Option<usize>,
    crossing: String,
}

#[derive(FromPyObject)]
pub struct Dispatch {
    sent: Arrays,
    tokens: usize,
    row_bytes: usize,
    scale_bytes: usize,
    has_weights: bool,
    slots: Option<Address>,
    received: Arrays,
    grouped_rows: Option<usize>,
    counts: Address,
    offsets: Option<Address>,
    handle: Address,
}

/// The addresses of rows, scales, ids and weights.
type Arrays = [Address; 4];

fn tokens([rows, scales, ids, weights]: Arrays) -> Tokens {
    Tokens { rows, scales, ids, weights }
}

#[pyclass(frozen)]
pub struct Dispatcher(executor::Dispatcher);

#[pymethods]
impl Dispatcher {
    #[new]
    fn new(py: Python<'_>, communicator: &Communicator, config: Config<'_>) -> PyResult<Self> {
        let mut made = DispatcherConfig::new(
            config.experts,
            config.top_k,
            config.max_tokens,
            config.max_row_bytes,
        );
        (made.capacity, made.slots_per_rank) = (config.capacity, config.slots_per_rank);
        (made.max_scale_bytes, made.id_type) = (config.max_scale_bytes, config.id_type.get().0);
        made.layout = config
            .alignment
            .map_or(RowLayout::BySender, |alignment| RowLayout::ByExpert { alignment });
        made.crossing = match config.crossing.as_str() {
            "once_per_host" => Crossing::OncePerHost,
            "summed_per_host" => Crossing::SummedPerHost,
            "once_per_rank" => Crossing::OncePerRank,
            other => {
                return Err(PyValueError::new_err(format!(
                    "crossing is once_per_host, summed_per_host or once_per_rank, not {other:?}"
                )));
            }
        };
        communicator.with(py, |comm| executor::Dispatcher::new(comm, &made)).map(Dispatcher)
    }

    #[getter]
    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    #[getter]
    fn handle_bytes(&self) -> usize {
        self.0.handle_bytes()
    }

    #[getter]
    fn slots_per_rank(&self) -> usize {
        self.0.slots_per_rank()
    }

    #[getter]
    fn most_grouped_rows(&self) -> usize {
        self.0.most_grouped_rows()
    }

    fn dispatch(&self, given: Dispatch) -> Operation {
        let mut call = executor::Dispatch::default();
        (call.sent, call.received) = (tokens(given.sent), tokens(given.received));
        (call.tokens, call.grouped_rows) = (given.tokens, given.grouped_rows);
        (call.row_bytes, call.scale_bytes) = (given.row_bytes, given.scale_bytes);
        (call.has_weights, call.slots, call.handle) =
            (given.has_weights, given.slots, given.handle);
        (call.received_counts, call.received_offsets) = (given.counts, given.offsets);
        Operation(self.0.dispatch(&call))
    }

    /// `results` has their address and, if they are grouped, their rows. `shape` is the output's.
    fn combine(
        &self,
        results: (Address, Option<usize>),
        weights: Option<Address>,
        output: Address,
        shape: (usize, usize),
        dtype: &DataType,
        handle: Address,
    ) -> Operation {
        let mut call = executor::Combine::new(handle, results.0, output, shape, dtype.0);
        (call.weights, call.grouped_rows) = (weights, results.1);
        Operation(self.0.combine(&call))
    }
}
