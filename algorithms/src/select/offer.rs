//! The ways in which one schedule can run one kind of call.

use super::{Fabric, Settings};
use msccl_compiler::{
    CollectiveKind, DIRECT_RANKS, Form, Placement, Protocol, Schedule, SizeRange, Variant, optimize,
};
use msccl_cost::{Estimate, Topology};
use std::sync::Arc;

/// A schedule in one form and protocol.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    /// A path, or `built-in`.
    pub source: String,
    pub schedule: Arc<Schedule>,
    pub variant: Arc<Variant>,
    pub protocol: Protocol,
    /// For a direct candidate, the index in the menu of the staged one that runs in its place when
    /// some rank's buffers cannot be reached.
    pub fallback: Option<usize>,
    estimate: Arc<Estimate>,
}

impl Candidate {
    pub fn form(&self) -> Form {
        self.variant.form()
    }

    /// What the cost model expects of a call whose larger buffer has `bytes`.
    pub fn predicted_us(&self, bytes: u64) -> f64 {
        self.estimate.time_us(bytes, self.protocol)
    }
}

/// What one schedule brings to a comparison.
#[derive(Clone)]
pub(super) struct Offer {
    pub name: String,
    pub source: String,
    pub standing: Standing,
    /// At least one, with fallbacks counted from the first; or why there is none.
    pub candidates: Result<Vec<Candidate>, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// Takes the calls of these sizes that no earlier file takes.
    File(SizeRange),
    /// Competes for the calls that are left.
    Pool,
}

/// When the author's own blocks are a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Written {
    Never,
    WhenBound,
    Competes,
}

pub(super) struct Builder<'a> {
    pub settings: &'a Settings,
    pub fabric: Fabric,
    pub topology: &'a Topology,
    pub placement: Placement,
}

