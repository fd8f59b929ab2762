//! Tokens and results that travel as uneven all-to-alls, where ranks cannot reach each other's arrays.
//!
//! An *exchange* packs each token for its ranks, and sends the packs. On the way back it brings a result for
//! each, and adds them up. One exchange among all ranks serves most dispatchers.
//!
//! Where nodes have several ranks, a token goes through two. The first takes it once to each of its nodes, to the
//! rank on the sender's rail, and the second from there to the node's ranks that need it. They get it in the order
//! of the ranks that passed it on, so a last sort by sender gives the order that one exchange would have.

use super::{Call, each, handle_list};
use crate::experts::ExpertShape;
use crate::mechanism::Mechanism;
use crate::{Address, Buffer, Device, Result};
use msccl_kernels::records::*;

/// The workspace of such a dispatcher.
pub(super) struct Packing {
    /// Room for the most tokens of every rank. Packs leave from here, and results come home here.
    outgoing: Buffer,
    /// Room for the capacity.
    incoming: Buffer,
    /// The lists of the exchanges, each with a word for every rank.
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

/// The ranks that one exchange sends to.
#[derive(Clone, Copy)]
struct Exchange {
    first_rank: u32,
    rank_stride: u32,
    ranks: u32,
    /// The slots that each of them takes tokens for.
    slots: u32,
    /// The most tokens that this rank sends, which is the room in each pack.
    tokens: u32,
    /// These lists have the row at which each pack starts, and its rows. Other ranks' words stay zero.
    starts: Address,
    sent: Address,
}

/// The first two lists get the counts and the offsets of results that come back. Each exchange has two more.
const RETURNED_COUNTS: usize = 0;
const RETURNED_OFFSETS: usize = 1;
const LISTS: usize = 8;

impl Packing {
    /// `allocate_rows` makes the buffers from which rows are sent.
    pub fn new(
        (device, allocate_rows): (&Device, impl Fn(usize) -> Result<Buffer>),
        shape: &ExpertShape,
        rank: usize,
        incoming: Buffer,
    ) -> Result<Self> {
        let (ranks, tokens) = (shape.ranks, shape.config.max_tokens);
        let record_bytes = shape.record(shape.widest()).1 as usize;
        let lists = device.allocate(LISTS * 8 * ranks)?;
        let mut words = vec![0u64; LISTS * ranks];
        let mut exchange = |list: usize, [first_rank, rank_stride, count]: [usize; 3], tokens| {
            for index in 0..count {
                words[list * ranks + first_rank + index * rank_stride] = (index * tokens) as u64;
            }
            Exchange {
                first_rank: first_rank as u32,
                rank_stride: rank_stride as u32,
                ranks: count as u32,
                slots: (rank_stride * shape.rank_slots) as u32,
                tokens: tokens as u32,
                starts: lists.address() + (8 * list * ranks) as u64,
                sent: lists.address() + (8 * (list + 1) * ranks) as u64,
            }
        };
        let among_all = exchange(2, [0, 1, ranks], tokens);
        let mut forwarding = None;
        if let Some(nodes) = shape.forwarding_nodes {
            let gpus = ranks / nodes;
            forwarding = Some(Forwarding {
                between_nodes: exchange(4, [rank % gpus, gpus, nodes], tokens),
                within_node: exchange(6, [rank - rank % gpus, 1, gpus], nodes * tokens),
                passed_on: allocate_rows(nodes * tokens * record_bytes)?,
                order: device.allocate(4 * shape.capacity)?,
            });
        }
        lists.write(0, bytemuck::cast_slice(&words))?;
        let outgoing = allocate_rows(ranks * tokens * record_bytes)?;
        Ok(Packing { outgoing, incoming, lists, among_all, forwarding })
    }

    pub fn bytes(&self) -> usize {
        let forwarding =
            self.forwarding.as_ref().map_or(0, |it| it.passed_on.len() + it.order.len());
        self.outgoing.len() + self.incoming.len() + self.lists.len() + forwarding
    }

