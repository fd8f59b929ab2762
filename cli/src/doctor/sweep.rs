//! The calls of `msccl doctor --test`: every form and protocol and every kind of call, over the paths
//! that the ranks find and then through host memory, with each element checked.

use crate::failure::{Failure, Outcome};
use crate::ranks::Ranks;
use msccl_compiler::{CollectiveKind, Form, Placement, Rank};
use msccl_executor::internal::Specialise;
use msccl_executor::{Algorithm, Backend, Communicator, DataType, Device, Dispatcher, Error, Job};
use msccl_executor::{Options, RowLayout, UniqueId};
use msccl_harness::{Counts, ExpertTrial, Findings, Rig, ShareTrial, Trial};
use msccl_wiring::Path;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Few enough for the short routines, and no multiple of a line.
const SMALL_COUNT: usize = 101;
/// The name of each pass, and the variables that it sets.
const PASSES: [(&str, &[(&str, &str)]); 3] = [
    ("default", &[]),
    ("as written", &[("MSCCL_OPTIMIZE", "0")]),
    (HOST_MEMORY, &[("NCCL_P2P_DISABLE", "1")]),
];
const HOST_MEMORY: &str = "host memory";
/// A job that hangs must soon end in a report, but a first compilation of the kernel is slow.
const TIMEOUT_SECONDS: &str = "120";

#[derive(Serialize, Deserialize)]
pub struct Check {
    /// One of [`PASSES`].
    pub pass: String,
    pub call: String,
    /// What the ranks chose to run, or for the start-up, the paths that they found.
    pub ran: String,
    pub checked: u64,
    pub failure: Option<String>,
}

/// Whose ranks this process has.
#[derive(Clone, Copy)]
pub enum Team {
    Threads(usize),
    Job(Job),
}

/// Gives `record` each check as it ends, since a fault on a GPU may end the process.
pub fn run(
    backend: Backend,
    team: Team,
    bytes: usize,
    record: &mut dyn FnMut(Check) -> Outcome,
) -> Outcome {
    let mut next_id = None;
    // The CPU's ranks have no other memory than the host's.
    for (pass, variables) in
        PASSES.into_iter().filter(|it| backend != Backend::Cpu || it.0 != HOST_MEMORY)
    {
        let mut record = |call: &str, outcome: Ran| {
            let (ran, checked, failure, goes_on) = match outcome {
                Ok((ran, findings)) => (ran, findings.checked, findings.first, true),
                Err(Failure::Failed(cause) | Failure::Usage(cause)) => {
                    (String::new(), 0, Some(cause), false)
                }
                Err(other) => return Err(other),
            };
            record(Check { pass: pass.into(), call: call.into(), ran, checked, failure })
                .map(|()| goes_on)
        };
        match start(backend, team, (variables, bytes), &mut next_id) {
            Ok(ranks) => Sweep { ranks: &ranks, bytes }.run(&mut record)?,
            Err(failure) => _ = record("start-up", Err(failure))?,
        }
        // Without a first communicator, a job's ranks have not agreed where to meet again.
        if matches!(team, Team::Job(_)) && next_id.is_none() {
            break;
        }
    }
    Ok(())
}

fn start(
    backend: Backend,
    team: Team,
    (variables, bytes): (&[(&str, &str)], usize),
    next_id: &mut Option<UniqueId>,
) -> Outcome<Ranks> {
    let mut options = Options::from_vars(|name| {
        let forced = variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let default = (name == "MSCCL_TIMEOUT").then(|| TIMEOUT_SECONDS.to_owned());
        forced.or(msccl_base::variables::get(name)).or(default)
    })?;
    options.specialise = Specialise::BeforeUse;
    let devices = backend.device_count()?.max(1);
    let device = |rank: usize| Device::open(backend, rank % devices);
    let comms = match team {
        Team::Threads(ranks) => {
            Communicator::local(&(0..ranks).map(device).collect::<Result<Vec<_>, _>>()?, &options)?
        }
        Team::Job(job) => {
            let id = next_id.take().map_or_else(|| job.unique_id(), Ok)?;
            let comm =
                Communicator::join(&id, job.rank, job.ranks, &device(job.local_rank)?, &options)?;
            let own = (job.rank == 0).then(UniqueId::new).transpose()?;
            let shared = comm.share(own.map(|it| it.to_bytes().to_vec()))?.swap_remove(0);
            let shared = shared.and_then(|it| it.try_into().ok());
            *next_id = shared.map(|it| UniqueId::from_bytes(&it)).transpose()?;
            vec![comm]
        }
    };
    let count = comms[0].ranks();
    let trials = shares(count, bytes).map(|it| it.bytes()).into_iter();
    let room = trials.chain(experts(count, bytes).map(|it| it.bytes()));
    let room = room.fold(bytes.max(4 * SMALL_COUNT * count), usize::max);
    Ok(Ranks { rigs: msccl_harness::rigs(comms, room, matches!(team, Team::Job(_)))? })
}

