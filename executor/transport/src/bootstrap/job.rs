//! A process's place in a job that torchrun, mpirun or srun started.

use super::UniqueId;
use crate::interface::resolve;
use crate::{Error, Result, variables};
use sha2::{Digest, Sha256};

/// The variables of one launcher.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    /// Counts the ranks of this host.
    local_ranks: Option<&'static str>,
    /// What all ranks of a job share, and other jobs do not.
    keys: &'static [&'static str],
}

/// The innermost launcher comes first: torchrun may run under srun.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: Some("LOCAL_WORLD_SIZE"),
        keys: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        keys: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: Some("MPI_LOCALNRANKS"),
        keys: &["PMI_JOBID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: None,
        keys: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// This process's place in a job that torchrun, mpirun or srun has started.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[warn(missing_docs)]
pub struct Job {
    /// This process's rank in the job.
    pub rank: usize,
    /// How many ranks the job has.
    pub ranks: usize,
    /// This process's number among the ranks of its host, which usually picks its GPU.
    pub local_rank: usize,
    id: UniqueId,
}

fn own_launcher() -> Option<&'static Launcher> {
    let is_set = |name| variables::get(name).is_some();
    LAUNCHERS.iter().find(|it| is_set(it.rank) && is_set(it.ranks))
}

#[warn(missing_docs)]
impl Job {
    /// Reads the launcher's variables. `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Job>> {
        let var = variables::get;
        let Some(launcher) = own_launcher() else { return Ok(None) };
        let number = |name: &str, default: usize| {
            var(name).map_or(Ok(default), |value| {
                value
                    .trim()
                    .parse()
                    .map_err(|_| Error::usage(format!("{name}: `{value}` is not a number")))
            })
        };
        let rank = number(launcher.rank, 0)?;
        let keys = launcher.keys.iter().chain(&["MSCCL_SECRET", "MASTER_PORT"]);
        let secret: [u8; 32] =
            Sha256::digest(format!("{:?}", keys.map(|it| var(it)).collect::<Vec<_>>())).into();

        // torchrun's own store has MASTER_PORT. Other launchers name no port, so the job picks one.
        let hint = Sha256::digest(secret);
        let picked = 20_000 + usize::from(u16::from_le_bytes([hint[0], hint[1]])) % 10_000;
        let port =
            u16::try_from(number("MASTER_PORT", picked)?).ok().and_then(|port| port.checked_add(1));
        let port = port.ok_or_else(|| {
            Error::usage("MASTER_PORT must be below 65535: msccl uses the port after it")
        })?;
        let ranks = number(launcher.ranks, 0)?;
        let spans_hosts = match launcher.local_ranks {
            Some(name) => number(name, ranks)? < ranks,
            None => number("SLURM_STEP_NUM_NODES", 1)? > 1,
        };
        let host = var("MASTER_ADDR").or((!spans_hosts).then(|| "127.0.0.1".into()));
        let host = host.ok_or_else(|| {
            Error::usage("the job spans hosts, so MASTER_ADDR must name the host of rank 0")
        })?;
        let address = resolve((host.as_str(), port))
            .map_err(Error::system(format!("resolve MASTER_ADDR `{host}`")))?
            .ok_or_else(|| Error::usage(format!("MASTER_ADDR `{host}` has no address")))?;

        let (local_rank, id) =
            (number(launcher.local_rank, rank)?, UniqueId::agreed(address, secret, spans_hosts));
        Ok(Some(Job { rank, ranks, local_rank, id }))
    }

    /// Whether a launcher has started this process. Unlike [`Job::from_env`], it resolves no name.
    #[doc(hidden)]
    pub fn is_launched() -> bool {
        own_launcher().is_some()
    }

    /// The id of the communicator of all the job's ranks.
    pub fn unique_id(&self) -> Result<UniqueId> {
        Ok(self.id)
    }
}
