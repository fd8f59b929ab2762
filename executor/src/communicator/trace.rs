//! When each step of a call ran.

use super::Communicator;
use crate::error::lock;
use crate::plan::Plan;
use crate::{Buffer, Device, Error, Result};
use msccl_compiler::{BlockId, Rank, StepRef, Variant};
use msccl_kernels::records::{Launch, TraceRecord};
use std::sync::Arc;

const TRACE_RECORDS: usize = 1 << 18;

/// One rank's latest collective. A block that fills its share of the records leaves out the rest.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Trace {
    /// The program that the events' steps are in.
    pub variant: Arc<Variant>,
    pub events: Vec<TraceEvent>,
}

/// One step on one tile of one slice. Times are nanoseconds of the device's clock.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct TraceEvent {
    pub at: StepRef,
    pub slice: u32,
    pub tile: u32,
    pub began: u64,
    /// When its waits were over. Under LL and LL128, a step waits for messages after this.
    pub started: u64,
    pub ended: u64,
}

#[derive(Default)]
pub(super) struct Tracer {
    records: Option<Buffer>,
    armed: Option<(Arc<Variant>, Launch)>,
}

impl Tracer {
    pub fn arm(&mut self, device: &Device, launch: &mut Launch, plan: &Plan) -> Result<()> {
        let zeros = vec![0; TRACE_RECORDS * size_of::<TraceRecord>()];
        let records = self.records.take().map_or_else(|| device.allocate(zeros.len()), Ok)?;
        records.write(0, &zeros)?;
        launch.trace = self.records.insert(records).address();
        launch.trace_records = TRACE_RECORDS as u32 / (launch.first.blocks * launch.first.slices);
        self.armed = Some((Arc::clone(&plan.variant), *launch));
        Ok(())
    }
}

impl Communicator {
    /// Needs [`crate::Options::trace`], and the call to have ended before the next is made.
    #[doc(hidden)]
    pub fn take_trace(&self) -> Result<Trace> {
        let tracer = &mut lock(&self.state).tracer;
        let Some(((variant, launch), buffer)) = tracer.armed.take().zip(tracer.records.as_ref())
        else {
            return Err(Error::usage("no call has been traced"));
        };
        let mut records = vec![TraceRecord::default(); TRACE_RECORDS];
        buffer.read(0, bytemuck::cast_slice_mut(&mut records))?;
        let (rank, blocks) = (Rank::new(self.rank), &variant.program().ranks[self.rank].blocks);
        let mut events = Vec::new();
        for (worker, records) in (0..).zip(records.chunks(launch.trace_records as usize)) {
            let (slice, block) =
                (worker / launch.first.blocks, (worker % launch.first.blocks) as usize);
            let steps = blocks.get(block).map_or(0, |block| block.steps.len());
            let real =
                records.iter().filter(|record| record.ended != 0 && (record.step as usize) < steps);
            events.extend(real.map(|&TraceRecord { began, started, ended, step, tile }| {
                TraceEvent {
                    at: StepRef { rank, block: BlockId::new(block), step },
                    slice,
                    tile,
                    began,
                    started,
                    ended,
                }
            }));
        }
        Ok(Trace { variant, events })
    }
}
