//! The measurements, and their split into those that the fit sees and those that judge it.

use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Variant, optimize};
use msccl_cost::{Estimate, Host, Parameters, SimulateOptions, Topology, simulate, wire_on};
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::rc::Rc;
use std::sync::Arc;

/// The built-ins that the fit sees, at every other size.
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
    training_size: bool,
}

impl Timing {
    pub fn trains(&self) -> bool {
        self.training_size && TRAINING.contains(&&*self.subject.name)
    }

    /// The fit saw neither its built-in nor its size.
    pub fn is_unseen(&self) -> bool {
        !self.training_size && !TRAINING.contains(&&*self.subject.name)
    }

    /// Timings of the same call compete.
    pub fn call(&self) -> (CollectiveKind, usize, u64) {
        let shape = self.subject.variant.program().shape();
        (shape.collective.kind(), shape.ranks, self.bytes)
    }

    pub fn estimated_us(&self, parameters: &Parameters) -> f64 {
        self.subject.estimates[self.protocol as usize].time_with(parameters, self.bytes)
    }

    pub fn simulated_us(&self, parameters: &Parameters) -> f64 {
        let mut topology = self.subject.topology.clone();
        topology.parameters = *parameters;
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
pub fn parse(text: &str) -> Result<Vec<Timing>, Box<dyn Error>> {
    let mut rows = text.lines().map(|line| line.split(',').map(str::trim).collect::<Vec<_>>());
    let header = rows.next().unwrap_or_default();
    let (mut subjects, mut timings) = (BTreeMap::new(), Vec::new());
    for (row, line) in rows.zip(2..).filter(|(row, _)| *row != [""]) {
        let cell = |name| row.get(header.iter().position(|it| *it == name)?).copied();
        let timing = timing(COLUMNS.map(cell), &mut subjects);
        timings.push(timing.map_err(|cause| format!("line {line}: {cause}"))?);
    }
    let sizes: BTreeSet<_> = timings.iter().map(|it| it.bytes).collect();
    let training: BTreeSet<_> = sizes.into_iter().step_by(2).collect();
    timings.iter_mut().for_each(|it| it.training_size = training.contains(&it.bytes));
    if timings.iter().any(Timing::trains) { Ok(timings) } else { Err("nothing to fit to".into()) }
}

fn timing(
    cells: [Option<&str>; 6],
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
    Ok(Timing {
        subject: Rc::clone(&subjects[&key]),
        protocol,
        bytes,
        time_us,
        training_size: false,
    })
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
