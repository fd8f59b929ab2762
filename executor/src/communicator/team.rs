//! What the ranks of one communicator share when they are in one process.

use super::arenas::Arena;
use super::programs::Key;
use super::watch::Presence;
use crate::Result;
use crate::inbox::Inbox;
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_selection::Selection;
use msccl_wiring::flows::CheckedFlows;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, Weak};

type Member = (Arc<Arena>, Arc<Presence>);

#[derive(Default)]
pub(super) struct Team {
    /// A peer may still store a flag in the arena of a rank that is gone, so all are freed together.
    members: Mutex<FxHashMap<usize, Member>>,
    inboxes: Mutex<Vec<Arc<Inbox>>>,
    selections: Mutex<FxHashMap<Key, Arc<Selection>>>,
    /// By the fingerprint of their routes, and the lengths that they were asked for.
    flows: Mutex<FxHashMap<(u64, u8), Weak<CheckedFlows>>>,
}

impl Team {
    pub fn find(nonce: u64) -> Arc<Team> {
        type ByNonce = Vec<(u64, Weak<Team>)>;
        static TEAMS: PerProcess<Mutex<ByNonce>> = PerProcess::new();
        let mut teams = lock(TEAMS.get());
        teams.retain(|it| it.1.strong_count() > 0);
        teams.iter().find(|it| it.0 == nonce).and_then(|it| it.1.upgrade()).unwrap_or_else(|| {
            let team = Arc::<Team>::default();
            teams.push((nonce, Arc::downgrade(&team)));
            team
        })
    }

    pub fn enrol(&self, rank: usize, member: Member) {
        lock(&self.members).insert(rank, member);
    }

    /// Keeps an inbox for as long as any rank may store to it.
    pub fn keep(&self, inbox: Arc<Inbox>) {
        lock(&self.inboxes).push(inbox);
    }

    /// `None` for a rank of another process.
    pub fn presence(&self, rank: usize) -> Option<Arc<Presence>> {
        lock(&self.members).get(&rank).map(|it| Arc::clone(&it.1))
    }

    pub fn retain_selections(&self, stays: impl Fn(&Key) -> bool) {
        lock(&self.selections).retain(|key, _| stays(key));
    }

    /// The first rank to ask wires and checks them for all.
    pub fn flows(
        &self,
        key: (u64, u8),
        build: impl FnOnce() -> Result<CheckedFlows>,
    ) -> Result<Arc<CheckedFlows>> {
        let mut built = lock(&self.flows);
        built.retain(|_, it| it.strong_count() > 0);
        let flows =
            built.get(&key).and_then(Weak::upgrade).map_or_else(|| build().map(Arc::new), Ok)?;
        built.insert(key, Arc::downgrade(&flows));
        Ok(flows)
    }

    /// The first rank to ask builds it for all.
    pub fn select(
        &self,
        key: Key,
        build: impl FnOnce() -> Result<Arc<Selection>>,
    ) -> Result<Arc<Selection>> {
        let mut built = lock(&self.selections);
        if let Some(selection) = built.get(&key) {
            return Ok(Arc::clone(selection));
        }
        let selection = build()?;
        built.insert(key, Arc::clone(&selection));
        Ok(selection)
    }
}
