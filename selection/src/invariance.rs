//! Batch invariance: all that may run one kind of call must add every element alike.
//!
//! A schedule whose own elements differ has no candidates to begin with. The others fall into classes
//! by their [`Summation`], and one class is kept.

use super::comparison::{Contender, Priority};
use msccl_algorithms::invocation::Invocation;
use msccl_compiler::{Schedule, SizeRange, Summation};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::sync::Arc;

/// The sizes at which classes are compared: those of a model server's calls.
const SIZES: [u64; 8] =
    [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20];

pub(super) const NOT_INVARIANT: &str =
    "it is not batch-invariant: its elements are summed in different orders";

/// How a candidate adds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Class {
    /// No invariance is asked for.
    #[default]
    Any,
    Known(Arc<Summation>),
    /// It was invariant on smaller machines. It matches no other schedule, and is checked when it is compiled.
    Presumed,
}

impl Class {
    /// Fails with the reason why the schedule may not run.
    pub fn of(schedule: &Schedule) -> Result<Class, String> {
        let known = schedule.summation().map(|it| Class::Known(Arc::new(it)));
        known.ok_or_else(|| NOT_INVARIANT.into())
    }
}

/// With two trees, the halves of a buffer would be summed differently.
pub(super) fn adapt(invocation: Invocation) -> Invocation {
    let is_open = invocation.arguments.iter().all(|(name, _)| name != "trees");
    match is_open && invocation.builtin.signature().declares("trees") {
        true => invocation.with("trees", 1),
        false => invocation,
    }
}

/// Rules out all but one class. It must serve every size. Then the earliest loaded file decides, and
/// else the predicted times.
pub(super) fn keep_one_class(contenders: &mut [Contender]) {
    let class = |it: &Contender| Some(it.candidates.as_ref().ok()?[0].class().clone());
    let alike = |one: &Contender, other: &Contender| match (class(one), class(other)) {
        (Some(Class::Presumed), Some(_)) => one.name == other.name,
        (one, other) => one.is_some() && one == other,
    };
    let merit = |leader: &Contender| {
        let members = || contenders.iter().enumerate().filter(|(_, it)| alike(leader, it));
        let unbounded = [Priority::Pool, Priority::File(SizeRange::default())];
        let serves_all = members().any(|(_, it)| unbounded.contains(&it.priority));
        let first_file =
            members().find(|(_, it)| it.priority != Priority::Pool).map(|it| Reverse(it.0));
        let candidates = || members().flat_map(|(_, it)| it.candidates.iter().flatten());
        let best_us =
            |bytes| candidates().map(|it| it.predicted_us(bytes)).fold(f64::MAX, f64::min);
        ((serves_all, first_file), SIZES.map(best_us).iter().product::<f64>())
    };
    let leaders = contenders.iter().filter(|it| it.candidates.is_ok()).map(|it| (merit(it), it));
    let Some((_, leader)) =
        leaders.min_by(|(a, _), (b, _)| b.0.cmp(&a.0).then(a.1.total_cmp(&b.1)))
    else {
        return;
    };
    let leader = leader.clone();
    for other in contenders.iter_mut().filter(|it| it.candidates.is_ok() && !alike(&leader, it)) {
        other.candidates =
            Err(format!("for batch invariance, it would have to sum as `{}` does", leader.name));
    }
}