    /// `sent` reads this rank's tokens. Gives a sort that reads those that have arrived, by sender.
    pub fn dispatch(&self, call: &mut Call<'_, '_>, sent: SortLaunch) -> Result<SortLaunch> {
        let (shape, handle) = (call.shape(), call.handle);
        let (ranks, capacity) = (shape.ranks as u32, shape.capacity as u32);
        let (parts, record_bytes) = shape.record(sent.widths);
        let records = |of: &Buffer| each(parts, |part| of.address() + part);
        let senders = |of: &Buffer| of.address() + record_bytes - 16;
        let strides = each(parts, |_| record_bytes);
        let received = handle_list(handle, handle_received(0));
        let reading = |from: &Buffer, row_counts, rows, slots: u32| SortLaunch {
            from: records(from),
            from_strides: strides,
            row_counts,
            rows,
            slots: ExpertSlots { table: 0, experts: slots, count: slots },
            ..sent
        };
        let arrived = reading(&self.incoming, received, capacity, self.among_all.slots);
        let packing = |exchange: &Exchange, source: SortLaunch| SortLaunch {
            to: records(&self.outgoing),
            to_strides: strides,
            ..exchange.packing(source)
        };
        let for_all = SortLaunch {
            choices: handle_list(handle, handle_choices(ranks)),
            handle,
            label: call.label,
            ..packing(&self.among_all, sent)
        };
        let send = |call: &mut Call<'_, '_>,
                    exchange: &Exchange,
                    (to, capacity): (&Buffer, u32),
                    counts| {
            let shares = FlowLaunch {
                sent_counts: exchange.sent,
                sent_offsets: exchange.starts,
                received_counts: counts,
                input_rows: (exchange.ranks * exchange.tokens).into(),
                capacity: capacity.into(),
                ..call.blank_flows(self.outgoing.address(), to.address(), record_bytes)
            };
            call.flows(shares)
        };
        call.cx.faults.note(Mechanism::PackedDispatch);
        let Some(Forwarding { between_nodes, within_node, passed_on, order }) = &self.forwarding
        else {
            call.sort(for_all)?;
            send(call, &self.among_all, (&self.incoming, capacity), received)?;
            return Ok(arrived);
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
        let pack = SortLaunch { to_senders, ..packing(between_nodes, sent) };
        call.sort(noting(shape.handle.by_node, pack))?;
        send(call, between_nodes, (passed_on, within_node.tokens), to_node)?;

        let source = reading(passed_on, to_node, within_node.tokens, between_nodes.slots);
        let pack = SortLaunch {
            to_senders,
            from_senders: senders(passed_on),
            ..packing(within_node, source)
        };
        call.sort(noting(shape.handle.within_node, pack))?;
        send(call, within_node, (&self.incoming, capacity), to_rank)?;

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
        Ok(SortLaunch { order: order.address(), ..arrived })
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
            return self.bring_back(call, &self.among_all, (results, rows, received), last);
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
        self.bring_back(call, within_node, (self.incoming.address(), rows, to_rank), of_node)?;
        let of_all = CombineLaunch { choices: handle + shape.handle.by_node + 8, ..last };
        self.bring_back(
            call,
            between_nodes,
            (passed_on.address(), within_node.tokens, to_node),
            of_all,
        )
    }

    /// Undoes `exchange` for up to `rows` results, of which `counts` has how many are for each rank.
    fn bring_back(
        &self,
        call: &mut Call<'_, '_>,
        exchange: &Exchange,
        (results, rows, counts): (Address, u32, Address),
        sum: CombineLaunch,
    ) -> Result<()> {
        let list = |index: usize| self.lists.address() + (8 * index * call.shape().ranks) as u64;
        let (returned, room) = (self.outgoing.address(), exchange.ranks * exchange.tokens);
        let blank = call.blank_flows(results, returned, sum.row_bytes);
        let starts = list(RETURNED_OFFSETS);
        call.flows(FlowLaunch {
            launch: Launch { stamp: sum.launch.stamp, ..blank.launch },
            sent_counts: counts,
            received_counts: list(RETURNED_COUNTS),
            received_offsets: starts,
            input_rows: rows.into(),
            capacity: room.into(),
            ..blank
        })?;
        call.sum(CombineLaunch {
            launch: Launch { input: returned, ..sum.launch },
            starts,
            rows: room,
            ..sum
        })
    }
}

/// The handle's lists of what came from each rank: in the exchange between nodes, and in that within the node.
fn forwarded_counts(call: &Call<'_, '_>) -> [Address; 2] {
    let shape = call.shape();
    [0, 8 * shape.ranks as u64].map(|at| call.handle + shape.handle.forwarded_counts + at)
}

impl Exchange {
    fn packing(&self, source: SortLaunch) -> SortLaunch {
        SortLaunch {
            mode: SORT_PACK,
            keys: self.ranks,
            key_slots: self.slots,
            first_index: self.first_rank,
            index_stride: self.rank_stride,
            counts: self.sent,
            ..source
        }
    }
}
