//! Seeks faster routes for uneven calls, among those of the built-in all-to-alls.
//!
//! Selection cannot know the shares, since no rank knows another's. The samples have them.

use super::shapes::{Member, Shape};
use super::{BestSchedule, Item, LEAST_GAIN, Search};
use crate::{CollectiveKind, Error, Result, SynthesisedFile};
use msccl_compiler::{Collective, SizeRange};
use msccl_record::Class;
use msccl_selection::{Candidate, Reach};
use msccl_synthesis::Request;
use msccl_topology::{Topology, us_per_byte};
use std::collections::BTreeMap;

/// So many communicators' samples are simulated.
const SAMPLED_MEMBERS: usize = 4;

/// The bytes from each rank to each.
type Shares = Vec<Vec<u64>>;

/// One item's sampled calls, each with the machine that it ran on.
struct Samples(Vec<(Topology, Vec<Shares>)>);

pub(super) fn mean_largest_buffer(users: &[&Member<'_>], class: Class) -> Option<u64> {
    let largest = |shares: Shares| {
        let received = |to: usize| shares.iter().map(|row| row[to]).sum();
        let sent = shares.iter().map(|row| row.iter().sum::<u64>());
        sent.chain((0..shares.len()).map(received)).max().unwrap_or(0) as f64
    };
    let sizes: Vec<_> =
        users.iter().flat_map(|it| it.communicator.shares(class)).map(largest).collect();
    (!sizes.is_empty()).then(|| (sizes.iter().sum::<f64>() / sizes.len() as f64) as u64)
}

/// `items` are all that an all-to-all's files could take, in the order of their sizes.
pub(super) fn advise(
    shape: &Shape<'_>,
    items: &mut [&mut Item],
    search: &mut Search<'_>,
) -> Result<()> {
    let selected = items.iter().filter(|it| !it.class.named);
    let even: Vec<_> =
        selected.filter(|it| !it.class.kind.is_uneven()).map(|it| it.class).collect();
    // A file takes all uneven calls of its size, such as a dispatch and its combine.
    let mut by_size = BTreeMap::<_, Vec<_>>::new();
    for item in items.iter_mut().filter(|it| it.class.kind.is_uneven() && !it.class.named) {
        by_size.entry(item.class.max_bytes).or_default().push(&mut **item);
    }
    for (bytes, alike) in by_size.into_iter().filter(|it| it.1.iter().any(|it| it.is_top)) {
        (search.progress)(&format!("simulating uneven calls on {shape}"));
        let is_shared = even.iter().any(|it| (it.min_bytes..=it.max_bytes).contains(&bytes));
        advise_one_size(shape, (bytes, is_shared), alike, search)?;
    }
    Ok(())
}

fn advise_one_size(
    shape: &Shape<'_>,
    (bytes, is_shared_with_even_calls): (u64, bool),
    items: Vec<&mut Item>,
    search: &mut Search<'_>,
) -> Result<()> {
    let mut sampled = Vec::new();
    for item in items {
        let samples = Samples::of(shape, item.class)?;
        if samples.0.is_empty() {
            search.notes.push(format!(
                "no advice for {} on {shape}: its shares were not sampled on all ranks",
                item.class.kind
            ));
            return Ok(());
        }
        sampled.push((item, samples));
    }
    let member = shape.users(sampled[0].0.class).next().expect("some member makes the calls");
    let group = member.machine.group(shape.ranks, None, None)?;
    let selection = group.selector.select_all_uneven()?;
    let own = &selection.candidates()[selection.choose(bytes, Reach::Expected)?];
    let times_us = |candidate: &Candidate| {
        sampled.iter().map(|it| it.1.time_us(candidate)).collect::<Result<Vec<_>>>()
    };
    let total_us = |times_us: &[f64]| -> f64 {
        sampled.iter().zip(times_us).map(|(it, time_us)| it.0.entry.calls as f64 * time_us).sum()
    };
    let own_us = times_us(own)?;
    // All forms and protocols of a schedule have the same routes, and some schedules' cannot carry shares.
    let others = BTreeMap::from_iter(selection.candidates().iter().map(|it| (&it.name, it)));
    let others = others.into_iter().filter(|it| *it.0 != own.name);
    let timed = others.filter_map(|(name, it)| Some((name, times_us(it).ok()?)));
    let best = timed.min_by(|one, other| total_us(&one.1).total_cmp(&total_us(&other.1)));
    let best = best.filter(|it| LEAST_GAIN * total_us(&it.1) <= total_us(&own_us));

    for ((item, samples), time_us) in sampled.iter_mut().zip(own_us) {
        item.entry.set_baseline(own.name.clone(), time_us, Some(samples.bound_us()));
    }
    let Some((name, best_us)) = best else { return Ok(()) };
    if is_shared_with_even_calls {
        search.notes.push(format!(
            "{name} suits the uneven calls on {shape}, and gets no file, which would take all-to-alls of {bytes} bytes too"
        ));
        return Ok(());
    }
    let source =
        msccl_synthesis::builtin_source(&Request::new(&group.topology, Collective::AllToAll), name);
    let source =
        source.ok_or_else(|| Error::Failed(format!("`{name}` cannot be written as a file")))?;
    let sizes = SizeRange { min: bytes, max: Some(bytes) };
    let algorithm = shape.algorithm_name((CollectiveKind::AllToAll, 0), sizes);
    let file = SynthesisedFile {
        name: format!("{algorithm}.msccl"),
        text: source.text(&algorithm, sizes),
    };
    for ((item, _), time_us) in sampled.iter_mut().zip(best_us) {
        item.entry.set_best(BestSchedule {
            algorithm: name.clone(),
            time_us,
            file: Some(file.name.clone()),
        });
    }
    search.files.push(file);
    Ok(())
}

impl Samples {
    fn of(shape: &Shape<'_>, class: Class) -> Result<Samples> {
        let sampled = shape.users(class).map(|it| (it, it.communicator.shares(class)));
        let sampled = sampled.filter(|it| !it.1.is_empty()).take(SAMPLED_MEMBERS);
        let placed = sampled.map(|(it, shares)| {
            Ok((it.machine.with_block_limits(it.machine.holding(shape.ranks)?), shares))
        });
        placed.collect::<Result<_>>().map(Samples)
    }

    fn each(&self) -> impl Iterator<Item = (&Topology, &Shares)> {
        self.0.iter().flat_map(|(topology, all)| all.iter().map(move |it| (topology, it)))
    }

    fn time_us(&self, candidate: &Candidate) -> Result<f64> {
        let routes = candidate.routes()?;
        let time_us = |(topology, shares): (_, &Shares)| {
            let simulation =
                msccl_cost::simulate_uneven(&routes, |from, to| shares[from][to], topology);
            Ok(simulation.map_err(Error::Failed)?.time_us)
        };
        Ok(self.each().map(time_us).sum::<Result<f64>>()? / self.each().count() as f64)
    }

    fn bound_us(&self) -> f64 {
        self.each().map(|(topology, shares)| bound_us(topology, shares)).sum::<f64>()
            / self.each().count() as f64
    }
}

/// The launch, or the bytes that must leave or enter one GPU or one host, at the rate of all its links.
fn bound_us(topology: &Topology, shares: &Shares) -> f64 {
    let graph = topology.graph();
    let narrowest_us = |side_of: &dyn Fn(msccl_topology::PartId) -> Option<usize>| {
        // For each side: its rate, and the bytes that leave it and that enter it.
        let mut sides = BTreeMap::<_, [f64; 3]>::new();
        for link in graph.edge_indices() {
            let (from, to) = topology.ends(link);
            if side_of(from) != side_of(to) {
                sides.entry(side_of(from)).or_default()[0] += topology.reachable_gb_per_s(link);
            }
        }
        for (from, row) in shares.iter().enumerate() {
            for (to, &bytes) in row.iter().enumerate() {
                let [from, to] = [from, to].map(|rank| side_of(topology.part_of(rank)));
                if from != to {
                    sides.entry(from).or_default()[1] += bytes as f64;
                    sides.entry(to).or_default()[2] += bytes as f64;
                }
            }
        }
        sides
            .into_values()
            .map(|[rate, out, back]| out.max(back) * us_per_byte(rate))
            .fold(0.0, f64::max)
    };
    let links_us =
        narrowest_us(&|part| Some(part.index())).max(narrowest_us(&|part| graph[part].node));
    links_us.max(topology.parameters.launch_us)
}
