//! Descriptions of calls. Making one does nothing; a [`crate::Communicator`] runs it.

use crate::uneven::Shares;
use crate::{Address, Algorithm, DataType, DeviceCounts, Dispatch, Dispatcher, Error, Result};
use msccl_compiler::{CollectiveKind, Placement};
use smallvec::SmallVec;

/// A list with an entry for each call of a group. That of an exchange among 8 ranks needs no heap.
pub(crate) type PerCall<T> = SmallVec<[T; 16]>;
use msccl_kernels::Reduction;

/// How the ranks' elements are combined. Partial results keep the element's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap around.
    Sum,
    /// The product. Integers wrap around.
    Prod,
    /// The greatest value. A NaN is ignored unless all values are NaN.
    Max,
    /// The least value. A NaN is ignored unless all values are NaN.
    Min,
    /// f32 and f64 are multiplied by one over the rank count, then added. Narrower floats are added
    /// in f32, then divided. The average of finite floats is finite. Integers are added, and the
    /// sum is divided towards zero.
    Avg,
    /// Each rank's input is multiplied by that rank's own scalar, then added.
    PreMulSum(Scalar),
}

impl ReduceOp {
    #[doc(hidden)]
    pub fn reduction(self, dtype: DataType) -> Reduction {
        match self {
            ReduceOp::Sum => Reduction::Sum,
            ReduceOp::Prod => Reduction::Prod,
            ReduceOp::Max => Reduction::Max,
            ReduceOp::Min => Reduction::Min,
            ReduceOp::Avg if !dtype.is_float() || dtype.is_narrow_float() => Reduction::DividedSum,
            ReduceOp::Avg | ReduceOp::PreMulSum(_) => Reduction::ScaledSum,
        }
    }
}

/// One element, of the call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    /// The element's own bits, in the low bits of the number.
    Bits(u64),
    /// The element's address in device memory, from where it is read when the call runs.
    At(Address),
}

/// One rank's part in one call. As in NCCL, a call is in place when its buffers coincide, or when
/// the smaller is the rank's own share of the larger. A buffer that a rank does not use is ignored.
#[derive(Clone, Debug)]
pub struct Operation(pub(crate) Action);

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
pub(crate) enum Action {
    Collective(Call),
    Transfer(Transfer),
    /// An uneven all-to-all, and the schedule that it names.
    Shares(Shares, Option<Algorithm>),
    DeviceCounts(DeviceCounts, Option<Algorithm>),
    Dispatch(Dispatcher, Dispatch),
    Combine(Dispatcher, crate::Combine),
    /// The second half of the call that has this handle.
    Wait(Dispatcher, Address),
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub kind: CollectiveKind,
    pub input: Address,
    pub output: Address,
    pub count: usize,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub root: usize,
    pub bias: Option<Address>,
    pub algorithm: Option<Algorithm>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub sends: bool,
    pub peer: usize,
    pub buffer: Address,
    pub bytes: u64,
}

/// Past this, byte counts no longer fit their fields.
pub(crate) const MOST_BYTES: u64 = 1 << 43;

pub(crate) fn bytes_of(count: usize, dtype: DataType) -> u64 {
    (count as u64).saturating_mul(dtype.size() as u64)
}

impl Operation {
    /// Any collective; `op` and `root` count only where it has them.
    #[doc(hidden)]
    pub fn collective(
        kind: CollectiveKind,
        (input, output): (Address, Address),
        count: usize,
        dtype: DataType,
        op: ReduceOp,
        root: usize,
    ) -> Self {
        let op = if kind.reduces() { op } else { ReduceOp::Sum };
        let root = if kind.is_rooted() { root } else { 0 };
        Operation(Action::Collective(Call {
            kind,
            input,
            output,
            count,
            dtype,
            op,
            root,
            bias: None,
            algorithm: None,
        }))
    }

    /// Reduces all ranks' `count` elements with `op`, and gives every rank the result.
    pub fn all_reduce(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
    ) -> Self {
        Self::collective(CollectiveKind::AllReduce, (input, output), count, dtype, op, 0)
    }

    /// An all-reduce into whose result this rank then folds its own `count` elements at `bias`:
    /// with `op`, or by adding if that is any kind of sum.
    pub fn all_reduce_with_bias(
        input: Address,
        output: Address,
        bias: Address,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
    ) -> Self {
        Self::all_reduce(input, output, count, dtype, op).amended(|call| call.bias = Some(bias))
    }

