//! What selection knows of the machines that the ranks run on.

use super::{BlockLimits, SelectError};
use msccl_compiler::{Protocol, limits};
use msccl_cost::{Host, Topology};
use msccl_wiring::Budget;

const H100_MULTIPROCESSORS: u32 = 132;

/// All ranks of a communicator must state the same fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fabric {
    pub ranks: usize,
    /// Equal runs of consecutive ranks, each on one host.
    pub nodes: usize,
    /// The ranks run on the CPU back end.
    pub cpu: bool,
    pub ranks_per_gpu: usize,
    /// Some paths within a host deliver a warp's store whole, as LL128 needs.
    pub ll128: bool,
    /// Some ranks of a host can reach each other's buffers in at least some calls.
    pub direct: bool,
    /// The most blocks that a call takes, and that a program may have if it has no smaller form.
    pub blocks: usize,
    pub resident_blocks: usize,
}

impl Fabric {
    /// One host with a GPU for each rank, all within each other's reach.
    pub fn new(ranks: usize) -> Self {
        Self::of_gpus(ranks, H100_MULTIPROCESSORS, 1)
    }

    /// Threads that share one GPU.
    pub fn shared_gpu(ranks: usize) -> Self {
        Self::of_gpus(ranks, H100_MULTIPROCESSORS, ranks)
    }

    fn of_gpus(ranks: usize, multiprocessors: u32, ranks_per_gpu: usize) -> Self {
        let fabric = Fabric {
            ranks,
            nodes: 1,
            cpu: false,
            ranks_per_gpu,
            ll128: true,
            direct: true,
            blocks: 0,
            resident_blocks: 0,
        };
        fabric.limited(multiprocessors, BlockLimits::default())
    }

    /// With the blocks that a job with these limits has, on GPUs of that size.
    #[must_use]
    pub fn limited(self, multiprocessors: u32, limits: BlockLimits) -> Self {
        self.with_budget(
            limits
                .share_of(Budget::of_gpu(multiprocessors, 32, 8), self.ranks_per_gpu.max(1) as u32),
        )
    }

    #[must_use]
    pub fn with_budget(self, budget: Budget) -> Self {
        Fabric {
            blocks: budget.blocks as usize,
            resident_blocks: budget.room(budget.warp_lanes) as usize,
            ..self
        }
    }

    /// Threads on the CPU back end.
    pub fn cpu(ranks: usize) -> Self {
        let blocks = limits::BLOCKS + 1;
        Fabric { cpu: true, ll128: false, blocks, resident_blocks: blocks, ..Self::new(ranks) }
    }

    /// The first `ranks` ranks of `topology`, with the blocks that its parameters give a job.
    pub fn on(topology: &Topology, ranks: usize) -> Self {
        let host = |rank| topology.graph()[topology.part_of(rank)].node;
        let borders = (1..ranks.min(topology.ranks())).filter(|&it| host(it) != host(it - 1));
        let borders: Vec<_> = borders.chain([ranks]).collect();
        // As in a job, hosts with unequal shares are cut into the fewest equal nodes.
        let is_even = |size: &usize| borders.iter().all(|it| it.is_multiple_of(*size));
        let nodes =
            (1..=borders[0].min(limits::RANKS)).rfind(is_even).map_or(1, |size| ranks / size);
        let direct = topology.parameters.direct_access;
        let ranks_per_gpu = topology.ranks_per_gpu();
        let host = match topology.parameters.multiprocessors {
            Some(multiprocessors) => {
                let limits = BlockLimits { own: topology.parameters.job_blocks, nccl: None };
                Self::of_gpus(ranks, multiprocessors, ranks_per_gpu)
                    .limited(multiprocessors, limits)
            }
            None => Fabric { ll128: true, ranks_per_gpu, ..Self::cpu(ranks) },
        };
        Fabric { nodes, direct, ..host }
    }

    /// The protocols that may be asked for. A connection whose path cannot carry one has Simple.
    pub(super) fn protocols(&self) -> Vec<Protocol> {
        let is_safe = |&it: &Protocol| it != Protocol::Ll128 || self.ll128 || self.cpu;
        Protocol::ALL.into_iter().filter(is_safe).collect()
    }

    /// `room` is the most ranks that the machine holds.
    pub(super) fn check(&self, room: usize) -> Result<(), SelectError> {
        let Fabric { ranks, nodes, .. } = *self;
        if !(1..=room).contains(&ranks) {
            Err(invalid(format!("there can be 1 to {room} ranks, not {ranks}")))
        } else if !ranks.is_multiple_of(nodes) {
            Err(invalid(format!("{ranks} ranks do not divide among {nodes} nodes")))
        } else {
            Ok(())
        }
    }

    /// The machine that the cost model takes this to be, if it is told of no other.
    pub fn topology(&self) -> Result<Topology, SelectError> {
        self.check(limits::RANKS)?;
        let on_host = self.ranks / self.nodes;
        let host =
            if self.cpu { Host::cores(on_host) } else { Host::h100s(on_host, self.ranks_per_gpu) };
        host.cluster(Some(self.nodes)).map_err(invalid)
    }
}

fn invalid(problem: String) -> SelectError {
    SelectError::Setting { name: "the communicator", problem }
}
