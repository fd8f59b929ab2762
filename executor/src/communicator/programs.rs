//! The programs that one kind of call has run so far, with this rank's part of each on its device.

use super::world::{Context, PeerList};
use crate::network::Table;
use crate::{Address, Error, Result};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Rank, Variant};
use msccl_selection::{Candidate, Encoded, Selection};
use msccl_wiring::Executable;
use std::sync::Arc;

/// Up to this many ranks, all winners are quick to compile. The first call of a kind loads them all, so
/// that no later call stalls or allocates.
const RANKS_LOADED_AT_ONCE: usize = 16;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub kind: CollectiveKind,
    pub root: usize,
    pub placement: Placement,
    pub algorithm: Option<u64>,
    /// The shares are uneven, and no algorithm is named, so the routes' own costs decide.
    pub is_uneven: bool,
}

pub(super) struct Programs {
    pub selection: Arc<Selection>,
    /// The number of the algorithm that the calls name, if any.
    owner: Option<u64>,
    /// A place for each candidate, and then one for each candidate's substitute.
    loaded: Vec<Option<Program>>,
}

pub(super) struct Program {
    pub executable: Arc<Executable>,
    pub pages: Address,
    /// The staged program that runs if a call is one that this written one cannot serve.
    pub substitute: Option<usize>,
    /// The staged program that runs in place of this direct one, unless every rank offers its buffers.
    pub fallback: Option<usize>,
    /// Of the program and its fallback. Ranks must agree on both, since all of them may run either.
    pub fingerprint: u64,
    /// Those of the program and of its fallback.
    pub peers: PeerList,
    /// The whole program, which only the tracer needs.
    pub variant: Option<Arc<Variant>>,
    /// Whether the log has shown it, or will not.
    pub logged: bool,
}

impl Programs {
    pub fn new(
        (selection, owner): (Arc<Selection>, Option<u64>),
        cx: &mut Context<'_>,
    ) -> Result<Self> {
        let count = selection.candidates().len();
        let mut programs =
            Programs { loaded: (0..2 * count).map(|_| None).collect(), selection, owner };
        for index in (0..count).filter(|_| cx.world.ranks <= RANKS_LOADED_AT_ONCE) {
            programs.load(index, cx)?;
            programs[index].substitute.map_or(Ok(()), |it| programs.load(it, cx))?;
        }
        Ok(programs)
    }

    /// The candidate that a program is of, or stands in for.
    pub fn candidate(&self, index: usize) -> &Candidate {
        &self.selection.candidates()[index % self.selection.candidates().len()]
    }

    /// Puts a program and its fallback on the device, unless they are there. Only now are they compiled.
    pub fn load(&mut self, index: usize, cx: &mut Context<'_>) -> Result<()> {
        if self.loaded[index].is_some() {
            return Ok(());
        }
        let (own, count) = (self.candidate(index), self.selection.candidates().len());
        let candidate = if index < count { own.clone() } else { own.substitute() };
        let protocol =
            if cx.world.budget().is_none() { Protocol::Simple } else { candidate.protocol };
        let encode = || candidate.encode(Rank::new(cx.world.rank), protocol, &cx.world.paths);
        let Encoded { executable, serves_every_call } =
            cx.world.bounded(encode).map_err(Error::usage)?;
        let variant = cx
            .world
            .options
            .trace
            .then(|| candidate.variant())
            .transpose()
            .map_err(Error::usage)?;
        let pages = cx
            .resources
            .control
            .store_for(self.owner, &executable.place(&cx.world.layout, &cx.world.arenas))?;
        let fallback = candidate.fallback.filter(|_| cx.world.may_withhold());
        fallback.map_or(Ok(()), |it| self.load(it, cx))?;
        let fingerprint = executable.fingerprint ^ fallback.map_or(0, |it| self[it].fingerprint);
        cx.faults.learn(fingerprint, &executable);
        cx.network.iter().for_each(|it| it.learn(pages, Table::Program(Arc::clone(&executable))));
        let mut peers =
            [&executable.peers[..], fallback.map_or(&[], |it| &self[it].executable.peers)].concat();
        peers.sort_unstable();
        peers.dedup();
        let peers = cx.peer_list(&peers)?;
        let substitute =
            (executable.form == Form::Written && !serves_every_call).then_some(count + index);
        let logged = !cx.world.options.log.shows_info();
        self.loaded[index] = Some(Program {
            executable,
            pages,
            substitute,
            fallback,
            fingerprint,
            peers,
            variant,
            logged,
        });
        Ok(())
    }
}

impl std::ops::Index<usize> for Programs {
    type Output = Program;

    fn index(&self, index: usize) -> &Program {
        self.loaded[index].as_ref().expect("a cut loads the programs that it names")
    }
}

impl std::ops::IndexMut<usize> for Programs {
    fn index_mut(&mut self, index: usize) -> &mut Program {
        self.loaded[index].as_mut().expect("a cut loads the programs that it names")
    }
}
