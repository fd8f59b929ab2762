//! Descriptions of dispatch and combine, for a mixture of experts.

mod shape;

pub(crate) use shape::{ExpertShape, Record, packed, words};

use crate::communicator::DispatcherState;
use crate::operation::Action;
use crate::{Address, Algorithm, Communicator, DataType, Operation, Result};
use msccl_kernels::records::Fields;
use std::sync::Arc;

/// What a [`Dispatcher`] is made for. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DispatcherConfig {
    /// The most tokens that a rank dispatches at once.
    pub max_tokens: usize,
    /// The tokens that a rank can receive. `None` is the most that can come: ranks times `max_tokens`.
    pub capacity: Option<usize>,
    /// The bytes in the widest row of any dispatch or combine.
    pub max_row_bytes: usize,
    /// The most bytes of scales that any token has.
    pub max_scale_bytes: usize,
    /// The number of experts, on all ranks together.
    pub experts: usize,
    /// The experts that a rank has room for. `None` is `experts.div_ceil(ranks)`.
    ///
    /// These *slots* are numbered through all ranks, so slot `s` is local expert `s % n` of rank `s / n`.
    /// Expert `e` has slot `e`, unless a dispatch has [a table](Dispatch::slots).
    pub slots_per_rank: Option<usize>,
    /// How many experts each token chooses.
    pub top_k: usize,
    /// The type of the expert ids: [`DataType::I32`] or [`DataType::I64`].
    pub id_type: DataType,
    /// The order in which received rows are laid out.
    pub layout: RowLayout,
    /// How tokens cross the network between hosts.
    pub crossing: Crossing,
}

/// The order of the rows that a rank receives. Both depend on nothing but the ids and the slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RowLayout {
    /// A row for each token, by sender and then in the order of the sender's tokens.
    #[default]
    BySender,
    /// A row for each token and local expert, by expert and then as in `BySender`. This is the layout that
    /// a grouped matrix product takes.
    ByExpert {
        /// Each expert's first row is at a multiple of this, which is a power of two. The rows between
        /// are zeros.
        alignment: usize,
    },
}

/// How tokens and results cross the network, where a host has several ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Crossing {
    /// A token crosses once to each host, where the rank on its sender's rail passes it on. Each
    /// rank's result comes back by itself, so the sums are those of one host.
    #[default]
    OncePerHost,
    /// The same rank also adds up its host's results, and only that sum comes back. It is rounded to
    /// the results' type, so the bits depend on which ranks share a host.
    SummedPerHost,
    /// A token crosses to each of its ranks. That takes one exchange in place of two, which suits a few tokens.
    OncePerRank,
}

impl DispatcherConfig {
    /// A configuration with ids of i32, no scales, and the defaults of the other fields.
    pub fn new(experts: usize, top_k: usize, max_tokens: usize, max_row_bytes: usize) -> Self {
        DispatcherConfig {
            max_tokens,
            capacity: None,
            max_row_bytes,
            max_scale_bytes: 0,
            experts,
            slots_per_rank: None,
            top_k,
            id_type: DataType::I32,
            layout: RowLayout::default(),
            crossing: Crossing::default(),
        }
    }
}

/// The arrays of some tokens, each with a row for a token. One that has no bytes is ignored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    /// The tokens' own data. It is moved as bytes, so it may have any type.
    pub rows: Address,
    /// Further bytes that travel with each token, such as the scales of fp8 data.
    pub scales: Address,
    /// For each token, the ids of its `top_k` experts. An id of -1 stands for no expert.
    pub ids: Address,
    /// For each token, an `f32` for each of its `top_k` experts. A row that is grouped by expert has only
    /// one.
    pub weights: Address,
}

/// Sends each token once to every rank that holds one of its experts. Start from [`Dispatch::default`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Dispatch {
    /// The arrays of the tokens that this rank sends.
    pub sent: Tokens,
    /// How many tokens it sends, at most [`DispatcherConfig::max_tokens`].
    pub tokens: usize,
    /// The bytes of one token's row.
    pub row_bytes: usize,
    /// The bytes of one token's scales, or zero.
    pub scale_bytes: usize,
    /// Whether the weights travel too.
    pub has_weights: bool,
    /// An `i32` on the device for each expert: [its slot](DispatcherConfig::slots_per_rank). It may change
    /// between calls, and differ between ranks, which then use different copies of an expert.
    pub slots: Option<Address>,
    /// The arrays that the received rows are written to. They have room for the capacity, or for
    /// `grouped_rows` if the layout is [`RowLayout::ByExpert`].
    ///
    /// A received id is that of a local expert. It is -1, with a weight of zero, for a choice that this row
    /// is not for. The ids of the unused rows are all -1. By expert, the ids may be left out.
    pub received: Tokens,
    /// With [`RowLayout::ByExpert`], the rows that `received` has room for. `None` is [the most that can be
    /// needed](Dispatcher::most_grouped_rows).
    pub grouped_rows: Option<usize>,
    /// The call writes an `i64` here for each rank: the rows received from it. By expert, it writes the
    /// number of each local expert's rows.
    pub received_counts: Address,
    /// With [`RowLayout::ByExpert`], the call writes an `i64` here for each local expert, which is its
    /// first row, and one more for the padded end.
    pub received_offsets: Option<Address>,
    /// [`Dispatcher::handle_bytes`] of device memory, in which the call records where each token went, for
    /// the [`Combine`].
    pub handle: Address,
    /// Lets the stream's later work overlap the call. The outputs are then not ready until
    /// [`Dispatcher::wait`].
    pub send_only: bool,
}

