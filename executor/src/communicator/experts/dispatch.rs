//! The launches of a dispatch: those that bring the tokens, and the sort that lays them out for the caller.

use super::{Call, DispatcherState, Workspace, each, handle_list};
use crate::communicator::launcher::Work;
use crate::communicator::watch::UnevenKind;
use crate::communicator::world::Context;
use crate::experts::{packed, words};
use crate::mechanism::Mechanism;
use crate::{Address, DataType, Dispatch, Result, Stream};
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_record::CallKind;

impl DispatcherState {
    pub(in crate::communicator) fn prepare_dispatch(
        &self,
        cx: &mut Context<'_>,
        dispatch: &Dispatch,
        stream: Stream,
        emit: &mut dyn FnMut(Work),
    ) -> Result<()> {
        let shape = &self.shape;
        let widths = shape.check_dispatch(dispatch)?;
        let terms = (UnevenKind::Dispatch, widths.tokens, DataType::U8);
        let signature = self.sign(cx, terms, (dispatch.scale_bytes, dispatch.has_weights))?;
        cx.record_uneven(CallKind::Dispatch, self.selected_bytes, &self.routed);
        let (handle, label) = (dispatch.handle, self.label(dispatch.tokens));
        let call = &mut Call { dispatcher: self, cx, signature, stream, handle, label, emit };
        let slots = ExpertSlots {
            table: dispatch.slots.unwrap_or(0),
            experts: shape.config.experts as u32,
            count: (shape.ranks * shape.rank_slots).min(i32::MAX as usize) as u32,
        };
        let sent = SortLaunch {
            from: dispatch.sent.fields(),
            slots,
            tokens: dispatch.tokens as u32,
            rows: shape.config.max_tokens as u32,
            ..self.blank_sort(widths)
        };
        let received = dispatch.received.fields();
        let store_to_caller = |call: &mut Call<'_, '_>, offsets| {
            call.store_to_peers(&sent, (received, offsets), dispatch.received_counts)
        };
        let bytes = each(widths, |it| it * shape.capacity as u64);
        let store_to_workspace = |call: &mut Call<'_, '_>, start: Address, table| {
            let arrays = each(packed(bytes).0, |it| start + it);
            call.store_to_peers(&sent, (arrays, each(arrays, |_| table)), 0)
                .map(|()| SortLaunch { from: arrays, ..self.sort_of_received(handle, widths) })
        };
        let (is_eager, is_by_sender) = (self.eager.is_some(), shape.alignment().is_none());
        let arrived = match &self.workspace {
            Workspace::Needless => return store_to_caller(call, Fields::default()),
            // No peer touches the arrays of an eager call, so they need not be within reach.
            _ if is_eager && is_by_sender => return store_to_caller(call, Fields::default()),
            Workspace::Packed(packing) if is_eager => {
                store_to_workspace(call, packing.incoming(), 0)?
            }
            Workspace::Packed(packing) => packing.dispatch(call, sent)?,
            &Workspace::Lent(ref buffer, table) => {
                if is_by_sender {
                    let arrays = [0, 1, 2, 3]
                        .map(|k| words(received)[k]..words(received)[k] + words(bytes)[k]);
                    if let Some(offsets) = call.cx.offer(arrays, stream)? {
                        return store_to_caller(call, bytemuck::cast(offsets));
                    }
                    call.cx.faults.note(Mechanism::LentWorkspace);
                }
                store_to_workspace(call, buffer.address(), table)?
            }
        };

        let widths = shape.received_widths(dispatch, widths);
        let copy = SortLaunch {
            mode: SORT_COPY,
            to: received,
            to_strides: widths,
            widths,
            counts: dispatch.received_counts,
            room: shape.rows(dispatch.grouped_rows) as u32,
            ..arrived
        };
        let group = |alignment: usize| {
            call.cx.faults.note(Mechanism::RowsByExpert);
            SortLaunch {
                mode: SORT_GROUP,
                keys: shape.rank_slots as u32,
                alignment: alignment as u32,
                offsets: dispatch.received_offsets.unwrap_or(0),
                sorted_rows: handle + shape.handle.by_expert,
                choices: handle + shape.handle.by_expert + 8,
                ..copy
            }
        };
        call.sort(shape.alignment().map_or(copy, group))?;
        call.close_windows_if(arrived.from_references != 0)
    }

    /// For arrays without gaps, and with each slot a key of its own.
    fn blank_sort(&self, widths: Fields) -> SortLaunch {
        SortLaunch {
            from_strides: widths,
            to_strides: widths,
            widths,
            top_k: self.shape.config.top_k as u32,
            id_bytes: self.shape.config.id_type.size() as u32,
            key_slots: 1,
            index_stride: 1,
            alignment: 1,
            ..SortLaunch::default()
        }
    }

    /// Reads as many rows as the handle says that this rank has received.
    pub(super) fn sort_of_received(&self, handle: Address, widths: Fields) -> SortLaunch {
        let slots = self.shape.rank_slots as u32;
        SortLaunch {
            row_counts: handle_list(handle, handle_received(0)),
            rows: self.shape.capacity as u32,
            slots: ExpertSlots { table: 0, experts: slots, count: slots },
            ..self.blank_sort(widths)
        }
    }
}

impl Call<'_, '_> {
    /// One launch that brings the tokens which `sent` reads to the arrays `to` of their ranks.
    fn store_to_peers(
        &mut self,
        sent: &SortLaunch,
        (to, peer_offsets): (Fields, Fields),
        counts: Address,
    ) -> Result<()> {
        let (shape, widths) = (self.shape(), sent.widths);
        let [row_segments, scale_segments] =
            [widths.tokens, widths.scales].map(|it| it.div_ceil(SEGMENT_BYTES.into()) as u32);
        let direct = DispatchLaunch {
            from: sent.from,
            to,
            widths,
            peer_offsets,
            slots: sent.slots,
            counts,
            handle: self.handle,
            label: self.label,
            tokens: sent.tokens,
            max_tokens: sent.rows,
            capacity: shape.capacity as u32,
            top_k: sent.top_k,
            rank_slots: shape.rank_slots as u32,
            id_bytes: sent.id_bytes,
            row_segments,
            segments: row_segments + scale_segments,
            by_segments: Divisor::of(row_segments + scale_segments),
            by_top_k: Divisor::of(sent.top_k),
            by_rank_slots: Divisor::of(shape.rank_slots as u32),
            rank_bits: (shape.ranks as u32).max(8).next_power_of_two().ilog2(),
            rings: self.dispatcher.window_rings,
            ..DispatchLaunch::default()
        };
        let work = match &self.dispatcher.eager {
            Some(eager) => eager.dispatch(self, direct)?,
            None => {
                let (config, launch) =
                    self.launch_for_rows((Routine::Dispatch, true), packed(widths).1)?;
                Work::Dispatch(config, DispatchLaunch { launch, ..direct })
            }
        };
        (self.emit)(work);
        Ok(())
    }
}
