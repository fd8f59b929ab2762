//! Starts the ranks that `run`, `bench` and `tune` work with: all of them as threads, or this
//! process as one rank of a launcher's job.

use crate::failure::{Failure, Outcome};
use msccl_compiler::{Form, Protocol};
use msccl_executor::{
    Backend, Communicator, Device, Error, ErrorKind, Job, Options, ReduceOp, Scalar,
};
use msccl_harness::{Calls, Findings, Rig, Trial};
use std::time::Duration;

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackendChoice {
    /// A GPU if there is one, or else the CPU
    Auto,
    Cpu,
    Cuda,
    Hip,
}

#[derive(clap::Args)]
pub struct RankArgs {
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendChoice,
    /// Run in this form: written, staged or direct
    #[arg(long, conflicts_with = "no_optimize")]
    form: Option<Form>,
    /// Run the schedule as it is written; the same as --form written
    #[arg(long)]
    no_optimize: bool,
    /// Keep other processes out of the buffers, as those of an application that registers none
    #[arg(long)]
    unregistered: bool,
}

/// Ranks that share a GPU wait for each other, so each needs its own hardware queue, and no kernel
/// may be loaded late.
///
/// # Safety
/// No other thread is running.
#[allow(unsafe_code)]
pub unsafe fn prepare_drivers() {
    for (name, value) in [
        ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
        ("CUDA_MODULE_LOADING", "EAGER"),
        ("GPU_MAX_HW_QUEUES", "32"),
    ] {
        if std::env::var_os(name).is_none() {
            // SAFETY: as the caller promises.
            unsafe { std::env::set_var(name, value) };
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument => Failure::Usage(error.to_string()),
            _ => Failure::Failed(error.to_string()),
        }
    }
}

/// The launcher's job, if this process is part of one.
pub fn job() -> Outcome<Option<Job>> {
    Job::from_env().map_err(|error| Failure::Usage(error.to_string()))
}

/// This process's ranks.
pub struct Ranks {
    pub rigs: Vec<Rig>,
}

impl RankArgs {
    pub fn backend(&self) -> Backend {
        match self.backend {
            BackendChoice::Auto => Backend::detect(),
            BackendChoice::Cpu => Backend::Cpu,
            BackendChoice::Cuda => Backend::Cuda,
            BackendChoice::Hip => Backend::Hip,
        }
    }

    /// The environment's options, with the command line's over them.
    pub fn options(&self, protocol: Option<Protocol>) -> Outcome<Options> {
        let mut options = Options::from_env().map_err(|error| Failure::Usage(error.to_string()))?;
        let form = if self.no_optimize { Some(Form::Written) } else { self.form };
        options.settings.form = form.or(options.settings.form);
        options.settings.protocol = protocol;
        options.specialise = msccl_executor::internal::Specialise::BeforeUse;
        Ok(options)
    }

    /// Ranks are dealt to the visible GPUs in turn. Each gets two buffers of `bytes`.
    pub fn start(&self, ranks: usize, bytes: usize, options: &Options) -> Outcome<Ranks> {
        let backend = self.backend();
        let devices = backend.device_count()?.max(1);
        let comms = match job()? {
            Some(job) if job.ranks != ranks => {
                return Err(Failure::Usage(format!(
                    "the job has {} ranks, and the schedule {ranks}",
                    job.ranks
                )));
            }
            Some(job) => {
                let device = Device::open(backend, job.local_rank % devices)?;
                vec![Communicator::join(&job.unique_id()?, job.rank, ranks, &device, options)?]
            }
            None => {
                let devices = (0..ranks).map(|rank| Device::open(backend, rank % devices));
                Communicator::local(&devices.collect::<Result<Vec<_>, _>>()?, options)?
            }
        };
        let registered = comms.len() < ranks && !self.unregistered;
        Ok(Ranks { rigs: msccl_harness::rigs(comms, bytes, registered)? })
    }
}

/// How a call is timed.
#[derive(Clone, Copy)]
pub struct Timing {
    pub warm_ups: usize,
    pub calls: usize,
    pub rounds: usize,
    pub graph: bool,
    /// An empty kernel comes before each call, and counts for it.
    pub chained: bool,
}

impl Ranks {
    /// Whether this process speaks for the job.
    pub fn leads(&self) -> bool {
        self.rigs[0].comm.rank() == 0
    }

    pub fn device(&self) -> &Device {
        self.rigs[0].comm.device()
    }

    /// What the latest call ran.
    pub fn choice(&self) -> String {
        self.rigs[0].comm.last_choice().map(|choice| choice.to_string()).unwrap_or_default()
    }

    /// The schedule that the latest uneven call followed.
    pub fn routes(&self) -> String {
        self.rigs[0].comm.last_routes().unwrap_or_default()
    }

