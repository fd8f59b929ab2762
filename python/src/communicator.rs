//! One rank's communicator. It exists before the ranks have met, so that any thread can abort that too.

use crate::device::{Device, stream};
use crate::operation::Operation;
use crate::schedule::Proved;
use crate::{memory, raise};
use msccl_base::lock;
use msccl_executor::internal::{Interrupt, Lifecycle, Refused, Start};
use msccl_executor::{self as executor, Error, ErrorKind, Group, Options, Result, UniqueId};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[pyfunction]
pub fn unique_id() -> PyResult<Vec<u8>> {
    Ok(UniqueId::new().map_err(raise)?.to_bytes().to_vec())
}

#[pyclass(frozen)]
pub struct Communicator {
    interrupt: Interrupt,
    joined: Mutex<Option<Arc<executor::Communicator>>>,
}

impl Communicator {
    /// Lets other threads run meanwhile, since any call may wait for peers.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&executor::Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| call(&*self.joined()?)).map_err(raise)
    }

    fn refuse(&self, py: Python<'_>, queues: &[Refused], raw: usize, reason: &str) -> PyResult<()> {
        self.with(py, |comm| {
            queues.iter().for_each(|&it| comm.refuse(it, stream(raw), &reason));
            Ok(())
        })
    }

    fn joined(&self) -> Result<Arc<executor::Communicator>> {
        let closed =
            || Error::new(ErrorKind::Aborted, "the process group was aborted or destroyed");
        lock(&self.joined).clone().ok_or_else(closed)
    }
}

#[pymethods]
impl Communicator {
    #[new]
    fn new() -> Self {
        Communicator { interrupt: Interrupt::default(), joined: Mutex::default() }
    }

    fn join(
        this: &Bound<'_, Self>,
        id: [u8; 128],
        rank_of: (usize, usize),
        device: &Device,
        name: String,
        timeout: Duration,
        schedules: Vec<PyRef<'_, Proved>>,
    ) -> PyResult<()> {
        let (own, schedules) =
            (this.get(), schedules.iter().map(|it| it.0.proved().clone()).collect());
        let join = || {
            let id = UniqueId::from_bytes(&id)?;
            let mut options = Options::from_env().inspect_err(|error| {
                executor::Communicator::decline(&id, rank_of, error, &own.interrupt)
            })?;
            options.settings = options.settings.with_schedules(schedules);
            (options.timeout, options.name) = (timeout, Some(name));
            let start = Start { options, interrupt: own.interrupt.clone() };
            let joined = executor::Communicator::start(&id, rank_of, &device.0, &start)?;
            *lock(&own.joined) = Some(Arc::new(joined));
            Ok(())
        };
        this.py().detach(join).map_err(raise)
    }

    /// Starts the operations together. On the CPU it returns when they have ended.
    fn enqueue(&self, py: Python<'_>, operations: Vec<Py<Operation>>, raw: usize) -> PyResult<()> {
        // SAFETY: the package keeps the operations' tensors until they have ended.
        self.with(py, |comm| unsafe {
            if let [operation] = &operations[..] {
                return comm.enqueue(&operation.get().0, stream(raw));
            }
            let mut group = Group::new();
            operations.iter().for_each(|it| group.push(comm, it.get().0.clone(), stream(raw)));
            group.submit()
        })
    }

    /// Counts a collective that was refused before it became an operation.
    fn refuse_collective(&self, py: Python<'_>, raw: usize, reason: &str) -> PyResult<()> {
        self.refuse(py, &[Refused::Collective], raw, reason)
    }

    /// The same for a send to each peer and a receive from each, since the rest of a batch is unknown.
    fn refuse_transfers(&self, py: Python<'_>, raw: usize, reason: &str) -> PyResult<()> {
        let peers = 0..self.joined().map_err(raise)?.ranks();
        let queues: Vec<_> =
            peers.flat_map(|it| [Refused::Send(it), Refused::Receive(it)]).collect();
        self.refuse(py, &queues, raw, reason)
    }

    fn check(&self) -> PyResult<()> {
        self.joined().and_then(|comm| comm.check()).map_err(raise)
    }

    /// Unlike `check`, it raises nothing, and so leaves a failed call's stream held back.
    fn fault(&self) -> Option<String> {
        self.joined().and_then(|comm| comm.peek()).err().map(|it| it.to_string())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, executor::Communicator::synchronize)
    }

    fn abort(&self) {
        self.interrupt.abort();
        lock(&self.joined).iter().for_each(|comm| comm.abort());
    }

    /// Waits for the calls so far, and frees the communicator's memory. It raises the error of a call
    /// that has failed unnoticed.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let joined = lock(&self.joined).take();
        py.detach(|| joined.map_or(Ok(()), |comm| comm.finish())).map_err(raise)
    }

    fn register_shared_memory(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, memory::register)
    }

    /// The algorithm, form and protocol of the latest call.
    fn last_choice(&self, py: Python<'_>) -> PyResult<Option<(String, &str, &str)>> {
        let choice = self.with(py, |comm| Ok(comm.last_choice()))?;
        Ok(choice.map(|it| (it.algorithm, it.form.name(), it.protocol.name())))
    }
}
