//! Seeks faster schedules for one collective's calls, by synthesis.
//!
//! What synthesis proposes is loaded as a job would load it, and simulated beside the library's own
//! choice, on each machine that such calls run on. Only that decides whether it gets a file.

use super::shapes::{Member, Shape};
use super::{BestSchedule, Item, LEAST_GAIN, Search};
use crate::{
    Call, CollectiveKind, Placement, Prediction, Result, Schedule, Selection, Source,
    SynthesisedFile,
};
use msccl_compiler::{Collective, Rank, SizeRange};
use msccl_synthesis::{COLLECTIVES, Choice, Request};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

/// One collective with one root, on one shape.
struct Rivals<'a> {
    shape: &'a Shape<'a>,
    call: (CollectiveKind, u16),
    /// By the member's id, the placement, and the number of the proposal, which the library's own choice lacks.
    selections: BTreeMap<(&'a str, bool, Option<usize>), Selection>,
}

/// Consecutive items that one proposal makes faster.
struct Stretch {
    proposal: usize,
    sizes: SizeRange,
    /// Each item's place, and its time.
    items: Vec<(usize, f64)>,
}

/// `items` are all that the collective's files could take, in the order of their sizes.
pub(super) fn advise(
    shape: &Shape<'_>,
    call: (CollectiveKind, u16),
    items: &mut [&mut Item],
    search: &mut Search<'_>,
) -> Result<()> {
    let (kind, root) = call;
    let mut rivals = Rivals { shape, call, selections: BTreeMap::new() };
    let is_even = |item: &Item| item.is_top && !item.class.kind.is_uneven();
    for item in items.iter_mut().filter(|it| is_even(it)) {
        (search.progress)(&format!("simulating {kind} on {shape}"));
        let member = shape.users(item.class).next().expect("some member makes the calls");
        let own = rivals.simulate(member, item, None)?;
        item.entry.set_baseline(own.algorithm.clone(), own.time_us, own.bound_us());
    }
    let is_open = |item: &Item| is_even(item) && !item.class.named && shape.ranks > 1;
    let open = || items.iter().filter(|it| is_open(it));
    let costliest =
        open().max_by(|one, other| one.cost.unwrap_or(0.0).total_cmp(&other.cost.unwrap_or(0.0)));
    let (Some(costliest), Some(collective)) =
        (costliest.filter(|_| COLLECTIVES.contains(&kind)), Collective::standard(kind, Rank(root)))
    else {
        return Ok(());
    };
    let member = shape.users(costliest.class).next().expect("some member makes the calls");
    let topology = member.machine.with_block_limits(member.machine.holding(shape.ranks)?);
    let progress = |stage: &str| (search.progress)(&format!("{kind} on {shape}: {stage}"));
    let request = Request {
        placement: placement(costliest),
        deadline: search.deadline,
        progress: &progress,
        ..Request::new(&topology, collective)
    };
    let mut sizes: Vec<_> = open().map(|it| it.class.max_bytes).collect();
    sizes.dedup();
    let proposals = msccl_synthesis::synthesise(&request, &sizes)?;

    let mut stretches = Vec::<Stretch>::new();
    let selected: Vec<_> = (0..items.len()).filter(|&it| !items[it].class.named).collect();
    for (turn, &place) in selected.iter().enumerate().filter(|it| is_open(items[*it.1])) {
        let (item, bytes) = (&*items[place], items[place].class.max_bytes);
        let proposal = proposals.iter().position(|it| it.calls.iter().any(|it| it.bytes == bytes));
        let proposal = proposal.expect("each size has a schedule");
        let Some(time_us) = rivals.time_if_faster(item, (proposal, &proposals[proposal]))? else {
            continue;
        };
        if items
            .iter()
            .any(|it| it.class.kind.is_uneven() && !it.class.named && it.class.max_bytes == bytes)
        {
            search.notes.push(format!(
                "{kind} of {bytes} bytes on {shape} gets no file, which would take uneven calls too"
            ));
            continue;
        }
        // A range of sizes leaves out those that have entries of their own.
        let before = turn.checked_sub(1).map(|it| selected[it]);
        let min = item
            .class
            .min_bytes
            .max(before.map_or(0, |it| items[it].class.max_bytes + 1))
            .min(bytes);
        match stretches.last_mut() {
            Some(last)
                if last.proposal == proposal && last.items.last().map(|it| it.0) == before =>
            {
                last.sizes.max = Some(bytes);
                last.items.push((place, time_us));
            }
            _ => {
                let sizes = SizeRange { min, max: Some(bytes) };
                stretches.push(Stretch { proposal, sizes, items: vec![(place, time_us)] });
            }
        }
    }
    for Stretch { proposal, sizes, items: served } in stretches {
        let (Choice { source, builtin, .. }, algorithm) =
            (&proposals[proposal], shape.algorithm_name(call, sizes));
        let file = SynthesisedFile {
            name: format!("{algorithm}.msccl"),
            text: source.text(&algorithm, sizes),
        };
        for (place, time_us) in served {
            let algorithm = builtin.clone().unwrap_or("synthesised".into());
            items[place].entry.set_best(BestSchedule {
                algorithm,
                time_us,
                file: Some(file.name.clone()),
            });
        }
        search.files.push(file);
    }
    Ok(())
}

fn placement(item: &Item) -> Placement {
    if item.entry.in_place { Placement::InPlace } else { Placement::OutOfPlace }
}

fn load(proposal: &Choice) -> Result<Schedule> {
    Source::from_text("advised.msccl", &proposal.source.text("advised", SizeRange::default()))
        .load()
}

impl<'a> Rivals<'a> {
    fn simulate(
        &mut self,
        member: &Member<'a>,
        item: &Item,
        proposal: Option<(usize, &Choice)>,
    ) -> Result<Prediction> {
        let (kind, root) = self.call;
        let selection = match self.selections.entry((
            member.id,
            item.entry.in_place,
            proposal.map(|it| it.0),
        )) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(match proposal {
                Some((_, it)) => member.machine.select_as_file(&load(it)?, placement(item))?,
                None => {
                    let call = Call::rooted(kind, Some(self.shape.ranks), root);
                    member.machine.select(&call.in_place(item.entry.in_place))?
                }
            }),
        };
        selection.simulate(item.class.max_bytes)
    }

    /// The proposal's time, if it gains enough on the machine with the most calls, and is slower on none. A call
    /// among many counts too, since it overlaps with the next.
    fn time_if_faster(&mut self, item: &Item, proposal: (usize, &Choice)) -> Result<Option<f64>> {
        let mut first_us = None;
        for member in self.shape.distinct_users(item.class) {
            let (own, proposed) =
                (self.simulate(member, item, None)?, self.simulate(member, item, Some(proposal))?);
            let gain = if first_us.is_none() { LEAST_GAIN } else { 1.0 };
            if gain * proposed.time_us > own.time_us || proposed.in_a_row_us > own.in_a_row_us {
                return Ok(None);
            }
            first_us = first_us.or(Some(proposed.time_us));
        }
        Ok(first_us)
    }
}
