//! The [exchanges](super::exchange) of a dispatcher whose ranks cannot all reach each other's arrays. One exchange
//! among all ranks serves most such dispatchers.
//!
//! Where nodes have several ranks, a token goes through two. The first takes it once to each of its nodes, to the
//! rank on the sender's rail, and the second from there to the node's ranks that need it. They get it in the order
//! of the ranks that passed it on, so a last sort by sender gives the order that one exchange would have.

use super::exchange::{Exchange, LISTS, Members};
use super::{Call, each, handle_list};
use crate::experts::ExpertShape;
use crate::mechanism::Mechanism;
use crate::{Address, Buffer, Device, Result};
use msccl_kernels::records::*;
use msccl_wiring::flows::Flows;

/// The workspace of such a dispatcher.
pub(super) struct Packing {
    /// Room for the most tokens of every rank. Packs leave from here, and results come home here.
    outgoing: Buffer,
    /// Room for the capacity.
    incoming: Buffer,
    /// Those of the exchanges.
    lists: Buffer,
    among_all: Exchange,
    forwarding: Option<Forwarding>,
}

struct Forwarding {
    between_nodes: Exchange,
    within_node: Exchange,
    /// Room for the tokens that this rank passes on, or for its sums of their results.
    passed_on: Buffer,
    /// For each received token in the order of the senders, its row in `incoming`.
    order: Buffer,
}

impl Packing {
    /// `allocate_rows` makes the buffers from which rows are sent.
    pub fn new(
        (device, allocate_rows): (&Device, impl Fn(usize) -> Result<Buffer>),
        shape: &ExpertShape,
        (flows, rank): (&Flows, usize),
        incoming: Buffer,
    ) -> Result<Self> {
        let (ranks, tokens) = (shape.ranks, shape.config.max_tokens);
        let record_bytes = shape.record(shape.widest()).bytes as usize;
        let outgoing = allocate_rows(ranks * tokens * record_bytes)?;
        let exchanges = shape.forwarding_nodes.map_or(1, |_| 3);
        let (lists, mut words) = (device.allocate(exchanges * LISTS * 8 * ranks)?, Vec::new());
        let mut exchange = |[first, stride, count]: [usize; 3], tokens| {
            let (exchange, own_words) = Exchange::new(
                (flows, rank),
                Members { first, stride, count },
                (shape.rank_slots, tokens),
                (outgoing.address(), lists.address() + 8 * words.len() as u64),
            );
            words.extend(own_words);
            exchange
        };
        let among_all = exchange([0, 1, ranks], tokens);
        let mut forwarding = None;
        if let Some(nodes) = shape.forwarding_nodes {
            let gpus = ranks / nodes;
            forwarding = Some(Forwarding {
                between_nodes: exchange([rank % gpus, gpus, nodes], tokens),
                within_node: exchange([rank - rank % gpus, 1, gpus], nodes * tokens),
                passed_on: allocate_rows(nodes * tokens * record_bytes)?,
                order: device.allocate(4 * shape.capacity)?,
            });
        }
        lists.write(0, bytemuck::cast_slice(&words))?;
        Ok(Packing { outgoing, incoming, lists, among_all, forwarding })
    }

    pub fn bytes(&self) -> usize {
        let forwarding =
            self.forwarding.as_ref().map_or(0, |it| it.passed_on.len() + it.order.len());
        self.outgoing.len() + self.incoming.len() + self.lists.len() + forwarding
    }

    pub fn incoming(&self) -> Address {
        self.incoming.address()
    }