    /// Gives every rank all ranks' inputs, in the order of the ranks. `count` is the elements of one rank's
    /// input.
    pub fn all_gather(input: Address, output: Address, count: usize, dtype: DataType) -> Self {
        Self::collective(CollectiveKind::AllGather, (input, output), count, dtype, ReduceOp::Sum, 0)
    }

    /// Reduces all ranks' inputs with `op`, and gives each rank its own part of the result. `count` is the
    /// elements of one rank's output.
    pub fn reduce_scatter(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
    ) -> Self {
        Self::collective(CollectiveKind::ReduceScatter, (input, output), count, dtype, op, 0)
    }

    /// Sends the input's part number `r` to rank `r`. `count` is the elements of one such part. All ranks
    /// must agree on whether the call is in place.
    pub fn all_to_all(input: Address, output: Address, count: usize, dtype: DataType) -> Self {
        Self::collective(CollectiveKind::AllToAll, (input, output), count, dtype, ReduceOp::Sum, 0)
    }

    /// Copies `count` elements from the input of `root` to every rank's output.
    pub fn broadcast(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        root: usize,
    ) -> Self {
        Self::collective(
            CollectiveKind::Broadcast,
            (input, output),
            count,
            dtype,
            ReduceOp::Sum,
            root,
        )
    }

    /// Reduces all ranks' `count` elements with `op`, into the output of `root`.
    pub fn reduce(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
        root: usize,
    ) -> Self {
        Self::collective(CollectiveKind::Reduce, (input, output), count, dtype, op, root)
    }

    /// Gives `root` all ranks' inputs, in the order of the ranks. `count` is the elements of one rank's
    /// input.
    pub fn gather(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        root: usize,
    ) -> Self {
        Self::collective(CollectiveKind::Gather, (input, output), count, dtype, ReduceOp::Sum, root)
    }

    /// Gives each rank its own part of the input of `root`. `count` is the elements of one rank's output.
    pub fn scatter(
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        root: usize,
    ) -> Self {
        Self::collective(
            CollectiveKind::Scatter,
            (input, output),
            count,
            dtype,
            ReduceOp::Sum,
            root,
        )
    }

    /// The collective that `algorithm` computes, with `count` as for that collective. For a custom
    /// one, `count` is the larger buffer.
    pub fn run(
        algorithm: &Algorithm,
        input: Address,
        output: Address,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
    ) -> Self {
        let collective = &algorithm.shape().collective;
        let root = collective.root().unwrap_or_default().index();
        Self::collective(collective.kind(), (input, output), count, dtype, op, root)
            .amended(|call| call.algorithm = Some(algorithm.clone()))
    }

    /// Sends `count` elements to `peer`. It may wait for the peer's receive, so a rank that both sends and
    /// receives puts the two in one [`Group`](crate::Group).
    pub fn send(buffer: Address, count: usize, dtype: DataType, peer: usize) -> Self {
        Operation(Action::Transfer(Transfer {
            sends: true,
            peer,
            buffer,
            bytes: bytes_of(count, dtype),
        }))
    }

    /// Receives `count` elements from `peer`. Receives match the peer's sends in order, and must be of the
    /// same size. An empty one counts too.
    pub fn receive(buffer: Address, count: usize, dtype: DataType, peer: usize) -> Self {
        Operation(Action::Transfer(Transfer {
            sends: false,
            peer,
            buffer,
            bytes: bytes_of(count, dtype),
        }))
    }

    /// The algorithm that the call names, if any.
    pub(crate) fn algorithm(&self) -> Option<&Algorithm> {
        match &self.0 {
            Action::Collective(Call { algorithm, .. })
            | Action::Shares(_, algorithm)
            | Action::DeviceCounts(_, algorithm) => algorithm.as_ref(),
            Action::Transfer(_) | Action::Dispatch(..) | Action::Combine(..) | Action::Wait(..) => {
                None
            }
        }
    }

    /// The dispatcher and the handle of a call that is only the first of two halves.
    pub(crate) fn first_half(&self) -> Option<(&Dispatcher, Address)> {
        match &self.0 {
            Action::Dispatch(by, call) if call.send_only => Some((by, call.handle)),
            Action::Combine(by, call) if call.send_only => Some((by, call.handle)),
            _ => None,
        }
    }

    fn amended(mut self, amend: impl FnOnce(&mut Call)) -> Self {
        if let Action::Collective(call) = &mut self.0 {
            amend(call);
        }
        self
    }
}

