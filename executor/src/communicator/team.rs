//! What the ranks of one communicator share when they are in one process.

use super::programs::Key;
use crate::{Buffer, Result};
use msccl_algorithms::Menu;
use msccl_base::lock;
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

#[repr(align(128))]
#[derive(Default)]
struct Counter(AtomicU64);

pub(super) struct Team {
    nonce: u64,
    /// A peer may still store a flag in the arena of a rank that is gone, so all are freed together.
    arenas: Mutex<Vec<Buffer>>,
    menus: Mutex<FxHashMap<Key, Arc<Menu>>>,
    launches: Vec<Counter>,
}

impl Team {
    pub fn find(nonce: u64, ranks: usize) -> Arc<Team> {
        static TEAMS: Mutex<Vec<Weak<Team>>> = Mutex::new(Vec::new());
        let mut teams = lock(&TEAMS);
        teams.retain(|team| team.strong_count() > 0);
        teams.iter().filter_map(Weak::upgrade).find(|team| team.nonce == nonce).unwrap_or_else(
            || {
                let launches = (0..ranks).map(|_| Counter::default()).collect();
                let team = Arc::new(Team {
                    nonce,
                    arenas: Mutex::default(),
                    menus: Mutex::default(),
                    launches,
                });
                teams.push(Arc::downgrade(&team));
                team
            },
        )
    }

    pub fn keep(&self, arena: Buffer) {
        lock(&self.arenas).push(arena);
    }

    /// The first rank to ask builds it for all.
    pub fn menu(&self, key: Key, build: impl FnOnce() -> Result<Arc<Menu>>) -> Result<Arc<Menu>> {
        let mut built = lock(&self.menus);
        if let Some(menu) = built.get(&key) {
            return Ok(Arc::clone(menu));
        }
        let menu = build()?;
        built.insert(key, Arc::clone(&menu));
        Ok(menu)
    }

    pub fn count_launch(&self, rank: usize) {
        self.launches[rank].0.fetch_add(1, Ordering::Relaxed);
    }

    /// The collectives that `rank` has launched.
    pub fn launches(&self, rank: usize) -> u64 {
        self.launches[rank].0.load(Ordering::Relaxed)
    }
}