    /// `sent` reads this rank's tokens. Gives a sort that reads those that have arrived, by sender.
    pub fn dispatch(&self, call: &mut Call<'_, '_>, sent: SortLaunch) -> Result<SortLaunch> {
        let (shape, handle) = (call.shape(), call.handle);
        let (ranks, capacity) = (shape.ranks as u32, shape.capacity as u32);
        let record = shape.record(sent.widths);
        let senders = |of: &Buffer| of.address() + record.sender;
        let received = handle_list(handle, handle_received(0));
        let reading = |from: &Buffer, row_counts, rows, slots: u32| SortLaunch {
            from: each(record.parts, |part| from.address() + part),
            from_strides: each(record.parts, |_| record.bytes),
            row_counts,
            rows,
            slots: ExpertSlots { table: 0, experts: slots, count: slots },
            ..sent
        };
        let arrived = reading(&self.incoming, received, capacity, self.among_all.slots);
        let incoming = (self.incoming.address(), capacity);
        let for_all = SortLaunch {
            choices: handle_list(handle, handle_choices(ranks)),
            handle,
            label: call.label,
            ..self.among_all.packing(sent, record)
        };
        call.cx.faults.note(Mechanism::PackedDispatch);
        let Some(Forwarding { between_nodes, within_node, passed_on, order }) = &self.forwarding
        else {
            let from_references =
                self.among_all.send(call, (for_all, record), incoming, received)?;
            return Ok(SortLaunch { from_references, ..arrived });
        };

        call.cx.faults.note(Mechanism::ForwardedTokens);
        // Results that come straight back need the places that one exchange would have given, and no rows.
        call.sort(SortLaunch { widths: Fields::default(), ..for_all })?;
        let noting = |part: u64, sort: SortLaunch| match shape.sums_per_node() {
            true => SortLaunch { sorted_rows: handle + part, choices: handle + part + 8, ..sort },
            false => sort,
        };
        let [to_node, to_rank] = forwarded_counts(call);
        let to_senders = senders(&self.outgoing);
        let pack = SortLaunch { to_senders, ..between_nodes.packing(sent, record) };
        let pack = (noting(shape.handle.by_node, pack), record);
        between_nodes.send(call, pack, (passed_on.address(), within_node.tokens), to_node)?;

        let source = reading(passed_on, to_node, within_node.tokens, between_nodes.slots);
        let from_senders = senders(passed_on);
        let pack = SortLaunch { to_senders, from_senders, ..within_node.packing(source, record) };
        let pack = (noting(shape.handle.within_node, pack), record);
        let from_references = within_node.send(call, pack, incoming, to_rank)?;

        let by_sender = SortLaunch {
            mode: SORT_GROUP,
            from: Fields { ids: senders(&self.incoming), ..Fields::default() },
            widths: Fields::default(),
            top_k: 1,
            id_bytes: 4,
            keys: ranks,
            room: capacity,
            counts: received,
            sources: order.address(),
            ..reading(&self.incoming, to_rank, capacity, ranks)
        };
        call.sort(noting(shape.handle.by_sender, by_sender))?;
        Ok(SortLaunch { order: order.address(), from_references, ..arrived })
    }

    /// Where a rank may put its result for each token that it received, for [`Packing::combine`].
    pub fn room_for_results(&self, shape: &ExpertShape) -> Address {
        if shape.sums_per_node() { self.outgoing.address() } else { self.incoming.address() }
    }

    /// `last` sums this rank's tokens, from results that are on the ranks of their experts.
    pub fn combine(&self, call: &mut Call<'_, '_>, last: CombineLaunch) -> Result<()> {
        let (shape, handle) = (call.shape(), call.handle);
        let (results, rows) = (last.launch.input, last.rows);
        call.cx.faults.note(Mechanism::RelayedCombine);
        let Some(forwarding) = self.forwarding.as_ref().filter(|_| shape.sums_per_node()) else {
            let received = handle_list(handle, handle_received(0));
            let is_read = self.among_all.bring_back(call, (results, rows, received), last)?;
            return call.close_windows_if(is_read);
        };

        call.cx.faults.note(Mechanism::SumsPerHost);
        let Forwarding { between_nodes, within_node, passed_on, .. } = forwarding;
        let [to_node, to_rank] = forwarded_counts(call);
        let undoing = |part: u64, tokens: u32, output: &Buffer| CombineLaunch {
            launch: Launch { output: output.address(), ..last.launch },
            token_count: handle + part,
            choices: handle + part + 8,
            tokens,
            ..last
        };
        // A sum of one term each puts the results in the order in which their tokens arrived.
        call.sum(CombineLaunch {
            top_k: 1,
            ..undoing(shape.handle.by_sender, rows, &self.incoming)
        })?;
        let of_node = undoing(shape.handle.within_node, within_node.tokens, passed_on);
        // The next exchange's handshake closes this one's windows, and it does not touch `incoming`.
        within_node.bring_back(call, (self.incoming.address(), rows, to_rank), of_node)?;
        let of_all = CombineLaunch { choices: handle + shape.handle.by_node + 8, ..last };
        let sums = (passed_on.address(), within_node.tokens, to_node);
        between_nodes.bring_back(call, sums, of_all).map(drop)
    }
}

/// The handle's lists of what came from each rank: in the exchange between nodes, and in that within the node.
fn forwarded_counts(call: &Call<'_, '_>) -> [Address; 2] {
    let shape = call.shape();
    [0, 8 * shape.ranks as u64].map(|at| call.handle + shape.handle.forwarded_counts + at)
}
