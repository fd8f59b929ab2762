//! One *exchange*: an uneven all-to-all that takes packed tokens to their ranks, or brings their results back.
//!
//! Packing a row, moving the pack and unpacking it would be three copies, where a pair with a window needs one. So a
//! large exchange goes *by reference* between such pairs. The all-to-all brings them only ids, weights and addresses,
//! and the sort or the sum after it reads the rows in the sender's memory. The other pairs get their rows in the same
//! all-to-all, on their own carriers.
//!
//! A sender's stream must not go on while its rows are read. A handshake after the reading launch sees to that.

use super::Call;
use crate::communicator::launcher::{LaunchConfig, Work};
use crate::experts::Record;
use crate::mechanism::Mechanism;
use crate::{Address, Result};
use msccl_compiler::Rank;
use msccl_kernels::records::*;
use msccl_wiring::flows::Flows;

/// References need one more handshake. Copying the rows costs less, unless a rank may send more than this many bytes
/// to itself and to the peers that it has windows with.
const COPIED_BYTES: u64 = 4 << 20;

/// The lists that an exchange keeps on the device, each with a word for every rank.
#[derive(Clone, Copy)]
enum List {
    /// The row at which each pack starts, and its rows. The words of ranks outside the exchange stay zero.
    Starts,
    Sent,
    /// Two values for [`SortLaunch::referring_keys`]: this rank alone, and it with the peers that it has windows with.
    OwnKey,
    KeysInReach,
    /// How many results have come back from each rank, and where they are.
    ReturnedRows,
    ReturnedAddresses,
}

pub(super) const LISTS: usize = List::ReturnedAddresses as usize + 1;

/// The ranks that an exchange sends to. A rank's index among them is its key in the sort.
#[derive(Clone, Copy)]
pub(super) struct Members {
    pub first: usize,
    pub stride: usize,
    pub count: usize,
}

pub(super) struct Exchange {
    members: Members,
    own_key: usize,
    /// The slots that each member takes tokens for.
    pub slots: u32,
    /// The most tokens that this rank sends, which is the room in each pack.
    pub tokens: u32,
    /// Packs leave from here, and results come home here.
    outgoing: Address,
    lists: Address,
    list_bytes: u64,
    /// The part of all ranks' shares that can be read in place. All ranks have the same.
    part_in_reach: f64,
}

impl Exchange {
    /// Also gives the first contents of its `lists`.
    pub fn new(
        (flows, rank): (&Flows, usize),
        members: Members,
        (rank_slots, tokens): (usize, usize),
        (outgoing, lists): (Address, Address),
    ) -> (Exchange, Vec<u64>) {
        let (ranks, Members { first, stride, count }) = (flows.links.len(), members);
        let readers: Vec<_> = flows.readers_of(Rank::new(rank)).map(Rank::index).collect();
        let mut words = vec![0u64; LISTS * ranks];
        for (key, member) in (first..).step_by(stride).take(count).enumerate() {
            words[List::Starts as usize * ranks + member] = (key * tokens) as u64;
            let mut set_bit = |list: List, is_set: bool| {
                words[list as usize * ranks + key / 64] |= u64::from(is_set) << (key % 64);
            };
            set_bit(List::OwnKey, member == rank);
            set_bit(List::KeysInReach, member == rank || readers.contains(&member));
        }
        let windows = (0..ranks).flat_map(|it| flows.readers_of(Rank::new(it))).count();
        // An exchange with a stride is between nodes. Its receivers pass the rows on, and so need them in their own memory.
        let in_reach = if windows == 0 || stride > 1 { 0 } else { windows + ranks };
        let exchange = Exchange {
            members,
            own_key: (rank - first) / stride,
            slots: (stride * rank_slots) as u32,
            tokens: tokens as u32,
            outgoing,
            lists,
            list_bytes: 8 * ranks as u64,
            part_in_reach: (in_reach as f64 / (ranks * count) as f64).min(1.0),
        };
        (exchange, words)
    }

    fn list(&self, list: List) -> Address {
        self.lists + list as u64 * self.list_bytes
    }

    fn room(&self) -> u64 {
        self.members.count as u64 * u64::from(self.tokens)
    }

    /// All ranks decide alike.
    fn is_by_reference(&self, call: &Call<'_, '_>, row_bytes: u64) -> bool {
        let bytes = call.dispatcher.traffic(row_bytes) as f64 * self.part_in_reach;
        bytes > call.cx.world.options.copied_bytes.unwrap_or(COPIED_BYTES) as f64
    }

    /// The sort that packs what `source` reads.
    pub fn packing(&self, source: SortLaunch, record: Record) -> SortLaunch {
        SortLaunch {
            mode: SORT_PACK,
            to: super::each(record.parts, |part| self.outgoing + part),
            to_strides: super::each(record.parts, |_| record.bytes),
            keys: self.members.count as u32,
            key_slots: self.slots,
            first_index: self.members.first as u32,
            index_stride: self.members.stride as u32,
            counts: self.list(List::Sent),
            ..source
        }
    }