impl Call {
    /// The type that the kernel needs to know: a copy moves bytes.
    pub fn element(&self) -> DataType {
        if self.kind.reduces() { self.dtype } else { DataType::U8 }
    }

    /// A custom collective's outputs need not be sums over all ranks, so to average floats it scales
    /// each input.
    pub fn reduction(&self, ranks: usize) -> Reduction {
        let usual = self.op.reduction(self.element());
        let saturates = match self.kind {
            CollectiveKind::Custom => self.dtype.is_float(),
            _ => usual == Reduction::ScaledSum && !ranks.is_power_of_two(),
        };
        if self.op == ReduceOp::Avg && saturates { Reduction::SaturatedSum } else { usual }
    }

    /// Bytes in the larger buffer.
    pub fn bytes(&self, ranks: usize) -> u64 {
        let (input, output) = self.kind.segments(ranks);
        bytes_of(self.count, self.dtype).saturating_mul(input.max(output) as u64)
    }

    /// Bytes in `rank`'s input and output.
    pub fn buffer_bytes(&self, rank: usize, ranks: usize) -> (u64, u64) {
        let segment = bytes_of(self.count, self.dtype);
        if let Some(shape) = self
            .algorithm
            .as_ref()
            .map(Algorithm::shape)
            .filter(|_| self.kind == CollectiveKind::Custom)
        {
            let share = |chunks| {
                (u128::from(segment) * u128::from(chunks) / u128::from(shape.segment_chunks)) as u64
            };
            let rank = msccl_compiler::Rank::new(rank);
            return (share(shape.input_chunks(rank)), share(shape.output_chunks(rank)));
        }
        let (input, output) = self.kind.segments(ranks);
        let (input, output) = (segment * input as u64, segment * output as u64);
        match self.kind {
            CollectiveKind::Broadcast | CollectiveKind::Scatter if rank != self.root => (0, output),
            CollectiveKind::Reduce | CollectiveKind::Gather if rank != self.root => (input, 0),
            _ => (input, output),
        }
    }

    /// Checks the arguments, and says how the buffers lie.
    pub fn placement(&self, rank: usize, ranks: usize) -> Result<Placement> {
        let Call { kind, input, output, count, dtype, root, .. } = *self;
        let refuse = |problem: String| Err(Error::argument(format!("{kind}: {problem}")));
        if root >= ranks {
            return refuse(format!("root {root} is not one of the {ranks} ranks"));
        }
        if self.bytes(ranks) > MOST_BYTES {
            return refuse(format!("a count of {count} is past the limit of {MOST_BYTES} bytes"));
        }
        let (input_bytes, output_bytes) = self.buffer_bytes(rank, ranks);
        let scalar = match self.op {
            ReduceOp::PreMulSum(Scalar::At(address)) => Some(("scalar", address, 1)),
            _ => None,
        };
        let bias = self.bias.map(|address| ("bias", address, output_bytes));
        let buffers = [("input", input, input_bytes), ("output", output, output_bytes)];
        for (name, address, bytes) in buffers.into_iter().chain(scalar).chain(bias) {
            if bytes > 0 && (address == 0 || address >> 56 != 0) {
                return refuse(format!("the {name} is at {address:#x}, which is no address"));
            }
            if bytes > 0 && !address.is_multiple_of(dtype.size() as u64) {
                return refuse(format!("the {name} at {address:#x} is not aligned for {dtype}"));
            }
        }

        let own_share = rank as u64 * bytes_of(count, dtype);
        let coincide = match kind.segments(ranks) {
            (inputs, outputs) if inputs < outputs => input == output.wrapping_add(own_share),
            (inputs, outputs) if inputs > outputs => output == input.wrapping_add(own_share),
            _ => input == output,
        };
        let overlap = |a: Address, a_bytes: u64| {
            a_bytes > 0 && output_bytes > 0 && a < output + output_bytes && output < a + a_bytes
        };
        if self.bias.is_some_and(|bias| overlap(bias, output_bytes)) {
            return refuse("the bias overlaps the output".into());
        }
        if scalar.is_some_and(|(_, address, _)| overlap(address, dtype.size() as u64)) {
            return refuse("the scalar lies in the output".into());
        }
        match coincide {
            true => Ok(Placement::InPlace),
            false if overlap(input, input_bytes) => {
                refuse("input and output overlap, but not as an in-place call's do".into())
            }
            false => Ok(Placement::OutOfPlace),
        }
    }
}
