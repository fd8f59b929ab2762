//! The launch's check passes what is planned for the built-ins, and refuses mutants of that.

use super::*;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::launch::*;
use msccl_wiring::{ArenaLayout, Budget, Crossing, Linked, Processor};

const ARENAS: [u64; RANKS + 1] = [1 << 40, 2 << 40, 3 << 40, 4 << 40, 5 << 40];

pub fn gpu(multiprocessors: u32, warp_lanes: u32, line_lanes: u32) -> Option<Budget> {
    Some(Budget::of_gpu(multiprocessors, warp_lanes, line_lanes).shared(1, 16))
}

/// One rank's programs for a call on one host.
struct Case {
    first: Executable,
    fallback: Option<Executable>,
}

impl Case {
    fn new(variant: impl Fn(Form) -> Arc<Variant>, (form, protocol): Way, rank: usize) -> Case {
        let encode = |form| {
            let wired = wire(&variant(form), protocol, &Paths::one_host(RANKS));
            check(wired).unwrap().encode(Rank::new(rank))
        };
        Case { first: encode(form), fallback: (form == Form::Direct).then(|| encode(Form::Staged)) }
    }

    fn of(name: &str, way: Way) -> Case {
        Case::new(|form| variant(name, form, None), way, 1)
    }

    /// Plans a call of `count` floats, lets `change` spoil that, and checks it.
    fn launch(
        &self,
        budget: Option<Budget>,
        count: u64,
        change: impl FnOnce(&mut LaunchPlan),
    ) -> Result<CheckedLaunch, Rule> {
        let layout = ArenaLayout::new(
            RANKS,
            RANKS,
            budget.map_or(Processor::Cpu, Processor::Gpu),
            Crossing::Staged,
        );
        let site = Site { layout: &layout, arenas: &ARENAS, may_withhold: true };
        let programs = LaunchPrograms {
            first: Loaded { executable: &self.first, pages: 4096 },
            fallback: self.fallback.as_ref().map(|executable| Loaded { executable, pages: 8192 }),
            peers: (&self.first.peers, 12288),
        };
        let elements = Elements { count, bytes_each: 4, ..Elements::default() };
        let blank = Launch { ranks: RANKS as u32, ..Launch::default() };
        let mut plan = plan_launch(blank, programs, &site, elements).unwrap();
        change(&mut plan);
        check_launch(plan, programs, &site, elements).map_err(|fault| fault.rule)
    }
}

type Way = (Form, Protocol);
const DIRECT: Way = (Form::Direct, Protocol::Simple);
const LL: Way = (Form::Staged, Protocol::Ll);

/// With stages, the staged form of this has more blocks than the direct one.
fn star(form: Form) -> Arc<Variant> {
    let file = tempfile::Builder::new().suffix(".msccl").tempfile().unwrap();
    let text = "algorithm star: allreduce {
        ranks 4
        stages 2
        output[1] = input[0] + input[1] + input[2] + input[3]
        for r in [0, 2, 3] { output[r] = output[1] }
    }";
    std::fs::write(&file, text).unwrap();
    let schedule = load(file.path().to_str().unwrap(), &LoadOptions::default()).unwrap().schedule;
    Arc::new(optimize(&schedule.proofs()[0], form, &Placement::ALL).unwrap())
}

#[test]
fn every_planned_launch_passes() {
    let mut random = fastrand::Rng::with_seed(1);
    let ways = [DIRECT, LL, (Form::Staged, Protocol::Ll128), (Form::Staged, Protocol::Simple)];
    let mut routines = std::collections::HashSet::new();
    for (builtin, way) in Builtin::all().iter().flat_map(|it| ways.map(|way| (it, way))) {
        let case = Case::new(|form| variant(builtin.name, form, None), way, random.usize(..RANKS));
        let budgets = [gpu(132, 32, 8), gpu(4, 32, 8), gpu(104, 64, 4), None];
        for budget in budgets.into_iter().filter(|it| it.is_some() || way.1 == Protocol::Simple) {
            for _ in 0..40 {
                let (most, unit) = (1 << random.u32(1..26), [1, 64][random.usize(..2)]);
                let chunks = if case.first.values.keep_positions { 1 } else { RANKS as u64 };
                let count = random.u64(1..most).next_multiple_of(unit * chunks);
                let launch = case.launch(budget, count, |_| {});
                let launch = launch.unwrap_or_else(|it| panic!("{it:?}: {} {way:?}", builtin.name));
                routines.insert(match launch.short {
                    Some(Linked::Messages(routine, _)) => routine,
                    Some(Linked::Direct(_)) => Routine::ShortDirect,
                    None => launch.routine,
                });
            }
        }
    }
    assert_eq!(routines.len(), 6, "{routines:?}");
}

