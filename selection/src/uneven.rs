//! What selection gives a call whose shares are uneven.

use super::{Candidate, SelectError, Settings};
use crate::cache;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol};
use msccl_wiring::flows::{CarrierRules, Routes, Windows};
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
    /// What may carry sends and uneven shares between GPUs. The settings are those of an all-to-all.
    pub fn carrier_rules(&self) -> CarrierRules {
        let allowed = self.protocols(CollectiveKind::AllToAll, &Protocol::ALL);
        let best = [Protocol::Ll128, Protocol::Ll].into_iter().find(|it| allowed.contains(it));
        let is_direct = self.form.is_none_or(|it| it == Form::Direct);
        CarrierRules {
            best_protocol: best.unwrap_or(Protocol::Simple),
            windows: if is_direct { Windows::Allowed } else { Windows::Never },
        }
    }
}
