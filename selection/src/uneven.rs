//! Chooses the all-to-all schedule along whose routes an uneven call's data travels.

use super::builder::Builder;
use super::candidate::Time;
use super::comparison::{Comparison, Entry, Priority};
use super::probes::FEW_RANKS;
use super::{Candidate, Fabric, SelectError, Settings};
use crate::cache;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, parallel};
use msccl_cost::simulate_uneven;
use msccl_wiring::flows::{CarrierRules, Routes, Windows};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Pricing a schedule wires a flow for every pair of ranks. With more ranks than this, that would
/// take longer than all else in a first call.
const PRICED_RANKS: usize = 256;
/// A schedule whose even program is larger than this relays each chunk many times.
const PRICED_ACCESSES: u64 = 1 << 20;
const TOO_MANY_HOPS: &str = "it has too many hops for uneven shares";
const PRICED_SIZES: [u64; 4] = [16 << 10, 4 << 20, 64 << 20, 1 << 30];

/// The times of an uneven call at each of [`PRICED_SIZES`]. Ranks do not know each other's counts, so
/// each is the mean of two extremes: all ranks receive that much, or only one does.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct UnevenTimes(Vec<f64>);

impl UnevenTimes {
    /// Straight between the priced sizes, and on beyond them.
    pub fn time_us(&self, bytes: u64) -> f64 {
        let low = PRICED_SIZES[1..PRICED_SIZES.len() - 1].partition_point(|&it| it <= bytes);
        let [from, to] = [low, low + 1].map(|it| PRICED_SIZES[it] as f64);
        self.0[low] + (self.0[low + 1] - self.0[low]) * (bytes as f64 - from) / (to - from)
    }
}

/// The pivot's program grows with the cube of the ranks. Merely finding that it is past
/// [`PRICED_ACCESSES`] would take several times as long as pricing all the others.
pub(super) fn unfit_builtins(fabric: Fabric) -> &'static [(&'static str, &'static str)] {
    if fabric.ranks > FEW_RANKS { &[("alltoall_pivot", TOO_MANY_HOPS)] } else { &[] }
}

/// Gives the competing all-to-alls the times of their routes as flows. Those have no tiles or stages,
/// and may all lead to one rank, so the best schedule for even calls can be the worst.
pub(super) fn reprice(comparison: &mut Comparison<'_>, builder: &Builder<'_>) {
    let Builder { fabric, topology, topology_digest, is_uneven, .. } = builder;
    let competes = |it: &Entry| it.priority == Priority::Pool && it.candidates.is_ok();
    let has_choice = comparison.entries.iter().filter(|it| competes(it)).count() > 1;
    // Where all ranks are joined alike, nothing is gained by relaying in either kind of call.
    if !has_choice || fabric.ranks > PRICED_RANKS || (fabric.nodes == 1 && !is_uneven) {
        return;
    }
    let price = |candidate: &Candidate| {
        if candidate.accesses() > PRICED_ACCESSES {
            return Err(TOO_MANY_HOPS.to_owned());
        }
        let key = format!("uneven {} {fabric:?} {topology_digest:?}", candidate.key());
        cache::shared(&key, fabric.ranks, || {
            let routes = candidate.routes().map_err(|error| error.to_string())?;
            let time_us = |&bytes: &u64| {
                let share = bytes / fabric.ranks as u64;
                let to_all = simulate_uneven(&routes, |_, _| share, topology)?;
                let to_one =
                    simulate_uneven(&routes, |_, to| share * u64::from(to == 0), topology)?;
                Ok(to_all.time_us.midpoint(to_one.time_us))
            };
            PRICED_SIZES.iter().map(time_us).collect::<Result<_, String>>().map(UnevenTimes)
        })
    };
    let Comparison { entries, candidates, .. } = comparison;
    let own = |entry: &Entry| entry.candidates.clone().unwrap_or_default();
    let pool: Vec<_> = entries.iter_mut().filter(|it| competes(it)).collect();
    let firsts: Vec<_> = pool.iter().map(|it| &candidates[own(it).start]).collect();
    let prices: Vec<_> = match fabric.ranks > FEW_RANKS {
        true => parallel::map(&firsts, |it| price(it)),
        false => firsts.into_iter().map(price).collect(),
    };
    if prices.iter().all(Result::is_err) {
        return;
    }
    for (entry, price) in pool.into_iter().zip(prices) {
        match price {
            Ok(times) => {
                own(entry).for_each(|it| candidates[it].set_time(Time::Uneven(Arc::clone(&times))));
            }
            Err(reason) => entry.candidates = Err(reason),
        }
    }
}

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