#[test]
fn the_grid_holds_a_fallback_of_more_blocks() {
    let mut has_more = false;
    for (rank, budget) in (0..RANKS).flat_map(|it| [(it, gpu(132, 32, 8)), (it, None)]) {
        let case = Case::new(star, DIRECT, rank);
        for count in [1, 1000, 1 << 24] {
            let LaunchPlan { launch, grid, .. } = *case.launch(budget, count, |_| {}).unwrap();
            assert!(grid.workers >= launch.second.blocks * launch.second.slices);
            if grid.workers > launch.first.blocks * launch.first.slices {
                has_more = true;
                let fewer = case.launch(budget, count, |it| it.grid.workers -= 1);
                assert_eq!(fewer.err(), Some(Rule::Grid));
            }
        }
    }
    assert!(has_more);
}

type Mutant = (Rule, fn(&mut LaunchPlan));

fn assert_refused(case: &Case, count: u64, mutants: &[Mutant]) {
    let budget = gpu(132, 32, 8);
    case.launch(budget, count, |_| {}).unwrap();
    for (index, &(rule, change)) in mutants.iter().enumerate() {
        assert_eq!(case.launch(budget, count, change).err(), Some(rule), "mutant {index}");
    }
}

#[test]
fn mutants_of_the_grid_the_tiles_and_the_fallback_are_refused() {
    let mutants: &[Mutant] = &[
        (Rule::Grid, |it| it.grid.workers = 0),
        (Rule::Grid, |it| it.grid.workers = MAX_BLOCKS + 1),
        (Rule::Grid, |it| it.grid.workers = 17),
        (Rule::Grid, |it| it.grid.threads = 96),
        (Rule::Grid, |it| it.routine = Routine::Ll),
        (Rule::Grid, |it| it.launch.second.blocks += 1),
        (Rule::Grid, |it| it.launch.second.pages = it.launch.first.pages),
        (Rule::Grid, |it| it.launch.first.team_log2 = 11),
        (Rule::Tiles, |it| it.launch.chunk_bytes -= 128),
        (Rule::Tiles, |it| it.launch.segment_bytes -= 4),
        (Rule::Tiles, |it| it.launch.first.slices /= 2),
        (Rule::Tiles, |it| it.launch.second.tiles -= 1),
        (Rule::Tiles, |it| it.launch.second.tiles *= 2),
        (Rule::Tiles, |it| it.launch.second.slot_bytes -= 16),
        (Rule::Slots, |it| it.launch.second.slot_bytes *= 8),
        (Rule::Slots, |it| it.launch.second.slots -= 1),
        (Rule::Slots, |it| it.launch.second.in_flight = 0),
        (Rule::Slots, |it| it.launch.second.in_flight = 3),
        (Rule::Slots, |it| it.launch.second.in_flight *= 4),
        (Rule::Slots, |it| it.launch.first.progress_words -= 1),
        (Rule::Fallback, |it| it.launch.flags &= !LAUNCH_DIRECT),
    ];
    let direct = Case::of("allreduce_ring", DIRECT);
    assert_refused(&direct, 1 << 26, mutants);

    let other = |name| Some(Case::of(name, (Form::Staged, Protocol::Simple)).first);
    let twins =
        [None, Some(direct.first.clone()), other("allgather_ring"), other("allreduce_oneshot")];
    for fallback in twins {
        let case = Case { first: direct.first.clone(), fallback };
        assert_eq!(case.launch(gpu(132, 32, 8), 4096, |_| {}).err(), Some(Rule::Fallback));
    }
}

fn messages(plan: &mut LaunchPlan) -> &mut ShortPlan {
    let Some(Linked::Messages(_, short)) = &mut plan.short else { panic!("it is not short") };
    short
}

fn visits(plan: &mut LaunchPlan) -> &mut DirectPlan {
    let Some(Linked::Direct(short)) = &mut plan.short else { panic!("it is not short") };
    short
}

