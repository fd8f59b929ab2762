//! A whole schedule: one proved program for each placement that it serves.

use crate::self_copies::without_self_copies;
use crate::{
    Code, Diagnostic, Header, Placement, Program, Shape, Sources, Span, Verified, parallel, verify,
};
use std::borrow::Cow;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Schedule {
    proofs: Vec<Verified>,
    sources: Sources,
}

impl Schedule {
    /// Proves each program for each placement that it claims. A fault of both placements is given
    /// once, and a fault of only one of them says which. An in-place program that races is tried
    /// again without its copies of chunks onto themselves.
    pub fn prove(
        programs: impl IntoIterator<Item = impl Into<Arc<Program>>>,
        sources: Sources,
    ) -> Result<Self, Vec<Diagnostic>> {
        let programs: Vec<Arc<Program>> = programs.into_iter().map(Into::into).collect();
        let claims: Vec<_> = (programs.iter())
            .flat_map(|program| program.placements.iter().map(move |&it| (program, it)))
            .collect();
        check_claims(&claims).map_err(|message| {
            let span = programs.first().map_or(Span::NONE, |program| program.header.span);
            vec![Diagnostic::error(Code::Shape, message).label(span, "this schedule")]
        })?;
        let (mut proofs, mut faults) = (Vec::new(), Vec::new());
        let verdicts = parallel::map(&claims, |&(program, it)| prove_one(program, it));
        for ((_, placement), verdict) in claims.into_iter().zip(verdicts) {
            match verdict {
                Ok(proof) => {
                    proofs.push(proof);
                    faults.push((placement, Vec::new()));
                }
                Err(found) => faults.push((placement, found)),
            }
        }
        if proofs.len() == faults.len() {
            Ok(Schedule { proofs, sources })
        } else {
            Err(merge(&faults))
        }
    }

    pub fn header(&self) -> &Header {
        &self.proofs[0].program().header
    }

    pub fn proofs(&self) -> &[Verified] {
        &self.proofs
    }

    /// Each of its one or two programs, claiming just the placements that it was proved for.
    pub fn programs(&self) -> impl Iterator<Item = Cow<'_, Program>> {
        self.proofs.chunk_by(|one, other| Arc::ptr_eq(one.program(), other.program())).map(|same| {
            let (program, placements) = (same[0].program(), same.iter().map(Verified::placement));
            if program.placements.len() == same.len() {
                Cow::Borrowed(&**program)
            } else {
                Cow::Owned(Program { placements: placements.collect(), ..Program::clone(program) })
            }
        })
    }

    pub fn for_placement(&self, placement: Placement) -> Option<&Verified> {
        self.proofs.iter().find(|proof| proof.placement() == placement)
    }

    /// How every element is summed, in each placement. `None` unless it is a batch-invariant
    /// all-reduce or reduce-scatter.
    pub fn summation(&self) -> Option<crate::Summation> {
        let mut each = self.proofs().iter().map(crate::Summation::of);
        let first = each.next()??;
        each.all(|it| it.as_ref() == Some(&first)).then_some(first)
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }
}

fn prove_one(program: &Arc<Program>, placement: Placement) -> Result<Verified, Vec<Diagnostic>> {
    verify(Arc::clone(program), placement).or_else(|faults| {
        let races =
            placement == Placement::InPlace && faults.iter().any(|it| it.code == Code::Race);
        match races.then(|| without_self_copies(program)).flatten() {
            Some(simpler) => verify(Arc::new(simpler), placement),
            None => Err(faults),
        }
    })
}

/// A schedule serves one placement or both, with one collective.
fn check_claims(claims: &[(&Arc<Program>, Placement)]) -> Result<(), &'static str> {
    let call = |it: &Shape| (it.collective.kind(), it.collective.root(), it.ranks);
    match claims {
        [] => Err("the schedule serves neither in-place nor out-of-place calls"),
        [_] => Ok(()),
        [(one, _), (other, _)] if call(one.shape()) != call(other.shape()) => {
            Err("the schedule's two programs differ in collective, root or number of ranks")
        }
        [(_, one), (_, other)] if one != other => Ok(()),
        _ => Err("the schedule claims one placement twice"),
    }
}

/// Makes one list of the faults of each placement.
fn merge(faults: &[(Placement, Vec<Diagnostic>)]) -> Vec<Diagnostic> {
    let mut merged = Vec::new();
    for (index, (placement, found)) in faults.iter().enumerate() {
        for fault in found {
            let shared =
                faults.iter().all(|(_, other)| other.iter().any(|it| same_fault(it, fault)));
            if !shared {
                let message = format!("in an {placement} call, {}", fault.message);
                merged.push(Diagnostic { message, ..fault.clone() });
            } else if index == 0 {
                merged.push(fault.clone());
            }
        }
    }
    merged
}

/// The placements' programs may number their steps differently, so the same source text counts too.
fn same_fault(one: &Diagnostic, other: &Diagnostic) -> bool {
    let spans = |fault: &Diagnostic| fault.labels.iter().map(|it| it.span).collect::<Vec<_>>();
    let hint = |fault: &Diagnostic| fault.help.as_ref()?.lines().next().map(str::to_owned);
    let located = !one.labels.is_empty() && !spans(one).contains(&Span::NONE);
    let same_text = located && spans(one) == spans(other) && hint(one) == hint(other);
    one.code == other.code && (one.message == other.message || same_text)
}
