//! Operations that are known to name only a rig's buffers, and so are safe to enqueue.

use crate::Rig;
use msccl_executor::{Dispatcher, Operation, Result};

pub struct Calls<'a> {
    pub(crate) rig: &'a Rig,
    pub(crate) operations: Vec<Operation>,
    /// Its workspace must outlive the calls too.
    pub(crate) _dispatcher: Option<&'a Dispatcher>,
}

impl<'a> Calls<'a> {
    pub(crate) fn one(rig: &'a Rig, operation: Operation) -> Self {
        Calls { rig, operations: vec![operation], _dispatcher: None }
    }

    /// Enqueues them in turn, `times` times. If `chained`, an empty kernel comes before each, so that
    /// no two overlap.
    pub fn enqueue(&self, times: usize, chained: bool) -> Result<()> {
        let (comm, stream) = (&self.rig.comm, self.rig.stream.stream());
        (0..times).flat_map(|_| &self.operations).try_for_each(|operation| {
            if chained {
                comm.enqueue_empty_kernel(stream)?;
            }
            // SAFETY: the rig drops its buffers after its communicator has waited.
            unsafe { comm.enqueue(operation, stream) }
        })
    }

    /// Captures what [`Calls::enqueue`] does, and gives the way to replay that. All ranks do so together.
    pub fn capture(
        &self,
        times: usize,
        chained: bool,
    ) -> Result<impl Fn() -> Result<()> + use<'a>> {
        let graph = self.rig.stream.capture(|| self.enqueue(times, chained))?;
        // Instantiating a graph may wait until the GPU is idle. If a rank on the same GPU had begun its replay, that
        // kernel would be waiting for this rank, and neither could go on.
        self.rig.comm.share(())?;
        // SAFETY: the graph borrows the rig, and so its buffers.
        Ok(move || unsafe { graph.launch() })
    }

    /// Enqueues them once, and waits.
    pub fn run(&self) -> Result<()> {
        self.enqueue(1, false).and_then(|()| self.rig.wait())
    }
}
