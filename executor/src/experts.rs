//! Descriptions of dispatch and combine, for a mixture of experts.

use crate::communicator::DispatcherState;
use crate::operation::{Action, MOST_BYTES};
use crate::uneven::{Argument, check_arguments};
use crate::{Address, Algorithm, Communicator, DataType, Error, Operation, Result};
use msccl_kernels::records::{ChoiceRow, Fields, MAX_TOP_K, handle_choices};
use std::sync::Arc;

/// The kernels count rows, and the bytes of a batch of rows, in 32 bits.
const MOST_ROWS: usize = i32::MAX as usize;
const MOST_ROW_BYTES: usize = 1 << 27;

/// What a [`Dispatcher`] is made for. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DispatcherConfig {
    /// The most tokens that a rank dispatches at once.
    pub max_tokens: usize,
    /// The rows that a rank can receive. `None` is the most that can come: ranks times `max_tokens`.
    pub capacity: Option<usize>,
    /// The widest row of any dispatch or combine, and the widest of scales.
    pub max_row_bytes: usize,
    pub max_scale_bytes: usize,
    /// Expert `e` lives on rank `e / experts.div_ceil(ranks)`.
    pub experts: usize,
    pub top_k: usize,
    /// [`DataType::I32`] or [`DataType::I64`].
    pub id_type: DataType,
}

/// The arrays of some tokens, each with a row for a token. One that has no bytes is ignored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    /// Opaque bytes.
    pub rows: Address,
    pub scales: Address,
    /// `top_k` experts, of which -1 is none.
    pub ids: Address,
    /// `top_k` of `f32`.
    pub weights: Address,
}

/// Sends each token once to every rank that holds one of its experts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dispatch {
    pub sent: Tokens,
    pub tokens: usize,
    pub row_bytes: usize,
    pub scale_bytes: usize,
    pub has_weights: bool,
    /// Has room for the capacity. Rows are packed by their sender, and then in the order of its tokens.
    ///
    /// A received id counts from the rank's first expert. It is -1, with a weight of zero, for an
    /// expert elsewhere. The ids of the unused rows are all -1.
    pub received: Tokens,
    /// Gets an `i64` for each rank: the rows from it.
    pub received_counts: Address,
    /// Gets the routes, in [`Dispatcher::handle_bytes`] of device memory.
    pub handle: Address,
}

/// Brings a result for each received row home, and adds up those of each token.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// Laid out as the dispatch's received rows, with room for the capacity.
    pub results: Address,
    /// `top_k` of `f32` for each of this rank's tokens. A rank's result is then multiplied by the sum
    /// of the token's weights for that rank's experts.
    pub weights: Option<Address>,
    pub output: Address,
    /// As in the dispatch.
    pub tokens: usize,
    pub row_elements: usize,
    /// f32, f16 or bf16. Products and sums are f32, and are rounded to this type once.
    pub dtype: DataType,
    pub handle: Address,
}

/// Makes the dispatches and combines of one communicator, and owns their workspace. Clones are the
/// same dispatcher. It must outlive the calls and the graphs that use it.
#[derive(Clone)]
pub struct Dispatcher(pub(crate) Arc<DispatcherState>);

impl Dispatcher {
    /// Called by all ranks, outside any capture. Ranks in different processes wait for each other.
    pub fn new(comm: &Communicator, config: &DispatcherConfig) -> Result<Dispatcher> {
        comm.make_dispatcher(config, None)
    }

    /// As [`Dispatcher::new`], on the routes of `algorithm` and not of the selected schedule.
    pub fn along(
        comm: &Communicator,
        config: &DispatcherConfig,
        algorithm: &Algorithm,
    ) -> Result<Dispatcher> {
        comm.make_dispatcher(config, Some(algorithm))
    }

    /// The rows that a rank can receive.
    pub fn capacity(&self) -> usize {
        self.0.shape.capacity
    }

    pub fn handle_bytes(&self) -> usize {
        self.0.shape.handle_bytes()
    }

    /// The device memory that this rank has allocated for it.
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// The same ids always give the same order, so a dispatch of gradients with the ids of an earlier
    /// one is the backward pass of that one's combine.
    pub fn dispatch(&self, call: &Dispatch) -> Operation {
        Operation(Action::Dispatch(self.clone(), *call))
    }

