//! Runs calls on made-up data and checks every element of the result, as nccl-tests does. `msccl run`,
//! `msccl bench`, `msccl doctor` and the tests share it, so that all of them judge a result alike.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod calls;
mod data;
mod experts;
mod image;
mod sends;
mod shares;

pub use calls::Calls;
pub use data::Data;
pub use experts::{ExpertTrial, Turn};
pub use shares::{Counts, ShareTrial};

use msccl_compiler::{CollectiveKind, Placement, Rank, Shape};
use msccl_devices::DeviceInternals;
use msccl_executor::{
    Address, Algorithm, Backend, Buffer, Communicator, DataType, Group, Operation, OwnedStream,
    ReduceOp, Registration, Result,
};
use std::sync::atomic::{AtomicUsize, Ordering};

const POISON: u8 = 0xa5;
/// Around each buffer, to show a stray write.
const GUARD_BYTES: usize = 256;

/// One call, as all ranks make it.
#[derive(Clone, Debug)]
pub struct Trial {
    pub shape: Shape,
    /// `None` leaves the choice to selection.
    pub algorithm: Option<Algorithm>,
    pub placement: Placement,
    pub count: usize,
    pub dtype: DataType,
    /// The scalar of a pre-multiplied sum is replaced by one that differs between ranks.
    pub op: ReduceOp,
    /// Elements by which the buffers are moved off their alignment.
    pub offset: usize,
}

/// What a check found on one rank.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Findings {
    pub checked: u64,
    pub wrong: u64,
    pub first: Option<String>,
}

impl Findings {
    pub fn add(&mut self, other: Findings) {
        self.checked += other.checked;
        self.wrong += other.wrong;
        self.first = self.first.take().or(other.first);
    }
}

impl Trial {
    /// An out-of-place f32 sum.
    pub fn new(shape: Shape, count: usize) -> Self {
        let (placement, dtype, op) = (Placement::OutOfPlace, DataType::F32, ReduceOp::Sum);
        Trial { shape, algorithm: None, placement, count, dtype, op, offset: 0 }
    }

    pub fn of(algorithm: &Algorithm, count: usize) -> Self {
        Trial { algorithm: Some(algorithm.clone()), ..Trial::new(algorithm.shape().clone(), count) }
    }

    pub fn kind(&self) -> CollectiveKind {
        self.shape.collective.kind()
    }

    /// Elements in `rank`'s input and output.
    pub fn lengths(&self, rank: usize) -> (usize, usize) {
        let (rank, chunks) = (Rank::new(rank), self.shape.segment_chunks as u128);
        let elements = |of: u32| (self.count as u128 * u128::from(of) / chunks) as usize;
        (elements(self.shape.input_chunks(rank)), elements(self.shape.output_chunks(rank)))
    }

    /// Bytes in the larger buffer of any rank.
    pub fn bytes(&self) -> usize {
        let (input, output) = self.kind().segments(self.shape.ranks);
        self.count * input.max(output) * self.dtype.size()
    }

    /// Where `rank`'s input and output start in their buffers, in bytes.
    fn starts(&self, rank: usize) -> (usize, usize) {
        let start = GUARD_BYTES + self.offset * self.dtype.size();
        let share = rank * self.count * self.dtype.size();
        match (self.placement, self.kind().segments(self.shape.ranks)) {
            (Placement::InPlace, (input, output)) if input < output => (start + share, start),
            (Placement::InPlace, (input, output)) if input > output => (start, start + share),
            _ => (start, start),
        }
    }

    fn extent(&self) -> usize {
        self.bytes() + self.offset * self.dtype.size() + 2 * GUARD_BYTES
    }
}

/// A rank, with a stream and buffers for trials of up to some size.
pub struct Rig {
    pub comm: Communicator,
    pub stream: OwnedStream,
    /// Pairs of an input and an output buffer, and the pair that trials use.
    banks: Vec<[Buffer; 2]>,
    bank: AtomicUsize,
    windows: Vec<Registration>,
}