    /// What `work` gives on every rank of the job, in rank order.
    pub fn gather<T>(&self, work: impl Fn(&Rig) -> Result<T, Error> + Sync) -> Outcome<Vec<T>>
    where
        T: Send + serde::Serialize + serde::de::DeserializeOwned,
    {
        let mut own = msccl_harness::on_each(&self.rigs, work)?;
        let comm = &self.rigs[0].comm;
        Ok(if own.len() == comm.ranks() { own } else { comm.share(own.remove(0))? })
    }

    pub fn check(&self, trial: &Trial, salt: u64) -> Outcome<Findings> {
        self.findings(|rig| rig.run_checked(trial, salt))
    }

    /// The sum of what `check` finds on every rank.
    pub fn findings(
        &self,
        check: impl Fn(&Rig) -> Result<Findings, Error> + Sync,
    ) -> Outcome<Findings> {
        let mut all = Findings::default();
        self.gather(check)?.into_iter().for_each(|it| all.add(it));
        Ok(all)
    }

    /// Microseconds for one call in each round, least first: what `of_ranks` makes of the ranks'.
    pub fn time(
        &self,
        trial: &Trial,
        timing: Timing,
        of_ranks: impl Fn(&[f64]) -> f64,
    ) -> Outcome<Vec<f64>> {
        self.time_by(|rig| timing.rounds_of(rig, &rig.calls(trial)?), timing, of_ranks)
    }

    /// As [`Ranks::time`], with each rank's rounds from `rounds`.
    pub fn time_by(
        &self,
        rounds: impl Fn(&Rig) -> Result<Vec<Duration>, Error> + Sync,
        timing: Timing,
        of_ranks: impl Fn(&[f64]) -> f64,
    ) -> Outcome<Vec<f64>> {
        let by_rank = self.gather(rounds)?;
        let micros = |round: usize| {
            let ranks: Vec<_> =
                by_rank.iter().map(|rounds| rounds[round].as_secs_f64() * 1e6).collect();
            of_ranks(&ranks) / timing.calls as f64
        };
        let mut rounds: Vec<_> = (0..timing.rounds).map(micros).collect();
        rounds.sort_by(f64::total_cmp);
        Ok(rounds)
    }
}

pub fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}

impl Timing {
    pub fn rounds_of(self, rig: &Rig, calls: &Calls<'_>) -> Result<Vec<Duration>, Error> {
        calls.enqueue(self.warm_ups, false)?;
        rig.wait()?;
        let replay = self.graph.then(|| calls.capture(self.calls, self.chained)).transpose()?;
        let round = |_| {
            rig.comm.share(())?;
            // No call ends before all ranks have made it, so these line the ranks up. A whole replay
            // also lasts until the slowest host thread has launched the next.
            replay.as_ref().map_or_else(|| calls.enqueue(1, false), |replay| replay())?;
            let time = rig.stream.time(|| {
                replay
                    .as_ref()
                    .map_or_else(|| calls.enqueue(self.calls, self.chained), |replay| replay())
            });
            rig.wait().and(time)
        };
        let rounds = (0..self.rounds).map(round).collect::<Result<_, _>>()?;
        // Destroying a graph may wait for the device, and so for ranks that are still at work.
        rig.comm.share(()).map(|_| rounds)
    }
}

pub const OPS: [(&str, ReduceOp); 6] = [
    ("sum", ReduceOp::Sum),
    ("prod", ReduceOp::Prod),
    ("max", ReduceOp::Max),
    ("min", ReduceOp::Min),
    ("avg", ReduceOp::Avg),
    ("mulsum", ReduceOp::PreMulSum(Scalar::Bits(0))),
];

/// For clap's `value_parser`.
pub fn parse_op(word: &str) -> Result<ReduceOp, String> {
    let word = word.to_ascii_lowercase().replace("premulsum", "mulsum");
    let found = OPS.iter().find(|(name, _)| *name == word).map(|&(_, op)| op);
    found.ok_or_else(|| {
        format!("`{word}` is not an op; the ops are {}", OPS.map(|it| it.0).join(", "))
    })
}

pub fn op_name(op: ReduceOp) -> &'static str {
    OPS.iter().find(|it| it.1 == op).map_or("mulsum", |it| it.0)
}

/// The count of the largest call whose larger buffer has at most `bytes`.
pub fn count_within(trial: &Trial, bytes: u64) -> usize {
    let one = Trial { count: 1, ..trial.clone() }.bytes() as u64;
    let count = (bytes / one) as usize;
    match trial.kind() {
        // A custom collective's chunks must be whole.
        msccl_compiler::CollectiveKind::Custom => {
            count - count % trial.shape.segment_chunks as usize
        }
        _ => count,
    }
}
