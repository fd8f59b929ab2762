//! The verifier.

use crate::{Code, Diagnostic, Placement, Program, StepRef};
use std::sync::Arc;

/// A program that was proved for one placement. Only [`verify`] makes one.
#[derive(Clone, Debug)]
pub struct Verified {
    program: Arc<Program>,
    placement: Placement,
    order: Arc<[StepRef]>,
    implied_waits: Arc<[(StepRef, StepRef)]>,
    fifo_depth: u32,
}

impl Verified {
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Every step once, each after all that it waits for or receives from.
    pub fn order(&self) -> &[StepRef] {
        &self.order
    }

    /// Pairs `(earlier, later)` of one rank's steps that touch the same chunk and that only a chain
    /// with a message in it orders. A flag-in-data message carries no fence, so an executor that
    /// uses those must make `later` wait for `earlier` itself.
    pub fn implied_waits(&self) -> &[(StepRef, StepRef)] {
        &self.implied_waits
    }

    /// Chunks that each connection must be able to hold for the program to end.
    pub fn fifo_depth(&self) -> u32 {
        self.fifo_depth
    }
}

/// Proves `program` for `placement`, or gives every independent fault.
pub fn verify(_program: Arc<Program>, _placement: Placement) -> Result<Verified, Vec<Diagnostic>> {
    Err(vec![Diagnostic::error(Code::Limit, "the verifier is not built yet")])
}