/// What a rank's buffers are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Plain,
    /// Other processes can reach it. All ranks must register their buffers if one does.
    Registered,
    /// It takes part in that registration, but its buffers stay plain.
    Withheld,
}

impl Rig {
    /// Called by all ranks. `registered` lets other processes reach the buffers.
    pub fn new(comm: Communicator, bytes: usize, registered: bool) -> Result<Self> {
        Rig::with_banks(comm, bytes, 1, if registered { Memory::Registered } else { Memory::Plain })
    }

    /// With several pairs of buffers, so that as many trials can be under way at once.
    pub fn with_banks(
        comm: Communicator,
        bytes: usize,
        banks: usize,
        memory: Memory,
    ) -> Result<Self> {
        let (device, bytes) = (comm.device(), bytes.saturating_add(4 * GUARD_BYTES));
        let allocate = || match memory {
            Memory::Registered => device.allocate_shared(bytes),
            Memory::Plain | Memory::Withheld => device.allocate(bytes),
        };
        let banks = (0..banks).map(|_| Ok([allocate()?, allocate()?])).collect::<Result<_>>()?;
        let (stream, bank) = (device.create_stream()?, AtomicUsize::new(0));
        let mut rig = Rig { comm, stream, banks, bank, windows: Vec::new() };
        for buffer in rig.banks.iter().flatten().filter(|_| memory != Memory::Plain) {
            let bytes = if memory == Memory::Registered { buffer.len() } else { 0 };
            rig.windows.push(rig.comm.register_window(buffer.address(), bytes)?);
        }
        if rig.comm.device().backend() == Backend::Cuda {
            rig.run_first_kernel()?;
        }
        Ok(rig)
    }

    /// Later trials are filled, described and checked in that pair of buffers.
    pub fn use_bank(&self, bank: usize) {
        self.bank.store(bank, Ordering::Relaxed);
    }

    fn buffers(&self) -> &[Buffer; 2] {
        &self.banks[self.bank.load(Ordering::Relaxed)]
    }

    /// NVIDIA's driver may queue the first kernels of two new streams one behind the other, so those
    /// must not wait for each other. This one copies a byte.
    fn run_first_kernel(&self) -> Result<()> {
        let (rank, [from, to]) = (self.comm.rank(), self.buffers().each_ref().map(Buffer::address));
        let mut group = Group::new();
        for half in [
            Operation::send(from, 1, DataType::U8, rank),
            Operation::receive(to, 1, DataType::U8, rank),
        ] {
            group.push(&self.comm, half, self.stream.stream());
        }
        // SAFETY: the buffers outlive the wait.
        unsafe { group.submit() }.and_then(|()| self.wait())
    }

    fn output_buffer(&self, trial: &Trial) -> &Buffer {
        &self.buffers()[usize::from(trial.placement == Placement::OutOfPlace)]
    }

    fn addresses(&self, trial: &Trial) -> (Address, Address) {
        let (input, output) = trial.starts(self.comm.rank());
        (
            self.buffers()[0].address() + input as u64,
            self.output_buffer(trial).address() + output as u64,
        )
    }

    /// Poisons the buffers, and writes the input.
    pub fn fill(&self, trial: &Trial, input: &[u8]) -> Result<()> {
        let mut image = vec![POISON; trial.extent()];
        if trial.placement == Placement::OutOfPlace {
            self.buffers()[1].write(0, &image)?;
        }
        image[trial.starts(self.comm.rank()).0..][..input.len()].copy_from_slice(input);
        self.buffers()[0].write(0, &image)
    }

    /// What `enqueue` takes.
    pub fn operation(&self, trial: &Trial) -> Result<Operation> {
        // A read of nothing at the end shows that the trial fits.
        self.buffers()[0].read(trial.extent(), &mut [])?;
        let ((input, output), count, dtype) = (self.addresses(trial), trial.count, trial.dtype);
        let op = data::op_on(trial, self.comm.rank(), self.comm.device().fp8());
        let root = trial.shape.collective.root().unwrap_or_default().index();
        Ok(match &trial.algorithm {
            Some(algorithm) => Operation::run(algorithm, input, output, count, dtype, op),
            None => Operation::collective(trial.kind(), (input, output), count, dtype, op, root),
        })
    }

