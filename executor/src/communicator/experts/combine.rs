//! The launches of a combine: the sum of a rank's own experts, and those that bring the results home.

use super::{Call, DispatcherState, Workspace, handle_list};
use crate::communicator::launcher::{LaunchConfig, Work};
use crate::communicator::watch::UnevenKind;
use crate::communicator::world::Context;
use crate::mechanism::Mechanism;
use crate::{Combine, Result, Stream};
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_record::CallKind;
use msccl_wiring::Grid;

impl DispatcherState {
    pub(in crate::communicator) fn prepare_combine(
        &self,
        cx: &mut Context<'_>,
        combine: &Combine,
        stream: Stream,
        emit: &mut dyn FnMut(Work),
    ) -> Result<()> {
        let (shape, ranks) = (&self.shape, self.shape.ranks as u32);
        let row_bytes = shape.check_combine(combine)?;
        let terms = (UnevenKind::Combine, combine.row_elements as u64, combine.dtype);
        let signature = self.sign(cx, terms, (0, false))?;
        let (handle, label) = (combine.handle, self.label(combine.tokens));
        let call = &mut Call { dispatcher: self, cx, signature, stream, handle, label, emit };
        let stamp = handle_list(handle, HANDLE_STAMP);
        if row_bytes == 0 {
            // A peer whose rows are not empty must learn that ours are, so the handshake runs alone.
            return call.handshake_alone(stamp);
        }
        call.cx.record_uneven(CallKind::Combine, self.selected_bytes, &self.routed);
        let mut last = CombineLaunch {
            launch: Launch {
                input: combine.results,
                output: combine.output,
                stamp,
                ..Launch::default()
            },
            handle,
            label,
            weights: combine.weights.unwrap_or(0),
            choices: handle_list(handle, handle_choices(ranks)),
            keys: ranks,
            row_bytes,
            rows: shape.most_received() as u32,
            row_stride: row_bytes as u32,
            tokens: combine.tokens as u32,
            top_k: shape.config.top_k as u32,
            element: combine.dtype as u32,
            rings: self.window_rings,
            ..CombineLaunch::default()
        };
        let (room, packing) = match &self.workspace {
            Workspace::Packed(packing) => (packing.room_for_results(shape), Some(packing)),
            Workspace::Lent(buffer, _) => (buffer.address(), None),
            Workspace::Needless => (0, None),
        };
        call.sum_own_experts(combine, room, &mut last)?;
        if let Some(eager) = &self.eager {
            // Its handle counts a result's row among all that the other rank received, as a direct dispatch's does.
            let starts = handle_list(handle, handle_row_offset(ranks, 0));
            if eager.suits_combine(row_bytes, packing.is_none()) {
                return eager.combine(call, CombineLaunch { starts, ..last });
            }
            last.starts = packing.map_or(0, |_| starts);
        }
        if let Some(packing) = packing {
            return packing.combine(call, last);
        }
        last.is_direct = 1;
        if let &Workspace::Lent(ref buffer, table) = &self.workspace {
            last.launch.input_peer_offsets =
                call.offer_results(&mut last, (buffer.address(), table))?;
        }
        let (config, launch) = call.launch_for_rows((Routine::Combine, true), row_bytes)?;
        call.emit_sum(
            (config, Launch { flags: launch.flags | LAUNCH_OFFERS_BUFFERS, ..launch }),
            last,
        );
        Ok(())
    }
}

impl Call<'_, '_> {
    /// If the results are grouped by expert, this adds up those of each received token into one row at `to`, and
    /// points `last` at those rows. So one row goes back for each that came, however many experts the token had here.
    fn sum_own_experts(
        &mut self,
        combine: &Combine,
        to: u64,
        last: &mut CombineLaunch,
    ) -> Result<()> {
        let shape = self.shape();
        if shape.alignment().is_none() {
            return Ok(());
        }
        let row_weights = std::mem::take(&mut last.weights);
        let own = CombineLaunch {
            launch: Launch { output: to, ..last.launch },
            row_weights,
            token_count: self.handle + shape.handle.by_expert,
            choices: self.handle + shape.handle.by_expert + 8,
            keys: shape.rank_slots as u32,
            tokens: shape.most_received() as u32,
            rows: shape.rows(combine.grouped_rows) as u32,
            ..*last
        };
        last.launch.input = to;
        self.sum(own)
    }

    /// Gives the peer offsets of the results. Those that the peers cannot reach are copied to the workspace.
    fn offer_results(&mut self, sum: &mut CombineLaunch, (lent, table): (u64, u64)) -> Result<u64> {
        let results = sum.launch.input;
        if results == lent {
            return Ok(table);
        }
        let bytes = u64::from(sum.rows) * sum.row_bytes;
        if let Some(offsets) = self.cx.offer_one(results..results + bytes, self.stream)? {
            return Ok(offsets);
        }
        self.cx.faults.note(Mechanism::LentWorkspace);
        let only = |tokens| Fields { tokens, ..Fields::default() };
        let received = self.dispatcher.sort_of_received(self.handle, only(sum.row_bytes));
        self.sort(SortLaunch { mode: SORT_COPY, from: only(results), to: only(lent), ..received })?;
        sum.launch.input = lent;
        Ok(table)
    }

    /// A sum whose terms are all on this rank.
    pub(super) fn sum(&mut self, sum: CombineLaunch) -> Result<()> {
        let launch = self.launch_for_rows((Routine::Combine, false), sum.row_bytes)?;
        self.emit_sum(launch, sum);
        Ok(())
    }

    /// Of the launch in `sum`, only the buffers and the stamp count.
    pub(super) fn emit_sum(
        &mut self,
        (config, launch): (LaunchConfig, Launch),
        sum: CombineLaunch,
    ) {
        // A worker's stretches of many tokens even out how many ranks each has. It takes as many
        // tokens as one batch of its threads holds.
        let Grid { workers, threads, .. } = config.grid;
        let terms = sum.top_k.next_multiple_of(TERMS_AT_ONCE);
        let parts = (workers / sum.tokens.div_ceil(threads / terms).max(1)).max(1);
        let Launch { input, input_peer_offsets, output, stamp, .. } = sum.launch;
        let sum = CombineLaunch {
            launch: Launch { input, input_peer_offsets, output, stamp, ..launch },
            by_terms: Divisor::of(terms),
            parts,
            by_parts: Divisor::of(parts),
            group_tokens: sum.tokens.div_ceil(workers / parts),
            ..sum
        };
        (self.emit)(Work::Combine(config, sum));
    }
}
