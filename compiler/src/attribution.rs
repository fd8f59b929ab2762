//! Which statements of the source each transfer stems from.
//!
//! Lowering and the optimiser join the work of several statements in one transfer, and drop copies
//! whose effect another transfer then has. So a transfer has a set of statements for each [`Role`].
//! The sets lie in a table beside the program, where equal ones are mostly shared, and a transfer
//! holds only an index. None of this bears on what a program does.

use crate::{Operand, Program, Rank, Span, StepRef, Transfer};
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// A transfer's entry in its program's [`Attributions`]. The default stands for the span of the
/// transfer's step, which is all that a program read from XML or a plan needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attribution(u32);

/// What a transfer does for a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Sends,
    /// It adds, or copies within its rank.
    Computes,
    Receives,
    /// The statement's own copy was dropped, and this transfer has its effect at no further cost.
    Absorbs,
}

impl Role {
    const ALL: [Role; 4] = [Role::Sends, Role::Computes, Role::Receives, Role::Absorbs];
}

/// A statement that a transfer stems from. In XML and plans, a step is a statement.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Statement {
    pub role: Role,
    pub span: Span,
    /// The calls of procedures that led to it, innermost first.
    pub calls: Vec<Span>,
}

/// The fractions of a step's time that count for one statement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub span: Span,
    pub of_waiting: f64,
    pub of_working: f64,
}

/// A set of statements, as an index into [`Attributions::sets`]. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Set(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum SetNode {
    /// A statement, and the call that ran it as a set of one.
    One(Span, Set),
    Union(Set, Set),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Roles {
    pub sends: Set,
    pub computes: Set,
    pub receives: Set,
    pub absorbs: Set,
}

/// The table that a program's [`Attribution`]s point into. Its indices count from one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributions {
    sets: Vec<SetNode>,
    roles: Vec<Roles>,
}

fn entry<T: Copy>(table: &[T], index: u32) -> Option<T> {
    table.get((index as usize).checked_sub(1)?).copied()
}

impl Attributions {
    fn list(&self, set: Set, role: Role, found: &mut Vec<Statement>) {
        let (mut pending, mut seen) = (vec![set], FxHashSet::default());
        while let Some(set) = pending.pop() {
            match entry(&self.sets, set.0) {
                Some(SetNode::Union(a, b)) if seen.insert(set) => pending.extend([a, b]),
                Some(SetNode::One(span, mut caller)) => {
                    let mut calls = Vec::new();
                    while let Some(SetNode::One(call, outer)) = entry(&self.sets, caller.0) {
                        calls.push(call);
                        caller = outer;
                    }
                    found.push(Statement { role, span, calls });
                }
                _ => {}
            }
        }
    }
}

/// Which of [`Role::ALL`] a transfer of `rank` has, going by its operands alone.
fn plain_roles(transfer: &Transfer, rank: Rank) -> [bool; 4] {
    let crosses = |it: &Operand| !matches!(it, Operand::Chunks(slot) if slot.rank == rank);
    let sends = transfer.destinations.iter().any(crosses);
    let receives = transfer.sources.iter().any(crosses);
    let stores = !transfer.destinations.iter().all(crosses);
    [sends, transfer.sources.len() > 1 || (stores && !receives), receives, false]
}

impl Program {
    /// The statements that one transfer of a step stems from, in order of role.
    pub fn statements(&self, at: StepRef, transfer: usize) -> Vec<Statement> {
        let step = self.step(at);
        let (transfer, mut found) = (&step.transfers[transfer], Vec::new());
        match entry(&self.attributions.roles, transfer.attribution.0) {
            Some(Roles { sends, computes, receives, absorbs }) => {
                for (role, set) in Role::ALL.into_iter().zip([sends, computes, receives, absorbs]) {
                    self.attributions.list(set, role, &mut found);
                }
            }
            None => {
                let roles = Role::ALL.into_iter().zip(plain_roles(transfer, at.rank));
                let statement = |(role, _)| Statement { role, span: step.span, calls: Vec::new() };
                found.extend(roles.filter(|&(_, has)| has).map(statement));
            }
        }
        found.retain(|it| it.span != Span::NONE);
        found.sort_unstable();
        found.dedup();
        found
    }

    /// Where a statement's time counts: at the statement, or, if that was imported, at the call in
    /// the schedule's own file.
    pub fn accountable(&self, statement: &Statement) -> Span {
        let mut places = std::iter::once(&statement.span).chain(&statement.calls);
        *places.find(|it| it.file == self.header.span.file).unwrap_or(&statement.span)
    }

