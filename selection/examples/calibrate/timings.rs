//! The measurements, and their split into those that the fit sees and those that judge it.

use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Variant, optimize};
use msccl_cost::{Estimate, Host, Parameters, SimulateOptions, Topology, simulate, wire_on};
use std::collections::BTreeMap;
use std::error::Error;
use std::rc::Rc;
use std::sync::Arc;

/// The built-ins that the fit sees.
const TRAINING: [&str; 12] = [
    "allreduce_allpairs",
    "allreduce_oneshot",
    "allreduce_ring",
    "allgather_direct",
    "reducescatter_direct",
    "alltoall_direct",
    "broadcast_direct",
    "broadcast_ring",
    "reduce_direct",
    "reduce_tree",
    "gather_direct",
    "scatter_direct",
];
const COLUMNS: [&str; 6] = ["algorithm", "ranks", "form", "protocol", "bytes", "time_us"];

/// A timing that passes those of both neighbouring sizes by so much was disturbed.
const STRAY: f64 = 1.15;

/// A GPU with an H100's multiprocessors, and its memory's rate and cache's size beside an H100's.
#[derive(Clone, Copy)]
pub struct Card {
    memory: f64,
    cache: f64,
}

impl Card {
    /// The name of a file of timings starts with the GPU that they were taken on.
    pub fn of_file(name: &str) -> Result<Card, String> {
        match name.split('-').next() {
            Some("h100") => Ok(Card { memory: 1.0, cache: 1.0 }),
            Some("h200") => Ok(Card { memory: 4800.0 / 3350.0, cache: 60.0 / 50.0 }),
            _ => Err(format!("the name `{name}` must start with `h100-` or `h200-`")),
        }
    }

    fn scale(self, h100: &Parameters) -> Parameters {
        Parameters {
            memory_gb_per_s: h100.memory_gb_per_s * self.memory,
            cache_bytes: h100.cache_bytes * self.cache,
            ..*h100
        }
    }
}

/// A built-in in one form, for out-of-place calls.
pub struct Subject {
    pub name: String,
    pub variant: Arc<Variant>,
    pub topology: Topology,
    /// One for each protocol.
    pub estimates: [Estimate; 3],
}

pub struct Timing {
    pub subject: Rc<Subject>,
    pub protocol: Protocol,
    pub bytes: u64,
    pub time_us: f64,
    card: Card,
}

impl Timing {
    pub fn trains(&self) -> bool {
        TRAINING.contains(&&*self.subject.name)
    }

    /// Timings of the same call compete.
    pub fn call(&self) -> (CollectiveKind, usize, u64) {
        let shape = self.subject.variant.program().shape();
        (shape.collective.kind(), shape.ranks, self.bytes)
    }

    pub fn estimated_us(&self, parameters: &Parameters) -> f64 {
        self.estimated_at(parameters, self.bytes)
    }

    pub fn estimated_at(&self, parameters: &Parameters, bytes: u64) -> f64 {
        self.subject.estimates[self.protocol as usize]
            .time_with(&self.card.scale(parameters), bytes)
    }

    pub fn simulated_us(&self, parameters: &Parameters) -> f64 {
        let mut topology = self.subject.topology.clone();
        topology.parameters = self.card.scale(parameters);
        let options = SimulateOptions { bytes: self.bytes, ..Default::default() };
        simulate(&wire_on(&self.subject.variant, self.protocol, &topology), &topology, options)
            .time_us
    }
}

/// The rivals of each call, by collective, ranks and size.
pub fn by_call<'a>(timings: &[&'a Timing]) -> Vec<Vec<&'a Timing>> {
    let mut calls: BTreeMap<_, Vec<_>> = BTreeMap::new();
    timings.iter().for_each(|&it| calls.entry(it.call()).or_default().push(it));
    calls.into_values().collect()
}

/// Reads CSV whose first line names at least [`COLUMNS`].
pub fn parse(text: &str, card: Card) -> Result<Vec<Timing>, Box<dyn Error>> {
    let mut rows = text.lines().map(|line| line.split(',').map(str::trim).collect::<Vec<_>>());
    let header = rows.next().unwrap_or_default();
    let (mut subjects, mut timings) = (BTreeMap::new(), Vec::new());
    for (row, line) in rows.zip(2..).filter(|(row, _)| *row != [""]) {
        let cell = |name| row.get(header.iter().position(|it| *it == name)?).copied();
        let timing = timing(COLUMNS.map(cell), card, &mut subjects);
        timings.push(timing.map_err(|cause| format!("line {line}: {cause}"))?);
    }
    smooth(&mut timings);
    if timings.iter().any(Timing::trains) { Ok(timings) } else { Err("nothing to fit to".into()) }
}

/// Gives each stray timing that of its slower neighbour.
fn smooth(timings: &mut [Timing]) {
    let mut series: BTreeMap<_, Vec<&mut Timing>> = BTreeMap::new();
    for it in timings {
        series.entry((Rc::as_ptr(&it.subject), it.protocol as usize)).or_default().push(it);
    }
    for mut sizes in series.into_values() {
        sizes.sort_by_key(|it| it.bytes);
        for at in 1..sizes.len() - 1 {
            let neighbour_us = sizes[at - 1].time_us.max(sizes[at + 1].time_us);
            if sizes[at].time_us > STRAY * neighbour_us {
                sizes[at].time_us = neighbour_us;
            }
        }
    }
}

fn timing(
    cells: [Option<&str>; 6],
    card: Card,
    subjects: &mut BTreeMap<(String, usize, Form), Rc<Subject>>,
) -> Result<Timing, Box<dyn Error>> {
    let [Some(name), Some(ranks), Some(form), Some(protocol), Some(bytes), Some(time_us)] = cells
    else {
        return Err(format!("the columns must include {}", COLUMNS.join(", ")).into());
    };
    let key = (name.to_owned(), ranks.parse()?, form.parse()?);
    if !subjects.contains_key(&key) {
        subjects.insert(key.clone(), Rc::new(subject(name, key.1, key.2)?));
    }
    let (protocol, bytes, time_us) = (protocol.parse()?, bytes.parse()?, time_us.parse()?);
    if !(1e-3..1e9).contains(&time_us) {
        return Err(format!("{time_us} is not a call's time in microseconds").into());
    }
    Ok(Timing { subject: Rc::clone(&subjects[&key]), protocol, bytes, time_us, card })
}

/// The program that selection would run.
fn subject(name: &str, ranks: usize, form: Form) -> Result<Subject, Box<dyn Error>> {
    let placement = Some(Placement::OutOfPlace);
    let options = LoadOptions { ranks: Some(ranks), placement, ..LoadOptions::default() };
    let schedule = load(name, &options)?.schedule;
    let alltoall = schedule.header().shape.collective.kind() == CollectiveKind::AllToAll;
    let placements = &Placement::ALL[..if alltoall { 1 } else { 2 }];
    let variant =
        optimize(&schedule.proofs()[0], form, placements).map_err(|it| it[0].to_string())?;
    let topology = Host::h100s(ranks, ranks).cluster(None)?;
    let variant = Arc::new(variant);
    let estimates =
        Protocol::ALL.map(|it| Estimate::new(&wire_on(&variant, it, &topology), &topology));
    Ok(Subject { name: name.into(), estimates, variant, topology })
}
