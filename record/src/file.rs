//! A record as JSON, and the checks of one that is read.

use crate::{Entry, Record};
use msccl_compiler::limits;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

pub const FORMAT: &str = "msccl-record";
pub const VERSION: u32 = 1;

/// No buffer or share is larger, and no sum of such sizes overflows.
const MOST_BYTES: u64 = 1 << 48;

#[derive(Serialize)]
struct Labelled<'a> {
    format: &'a str,
    version: u32,
    #[serde(flatten)]
    record: &'a Record,
}

/// Read first, since another version may differ in all the rest.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

impl Record {
    pub fn parse(text: &str) -> Result<Record, String> {
        let Label { format, version } = serde_json::from_str(text).map_err(|it| it.to_string())?;
        if format != FORMAT {
            return Err(format!("its format is `{format}`, not `{FORMAT}`"));
        } else if version != VERSION {
            return Err(format!("it has version {version}, and this msccl reads {VERSION}"));
        }
        let record: Record = serde_json::from_str(text).map_err(|it| it.to_string())?;
        record.check().map(|()| record)
    }

    pub fn path_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}-{}.json", self.communicator, self.rank))
    }

    /// Replaces its file whole, so that a job which is killed meanwhile leaves the former one.
    pub fn write_in(&self, folder: &Path) -> io::Result<()> {
        let mut text =
            serde_json::to_vec(&Labelled { format: FORMAT, version: VERSION, record: self })?;
        text.push(b'\n');
        let draft = folder.join(format!(".{}-{}.draft", self.communicator, self.rank));
        let written = std::fs::write(&draft, text);
        written.and_then(|()| std::fs::rename(&draft, self.path_in(folder))).inspect_err(|_| {
            let _ = std::fs::remove_file(&draft);
        })
    }

    fn check(&self) -> Result<(), String> {
        let Record { rank, ranks, nodes, ref machine, .. } = *self;
        let placed = machine.topology.as_ref().map_or(ranks, |it| it.gpus.len());
        if !(1..=limits::RANKS).contains(&ranks) {
            return Err(format!("a communicator has 1 to {} ranks, not {ranks}", limits::RANKS));
        } else if rank >= ranks {
            return Err(format!("rank {rank} is not one of {ranks} ranks"));
        } else if !ranks.is_multiple_of(nodes) {
            return Err(format!("{ranks} ranks do not divide among {nodes} nodes"));
        } else if !(1..=ranks).contains(&machine.ranks_per_gpu) {
            return Err(format!("{} of {ranks} ranks cannot share a GPU", machine.ranks_per_gpu));
        } else if placed != ranks {
            return Err(format!("its topology places {placed} ranks, not {ranks}"));
        }
        let mut classes = BTreeSet::new();
        self.entries.iter().enumerate().try_for_each(|(index, entry)| {
            let checked = match classes.insert(entry.class) {
                true => entry.check(ranks),
                false => Err("an earlier one is for the same calls".into()),
            };
            checked.map_err(|problem| format!("entry {index}: {problem}"))
        })
    }
}

impl Entry {
    fn check(&self, ranks: usize) -> Result<(), String> {
        let Entry { class, calls, samples, .. } = self;
        let shares = samples.iter().flat_map(|it| &it.sent_bytes);
        let mut lengths = samples.iter().map(|it| it.sent_bytes.len());
        if usize::from(class.root) >= ranks {
            Err(format!("its root {} is not one of {ranks} ranks", class.root))
        } else if class.min_bytes > class.max_bytes {
            Err("`min_bytes` is above `max_bytes`".into())
        } else if let Some(bytes) = shares.chain([&class.max_bytes]).find(|&&it| it > MOST_BYTES) {
            Err(format!("{bytes} bytes are past the limit of {MOST_BYTES}"))
        } else if let Some(sample) = samples.iter().find(|it| it.call >= *calls) {
            Err(format!("it has a sample of call {}, and {calls} calls", sample.call))
        } else if !samples.is_sorted_by(|one, other| one.call < other.call) {
            Err("its samples are not in the order of their calls".into())
        } else if let Some(length) = lengths.find(|&it| it != 0 && it != ranks) {
            Err(format!("a sample has shares for {length} ranks, not {ranks}"))
        } else {
            Ok(())
        }
    }
}