    /// Without weights, it is the backward pass of the handle's dispatch.
    pub fn combine(&self, call: &Combine) -> Operation {
        Operation(Action::Combine(self.clone(), *call))
    }
}

impl std::fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.shape.config.fmt(f)
    }
}

impl Tokens {
    pub(crate) fn fields(self) -> Fields {
        Fields { tokens: self.rows, scales: self.scales, ids: self.ids, weights: self.weights }
    }
}

/// A configuration that has been checked for some number of ranks.
#[derive(Clone, Copy, Hash)]
pub(crate) struct ExpertShape {
    pub config: DispatcherConfig,
    pub ranks: usize,
    pub capacity: usize,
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
    pub fn new(config: &DispatcherConfig, ranks: usize) -> Result<Self> {
        let check = |name, value, least, most| check_range("dispatcher", name, value, least, most);
        check("the most tokens", config.max_tokens, 0, MOST_ROWS / ranks)?;
        let capacity = config.capacity.unwrap_or(ranks * config.max_tokens);
        check("the capacity", capacity, 0, MOST_ROWS)?;
        check("the bytes of a row", config.max_row_bytes, 0, MOST_ROW_BYTES)?;
        check("the bytes of a row's scales", config.max_scale_bytes, 0, MOST_ROW_BYTES)?;
        check("the experts", config.experts, 1, MOST_ROWS)?;
        check("top-k", config.top_k, 1, MAX_TOP_K as usize)?;
        if !matches!(config.id_type, DataType::I32 | DataType::I64) {
            let given = config.id_type;
            return Err(Error::argument(format!("dispatcher: ids are i32 or i64, not {given}")));
        }
        let shape = ExpertShape {
            config: DispatcherConfig { capacity: Some(capacity), ..*config },
            ranks,
            capacity,
        };
        let rows = capacity.max(ranks * config.max_tokens) as u64;
        if rows * packed(shape.widest()).1 > MOST_BYTES {
            return Err(Error::argument(format!(
                "dispatcher: {rows} such rows are past the limit of {MOST_BYTES} bytes"
            )));
        }
        Ok(shape)
    }

    pub fn handle_bytes(&self) -> usize {
        let routes = self.config.max_tokens * self.config.top_k;
        8 * handle_choices(self.ranks as u32) as usize + size_of::<ChoiceRow>() * routes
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

    /// Gives the bytes of each part of a row.
    pub fn check_dispatch(&self, call: &Dispatch) -> Result<Fields> {
        let check = |name, value, most| check_range("dispatch", name, value, 0, most);
        check("the tokens", call.tokens, self.config.max_tokens)?;
        check("the bytes of a row", call.row_bytes, self.config.max_row_bytes)?;
        check("the bytes of a row's scales", call.scale_bytes, self.config.max_scale_bytes)?;
        let widths = self.widths(call.row_bytes, call.scale_bytes, call.has_weights);
        let alignments = [1, 1, self.config.id_type.size(), 4];
        let arrays = |names: [&'static str; 4], of: Tokens, rows: usize| {
            let (addresses, widths) = (words(of.fields()), words(widths));
            [0, 1, 2, 3].map(|k| {
                Argument::new(names[k], addresses[k], widths[k] * rows as u64, alignments[k])
            })
        };
        let read = arrays(["tokens", "scales", "ids", "weights"], call.sent, call.tokens);
        let names = ["received tokens", "received scales", "received ids", "received weights"];
        let [rows, scales, ids, weights] = arrays(names, call.received, self.capacity);
        let counts =
            Argument::new("received counts", call.received_counts, 8 * self.ranks as u64, 8);
        let written = [rows, scales, ids, weights, counts, self.handle(call.handle)];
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
        let weights = call.weights.map_or(0, |_| 4 * call.tokens * self.config.top_k) as u64;
        let read = [
            Argument::new("results", call.results, (self.capacity * row_bytes) as u64, size),
            Argument::new("weights", call.weights.unwrap_or(0), weights, 4),
            self.handle(call.handle),
        ];
        let output = Argument::new("output", call.output, (call.tokens * row_bytes) as u64, size);
        check_arguments("combine", &read, &[output]).map(|()| row_bytes as u64)
    }

    fn handle(&self, address: Address) -> Argument {
        Argument::new("handle", address, self.handle_bytes() as u64, 8)
    }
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
