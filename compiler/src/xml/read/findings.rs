//! Collects the reader's diagnostics, one for each kind of mistake.

use crate::{Diagnostic, Severity};

/// Boxed, so that the many results on the reader's hot path stay small.
pub(super) type Fault = Box<Diagnostic>;

/// More kinds than this tell the reader nothing new, and would make a hostile file slow.
const KINDS: usize = 32;

struct Finding {
    kind: String,
    first: Diagnostic,
    repeats: usize,
}

#[derive(Default)]
pub(super) struct Findings {
    found: Vec<Finding>,
    warnings: usize,
}

impl Findings {
    /// Keeps the first diagnostic of each `kind` and counts the others.
    pub fn add(&mut self, kind: &str, diagnostic: impl FnOnce() -> Diagnostic) {
        if let Some(known) = self.found.iter_mut().find(|known| known.kind == kind) {
            known.repeats += 1;
            return;
        }
        let first = diagnostic();
        let is_warning = first.severity == Severity::Warning;
        self.warnings += usize::from(is_warning);
        if !is_warning || self.warnings <= KINDS {
            self.found.push(Finding { kind: kind.to_owned(), first, repeats: 0 });
        }
    }

    pub fn conclude<T>(
        self,
        outcome: Result<T, Fault>,
    ) -> Result<(T, Vec<Diagnostic>), Vec<Diagnostic>> {
        let mut all: Vec<Diagnostic> = self.found.into_iter().map(Finding::summary).collect();
        match outcome {
            Ok(value) if all.iter().all(|it| it.severity == Severity::Warning) => Ok((value, all)),
            Ok(_) => Err(all),
            Err(fault) => {
                all.push(*fault);
                Err(all)
            }
        }
    }
}

impl Finding {
    fn summary(mut self) -> Diagnostic {
        if self.repeats > 0 {
            self.first.message += &format!(" (and {} more like it)", self.repeats);
        }
        self.first
    }
}