/// Brings a result for each received row home, and adds up those of each token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Combine {
    /// The experts' results, laid out as the dispatch's received rows.
    pub results: Address,
    /// `top_k` of `f32` for each of this rank's tokens. A rank's result is then multiplied by the sum
    /// of the token's weights for that rank's experts.
    ///
    /// By expert, it has an `f32` for each row of `results`, by which that row is multiplied.
    pub weights: Option<Address>,
    /// Receives a row for each of this rank's tokens.
    pub output: Address,
    /// How many tokens this rank sent in the dispatch.
    pub tokens: usize,
    /// The same as the dispatch's [`grouped_rows`](Dispatch::grouped_rows).
    pub grouped_rows: Option<usize>,
    /// The elements in one row of `results` and of `output`.
    pub row_elements: usize,
    /// The type of those elements: f32, f16 or bf16. Products and sums are f32, and are rounded to this
    /// type on the token's rank. By expert, each rank's sum of its own experts is rounded too.
    pub dtype: DataType,
    /// The handle that the dispatch has written.
    pub handle: Address,
    /// Lets the stream's later work overlap the call. The output is then not ready until
    /// [`Dispatcher::wait`].
    pub send_only: bool,
}

impl Combine {
    /// A combine without weights, whose output has `tokens` rows of `row_elements`.
    pub fn new(
        handle: Address,
        results: Address,
        output: Address,
        (tokens, row_elements): (usize, usize),
        dtype: DataType,
    ) -> Self {
        Combine {
            results,
            weights: None,
            output,
            tokens,
            grouped_rows: None,
            row_elements,
            dtype,
            handle,
            send_only: false,
        }
    }
}

/// Makes the dispatches and combines of one communicator, and owns their workspace. Clones are the
/// same dispatcher. It must outlive the calls and the graphs that use it.
#[derive(Clone)]
pub struct Dispatcher(pub(crate) Arc<DispatcherState>);

impl Dispatcher {
    /// Makes a dispatcher and allocates its workspace. All ranks call it, outside any capture of a graph.
    /// Ranks in different processes wait for each other.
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

    /// What it was made for, with the capacity and the slots filled in.
    pub fn config(&self) -> &DispatcherConfig {
        &self.0.shape.config
    }

    /// The tokens that a rank can receive.
    pub fn capacity(&self) -> usize {
        self.0.shape.capacity
    }

    /// How many experts a rank has room for.
    pub fn slots_per_rank(&self) -> usize {
        self.0.shape.rank_slots
    }

    /// The rows that suffice for any routing, if they are grouped by expert.
    pub fn most_grouped_rows(&self) -> usize {
        self.0.shape.most_grouped_rows()
    }

    /// The bytes of device memory that a [handle](Dispatch::handle) needs.
    pub fn handle_bytes(&self) -> usize {
        self.0.shape.handle.bytes as usize
    }

    /// The device memory that this rank has allocated for it.
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// Describes a dispatch, for [`Communicator::enqueue`].
    ///
    /// The same ids and slots always give the same order, so a dispatch of gradients with those of an
    /// earlier one is the backward pass of that one's combine.
    pub fn dispatch(&self, call: &Dispatch) -> Operation {
        Operation(Action::Dispatch(self.clone(), *call))
    }

    /// Describes a combine, for [`Communicator::enqueue`]. Without weights, it is the backward pass of the
    /// handle's dispatch.
    pub fn combine(&self, call: &Combine) -> Operation {
        Operation(Action::Combine(self.clone(), *call))
    }

    /// The second half of the `send_only` call that has this handle: the stream's later work follows
    /// its end. Until then its arrays must be left alone. On the CPU, the first half has done all the work.
    pub fn wait(&self, handle: Address) -> Operation {
        Operation(Action::Wait(self.clone(), handle))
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
