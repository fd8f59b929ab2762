//! The sizes that follow from a dispatcher's configuration, and the checks of its calls' arguments.

use super::{Combine, Crossing, Dispatch, DispatcherConfig, RowLayout, Tokens};
use crate::operation::MOST_BYTES;
use crate::uneven::{Argument, check_arguments};
use crate::{Address, DataType, Error, Result};
use msccl_kernels::records::{ChoiceRow, Fields, MAX_TOP_K, handle_choices};

/// The kernels count rows, and the bytes of a batch of rows, in 32 bits.
const MOST_ROWS: usize = i32::MAX as usize;
const MOST_ROW_BYTES: usize = 1 << 27;
const MOST_ALIGNMENT: usize = 1 << 16;

/// A configuration that has been checked for some ranks.
#[derive(Clone, Copy, Hash)]
pub(crate) struct ExpertShape {
    pub config: DispatcherConfig,
    pub ranks: usize,
    pub capacity: usize,
    pub rank_slots: usize,
    /// The nodes, if a token crosses once to each and is passed on there.
    pub forwarding_nodes: Option<usize>,
    pub handle: HandleLayout,
}

/// Where the parts of a handle start that follow those of `msccl_kernels::records`. Each holds what one
/// sort did with its rows, for the sum that undoes it: their count, and then a `ChoiceRow` for each choice.
#[derive(Clone, Copy, Default, Hash)]
pub(crate) struct HandleLayout {
    pub by_expert: u64,
    /// These are only for sums within each host.
    pub by_node: u64,
    pub within_node: u64,
    pub by_sender: u64,
    /// The rows that came from each rank in the exchange between nodes, and then in that within the node.
    pub forwarded_counts: u64,
    pub bytes: u64,
}

/// Where the parts of a packed token start, and its length.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub parts: Fields,
    /// See [`msccl_kernels::records::SortLaunch::from_references`].
    pub references: u64,
    /// Only a token that is passed on names its sender.
    pub sender: u64,
    pub bytes: u64,
}

fn check_range(call: &str, name: &str, value: usize, least: usize, most: usize) -> Result<()> {
    match (least..=most).contains(&value) {
        true => Ok(()),
        false => {
            Err(Error::argument(format!("{call}: {name} must be {least} to {most}, not {value}")))
        }
    }
}

impl ExpertShape {
    pub fn new(config: &DispatcherConfig, ranks: usize, nodes: usize) -> Result<Self> {
        let check = |name, value, least, most| check_range("dispatcher", name, value, least, most);
        let refuse = |problem: String| Err(Error::argument(format!("dispatcher: {problem}")));
        check("the most tokens", config.max_tokens, 0, MOST_ROWS / ranks)?;
        let capacity = config.capacity.unwrap_or(ranks * config.max_tokens);
        check("the capacity", capacity, 0, MOST_ROWS)?;
        check("the bytes of a row", config.max_row_bytes, 0, MOST_ROW_BYTES)?;
        check("the bytes of a row's scales", config.max_scale_bytes, 0, MOST_ROW_BYTES)?;
        check("the experts", config.experts, 1, MOST_ROWS)?;
        let fewest_slots = config.experts.div_ceil(ranks);
        let rank_slots = config.slots_per_rank.unwrap_or(fewest_slots);
        check("the slots of a rank", rank_slots, fewest_slots, MOST_ROWS.div_ceil(ranks))?;
        check("top-k", config.top_k, 1, MAX_TOP_K as usize)?;
        if !matches!(config.id_type, DataType::I32 | DataType::I64) {
            return refuse(format!("ids are i32 or i64, not {}", config.id_type));
        }
        if let RowLayout::ByExpert { alignment } = config.layout
            && !(alignment.is_power_of_two() && alignment <= MOST_ALIGNMENT)
        {
            return refuse(format!(
                "the alignment must be a power of two up to {MOST_ALIGNMENT}, not {alignment}"
            ));
        }
        let forwards = config.crossing != Crossing::OncePerRank && 1 < nodes && nodes < ranks;
        let mut shape = ExpertShape {
            config: DispatcherConfig {
                capacity: Some(capacity),
                slots_per_rank: Some(rank_slots),
                ..*config
            },
            ranks,
            capacity,
            rank_slots,
            forwarding_nodes: forwards.then_some(nodes),
            handle: HandleLayout::default(),
        };
        shape.handle = shape.lay_out_handle();
        let rows = capacity.max(ranks * config.max_tokens) as u64;
        if rows * shape.record(shape.widest()).bytes > MOST_BYTES {
            return refuse(format!("{rows} such rows are past the limit of {MOST_BYTES} bytes"));
        }
        Ok(shape)
    }

