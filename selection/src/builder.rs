//! Finds the forms and protocols in which one schedule can run one kind of call, and their times.

use super::candidate::{
    Demands, Origin, Prediction, Predictions, Recipe, Time, check_memory, serves_only,
};
use super::invariance::Class;
use super::{Fabric, SelectError, Settings};
use msccl_algorithms::Builtin;
use msccl_algorithms::invocation::base_name;
use msccl_compiler::{CollectiveKind, DIRECT_RANKS, Form, Placement, Protocol, Schedule};
use msccl_cost::{Estimate, Topology, wire_along};
use msccl_kernels::records::PAGE_ENTRIES;
use msccl_wiring::{Paths, Unfit};
use std::sync::Arc;

/// A transfer must fit one page of a GPU block, beside its own entry and its step's.
const WIDEST_TRANSFER: u64 = PAGE_ENTRIES as u64 - 2;
/// With up to this many ranks, simulating every candidate is quick enough.
const SIMULATED_RANKS: usize = 16;

/// When the author's own blocks are a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Written {
    Never,
    WhenBound,
    Competes,
}

impl Written {
    /// For a schedule that selection has loaded, which a call does not name.
    pub fn of_file(schedule: &Schedule, recipe: &Recipe) -> Written {
        match schedule.proofs() {
            _ if recipe.kind.is_rooted() => Written::Never,
            // Ranks that differ in placement would run two programs that do not fit together.
            [one, other] if recipe.placements.len() > 1 && one.program() != other.program() => {
                Written::WhenBound
            }
            _ => Written::Competes,
        }
    }
}

pub(super) struct Builder<'a> {
    pub settings: &'a Settings,
    pub fabric: Fabric,
    pub topology: &'a Topology,
    pub paths: &'a Paths,
    /// A digest of the topology and the paths, unless it is the one that the fabric implies.
    pub topology_digest: Option<u64>,
    /// Whether some host's GPUs are not all joined alike.
    pub is_uneven: bool,
    pub placement: Placement,
}

