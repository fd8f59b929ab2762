//! Runs a call with tracing on, and gathers what every rank recorded.

use crate::failure::{Failure, Outcome};
use crate::output;
use crate::ranks::Ranks;
use msccl::Trace;
use msccl::internal::{FORMAT, Record, TracedCall, TracedStep, VERSION, fingerprint};
use msccl_compiler::{Placement, Sources, StepRef};
use msccl_executor::{Backend, TraceEvent};
use msccl_harness::{Rig, Trial};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

/// Enough calls for processes to have mapped each other's buffers.
const WARM_UPS: usize = 5;
/// The last of these is the one traced. The others line the ranks up.
const CALLS: usize = 3;

/// What one rank hands to the one that writes.
#[derive(Serialize, Deserialize)]
struct Share {
    device: usize,
    /// Ranks of one process on one device have one clock.
    clock: usize,
    /// The clock's reading from which the records count, in nanoseconds.
    origin: u64,
    truncated: bool,
    records: Vec<Record>,
}

/// Called by all ranks, whose options must ask for tracing. Rank 0 writes the file.
pub fn record(ranks: &Ranks, trial: &Trial, sources: &Sources, path: &Path) -> Outcome {
    let (launched, variant) = (ranks.rigs.len() < trial.shape.ranks, OnceLock::new());
    let mut shares = ranks.gather(|rig| {
        let (trace, device) = (traced_call(rig, trial)?, rig.comm.device());
        variant.get_or_init(|| Arc::clone(&trace.variant));
        let origin = trace.events.iter().map(|event| event.began).min().unwrap_or(u64::MAX);
        let device = if device.backend() == Backend::Cpu { 0 } else { device.ordinal() };
        Ok(Share {
            device,
            clock: if launched { rig.comm.rank() } else { device },
            origin,
            truncated: trace.truncated,
            records: trace.events.iter().map(|event| record_of(event, origin)).collect(),
        })
    })?;
    let Some((variant, choice)) = variant.get().zip(ranks.rigs[0].comm.last_choice()) else {
        return Err(Failure::Failed("the call ran nothing to trace".into()));
    };
    if !ranks.leads() {
        return Ok(());
    }
    let call = TracedCall {
        format: FORMAT.into(),
        version: VERSION,
        algorithm: choice.algorithm,
        collective: trial.kind().name().into(),
        ranks: trial.shape.ranks,
        bytes: trial.bytes() as u64,
        in_place: trial.placement == Placement::InPlace,
        form: variant.form(),
        protocol: choice.protocol,
        both_placements: variant.proofs().len() > 1,
        program: fingerprint(variant.program()),
        backend: ranks.device().backend().to_string(),
        device: ranks.device().name().into(),
        devices: shares.iter().map(|share| share.device + 1).max().unwrap_or(1),
        clocks: align(&mut shares),
        truncated: shares.iter().any(|share| share.truncated),
    };
    let records = shares.into_iter().flat_map(|share| share.records).collect();
    let recording = Trace { call, records };
    output::to_file(path, |out| recording.write(out, variant.program(), sources))
}

fn traced_call(rig: &Rig, trial: &Trial) -> msccl_executor::Result<msccl_executor::Trace> {
    for _ in 0..WARM_UPS {
        rig.enqueue(trial, 1)?;
        rig.wait()?;
        rig.comm.share(())?;
    }
    rig.comm.take_trace()?;
    rig.enqueue(trial, CALLS)?;
    rig.wait()?;
    rig.comm.take_trace()
}

/// Makes the ranks of one clock count from its first step, and gives the number of clocks.
fn align(shares: &mut [Share]) -> usize {
    let mut firsts = BTreeMap::new();
    for share in &*shares {
        let first = firsts.entry(share.clock).or_insert(share.origin);
        *first = share.origin.min(*first);
    }
    for share in shares {
        let lag_us = micros(firsts[&share.clock], share.origin);
        share.records.iter_mut().for_each(|record| record.started_us += lag_us);
    }
    firsts.len()
}

fn micros(from_ns: u64, to_ns: u64) -> f64 {
    to_ns.saturating_sub(from_ns) as f64 / 1e3
}

fn record_of(event: &TraceEvent, origin: u64) -> Record {
    let TraceEvent { at: StepRef { rank, block, step }, slice, tile, .. } = *event;
    let waited_us = micros(event.began, event.started);
    Record {
        place: TracedStep { rank, block, step, slice, tile, waited_us },
        started_us: micros(origin, event.started),
        work_us: micros(event.started, event.ended),
    }
}