#[test]
fn mutants_of_short_programs_are_refused() {
    let of_messages: [fn(&mut LaunchPlan); 13] = [
        |it| messages(it).send_count -= 1,
        |it| messages(it).send_count += 1,
        |it| messages(it).sent.swap(0, 1),
        |it| messages(it).sends[0] += 128,
        |it| messages(it).sends_own = 1,
        |it| messages(it).terms.slots.swap(0, 2),
        |it| messages(it).term_count -= 1,
        |it| messages(it).move_flags = 0,
        |it| messages(it).forward_count -= 1,
        |it| messages(it).result.offset += 16,
        |it| messages(it).received.swap(0, 1),
        |it| messages(it).receives.present >>= 1,
        |it| messages(it).slice_bytes /= 2,
    ];
    let mutants = of_messages.map(|it| (Rule::Short, it));
    assert_refused(&Case::of("allreduce_allpairs", LL), 4096, &mutants);

    let of_visits: [fn(&mut LaunchPlan); 8] = [
        |it| visits(it).sources -= 1,
        |it| visits(it).destinations += 1,
        |it| visits(it).visits.swap(0, 1),
        |it| visits(it).bytes -= 16,
        |it| visits(it).copies = 1,
        |it| visits(it).signal_count -= 1,
        |it| visits(it).wait_count -= 1,
        |it| visits(it).step_flags = STEP_RELEASES_DEVICE,
    ];
    let mutants = of_visits.map(|it| (Rule::Short, it));
    assert_refused(&Case::of("allreduce_allpairs", DIRECT), 4096, &mutants);
}

/// Each odd rank receives two chunks, each in a step of its own.
#[test]
fn a_short_program_must_keep_the_order_of_its_steps() {
    let steps = |kind: &str| {
        let step = |at| {
            format!(
                r#"<step s="{at}" type="{kind}" srcbuf="i" srcoff="{at}" dstbuf="o" dstoff="{at}" cnt="1" depid="-1" deps="-1" hasdep="0"/>"#
            )
        };
        step(0) + &step(1)
    };
    let rank = |rank: usize| {
        let (send, receive, kind) = match rank % 2 {
            0 => (rank as i32 + 1, -1, "s"),
            _ => (-1, rank as i32 - 1, "r"),
        };
        let steps = steps(kind);
        format!(
            r#"<gpu id="{rank}" i_chunks="2" o_chunks="2" s_chunks="0"><tb id="0" send="{send}" recv="{receive}" chan="0">{steps}</tb></gpu>"#
        )
    };
    let ranks: String = (0..RANKS).map(rank).collect();
    let file = tempfile::Builder::new().suffix(".xml").tempfile().unwrap();
    let head = r#"name="pairs" proto="LL" nchannels="1" nchunksperloop="2" ngpus="4" coll="custom" inplace="0""#;
    std::fs::write(&file, format!("<algo {head}>{ranks}</algo>")).unwrap();
    let schedule = load(file.path().to_str().unwrap(), &LoadOptions::default()).unwrap().schedule;
    let written = |_| Arc::new(Variant::written(&schedule.proofs()[0]));
    let swap = |plan: &mut LaunchPlan| {
        let short = messages(plan);
        short.received.swap(0, 1);
        short.receives.slots.swap(0, 1);
    };
    assert_refused(
        &Case::new(written, (Form::Written, Protocol::Ll), 1),
        64,
        &[(Rule::Short, swap)],
    );
}

#[test]
fn a_launch_keeps_within_its_budget_and_a_large_one_has_a_gate() {
    let ways = [DIRECT, LL, (Form::Staged, Protocol::Simple)];
    let budgets =
        [(132, None, 16), (108, None, 16), (304, None, 32), (132, Some(1), 1), (132, Some(4), 4)];
    for (way, (multiprocessors, limit, most)) in
        ways.into_iter().flat_map(|way| budgets.map(|it| (way, it)))
    {
        let gpu = Budget::of_gpu(multiprocessors, 32, 8);
        let budget = Budget { limit: limit.unwrap_or(gpu.limit), ..gpu }.shared(1, gpu.blocks);
        let case = Case::new(|form| variant("allreduce_allpairs", form, None), way, 0);
        for count in (4..28).map(|it| 1 << it) {
            let grid = case.launch(Some(budget), count, |_| {}).unwrap().grid;
            let is_large = 4 * count >= msccl_wiring::GATED_BYTES;
            assert_eq!(grid.is_gated, is_large || most == 1, "{count}");
            assert!(grid.blocks() <= most && (grid.blocks() == most || !is_large), "{grid:?}");
        }
    }
}

#[test]
fn a_spare_block_is_refused_where_it_would_not_stay_idle() {
    let case = Case::new(|form| variant("allreduce_ring", form, None), LL, 0);
    assert_refused(&case, 1000, &[(Rule::Grid, |it| it.grid.workers += 1)]);
}