/// Shares that fit the rings for small messages, and the largest.
fn shares(ranks: usize, bytes: usize) -> [ShareTrial; 2] {
    [SMALL_COUNT, bytes / 4 / ranks]
        .map(|most| ShareTrial::new(Counts::of(ranks, |from, to| most * ((from + 2 * to) % 4) / 3)))
}

/// Few enough tokens for an eager dispatch, too many, and as many again that are grouped by expert.
fn experts(ranks: usize, bytes: usize) -> [ExpertTrial; 3] {
    const MANY: usize = 40;
    let hidden = (bytes / (4 * MANY * ranks)).clamp(8, 7168) / 8 * 8;
    let (by_sender, by_expert) = (RowLayout::BySender, RowLayout::ByExpert { alignment: 4 });
    [(2, by_sender), (MANY, by_sender), (MANY, by_expert)].map(|(tokens, layout)| ExpertTrial {
        // Its kernel is the collectives' own, which saves a compilation.
        dtype: DataType::F32,
        layout,
        moves_experts: layout == by_expert,
        ..ExpertTrial::new(vec![tokens; ranks], hidden, 2, 2 * ranks)
    })
}

fn describe(path: Path, backend: Backend) -> &'static str {
    match path {
        Path::Peer { .. } if backend == Backend::Cpu => "shared memory",
        Path::Peer { whole_lines: true, coherent: true } => {
            "peer access with LL128 and the direct form"
        }
        Path::Peer { whole_lines: true, .. } => "peer access with LL128",
        Path::Peer { coherent: true, .. } => "peer access with the direct form",
        Path::Peer { .. } => "peer access",
        Path::HostMemory => "host memory",
        Path::Network(_) => "the network",
    }
}

/// A schedule that is pinned to one form and protocol.
struct Way {
    name: String,
    form: Form,
    algorithm: Algorithm,
}

/// What ran, and what its check found.
type Ran = Outcome<(String, Findings)>;

struct Sweep<'a> {
    ranks: &'a Ranks,
    bytes: usize,
}

