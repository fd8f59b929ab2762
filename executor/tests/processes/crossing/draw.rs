//! Draws the jobs and their calls. Every process draws the same from the job's number.

use super::{Hosts, PROCESSES, Target, schedules};
use fastrand::Rng;
use msccl_compiler::{Collective, CollectiveKind, Form, Placement, Protocol, Rank, Shape};
use msccl_executor::{Algorithm, DataType, ReduceOp, Scalar};
use msccl_executor::{Crossing, RowLayout};
use msccl_harness::{Counts, ExpertTrial, Memory, ShareTrial, Trial};

/// The most calls in a batch.
pub const BANKS: usize = 4;
const MOST_BYTES: usize = 12 << 20;

#[derive(Debug)]
pub struct Job {
    pub number: u64,
    /// For each rank.
    pub processes: Vec<usize>,
    pub hosts: Vec<usize>,
    pub memory: Vec<Memory>,
    /// `None` leaves the form and the protocol to selection.
    pub way: Option<(Form, Protocol)>,
    pub has_peer_access: bool,
    pub is_specialised: bool,
    pub puts: bool,
    pub cuts_as_for_rdma: bool,
    pub is_recorded: bool,
    pub groups_are_all_to_alls: bool,
    pub blocks: Option<u32>,
    /// Small calls wait in a gate too, as large ones do.
    pub gates_all: bool,
    /// Small dispatches and combines go by reference too.
    pub refers_always: bool,
    /// Whether a captured call lets the peers map its buffers.
    pub graphs_register: bool,
    pub orders_launches: bool,
    batches: usize,
}

#[derive(Debug)]
pub enum Call {
    /// With a placement for each rank.
    Even(Trial, Vec<Placement>),
    Shares(ShareTrial),
    Experts(ExpertTrial, Option<Algorithm>),
    /// The shares of the trial as one group of sends and receives.
    Transfers(ShareTrial),
    /// The same with short sends before the batch's other calls, and their receives after them.
    PendingSends(ShareTrial),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    OneByOne,
    Group,
    /// Captured once, and replayed twice on new data.
    Graph,
}

#[derive(Debug)]
pub struct Batch {
    pub calls: Vec<Call>,
    pub manner: Manner,
}

impl Batch {
    /// How often its calls run.
    pub fn turns(&self) -> u64 {
        if self.manner == Manner::Graph { 2 } else { 1 }
    }
}

fn pick<T: Clone>(random: &mut Rng, among: &[T]) -> T {
    among[random.usize(..among.len())].clone()
}

/// Whether the job with this number has so many ranks and so few blocks that flows can outnumber warps.
fn takes_turns(number: u64) -> bool {
    number.is_multiple_of(24)
}