    /// Divides a step's time among statements. Each kind of fraction adds up to one.
    ///
    /// The wait counts for the statements that receive, and the work for those that send or compute.
    /// Where one kind is absent, the other takes its part. A transfer weighs by its chunks, times the
    /// positive `cost` of a chunk between this rank and the dearest other that it deals with.
    pub fn shares(&self, at: StepRef, mut cost: impl FnMut(Rank) -> f64) -> Vec<Share> {
        let step = self.step(at);
        let mut weights: BTreeMap<Span, [f64; 2]> = BTreeMap::new();
        for (index, transfer) in step.transfers.iter().enumerate() {
            let statements = self.statements(at, index);
            let with = |roles: &[Role]| {
                let chosen = statements.iter().filter(|it| roles.contains(&it.role));
                chosen.map(|it| self.accountable(it)).collect::<Vec<_>>()
            };
            let (waiting, working) =
                (with(&[Role::Receives]), with(&[Role::Sends, Role::Computes]));
            let working = if working.is_empty() { &waiting } else { &working };
            // A message that has arrived is read from this rank's own memory.
            let reads = transfer.sources.iter().filter(|it| matches!(it, Operand::Chunks(_)));
            let mut dearest = |operands: &mut dyn Iterator<Item = &Operand>| {
                let ranks = operands.map(|operand| match *operand {
                    Operand::Chunks(slot) => slot.rank,
                    Operand::Link { peer, .. } => peer,
                });
                f64::from(transfer.count)
                    * ranks.chain([at.rank]).map(&mut cost).fold(0.0, f64::max)
            };
            let arriving = dearest(&mut transfer.sources.iter());
            let reading = dearest(&mut reads.clone());
            let writing = dearest(&mut transfer.destinations.iter());
            for &span in &waiting {
                weights.entry(span).or_default()[0] += arriving / waiting.len() as f64;
            }
            // One statement may pull over a fast link what another sends on over a slow one.
            let pulls =
                reads.clone().any(|it| matches!(it, Operand::Chunks(slot) if slot.rank != at.rank));
            let part =
                |span: &Span| if pulls && waiting.contains(span) { reading } else { writing };
            let whole: f64 = working.iter().map(part).sum();
            for span in working {
                weights.entry(*span).or_default()[1] += reading.max(writing) * part(span) / whole;
            }
        }
        let [waits, works] = [0, 1].map(|kind| weights.values().map(|it| it[kind]).sum::<f64>());
        if works == 0.0 {
            return vec![Share { span: step.span, of_waiting: 1.0, of_working: 1.0 }];
        }
        let share = |(span, [waiting, working]): (Span, [f64; 2])| {
            let of_working = working / works;
            Share {
                span,
                of_waiting: if waits > 0.0 { waiting / waits } else { of_working },
                of_working,
            }
        };
        weights.into_iter().map(share).collect()
    }
}

/// Entries in each of a [`Recorder`]'s caches.
const RECENT: usize = 1 << 10;

/// Adds to a table. It finds equal entries through a small cache: a source in the language has few
/// different ones, and XML has so few equal ones that a full index would only cost.
pub(crate) struct Recorder {
    table: Attributions,
    recent_sets: Vec<u32>,
    recent_roles: Vec<u32>,
}

fn intern<T: Copy + Hash + Eq>(table: &mut Vec<T>, recent: &mut [u32], item: T) -> u32 {
    let cached = &mut recent[FxBuildHasher.hash_one(item) as usize % RECENT];
    if entry(table, *cached) != Some(item) {
        table.push(item);
        *cached = table.len() as u32;
    }
    *cached
}

impl Recorder {
    /// Every index into `table` stays valid.
    pub fn extending(table: &Attributions) -> Self {
        Recorder {
            table: table.clone(),
            recent_sets: vec![0; RECENT],
            recent_roles: vec![0; RECENT],
        }
    }

    pub fn finish(self) -> Arc<Attributions> {
        Arc::new(self.table)
    }

    /// The set of one statement. `caller` is the like set of the call that ran it, or empty.
    pub fn statement(&mut self, span: Span, caller: Set) -> Set {
        if span == Span::NONE {
            return Set::default();
        }
        Set(intern(&mut self.table.sets, &mut self.recent_sets, SetNode::One(span, caller)))
    }

    #[inline]
    pub fn add(&mut self, set: &mut Set, more: Set) {
        if set.0 == 0 {
            *set = more;
        } else if more.0 != 0
            && more != *set
            && !matches!(entry(&self.table.sets, set.0), Some(SetNode::Union(a, b)) if more == a || more == b)
        {
            let union = SetNode::Union(*set, more);
            *set = Set(intern(&mut self.table.sets, &mut self.recent_sets, union));
        }
    }

    pub fn merge(&mut self, roles: &mut Roles, more: Roles) {
        self.add(&mut roles.sends, more.sends);
        self.add(&mut roles.computes, more.computes);
        self.add(&mut roles.receives, more.receives);
        self.add(&mut roles.absorbs, more.absorbs);
    }

    pub fn attribute(&mut self, roles: Roles) -> Attribution {
        Attribution(intern(&mut self.table.roles, &mut self.recent_roles, roles))
    }

    /// The statements of a transfer in a step of `rank` whose span is `span`.
    pub fn roles(&mut self, transfer: &Transfer, rank: Rank, span: Span) -> Roles {
        entry(&self.table.roles, transfer.attribution.0).unwrap_or_else(|| {
            let own = self.statement(span, Set::default());
            let [sends, computes, receives, absorbs] =
                plain_roles(transfer, rank).map(|has| if has { own } else { Set::default() });
            Roles { sends, computes, receives, absorbs }
        })
    }

    /// One statement of a transfer, for messages that can point at only one.
    pub fn first_span(&self, attribution: Attribution) -> Option<Span> {
        let Roles { sends, computes, receives, absorbs } = entry(&self.table.roles, attribution.0)?;
        let mut set = [computes, sends, receives, absorbs].into_iter().find(|it| it.0 != 0)?;
        loop {
            match entry(&self.table.sets, set.0)? {
                SetNode::One(span, _) => return Some(span),
                SetNode::Union(first, _) => set = first,
            }
        }
    }
}
