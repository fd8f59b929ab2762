//! When each step of a call ran.

use super::Communicator;
use crate::{Buffer, Device, Error, Result};
use msccl_base::lock;
use msccl_compiler::{BlockId, Rank, StepRef, Variant};
use msccl_kernels::records::{LAUNCH_OFFERS_BUFFERS, Launch, TraceRecord};
use std::sync::Arc;

/// The most records of one rank, and of all ranks together.
const RANK_RECORDS: usize = 1 << 18;
const ALL_RECORDS: usize = 1 << 23;

/// One rank's latest collective.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Trace {
    /// The program that the events' steps are in.
    pub variant: Arc<Variant>,
    /// By slice, block and time.
    pub events: Vec<TraceEvent>,
    /// A block has filled its share of the records, and left out any later steps.
    pub truncated: bool,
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
    armed: Option<Armed>,
}

/// The call that the records are of.
struct Armed {
    launch: Launch,
    variant: Arc<Variant>,
    /// What runs instead unless every rank offers its buffers.
    fallback: Option<Arc<Variant>>,
}

impl Tracer {
    /// A call that repeats the one before overwrites the same records. It needs no clearing, which
    /// would put the ranks out of step.
    pub fn arm(
        &mut self,
        device: &Device,
        launch: &mut Launch,
        variant: &Arc<Variant>,
        fallback: Option<&Arc<Variant>>,
    ) -> Result<()> {
        let capacity = RANK_RECORDS.min(ALL_RECORDS / launch.ranks as usize);
        let bytes = capacity * size_of::<TraceRecord>();
        let records = self.records.take().map_or_else(|| device.allocate(bytes), Ok)?;
        let records = self.records.insert(records);
        launch.trace = records.address();
        let workers = [launch.first, launch.second].map(|it| it.blocks * it.slices);
        launch.trace_records = capacity as u32 / workers[0].max(workers[1]);
        if launch.trace_records == 0 {
            return Err(Error::argument(format!("a trace has room for {capacity} blocks a rank")));
        }
        if self.armed.as_ref().is_none_or(|armed| armed.launch != *launch) {
            records.write(0, &vec![0; bytes])?;
        }
        self.armed = Some(Armed {
            launch: *launch,
            variant: Arc::clone(variant),
            fallback: fallback.cloned(),
        });
        Ok(())
    }

    fn take(&mut self) -> Result<(Armed, Vec<TraceRecord>)> {
        let Some((armed, buffer)) = self.armed.take().zip(self.records.as_ref()) else {
            return Err(Error::usage("no call has been traced"));
        };
        let mut records = vec![TraceRecord::default(); buffer.len() / size_of::<TraceRecord>()];
        buffer.read(0, bytemuck::cast_slice_mut(&mut records))?;
        Ok((armed, records))
    }
}

impl Communicator {
    /// Called by all ranks, once the call has ended. It needs [`crate::Options::trace`], under which
    /// a call must end before a different one is made.
    #[doc(hidden)]
    pub fn take_trace(&self) -> Result<Trace> {
        let (Armed { launch, variant, fallback }, records) =
            lock(&self.state).calls.collectives.tracer.take()?;
        let offers = self.share(launch.flags & LAUNCH_OFFERS_BUFFERS != 0)?;
        let (variant, tiling) = match fallback.filter(|_| offers.contains(&false)) {
            Some(staged) => (staged, launch.second),
            None => (variant, launch.first),
        };
        let (rank, blocks) =
            (Rank::new(self.world.rank), &variant.program().ranks[self.world.rank].blocks);
        let (mut events, mut truncated) = (Vec::new(), false);
        for (worker, share) in (0..).zip(records.chunks_exact(launch.trace_records as usize)) {
            let (slice, block) = (worker / tiling.blocks, (worker % tiling.blocks) as usize);
            let steps = blocks.get(block).map_or(0, |block| block.steps.len());
            let filled = &share[..share.partition_point(|record| record.ended != 0)];
            truncated |= filled.len() == share.len();
            // A step too long for one page is recorded in pieces.
            let whole =
                filled.chunk_by(|one, other| (one.step, one.tile) == (other.step, other.tile));
            events.extend(whole.filter(|it| (it[0].step as usize) < steps).map(|pieces| {
                let TraceRecord { began, step, tile, .. } = pieces[0];
                let waited: u64 = pieces.iter().map(|it| it.started.saturating_sub(it.began)).sum();
                let at = StepRef { rank, block: BlockId::new(block), step };
                let ended = pieces[pieces.len() - 1].ended;
                TraceEvent { at, slice, tile, began, started: began + waited, ended }
            }));
        }
        Ok(Trace { variant, events, truncated })
    }
}