    /// Runs `pack`, and brings the packs to `to`, which has room for `capacity` rows. `counts` gets the rows from
    /// each rank. Gives the [`SortLaunch::from_references`] of the rows that arrive.
    pub fn send(
        &self,
        call: &mut Call<'_, '_>,
        (mut pack, record): (SortLaunch, Record),
        (to, capacity): (Address, u32),
        counts: Address,
    ) -> Result<Address> {
        let is_by_reference = self.is_by_reference(call, record.parts.ids);
        let flows = call.prepare_flows(FlowLaunch {
            sent_counts: self.list(List::Sent),
            sent_offsets: self.list(List::Starts),
            received_counts: counts,
            input_rows: self.room(),
            capacity: capacity.into(),
            unmoved_bytes: if is_by_reference { record.parts.ids } else { 0 },
            ..call.blank_flows(self.outgoing, to, record.bytes)
        })?;
        if is_by_reference {
            self.refer(call, (&mut pack, record), &flows.1.launch)?;
        }
        call.sort(pack)?;
        call.emit_flows(flows);
        Ok(if is_by_reference { to + record.references } else { 0 })
    }

    /// Makes `pack` write references for the ranks that will leave its rows where they are in the `flows`.
    fn refer(
        &self,
        call: &mut Call<'_, '_>,
        (pack, record): (&mut SortLaunch, Record),
        flows: &Launch,
    ) -> Result<()> {
        pack.to_references = self.outgoing + record.references;
        // Until all peers have mapped the workspace, they get whole rows through their rings.
        if flows.flags & LAUNCH_OFFERS_BUFFERS == 0 {
            pack.referring_keys = self.list(List::OwnKey);
            return Ok(());
        }
        call.cx.faults.note(Mechanism::ReferringDispatch);
        pack.referring_keys = self.list(List::KeysInReach);
        let rows = u64::from(if pack.row_counts == 0 { pack.tokens } else { pack.rows });
        let extent = |start: u64, stride: u64, width: u64| match rows.min(width) {
            0 => 0..0,
            _ => start..start + (rows - 1) * stride + width,
        };
        let SortLaunch { from, from_strides: strides, widths, .. } = *pack;
        let arrays = [
            extent(from.tokens, strides.tokens, widths.tokens),
            extent(from.scales, strides.scales, widths.scales),
        ];
        if let Some([tokens, scales]) = call.cx.offer(arrays, call.stream)? {
            pack.peer_offsets = Fields { tokens, scales, ..Fields::default() };
            return Ok(());
        }

        // The rank's pack for itself has only references, so its room for rows can take one copy of each token.
        call.cx.faults.note(Mechanism::LentWorkspace);
        let own_pack = self.own_key as u64 * u64::from(self.tokens) * record.bytes;
        let to = super::each(pack.to, |it| it + own_pack);
        let widths = Fields { ids: 0, weights: 0, ..widths };
        call.sort(SortLaunch { mode: SORT_COPY, to, widths, counts: 0, ..*pack })?;
        (pack.from.tokens, pack.from_strides.tokens) = (to.tokens, record.bytes);
        (pack.from.scales, pack.from_strides.scales) = (to.scales, record.bytes);
        pack.peer_offsets = super::each(to, |_| flows.input_peer_offsets);
        Ok(())
    }

    /// Undoes the exchange for up to `rows` results, of which `counts` has how many are for each rank, and runs `sum`
    /// on them. True if peers may still be reading the results when that ends.
    pub fn bring_back(
        &self,
        call: &mut Call<'_, '_>,
        (results, rows, counts): (Address, u32, Address),
        sum: CombineLaunch,
    ) -> Result<bool> {
        let is_by_reference = self.is_by_reference(call, sum.row_bytes);
        let (shares, share_rows) =
            (self.list(List::ReturnedAddresses), self.list(List::ReturnedRows));
        let blank = call.blank_flows(results, self.outgoing, sum.row_bytes);
        let flows = call.prepare_flows(FlowLaunch {
            launch: Launch { stamp: sum.launch.stamp, ..blank.launch },
            sent_counts: counts,
            received_counts: share_rows,
            received_addresses: shares,
            input_rows: rows.into(),
            capacity: self.room(),
            unmoved_bytes: if is_by_reference { sum.row_bytes } else { 0 },
            ..blank
        })?;
        if is_by_reference && flows.1.launch.flags & LAUNCH_OFFERS_BUFFERS != 0 {
            call.cx.faults.note(Mechanism::ReferringCombine);
        }
        call.emit_flows(flows);
        call.sum(CombineLaunch { shares, share_rows, ..sum }).map(|()| is_by_reference)
    }
}

impl Call<'_, '_> {
    fn blank_flows(&self, input: Address, output: Address, row_bytes: u64) -> FlowLaunch {
        let launch = Launch { input, output, chunk_bytes: row_bytes, ..Launch::default() };
        FlowLaunch { launch, ..self.dispatcher.loaded.blank }
    }

    fn prepare_flows(&mut self, shares: FlowLaunch) -> Result<(LaunchConfig, FlowLaunch)> {
        self.cx.counted_on_device((&self.dispatcher.loaded, self.signature), shares, self.stream)
    }

    fn emit_flows(&mut self, (config, flows): (LaunchConfig, FlowLaunch)) {
        (self.emit)(Work::Flows(config, flows, Default::default()));
        // A call that makes two exchanges counts once.
        self.cx.tally = 0;
    }

    /// If the last exchange `was_by_reference`, this holds the stream until the peers have read this rank's rows.
    pub(super) fn close_windows_if(&mut self, was_by_reference: bool) -> Result<()> {
        if was_by_reference { self.handshake_alone(0) } else { Ok(()) }
    }
}