impl Builder<'_> {
    /// The candidates of `schedule`, whose optimised forms serve all of `placements`. On a tie the
    /// earlier one wins.
    pub fn candidates(
        &self,
        schedule: &Arc<Schedule>,
        placements: &[Placement],
        written: Written,
    ) -> Result<Vec<Candidate>, String> {
        let protocols = self.protocols(schedule)?;
        let (forms, last_resort): (&[Form], _) = match (self.settings.form, written) {
            (Some(Form::Written), Written::Never) | (Some(Form::Staged), _) => {
                (&[Form::Staged], false)
            }
            (Some(Form::Written), _) => (&[Form::Written], false),
            (Some(Form::Direct), _) => (&[Form::Staged, Form::Direct], false),
            (None, Written::Competes) => (&[Form::Staged, Form::Direct, Form::Written], false),
            (None, _) => (&[Form::Staged, Form::Direct], written == Written::WhenBound),
        };
        let (mut candidates, mut obstacle) = (Vec::new(), None);
        for &form in forms {
            if let Err(reason) = self.add(&mut candidates, schedule, form, placements, &protocols) {
                obstacle = obstacle.or(Some(reason));
            }
        }
        if candidates.is_empty() && last_resort {
            self.add(&mut candidates, schedule, Form::Written, placements, &protocols)?;
        }
        match obstacle {
            Some(reason) if candidates.is_empty() || self.settings.form.is_some() => Err(reason),
            _ => Ok(candidates),
        }
    }

    /// The author's preference first.
    fn protocols(&self, schedule: &Schedule) -> Result<Vec<Protocol>, String> {
        let header = schedule.header();
        let usable = self.fabric.protocols();
        let mut allowed = self.settings.protocols(header.shape.collective.kind(), &usable);
        if let Some(bound) = self.settings.protocol.filter(|_| allowed.is_empty()) {
            return Err(if self.fabric.networked {
                format!("only {bound} is allowed, and only Simple runs across hosts")
            } else {
                format!("only {bound} is allowed, and it is not safe between these ranks")
            });
        }
        // The CPU back end runs every protocol as Simple.
        let simple_will_do = self.fabric.cpu && allowed.contains(&Protocol::Simple);
        if simple_will_do || self.settings.form == Some(Form::Direct) {
            allowed.retain(|&it| it == Protocol::Simple);
        }
        allowed.sort_by_key(|&it| it != header.protocol);
        Ok(allowed)
    }

    fn add(
        &self,
        candidates: &mut Vec<Candidate>,
        schedule: &Arc<Schedule>,
        form: Form,
        placements: &[Placement],
        allowed: &[Protocol],
    ) -> Result<(), String> {
        let (header, source) = (schedule.header(), super::files::source_of(schedule));
        let (mut protocols, mut fallback) = (allowed, None);
        if form == Form::Direct {
            self.check_direct()?;
            fallback = candidates.iter().position(|it| it.protocol == Protocol::Simple);
            fallback.ok_or("the direct form needs the Simple protocol")?;
            protocols = &[Protocol::Simple];
        } else if form == Form::Written
            && source != super::BUILT_IN
            && allowed.contains(&header.protocol)
        {
            protocols = std::slice::from_ref(&header.protocol);
        }
        let variant = Arc::new(self.variant(schedule, form, placements)?);
        let estimate = Arc::new(Estimate::new(&variant, self.topology));
        candidates.extend(protocols.iter().map(|&protocol| Candidate {
            name: header.name.clone(),
            source: source.to_owned(),
            schedule: Arc::clone(schedule),
            variant: Arc::clone(&variant),
            protocol,
            fallback,
            estimate: Arc::clone(&estimate),
        }));
        Ok(())
    }

    fn check_direct(&self) -> Result<(), String> {
        if !self.fabric.direct || self.fabric.nodes > 1 {
            Err("the direct form needs ranks that can reach each other's buffers".into())
        } else if self.fabric.ranks > DIRECT_RANKS {
            Err(format!("the direct form serves at most {DIRECT_RANKS} ranks"))
        } else {
            Ok(())
        }
    }

    fn variant(
        &self,
        schedule: &Schedule,
        form: Form,
        placements: &[Placement],
    ) -> Result<Variant, String> {
        let variant = if form == Form::Written {
            let proof = schedule.for_placement(self.placement);
            Variant::written(proof.ok_or_else(|| serves_only(schedule))?)
        } else {
            // The same proof whatever this rank's placement, since its peers' may differ.
            let proof = schedule.for_placement(placements[0]).unwrap_or(&schedule.proofs()[0]);
            optimize(proof, form, placements)
                .map_err(|faults| format!("it has no {form} form: {}", faults[0].message))?
        };
        let ranks = variant.program().ranks.iter();
        let blocks = 1 + ranks.map(|rank| rank.blocks.len()).max().unwrap_or(0);
        if blocks > self.fabric.blocks {
            let resident = self.fabric.blocks;
            return Err(format!(
                "its {form} form needs {blocks} resident blocks on a rank, and {resident} fit"
            ));
        }
        Ok(variant)
    }

    /// The placements that one optimised program of a user's schedule should serve.
    pub fn placements_of(&self, schedule: &Schedule) -> Result<Vec<Placement>, String> {
        let kind = schedule.header().shape.collective.kind();
        if kind.is_rooted() || schedule.proofs().len() == Placement::ALL.len() {
            Ok(self.widest_placements(kind))
        } else if schedule.for_placement(self.placement).is_some() {
            Ok(vec![self.placement])
        } else {
            Err(serves_only(schedule))
        }
    }

    /// Ranks may differ in placement within a call. Only in an all-to-all does serving both cost
    /// anything: a copy of the whole input.
    pub fn widest_placements(&self, kind: CollectiveKind) -> Vec<Placement> {
        if kind == CollectiveKind::AllToAll { vec![self.placement] } else { Placement::ALL.into() }
    }
}

fn serves_only(schedule: &Schedule) -> String {
    format!("it serves only {} calls", schedule.proofs()[0].placement())
}
