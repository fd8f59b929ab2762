//! Compiles a chosen candidate into the program that one rank runs. One process does this for all ranks of
//! its host.

use super::{Candidate, SelectError};
use crate::cache;
use msccl_compiler::{Protocol, Rank};
use msccl_wiring::{Executable, Paths, check, wire};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// One rank's part of a candidate's checked program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoded {
    pub executable: Arc<Executable>,
    /// If not, some calls need the candidate's [`Candidate::substitute`].
    pub serves_every_call: bool,
}

impl Candidate {
    /// Compiles, wires, checks and encodes the candidate, or finds that in the cache. `protocol` is
    /// its own, except on the CPU back end, which runs them all as Simple.
    pub fn encode(
        &self,
        rank: Rank,
        protocol: Protocol,
        paths: &Paths,
    ) -> Result<Encoded, SelectError> {
        let neighbours: Vec<Rank> = paths.on_host_of(rank).collect();
        let key = format!("encoded {} {protocol} {paths:?} {}", self.key(), neighbours[0]);
        let all = cache::shared(&key, self.call().1, || {
            let checked = check(wire(&self.variant()?, protocol, paths)).map_err(|fault| {
                SelectError::Compile(format!("`{}` cannot run: {fault}", self.name))
            })?;
            let serves_every_call = checked.wired().serves_every_call();
            let encode =
                |&rank| Encoded { executable: Arc::new(checked.encode(rank)), serves_every_call };
            Ok(neighbours.iter().map(encode).collect::<Vec<_>>())
        })?;
        Ok(all[neighbours.partition_point(|&it| it < rank)].clone())
    }
}