impl Sweep<'_> {
    fn comm(&self) -> &Communicator {
        &self.ranks.rigs[0].comm
    }

    /// `record` says whether to go on, which is so unless the communicator has failed.
    fn run(&self, record: &mut dyn FnMut(&str, Ran) -> Outcome<bool>) -> Outcome {
        use CollectiveKind::*;
        macro_rules! check {
            ($name:expr, $outcome:expr) => {
                if !record(&$name, $outcome)? {
                    return Ok(());
                }
            };
        }
        let count = self.comm().ranks();
        check!("start-up", self.paths());
        for kind in [AllReduce, AllToAll, AllGather, ReduceScatter, Broadcast] {
            // The first two reduce and copy, so the others need only what selection picks.
            let (template, ways) = match self.ways(kind) {
                Ok((template, ways)) if matches!(kind, AllReduce | AllToAll) => (template, ways),
                Ok((template, _)) => (template, Vec::new()),
                Err(failure) => return record(&kind.to_string(), Err(failure)).map(drop),
            };
            for Way { name, form, algorithm } in ways {
                let trial = Trial { algorithm: Some(algorithm), ..template.clone() };
                check!(format!("{kind}, {name}"), self.collective(&trial, Some(form)));
            }
            let in_place = Trial { placement: Placement::InPlace, ..template.clone() };
            check!(format!("{kind}, in place"), self.collective(&in_place, None));
            if kind == AllReduce && self.comm().device().backend() != Backend::Cpu {
                check!("allreduce, in a graph", self.graph(&template));
            }
        }
        for bytes in [SMALL_COUNT, self.bytes / count] {
            let findings = self.ranks.findings(|rig| rig.exchange_checked(bytes, 1));
            check!(format!("sends of {bytes} bytes"), findings.map(|it| (String::new(), it)));
        }
        for trial in shares(count, self.bytes) {
            let findings = self.ranks.findings(|rig| trial.run_checked(rig, 2));
            let name = format!("alltoallv of {} elements", trial.counts.total());
            check!(name, findings.map(|it| (self.ranks.routes(), it)));
        }
        for trial in experts(count, self.bytes) {
            let order = if trial.layout == RowLayout::BySender { "sender" } else { "expert" };
            check!(
                format!("dispatch and combine of {} tokens, by {order}", trial.tokens[0]),
                self.dispatch(&trial)
            );
        }
        Ok(())
    }

    fn paths(&self) -> Ran {
        let to_later_ranks = |rig: &Rig| {
            let peers = rig.comm.rank() + 1..rig.comm.ranks();
            Ok(peers
                .map(|it| describe(rig.comm.path_to(it), rig.comm.device().backend()).to_owned())
                .collect::<Vec<_>>())
        };
        let mut pairs = BTreeMap::new();
        for path in self.ranks.gather(to_later_ranks)?.concat() {
            *pairs.entry(path).or_insert(0) += 1;
        }
        let kinds: Vec<_> =
            pairs.iter().map(|(path, pairs)| format!("{pairs} by {path}")).collect();
        let (count, device) = (self.comm().ranks(), self.comm().device().name());
        Ok((format!("{count} ranks on {device}; pairs: {}", kinds.join(", ")), Findings::default()))
    }

    /// A call that leaves the choice to selection, and a candidate for each form and protocol that the
    /// paths allow.
    fn ways(&self, kind: CollectiveKind) -> Outcome<(Trial, Vec<Way>)> {
        let selection = self.comm().selector().select_all(kind, Rank(0), Placement::OutOfPlace);
        let selection = selection.map_err(Error::usage)?;
        let mut ways: Vec<Way> = Vec::new();
        for (index, candidate) in selection.candidates().iter().enumerate() {
            let name = format!("{}, {}", candidate.form(), candidate.protocol);
            if ways.iter().all(|it| it.name != name) {
                let algorithm = Algorithm::pinned(&selection, index)?;
                ways.push(Way { name, form: candidate.form(), algorithm });
            }
        }
        Ok((Trial::new(ways[0].algorithm.shape().clone(), SMALL_COUNT), ways))
    }

    /// Runs the smallest and the largest call. A direct one fails the check if it fell back.
    fn collective(&self, template: &Trial, form: Option<Form>) -> Ran {
        let (mut ran, mut all) = (Vec::new(), Findings::default());
        for count in [SMALL_COUNT, crate::ranks::count_within(template, self.bytes as u64)] {
            all.add(self.ranks.check(&Trial { count, ..template.clone() }, count as u64)?);
            let is_direct = self.comm().last_choice().is_some_and(|it| it.form == Form::Direct);
            if form == Some(Form::Direct) && !is_direct {
                all.first.get_or_insert(
                    "it ran staged, since a rank's buffers were out of reach".into(),
                );
            }
            ran.push(self.ranks.choice());
        }
        ran.dedup();
        Ok((ran.join(", "), all))
    }

    fn graph(&self, trial: &Trial) -> Ran {
        let findings = self.ranks.findings(|rig| {
            let (replay, mut all) = (rig.capture(trial, 2)?, Findings::default());
            for salt in 0..3 {
                all.add(rig.run_checked_by(trial, salt, &replay)?);
            }
            // Destroying a graph may wait for the device, and so for ranks that are still at work.
            rig.comm.share(()).map(|_| all)
        })?;
        Ok((self.ranks.choice(), findings))
    }

    fn dispatch(&self, trial: &ExpertTrial) -> Ran {
        let findings = self.ranks.findings(|rig| {
            let dispatcher = Dispatcher::new(&rig.comm, &trial.config())?;
            let findings = trial.run_checked(rig, &dispatcher, 3)?;
            // Freeing the workspace waits for the device too.
            rig.comm.share(()).map(|_| findings)
        })?;
        Ok((self.ranks.routes(), findings))
    }
}
