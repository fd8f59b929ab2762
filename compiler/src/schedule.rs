//! A whole schedule: one proved program for each placement that it serves.

use crate::{Diagnostic, Header, Placement, Program, Sources, Verified, verify};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Schedule {
    proofs: Vec<Verified>,
    sources: Sources,
}

impl Schedule {
    /// Proves each program for each placement that it claims.
    pub fn prove(
        programs: impl IntoIterator<Item = Program>,
        sources: Sources,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut proofs = Vec::new();
        for program in programs {
            let program = Arc::new(program);
            for &placement in &program.placements {
                proofs.push(verify(Arc::clone(&program), placement)?);
            }
        }
        if proofs.is_empty() {
            let message = "the schedule serves neither in-place nor out-of-place calls";
            return Err(vec![Diagnostic::error(crate::Code::Shape, message)]);
        }
        Ok(Schedule { proofs, sources })
    }

    pub fn header(&self) -> &Header {
        &self.proofs[0].program().header
    }

    pub fn proofs(&self) -> &[Verified] {
        &self.proofs
    }

    pub fn for_placement(&self, placement: Placement) -> Option<&Verified> {
        self.proofs.iter().find(|proof| proof.placement() == placement)
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }
}
