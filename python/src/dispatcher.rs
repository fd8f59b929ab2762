//! Dispatch and combine.

use crate::communicator::Communicator;
use crate::operation::{DataType, Operation};
use msccl_executor::{self as executor, Address, Combine, Dispatch, DispatcherConfig, Tokens};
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
        let config = DispatcherConfig {
            max_tokens: config.max_tokens,
            capacity: config.capacity,
            max_row_bytes: config.max_row_bytes,
            max_scale_bytes: config.max_scale_bytes,
            experts: config.experts,
            top_k: config.top_k,
            id_type: config.id_type.get().0,
        };
        communicator.with(py, |comm| executor::Dispatcher::new(comm, &config)).map(Dispatcher)
    }

    #[getter]
    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    #[getter]
    fn handle_bytes(&self) -> usize {
        self.0.handle_bytes()
    }

    /// `widths` has the bytes of a row and of its scales, and whether there are weights.
    fn dispatch(
        &self,
        sent: Arrays,
        count: usize,
        widths: (usize, usize, bool),
        received: Arrays,
        received_counts: Address,
        handle: Address,
    ) -> Operation {
        let (row_bytes, scale_bytes, has_weights) = widths;
        Operation(self.0.dispatch(&Dispatch {
            sent: tokens(sent),
            tokens: count,
            row_bytes,
            scale_bytes,
            has_weights,
            received: tokens(received),
            received_counts,
            handle,
        }))
    }

    /// `shape` is the output's.
    fn combine(
        &self,
        results: Address,
        weights: Option<Address>,
        output: Address,
        shape: (usize, usize),
        dtype: &DataType,
        handle: Address,
    ) -> Operation {
        let ((tokens, row_elements), dtype) = (shape, dtype.0);
        let call = Combine { results, weights, output, tokens, row_elements, dtype, handle };
        Operation(self.0.combine(&call))
    }
}
