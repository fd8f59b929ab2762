//! A schedule that a call names, in place of the one that selection would pick.

use crate::{Error, Result};
use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{Schedule, Shape};
use msccl_selection::Selection;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A proved schedule. All ranks of a call must name equal ones.
#[derive(Clone)]
pub struct Algorithm {
    /// Names it in communicators' caches, which free its entries once all clones are gone.
    pub(crate) number: Arc<u64>,
    #[doc(hidden)]
    pub schedule: Arc<Schedule>,
    /// The ways to run it, if they are fixed.
    pub(crate) selection: Option<Arc<Selection>>,
}

impl Algorithm {
    /// Loads and proves MSCCL XML, a `.msccl` source, a compiled plan or a built-in. A source or a
    /// built-in is compiled for `ranks`, if given.
    pub fn load(name_or_path: &str, ranks: Option<usize>) -> Result<Algorithm> {
        let loaded = load(name_or_path, &LoadOptions { ranks, ..LoadOptions::default() });
        Ok(Algorithm::of(Arc::new(loaded.map_err(Error::usage)?.schedule)))
    }

    #[doc(hidden)]
    pub fn of(schedule: Arc<Schedule>) -> Algorithm {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let number = Arc::new(MADE.fetch_add(1, Ordering::Relaxed));
        Algorithm { number, schedule, selection: None }
    }

    /// One candidate of a selection, at every size.
    #[doc(hidden)]
    pub fn pinned(selection: &Selection, candidate: usize) -> Result<Algorithm> {
        let schedule = selection.candidates()[candidate].schedule().map_err(Error::usage)?;
        Ok(Algorithm {
            selection: Some(Arc::new(selection.only(candidate))),
            ..Algorithm::of(schedule)
        })
    }

    /// The name that the schedule gives itself, which the log shows.
    pub fn name(&self) -> &str {
        &self.schedule.header().name
    }

    /// The number of ranks that it was compiled for, which a communicator must have in order to run it.
    pub fn ranks(&self) -> usize {
        self.shape().ranks
    }

    /// Whether it can carry [uneven shares](crate::Operation::along).
    pub fn is_all_to_all(&self) -> bool {
        self.shape().collective == msccl_compiler::Collective::AllToAll
    }

    #[doc(hidden)]
    pub fn shape(&self) -> &Shape {
        &self.schedule.header().shape
    }
}

impl std::fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {} ranks", self.name(), self.ranks())
    }
}
