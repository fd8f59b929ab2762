//! How much searching may be done.

use std::time::Instant;

/// Work is counted, not timed, so that every machine finds the same schedule. One unit is about one
/// look at a link. Only the user's time limit depends on the clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Effort {
    left: usize,
    deadline: Option<Instant>,
}

impl Effort {
    pub fn new(units: usize, deadline: Option<Instant>) -> Self {
        Effort { left: units, deadline }
    }

    /// One of `parts` equal shares.
    #[must_use]
    pub fn share(self, parts: usize) -> Self {
        Effort { left: self.left / parts, ..self }
    }

    pub fn spend(&mut self, units: usize) {
        self.left = self.left.saturating_sub(units);
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn is_spent(&self) -> bool {
        self.left == 0 || is_past(self.deadline)
    }
}

pub(crate) fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