    pub fn calls(&self, trial: &Trial) -> Result<Calls<'_>> {
        Ok(Calls::one(self, self.operation(trial)?))
    }

    /// Enqueues the call `times` times.
    pub fn enqueue(&self, trial: &Trial, times: usize) -> Result<()> {
        self.calls(trial)?.enqueue(times, false)
    }

    /// Captures the call `times` times, and gives the way to replay that.
    pub fn capture(&self, trial: &Trial, times: usize) -> Result<impl Fn() -> Result<()>> {
        self.calls(trial)?.capture(times, false)
    }

    pub fn wait(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.comm.check()
    }

    pub fn output(&self, trial: &Trial) -> Result<Vec<u8>> {
        let rank = self.comm.rank();
        let mut output = vec![0; trial.lengths(rank).1 * trial.dtype.size()];
        self.output_buffer(trial).read(trial.starts(rank).1, &mut output).map(|()| output)
    }

    /// Runs the call once on `input`, and gives the output.
    pub fn run(&self, trial: &Trial, input: &[u8]) -> Result<Vec<u8>> {
        self.fill(trial, input)?;
        self.enqueue(trial, 1)?;
        self.wait()?;
        self.output(trial)
    }

    /// Runs the call once on the data of `salt`, and checks it.
    pub fn run_checked(&self, trial: &Trial, salt: u64) -> Result<Findings> {
        self.run_checked_by(trial, salt, || self.enqueue(trial, 1))
    }

    /// As [`Rig::run_checked`], with the call enqueued by `enqueue`.
    pub fn run_checked_by(
        &self,
        trial: &Trial,
        salt: u64,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Findings> {
        self.fill_with_data(trial, salt)?;
        enqueue()?;
        self.wait()?;
        self.check(trial, salt)
    }

    /// Poisons the buffers, and writes the input of `salt`.
    pub fn fill_with_data(&self, trial: &Trial, salt: u64) -> Result<()> {
        self.fill(trial, &Data::new(trial, salt).on(self.comm.device()).input(self.comm.rank()))
    }

    /// Checks the output for the data of `salt`, and the guards around it.
    pub fn check(&self, trial: &Trial, salt: u64) -> Result<Findings> {
        let (rank, data) = (self.comm.rank(), Data::new(trial, salt).on(self.comm.device()));
        let mut findings = data.check(rank, &self.output(trial)?);
        for edge in [trial.offset * trial.dtype.size(), trial.extent() - GUARD_BYTES] {
            let mut guard = [0; GUARD_BYTES];
            self.output_buffer(trial).read(edge, &mut guard)?;
            if guard != [POISON; GUARD_BYTES] {
                findings.add(Findings {
                    checked: 0,
                    wrong: 1,
                    first: Some(format!("rank {rank} wrote outside its output")),
                });
            }
        }
        Ok(findings)
    }
}

/// Runs `work` for each rank on a thread of its own. If one fails, the others are aborted.
pub fn on_each<T: Send>(rigs: &[Rig], work: impl Fn(&Rig) -> Result<T> + Sync) -> Result<Vec<T>> {
    let cause = std::sync::OnceLock::new();
    let outcomes: Result<Vec<T>> = std::thread::scope(|scope| {
        let run = |rig| {
            work(rig).inspect_err(|error| {
                cause.get_or_init(|| error.clone());
                rigs.iter().for_each(|rig| rig.comm.abort());
            })
        };
        let threads: Vec<_> = rigs.iter().map(|rig| scope.spawn(move || run(rig))).collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    outcomes.map_err(|error| cause.into_inner().unwrap_or(error))
}

/// Makes a rig for each of `comms`, which are ranks of one communicator.
pub fn rigs(comms: Vec<Communicator>, bytes: usize, registered: bool) -> Result<Vec<Rig>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms
            .into_iter()
            .map(|comm| scope.spawn(move || Rig::new(comm, bytes, registered)))
            .collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