impl Builder<'_> {
    /// All that the predictions for `recipe` depend on.
    pub fn key(&self, recipe: &Recipe) -> String {
        let (fabric, settings) = (self.fabric, self.settings);
        let protocols = settings.protocols(recipe.kind, &fabric.protocols());
        let bound = (settings.form, settings.protocol, settings.is_invariant(recipe.kind));
        format!(
            "predictions {} {fabric:?} {protocols:?} {bound:?} {:?}",
            recipe.key(),
            self.topology_digest
        )
    }

    /// The recipe for a user's schedule, or why it cannot serve the call.
    pub fn recipe(&self, schedule: Arc<Schedule>) -> Result<Recipe, String> {
        let (kind, placements) =
            (schedule.header().shape.collective.kind(), self.placements_of(&schedule)?);
        let (fabric, placement) = (self.fabric, self.placement);
        let (origin, paths) = (Origin::Loaded(schedule), self.paths.clone());
        Ok(Recipe { origin, kind, fabric, placement, placements, paths })
    }

    /// As [`Self::predict`] for a user's schedule, which may be of any size, without what does not fit.
    pub fn predict_loaded(
        &self,
        recipe: &Recipe,
        schedule: &Schedule,
        written: Written,
    ) -> Result<Predictions, SelectError> {
        if self.settings.form != Some(Form::Written) {
            let accesses = Demands::of(schedule.proofs()[0].program()).accesses;
            check_memory(&schedule.header().name, accesses)?;
        }
        Ok(self.predict(recipe, schedule, written).and_then(|it| self.without_misfits(it)))
    }

    /// Compiles each form of `schedule`, which is the recipe's. On a tie the earlier prediction wins.
    pub fn predict(&self, recipe: &Recipe, schedule: &Schedule, written: Written) -> Predictions {
        let protocols = self.protocols(schedule)?;
        let invariant = self.settings.is_invariant(recipe.kind);
        let class = if invariant { Class::of(schedule)? } else { Class::Any };
        // A plan of the direct form needs a staged twin to fall back on, and may reach further than
        // these ranks can. So both forms are made from it anew.
        let written =
            if schedule.proofs()[0].program().touches_peers() { Written::Never } else { written };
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
            let added = self.add(&mut candidates, recipe, schedule, (form, false), &protocols);
            if let Err(reason) = added {
                obstacle = obstacle.or(Some(reason));
            }
        }
        if candidates.is_empty() && last_resort {
            self.add(&mut candidates, recipe, schedule, (Form::Written, false), &protocols)?;
        }
        if self.tries_stages(recipe, schedule) && protocols.contains(&Protocol::Simple) {
            for &form in forms.iter().filter(|&&it| it != Form::Written) {
                // What cannot run in stages still runs without them.
                let simple = &[Protocol::Simple];
                _ = self.add(&mut candidates, recipe, schedule, (form, true), simple);
            }
        }
        match obstacle {
            Some(reason) if candidates.is_empty() || self.settings.form.is_some() => Err(reason),
            _ => Ok(candidates
                .into_iter()
                .map(|it| Prediction { class: class.clone(), ..it })
                .collect()),
        }
    }

    /// Stages keep the network and the links within a host busy together, at the price of a GPU's
    /// threads. An author's own number stands. The built-ins that know nothing of nodes are bound by
    /// one NIC whatever their stages, and are not worth the time to compile.
    fn tries_stages(&self, recipe: &Recipe, schedule: &Schedule) -> bool {
        let Fabric { nodes, cpu, .. } = self.fabric;
        let header = schedule.header();
        let builtin = Builtin::find(base_name(&header.name))
            .filter(|_| super::files::source_of(schedule) == super::BUILT_IN);
        (nodes > 1 && !cpu)
            && (header.stages == 1 && recipe.most_stages() > 1)
            && builtin.is_none_or(|it| it.signature().declares("nodes"))
    }

    /// The author's preference first.
    fn protocols(&self, schedule: &Schedule) -> Result<Vec<Protocol>, String> {
        let header = schedule.header();
        let usable = self.fabric.protocols();
        let mut allowed = self.settings.protocols(header.shape.collective.kind(), &usable);
        if let Some(bound) = self.settings.protocol.filter(|_| allowed.is_empty()) {
            return Err(format!("only {bound} is allowed, and it is not safe between these ranks"));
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
        candidates: &mut Vec<Prediction>,
        recipe: &Recipe,
        schedule: &Schedule,
        (form, is_pipelined): (Form, bool),
        allowed: &[Protocol],
    ) -> Result<(), String> {
        let (header, source) = (schedule.header(), super::files::source_of(schedule));
        let (mut protocols, mut fallback) = (allowed, None);
        if form == Form::Direct {
            self.check_direct()?;
            let is_twin = |it: &Prediction| {
                it.protocol == Protocol::Simple && it.is_pipelined == is_pipelined
            };
            fallback = candidates.iter().position(is_twin);
            fallback.ok_or("the direct form needs the Simple protocol")?;
            protocols = &[Protocol::Simple];
        } else if form == Form::Written
            && source != super::BUILT_IN
            && allowed.contains(&header.protocol)
        {
            protocols = std::slice::from_ref(&header.protocol);
        }
        let variant = Arc::new(recipe.variant(schedule, form, is_pipelined)?);
        let demands = Demands::of(variant.program());
        // An author's own blocks may pass the default limit only where nothing else can run.
        let is_only_form = form == Form::Written && candidates.is_empty();
        self.check_blocks(form, demands, is_only_form)?;
        if is_pipelined && demands.blocks <= 1 + u64::from(form == Form::Direct) {
            return Err("it has only one step".into());
        }
        for &protocol in protocols {
            let wired = wire_along(&variant, protocol, self.topology, self.paths);
            let predict =
                if self.simulates(recipe.kind) { Estimate::simulated } else { Estimate::new };
            let estimate = predict(&wired, self.topology);
            let is_carried = wired.messages.is_empty()
                || wired.messages.iter().any(|it| it.protocol == protocol);
            if protocol == Protocol::Simple
                || !protocols.contains(&Protocol::Simple)
                || (is_carried && estimate.fits())
            {
                let (time, variant) =
                    (Time::Estimated(Arc::new(estimate)), Some(Arc::clone(&variant)));
                candidates.push(Prediction {
                    form,
                    protocol,
                    is_pipelined,
                    fallback,
                    demands,
                    time,
                    class: Class::Any,
                    variant,
                });
            }
        }
        Ok(())
    }

    /// The formula takes all ranks to be in step, which uneven links and roots undo, so the simulator
    /// corrects it there. Not so on a shared GPU, where timings have shown the formula to be nearer.
    fn simulates(&self, kind: CollectiveKind) -> bool {
        let is_given = self.topology_digest.is_some() && self.topology.ranks_per_gpu() == 1;
        (self.is_uneven || (is_given && kind.is_rooted())) && self.fabric.ranks <= SIMULATED_RANKS
    }

    fn check_direct(&self) -> Result<(), String> {
        if !self.fabric.direct {
            Err("the direct form needs ranks that can reach each other's buffers".into())
        } else if self.fabric.ranks > DIRECT_RANKS {
            Err(format!("the direct form serves at most {DIRECT_RANKS} ranks"))
        } else {
            Ok(())
        }
    }

    fn check_blocks(&self, form: Form, demands: Demands, may_pass: bool) -> Result<(), String> {
        let room = if may_pass { self.fabric.resident_blocks } else { self.fabric.blocks };
        match demands.blocks {
            blocks if blocks > room as u64 => Err(format!(
                "its {form} form needs {blocks} resident blocks on a rank, and {room} fit"
            )),
            _ => Ok(()),
        }
    }

    /// Leaves out what a GPU cannot hold. That takes hundreds of ranks, so it never leaves out a
    /// direct form's fallback.
    pub fn without_misfits(&self, predictions: Vec<Prediction>) -> Predictions {
        let fits = |it: &Prediction| {
            self.check_blocks(it.form, it.demands, it.form == Form::Written)?;
            if matches!(&it.time, Time::Extrapolated(it) if !it.fits()) {
                return Err(format!("it {}", Unfit::Messages(it.protocol)));
            }
            let width = it.demands.width;
            if width > WIDEST_TRANSFER && !self.fabric.cpu && self.fabric.ranks > DIRECT_RANKS {
                return Err(format!(
                    "a transfer of it has {width} operands, and a GPU block holds {WIDEST_TRANSFER}"
                ));
            }
            Ok(())
        };
        let obstacle = predictions.iter().find_map(|it| fits(it).err());
        let left: Vec<_> = predictions.into_iter().filter(|it| fits(it).is_ok()).collect();
        obstacle.filter(|_| left.is_empty()).map_or(Ok(left), Err)
    }

    /// The placements that one optimised program of a user's schedule should serve.
    fn placements_of(&self, schedule: &Schedule) -> Result<Vec<Placement>, String> {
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

/// For predictions that are kept, since a program can take a gigabyte.
pub(super) fn without_programs(predictions: Vec<Prediction>) -> Vec<Prediction> {
    predictions.into_iter().map(|it| Prediction { variant: None, ..it }).collect()
}