    fn lay_out_handle(&self) -> HandleLayout {
        let DispatcherConfig { max_tokens, top_k, .. } = self.config;
        let choices = |count: usize| (size_of::<ChoiceRow>() * count) as u64;
        let mut end =
            8 * u64::from(handle_choices(self.ranks as u32)) + choices(max_tokens * top_k);
        let mut take = |is_needed: bool, bytes: u64| {
            let start = end;
            end += if is_needed { bytes } else { 0 };
            start
        };
        let (nodes, sums) = (self.forwarding_nodes.unwrap_or(0), self.sums_per_node());
        HandleLayout {
            by_expert: take(self.alignment().is_some(), 8 + choices(self.capacity * top_k)),
            by_node: take(sums, 8 + choices(max_tokens * top_k)),
            within_node: take(sums, 8 + choices(nodes * max_tokens * top_k)),
            by_sender: take(sums, 8 + choices(self.capacity)),
            forwarded_counts: take(nodes != 0, 2 * 8 * self.ranks as u64),
            bytes: end,
        }
    }

    /// `None` unless rows are grouped by expert.
    pub fn alignment(&self) -> Option<usize> {
        match self.config.layout {
            RowLayout::BySender => None,
            RowLayout::ByExpert { alignment } => Some(alignment),
        }
    }

    pub fn sums_per_node(&self) -> bool {
        self.forwarding_nodes.is_some() && self.config.crossing == Crossing::SummedPerHost
    }

    /// The capacity, or fewer if no more tokens can come.
    pub fn most_received(&self) -> usize {
        self.capacity.min(self.ranks * self.config.max_tokens)
    }

    pub fn most_grouped_rows(&self) -> usize {
        let alignment = self.alignment().unwrap_or(1);
        let rows = self.most_received() * self.config.top_k.min(self.rank_slots);
        let padding = self.rank_slots.min(rows) * (alignment - 1);
        (rows + padding).min(MOST_ROWS) / alignment * alignment
    }

    /// The rows of a call's received arrays, or of its results.
    pub fn rows(&self, grouped_rows: Option<usize>) -> usize {
        match self.alignment() {
            None => self.capacity,
            Some(_) => grouped_rows.unwrap_or_else(|| self.most_grouped_rows()),
        }
    }

    fn widths(&self, row_bytes: usize, scale_bytes: usize, has_weights: bool) -> Fields {
        let top_k = self.config.top_k as u64;
        Fields {
            tokens: row_bytes as u64,
            scales: scale_bytes as u64,
            ids: top_k * self.config.id_type.size() as u64,
            weights: if has_weights { 4 * top_k } else { 0 },
        }
    }

    pub fn widest(&self) -> Fields {
        self.widths(self.config.max_row_bytes, self.config.max_scale_bytes, true)
    }

    pub fn record(&self, widths: Fields) -> Record {
        let (parts, references) = packed(widths);
        let sender = references + 16;
        Record {
            parts,
            references,
            sender,
            bytes: sender + self.forwarding_nodes.map_or(0, |_| 16),
        }
    }

    /// The bytes of each part of a received row, given those of a sent one.
    pub fn received_widths(&self, call: &Dispatch, sent: Fields) -> Fields {
        let ids = if call.received.ids == 0 { 0 } else { sent.ids };
        self.alignment().map_or(sent, |_| Fields { ids, weights: sent.weights.min(4), ..sent })
    }

    fn check_rows(&self, call: &str, grouped_rows: Option<usize>) -> Result<usize> {
        if grouped_rows.is_some() && self.alignment().is_none() {
            return Err(Error::argument(format!(
                "{call}: it has grouped rows, and its dispatcher does not group by expert"
            )));
        }
        let rows = self.rows(grouped_rows);
        check_range(call, "the grouped rows", rows, 0, MOST_ROWS).map(|()| rows)
    }

