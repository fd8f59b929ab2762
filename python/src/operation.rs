//! Descriptions of calls. Names are parsed once, into objects that a call only has to read.

use msccl_compiler::CollectiveKind;
use msccl_executor::{self as executor, Address, ReduceOp, Scalar};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Collective(CollectiveKind);

#[pymethods]
impl Collective {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(Collective).map_err(PyValueError::new_err)
    }
}

#[pyclass(frozen)]
pub struct DataType(pub executor::DataType);

#[pymethods]
impl DataType {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(DataType).map_err(PyValueError::new_err)
    }
}

#[pyclass(frozen)]
pub struct Reduction(ReduceOp);

#[pymethods]
impl Reduction {
    #[classattr]
    const SUM: Self = Reduction(ReduceOp::Sum);
    #[classattr]
    const PROD: Self = Reduction(ReduceOp::Prod);
    #[classattr]
    const MAX: Self = Reduction(ReduceOp::Max);
    #[classattr]
    const MIN: Self = Reduction(ReduceOp::Min);
    #[classattr]
    const AVG: Self = Reduction(ReduceOp::Avg);

    #[staticmethod]
    fn scaled_by_bits(bits: u64) -> Self {
        Reduction(ReduceOp::PreMulSum(Scalar::Bits(bits)))
    }

    #[staticmethod]
    fn scaled_by_element_at(address: Address) -> Self {
        Reduction(ReduceOp::PreMulSum(Scalar::At(address)))
    }
}

#[pyclass(frozen)]
pub struct Operation(pub executor::Operation);

#[pymethods]
impl Operation {
    #[staticmethod]
    fn collective(
        kind: &Collective,
        input: Address,
        output: Address,
        count: usize,
        dtype: &DataType,
        op: &Reduction,
        root: usize,
    ) -> Self {
        Self(executor::Operation::collective(kind.0, (input, output), count, dtype.0, op.0, root))
    }

    #[staticmethod]
    fn all_to_all_v(
        input: Address,
        sent: Vec<(usize, usize)>,
        output: Address,
        received: Vec<(usize, usize)>,
        dtype: &DataType,
    ) -> Self {
        Self(executor::Operation::all_to_all_v(input, &sent, output, &received, dtype.0))
    }

    #[staticmethod]
    fn send(buffer: Address, bytes: usize, peer: usize) -> Self {
        Self(executor::Operation::send(buffer, bytes, executor::DataType::U8, peer))
    }

    #[staticmethod]
    fn receive(buffer: Address, bytes: usize, peer: usize) -> Self {
        Self(executor::Operation::receive(buffer, bytes, executor::DataType::U8, peer))
    }
}