impl Job {
    /// The way and the layout take turns, so that any 24 jobs in a row have every pair of them.
    pub fn draw(number: u64, batches: usize, target: Target, hosts: Hosts) -> Job {
        use {Form::*, Protocol::*};
        let random = &mut Rng::with_seed(number);
        let ways = [
            None,
            Some((Direct, Simple)),
            Some((Staged, Ll)),
            Some((Written, Simple)),
            Some((Staged, Ll128)),
            Some((Direct, Simple)),
            Some((Written, pick(random, &[Ll, Ll128]))),
            Some((Staged, Simple)),
        ];
        // The CPU runs every protocol as Simple.
        let way = ways[number as usize % ways.len()]
            .map(|(form, protocol)| (form, if target == Target::Cpu { Simple } else { protocol }));
        // With several hosts, the first has two ranks, so that forms and protocols still matter.
        let ranks = random.usize(if hosts == Hosts::One { 2 } else { 3 }..=PROCESSES);
        let forwards = hosts == Hosts::Several && number.is_multiple_of(4);
        let ranks = if takes_turns(number) || forwards { PROCESSES } else { ranks };
        let mut hosts: Vec<_> = (0..ranks)
            .map(|rank| if hosts == Hosts::One || rank < 2 { 0 } else { random.usize(1..=2) })
            .collect();
        random.shuffle(&mut hosts);
        // Only nodes of several ranks pass tokens on.
        if forwards {
            hosts = vec![0, 0, 1, 1];
        }
        let ranks_in_process = [PROCESSES, 1, 2][number as usize % 3];
        // Of each eight jobs, the first in the direct form must fall back, and the second must not.
        let reach = match number % 8 {
            1 => 1,
            5 => 2,
            _ => random.u8(..4),
        };
        let mut memory = vec![if reach == 0 { Memory::Plain } else { Memory::Registered }; ranks];
        if reach == 1 {
            let sharing: Vec<_> = (0..ranks).filter(|&rank| hosts[rank] == 0).collect();
            memory[pick(random, &sharing)] = Memory::Withheld;
        }
        // A recording kernel is compiled apart, so only jobs that keep to the general module have it. The check of
        // memory ordering watches threads on one host, and would take the recorder's reads during calls for races.
        let is_unwatched = ranks_in_process == 1 || hosts.iter().any(|&it| it != 0);
        let is_recorded = match target {
            Target::Cpu => number.is_multiple_of(2),
            _ => number % 7 == 3 && is_unwatched,
        };
        let needs_peer_access = way.is_some_and(|it| it.0 == Direct || it.1 == Ll128);
        Job {
            number,
            processes: (0..ranks).map(|rank| rank / ranks_in_process).collect(),
            hosts,
            memory,
            way,
            // Job 16 opens with eager calls, which without peer access cross slow pairs.
            has_peer_access: needs_peer_access
                || target == Target::Cpu
                || (number % 5 != 2 && number % 24 != 16),
            is_specialised: number % 7 != 3,
            puts: [2, 3, 5].contains(&(number % 8)),
            cuts_as_for_rdma: number % 3 == 1,
            is_recorded,
            groups_are_all_to_alls: number % 11 == 6,
            gates_all: number % 5 == 1,
            refers_always: number % 7 != 6,
            graphs_register: number % 24 != 1,
            orders_launches: number % 6 == 3,
            blocks: match takes_turns(number) {
                true => Some(1),
                // One block is too few for the eager calls with which such a job opens.
                false if way.is_none() => None,
                false => pick(random, &[None, None, Some(1), Some(8)]),
            },
            batches,
        }
    }

    fn ranks(&self) -> usize {
        self.processes.len()
    }

    /// The ranks of a node: a run of them on one host, as long as all the others.
    fn node_ranks(&self) -> usize {
        let fits = |&size: &usize| self.hosts.chunks(size).all(|it| it == vec![it[0]; size]);
        (1..=self.ranks()).rfind(fits).unwrap_or(1)
    }

    pub fn batches(&self, target: Target) -> Vec<Batch> {
        let mut drawer = Drawer { job: self, target, random: Rng::with_seed(!self.number) };
        let opening = drawer.opening();
        opening.into_iter().chain((0..self.batches).map(|_| drawer.batch())).collect()
    }
}

struct Drawer<'a> {
    job: &'a Job,
    target: Target,
    random: Rng,
}