    /// Gives the bytes of each part of a sent row.
    pub fn check_dispatch(&self, call: &Dispatch) -> Result<Fields> {
        let check = |name, value, most| check_range("dispatch", name, value, 0, most);
        check("the tokens", call.tokens, self.config.max_tokens)?;
        check("the bytes of a row", call.row_bytes, self.config.max_row_bytes)?;
        check("the bytes of a row's scales", call.scale_bytes, self.config.max_scale_bytes)?;
        let room = self.check_rows("dispatch", call.grouped_rows)?;
        if call.received_offsets.is_some() && self.alignment().is_none() {
            return Err(Error::argument(
                "dispatch: it has offsets, and its dispatcher does not group by expert",
            ));
        }
        let widths = self.widths(call.row_bytes, call.scale_bytes, call.has_weights);
        let alignments = [1, 1, self.config.id_type.size(), 4];
        let arrays = |names: [&'static str; 4], of: Tokens, widths: Fields, rows: usize| {
            let (addresses, widths) = (words(of.fields()), words(widths));
            [0, 1, 2, 3].map(|k| {
                Argument::new(names[k], addresses[k], widths[k] * rows as u64, alignments[k])
            })
        };
        let [rows, scales, ids, weights] =
            arrays(["tokens", "scales", "ids", "weights"], call.sent, widths, call.tokens);
        let read = [rows, scales, ids, weights, list("slots", call.slots, self.config.experts, 4)];
        let names = ["received tokens", "received scales", "received ids", "received weights"];
        let [rows, scales, ids, weights] =
            arrays(names, call.received, self.received_widths(call, widths), room);
        let counted = self.alignment().map_or(self.ranks, |_| self.rank_slots);
        let counts = list("received counts", Some(call.received_counts), counted, 8);
        let offsets = list("received offsets", call.received_offsets, counted + 1, 8);
        let written = [rows, scales, ids, weights, counts, offsets, self.handle(call.handle)];
        check_arguments("dispatch", &read, &written).map(|()| widths)
    }

    /// Gives the bytes of a row.
    pub fn check_combine(&self, call: &Combine) -> Result<u64> {
        let (dtype, size) = (call.dtype, call.dtype.size());
        if !matches!(dtype, DataType::F32 | DataType::F16 | DataType::Bf16) {
            return Err(Error::argument(format!(
                "combine: results are f32, f16 or bf16, not {dtype}"
            )));
        }
        let row_bytes = call.row_elements.saturating_mul(size);
        check_range("combine", "the tokens", call.tokens, 0, self.config.max_tokens)?;
        check_range("combine", "the bytes of a row", row_bytes, 0, self.config.max_row_bytes)?;
        let rows = self.check_rows("combine", call.grouped_rows)?;
        let weights = match (self.alignment(), self.config.crossing) {
            (Some(_), _) => rows,
            // It is refused on one host too, so that a program does not start to fail when it gets a second.
            (None, Crossing::SummedPerHost) if call.weights.is_some() => {
                return Err(Error::argument(
                    "combine: results that are summed on their host cannot take the weights of the token's rank; \
                     weight them before, or group them by expert",
                ));
            }
            (None, _) => call.tokens * self.config.top_k,
        };
        let read = [
            Argument::new("results", call.results, (rows * row_bytes) as u64, size),
            list("weights", call.weights, weights, 4),
            self.handle(call.handle),
        ];
        let output = Argument::new("output", call.output, (call.tokens * row_bytes) as u64, size);
        check_arguments("combine", &read, &[output]).map(|()| row_bytes as u64)
    }

    fn handle(&self, address: Address) -> Argument {
        Argument::new("handle", address, self.handle.bytes, 8)
    }
}

/// So many numbers of `size` bytes, if the call has them.
fn list(name: &'static str, address: Option<Address>, count: usize, size: usize) -> Argument {
    Argument::new(name, address.unwrap_or(0), address.map_or(0, |_| (count * size) as u64), size)
}

pub(crate) fn words(fields: Fields) -> [u64; 4] {
    bytemuck::cast(fields)
}

/// Where parts of these lengths start if each follows the other on a line, and where they end.
pub(crate) fn packed(lengths: Fields) -> (Fields, u64) {
    let mut end = 0;
    let starts = words(lengths).map(|length| {
        let start = end;
        end += length.next_multiple_of(16);
        start
    });
    (bytemuck::cast(starts), end)
}
