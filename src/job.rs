//! The calls that a job has made, from its record, its PyTorch traces or its NCCL log.

mod files;
mod nccl_log;
mod profile;
mod timing;

pub use timing::LateRank;
pub(crate) use timing::Timing;

use crate::{Error, Result};
use msccl_record::{CallKind, Class, Entry, Record, Sample};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Of the calls in a trace or a log, so many of each class are kept as samples, and so many with their shares.
const TIMED_CALLS: u64 = 4096;
const CALLS_WITH_SHARES: u64 = 8;

/// What a job's communicators were asked to do. [`Job::advise`] says what to do about it.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub(crate) communicators: BTreeMap<String, Communicator>,
    files: Vec<String>,
    notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Communicator {
    pub name: Option<String>,
    pub ranks: usize,
    pub site: Site,
    /// Those of each rank that has left a file.
    pub entries: BTreeMap<usize, BTreeMap<Class, Entry>>,
}

/// What the files say of where a communicator's ranks were.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Site {
    Recorded {
        nodes: usize,
        machine: msccl_record::Machine,
    },
    /// The ranks' numbers in the whole job.
    GlobalRanks(Vec<usize>),
    Nodes(usize),
    Unknown,
}

impl Job {
    /// Reads files, and the files in folders: records, PyTorch profiler traces and NCCL logs. They may be gzipped.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Job> {
        let (mut job, paths) = (Job::default(), Vec::from_iter(paths));
        files::read_all(&mut job, &Vec::from_iter(paths.iter().map(AsRef::as_ref)))?;
        job.communicators.retain(|_, it| it.classes().next().is_some());
        if job.communicators.is_empty() {
            return Err(Error::Usage("the job has made no call, as far as its files tell".into()));
        }
        let partial = job.communicators.values().filter(|it| it.entries.len() < it.ranks).count();
        if partial > 0 {
            let all = job.communicators.len();
            job.notes.push(format!(
                "{partial} of {all} communicators lack some ranks' calls, without which late ranks \
                 and uneven shares cannot be found"
            ));
        }
        Ok(job)
    }

    /// The paths that it was read from.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    /// What was skipped or is missing in the files.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    fn add_record(&mut self, record: Record) -> Result<(), String> {
        let Record { communicator: id, name, rank, ranks, nodes, machine, entries } = record;
        let has_topology = machine.topology.is_some();
        let site = Site::Recorded { nodes, machine };
        let communicator = self.communicator(&id, name, ranks, site.clone())?;
        match &communicator.site {
            Site::Recorded { nodes: known, .. } if *known == nodes => {}
            _ => return Err(format!("communicator {id} has other nodes in another file")),
        }
        if has_topology {
            communicator.site = site;
        }
        let entries = entries.into_iter().filter(|it| it.calls > 0).map(|it| (it.class, it));
        match communicator.entries.insert(rank, entries.collect()) {
            Some(_) => Err(format!("another file has rank {rank} of communicator {id} too")),
            None => Ok(()),
        }
    }

    fn communicator(
        &mut self,
        id: &str,
        name: Option<String>,
        ranks: usize,
        site: Site,
    ) -> Result<&mut Communicator, String> {
        let new = || Communicator { name, ranks, site, entries: BTreeMap::new() };
        match self.communicators.entry(id.to_owned()).or_insert_with(new) {
            known if known.ranks == ranks => Ok(known),
            known => Err(format!(
                "communicator {id} has {ranks} ranks here, and {} in another place",
                known.ranks
            )),
        }
    }
}

impl Communicator {
    pub fn classes(&self) -> impl Iterator<Item = Class> + use<> {
        self.entries.values().flat_map(BTreeMap::keys).copied().collect::<BTreeSet<_>>().into_iter()
    }

    /// Each rank that has such calls, with its entry.
    pub fn entries_of(&self, class: Class) -> impl Iterator<Item = (usize, &Entry)> + Clone {
        self.entries.iter().filter_map(move |(&rank, entries)| Some((rank, entries.get(&class)?)))
    }

    /// The files of a job that was killed end at different calls, so the most counts.
    pub fn calls(&self, class: Class) -> u64 {
        self.entries_of(class).map(|it| it.1.calls).max().unwrap_or(0)
    }

    /// For each call whose shares all ranks have sampled, the bytes from each rank to each.
    pub fn shares(&self, class: Class) -> Vec<Vec<Vec<u64>>> {
        let calls = self.samples_by_call(class).into_values();
        let matrix = |samples: Vec<(usize, &Sample)>| {
            let rows = samples.iter().map(|it| it.1.sent_bytes.clone()).filter(|it| !it.is_empty());
            Some(rows.collect::<Vec<_>>()).filter(|rows| rows.len() == self.ranks)
        };
        calls.filter_map(matrix).collect()
    }

    fn samples_by_call(&self, class: Class) -> BTreeMap<u64, Vec<(usize, &Sample)>> {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (rank, entry) in self.entries_of(class) {
            entry.samples.iter().for_each(|it| calls.entry(it.call).or_default().push((rank, it)));
        }
        calls
    }
}

/// One call in a trace or a log.
struct Seen {
    class: Class,
    in_place: bool,
    time_ns: Option<u64>,
    /// Empty unless it is uneven and its shares are known.
    sent_bytes: Vec<u64>,
}

impl Seen {
    fn new(class: Class) -> Seen {
        Seen { class, in_place: false, time_ns: None, sent_bytes: Vec::new() }
    }

    /// Counts on the host give the ranks no size in common, so selection takes one for all such calls.
    fn uneven(sent_bytes: Vec<u64>) -> Seen {
        let class = Class::exact(CallKind::AllToAllV, 0, 4 << 20);
        Seen { sent_bytes, ..Seen::new(class) }
    }

    fn transfer(bytes: u64) -> Seen {
        Seen::new(Class::exact(CallKind::SendRecv, 0, bytes).widened())
    }

    fn count_in(self, entries: &mut BTreeMap<Class, Entry>) {
        let Seen { class, in_place, time_ns, mut sent_bytes } = self;
        let new = || Entry { class, in_place, choice: None, calls: 0, samples: Vec::new() };
        let entry = entries.entry(class).or_insert_with(new);
        let call = entry.calls;
        if call >= CALLS_WITH_SHARES {
            sent_bytes = Vec::new();
        }
        if call < TIMED_CALLS && (time_ns.is_some() || !sent_bytes.is_empty()) {
            entry.samples.push(Sample { call, time_ns, waited_ns: None, sent_bytes });
        }
        entry.calls += 1;
    }
}

/// The bytes of `count` elements of `size`, unless no buffer is that large.
fn bytes_of(count: u64, size: usize) -> Option<u64> {
    count.checked_mul(size as u64).filter(|&bytes| bytes <= 1 << 48)
}