impl Drawer<'_> {
    /// A call that reaches a mechanism which random ones seldom do, if the job's way has one.
    fn opening(&mut self) -> Option<Batch> {
        let ranks = self.job.ranks();
        let alone = |call| Some(Batch { calls: vec![call], manner: Manner::OneByOne });
        let shares = ShareTrial::new(Counts::of(ranks, |from, to| 100 * from + to));
        if takes_turns(self.job.number) {
            let algorithm = Some(schedules::many_flows(&mut self.random, ranks));
            return alone(Call::Shares(ShareTrial { algorithm, ..shares }));
        }
        if self.job.groups_are_all_to_alls {
            return alone(Call::Transfers(ShareTrial { on_device: false, ..shares }));
        }
        // Eager calls need LL128, which selection may use where no way is bound.
        let eager = ExpertTrial::new(vec![3; ranks], 64, 2, 2 * ranks);
        let eager = ExpertTrial { crossing: Crossing::OncePerRank, ..eager };
        let eager =
            Call::Experts(eager, Some(Algorithm::load("alltoall_direct", Some(ranks)).unwrap()));
        if self.job.way.is_none() {
            return alone(eager);
        }
        let ring = |random| schedules::ring_in_instances(random, ranks);
        let trial = match self.job.way? {
            // Its instances cannot share out chunks that neither 2 nor 3 divides, so it needs its substitute.
            (Form::Written, _) => {
                Trial::of(&ring(&mut self.random), ranks * (6 * self.random.usize(..20) + 1))
            }
            // It takes several tiles, which is too slow to do in every such job.
            (Form::Staged, _) if self.job.number % 24 == 7 => {
                Trial::of(&ring(&mut self.random), MOST_BYTES / DataType::F32.size())
            }
            // Only a small capacity lets shares have LL rings.
            (Form::Staged, Protocol::Ll) => return alone(Call::Shares(shares)),
            (Form::Staged, _) if self.job.number % 8 == 4 => {
                let (layout, crossing) =
                    (RowLayout::ByExpert { alignment: 4 }, Crossing::SummedPerHost);
                let summed = ExpertTrial { layout, crossing, has_halves: true, ..self.experts() };
                let calls = vec![Call::Experts(summed, None), eager];
                return Some(Batch { calls, manner: Manner::OneByOne });
            }
            // One rank withholds its tokens. A capture waits until the peers have mapped its workspace.
            (Form::Direct, _) if self.job.number % 8 == 1 => {
                let trial = ExpertTrial::new(vec![40; ranks], 64, 2, 2 * ranks);
                let trial = ExpertTrial { crossing: Crossing::OncePerRank, ..trial };
                let manner =
                    if self.target == Target::Cpu { Manner::OneByOne } else { Manner::Graph };
                return Some(Batch { calls: vec![Call::Experts(trial, None)], manner });
            }
            _ => return None,
        };
        let placements = vec![pick(&mut self.random, &Placement::ALL); ranks];
        alone(Call::Even(trial, placements))
    }

    fn batch(&mut self) -> Batch {
        let random = &mut self.random;
        let manners = [Manner::OneByOne, Manner::Group, Manner::Graph];
        let manner = pick(random, &manners[..if self.target == Target::Cpu { 2 } else { 3 }]);
        let transfers = random.u8(..3);
        let mut calls: Vec<_> = (1..random.usize(2..=BANKS)).map(|_| self.collective()).collect();
        // A pair's messages keep their order, so a batch has one kind of them at most.
        match transfers {
            0 => {
                calls.insert(self.random.usize(..=calls.len()), Call::Transfers(self.shares(false)))
            }
            1 => {
                let count = |from, to| if from == to { 0 } else { self.random.usize(..2000) };
                let trial = ShareTrial::new(Counts::of(self.job.ranks(), count));
                calls.push(Call::PendingSends(ShareTrial { on_device: false, ..trial }));
            }
            _ => {}
        }
        Batch { calls, manner }
    }

    fn collective(&mut self) -> Call {
        match self.random.u8(..8) {
            0 | 1 => {
                let (on_device, algorithm) = (self.random.bool(), self.routes());
                Call::Shares(ShareTrial { algorithm, ..self.shares(on_device) })
            }
            2 => Call::Experts(self.experts(), self.routes()),
            _ => self.even(),
        }
    }

    /// Mostly small, and now and then enough for several tiles.
    fn bytes(&mut self) -> usize {
        let most = match self.random.u8(..12) {
            0 if self.target == Target::Emulated => 1 << 20,
            0 => MOST_BYTES,
            1..=3 => 1 << 18,
            4..=7 => 1 << 13,
            _ => 1 << 8,
        };
        self.random.usize(most / 16..=most)
    }

    fn even(&mut self) -> Call {
        let (ranks, bytes) = (self.job.ranks(), self.bytes());
        let random = &mut self.random;
        let is_named = random.u8(..5) < 3;
        let mut trial = match is_named.then(|| schedules::even(random, ranks)) {
            Some(algorithm) => Trial::of(&algorithm, 0),
            None => {
                let (kind, root) = (pick(random, &CollectiveKind::ALL[..8]), random.usize(..ranks));
                let collective = Collective::standard(kind, Rank::new(root)).unwrap();
                Trial::new(Shape { collective, ranks, segment_chunks: 1 }, 0)
            }
        };
        // Each type and op has a kernel of its own, which takes seconds to compile.
        if self.target == Target::Cpu || !self.job.is_specialised || !trial.kind().reduces() {
            use ReduceOp::*;
            trial.dtype = pick(random, DataType::ALL);
            trial.op = pick(random, &[Sum, Prod, Max, Min, Avg, PreMulSum(Scalar::Bits(0))]);
        }
        let (inputs, outputs) = trial.kind().segments(ranks);
        let count = bytes / trial.dtype.size() / inputs.max(outputs);
        // Half of the calls have whole lines in every chunk, as the quickest paths need.
        (trial.count, trial.offset) = match random.bool() {
            true => (count.next_multiple_of(48), 0),
            false => (count, random.usize(..3)),
        };
        // Ranks must agree on the placement of an all-to-all, and of some written forms.
        let is_written = self.job.way.is_some_and(|it| it.0 == Form::Written);
        let may_differ =
            trial.algorithm.is_none() && trial.kind() != CollectiveKind::AllToAll && !is_written;
        let common = pick(random, &Placement::ALL);
        let placement = |_| if may_differ { pick(random, &Placement::ALL) } else { common };
        Call::Even(trial, (0..ranks).map(placement).collect())
    }

    /// `None` leaves the routes to selection.
    fn routes(&mut self) -> Option<Algorithm> {
        let is_named = self.random.u8(..3) == 0;
        is_named.then(|| schedules::all_to_all(&mut self.random, self.job.ranks()))
    }

    fn shares(&mut self, on_device: bool) -> ShareTrial {
        let (ranks, most_bytes) = (self.job.ranks(), self.bytes().max(1 << 16) / 2);
        let random = &mut self.random;
        let dtype = pick(random, &[DataType::U8, DataType::Bf16, DataType::F32, DataType::I64]);
        let row_elements = pick(random, &[1, 1, 3, 64]);
        let most = most_bytes / row_elements / dtype.size();
        let count = |_, _| random.usize(..=most) >> pick(random, &[0, 0, 4, 10, 40]);
        let trial = ShareTrial::new(Counts::of(ranks, count));
        // The capacity decides between rings and windows.
        let spare = pick(random, &[0, 1 << 18]) / row_elements / dtype.size();
        ShareTrial {
            on_device,
            dtype,
            row_elements,
            capacity: trial.capacity + spare,
            reversed: random.bool(),
            offset: random.usize(..4) / 3,
            ..trial
        }
    }

    fn experts(&mut self) -> ExpertTrial {
        let (ranks, random) = (self.job.ranks(), &mut self.random);
        // A dispatcher for at most 32 tokens is eager.
        let mut tokens = vec![pick(random, &[5, 32, 70]); ranks];
        tokens[1..].iter_mut().for_each(|it| *it = random.usize(..=*it));
        let (hidden, top_k) = (pick(random, &[8, 33, 256]), pick(random, &[1, 2, 8]));
        let layout = pick(random, &[RowLayout::BySender, RowLayout::ByExpert { alignment: 8 }]);
        let crossing =
            pick(random, &[Crossing::OncePerHost, Crossing::SummedPerHost, Crossing::OncePerRank]);
        ExpertTrial {
            layout,
            crossing,
            node_ranks: self.job.node_ranks(),
            moves_experts: random.bool(),
            has_halves: random.bool(),
            scale_bytes: pick(random, &[0, 8]),
            dtype: pick(random, &[DataType::Bf16, DataType::F32]),
            applies_weights: random.bool()
                && (crossing != Crossing::SummedPerHost || layout != RowLayout::BySender),
            is_irregular: random.bool(),
            ..ExpertTrial::new(tokens, hidden, top_k, random.usize(1..=4 * ranks))
        }
    }
}

impl Call {
    /// What a rig needs for it.
    pub fn bytes(&self) -> usize {
        match self {
            Call::Even(trial, _) => trial.bytes(),
            Call::Experts(trial, _) => trial.bytes(),
            Call::Shares(trial) | Call::Transfers(trial) | Call::PendingSends(trial) => {
                trial.bytes()
            }
        }
    }
}
