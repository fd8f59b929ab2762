//! What selection gives a call whose shares are uneven.

use super::{Candidate, SelectError, Settings};
use crate::cache;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol};
use msccl_wiring::uneven::Routes;
use std::sync::Arc;

impl Candidate {
    /// The routes of the schedule as it is written, which are the same in every form.
    pub fn routes(&self) -> Result<Arc<Routes>, SelectError> {
        cache::shared(&format!("routes {}", self.key()), self.call().1, || {
            let schedule = self.schedule()?;
            let proof = schedule.for_placement(Placement::OutOfPlace);
            Routes::of(proof.unwrap_or(&schedule.proofs()[0])).map_err(|reason| {
                SelectError::Compile(format!(
                    "`{}` cannot carry uneven shares: {reason}",
                    self.name
                ))
            })
        })
    }
}

impl Settings {
    /// Whether an all-to-all may have flags in its data.
    pub fn allows_eager(&self) -> bool {
        self.protocols(CollectiveKind::AllToAll, &Protocol::ALL) != [Protocol::Simple]
    }

    /// Whether those flags may be LL128's.
    pub fn allows_packets(&self) -> bool {
        self.protocols(CollectiveKind::AllToAll, &Protocol::ALL).contains(&Protocol::Ll128)
    }

    /// Whether ranks may read and write each other's buffers.
    pub fn allows_direct(&self) -> bool {
        self.form.is_none_or(|it| it == Form::Direct)
    }
}
