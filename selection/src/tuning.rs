//! The table of measured winners that `msccl tune` writes and MSCCL_TUNING_FILE loads.

use super::{Candidate, Fabric};
use msccl_compiler::{CollectiveKind, Form, Protocol};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

const FORMAT: &str = "msccl-tuning";
/// Version 2 added `nodes` and `stages`.
const VERSION: u32 = 2;

/// It is stored as the JSON that serde makes of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TuningTable {
    format: String,
    version: u32,
    device: String,
    collectives: Vec<Tuned>,
}

/// The winners for one collective on one shape of communicator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tuned {
    #[serde(with = "by_name")]
    collective: CollectiveKind,
    ranks: usize,
    /// Without it, the entry serves the shapes that have none of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<usize>,
    ranges: Vec<TunedRange>,
}

/// Both ends count.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TunedRange {
    min_bytes: u64,
    max_bytes: u64,
    /// The first that a call can use wins, so a direct one is followed by one that is not.
    choices: Vec<Choice>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    algorithm: String,
    #[serde(with = "by_name")]
    form: Form,
    #[serde(with = "by_name")]
    protocol: Protocol,
    #[serde(skip_serializing_if = "Option::is_none")]
    stages: Option<u64>,
}

impl Choice {
    pub fn names(&self, candidate: &Candidate) -> bool {
        (&self.algorithm, self.form, self.protocol, self.stages)
            == (&candidate.name, candidate.form(), candidate.protocol, candidate.stages())
    }
}

impl Tuned {
    pub fn choices(&self, bytes: u64) -> &[Choice] {
        let range = self.ranges.iter().find(|it| (it.min_bytes..=it.max_bytes).contains(&bytes));
        range.map_or(&[], |range| &range.choices)
    }

    pub fn boundaries(&self) -> impl Iterator<Item = u64> {
        self.ranges.iter().flat_map(|range| [range.min_bytes, range.max_bytes.saturating_add(1)])
    }

    pub fn algorithms(&self) -> impl Iterator<Item = &str> {
        let choices = self.ranges.iter().flat_map(|range| &range.choices);
        choices.map(|it| it.algorithm.as_str()).collect::<BTreeSet<_>>().into_iter()
    }

    fn is_ordered(&self) -> bool {
        self.ranges.iter().all(|range| range.min_bytes <= range.max_bytes)
            && self.ranges.windows(2).all(|pair| pair[0].max_bytes < pair[1].min_bytes)
    }
}

impl TuningTable {
    /// The error names the file, and what is wrong with it.
    pub fn read(path: &str) -> Result<Self, String> {
        Self::parse(&super::read_text(path)?).map_err(|problem| format!("{path}: {problem}"))
    }

    fn parse(text: &str) -> Result<Self, String> {
        /// Read first, since another version may differ in all the rest.
        #[derive(Deserialize)]
        struct Label {
            format: Option<String>,
            version: Option<u32>,
        }
        let label: Label = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        if label.format.as_deref() != Some(FORMAT) {
            return Err("this is not a tuning table; `msccl tune` writes one".into());
        }
        if let Some(version) = label.version.filter(|it| !(1..=VERSION).contains(it)) {
            return Err(format!(
                "the table has version {version}, and this msccl reads 1 to {VERSION}"
            ));
        }
        let table: Self = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        let mut seen = BTreeSet::new();
        for tuned @ Tuned { collective, ranks, nodes, .. } in &table.collectives {
            if !seen.insert((collective, ranks, nodes)) || !tuned.is_ordered() {
                return Err(format!(
                    "{collective} on {ranks} ranks needs one list of rising ranges that do not overlap"
                ));
            }
        }
        Ok(table)
    }

    /// What it was measured on.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Adds the entries of `earlier` for the collectives and shapes that this table lacks.
    pub fn keep_others_of(&mut self, earlier: TuningTable) {
        let key = |it: &Tuned| (it.collective, it.ranks, it.nodes);
        self.collectives.extend(earlier.collectives);
        // The sort is stable, so of two entries for one key, this table's comes first and stays.
        self.collectives.sort_by_key(key);
        self.collectives.dedup_by_key(|it| key(it));
    }

    pub(super) fn of(&self, kind: CollectiveKind, fabric: Fabric) -> Option<&Tuned> {
        let with = |nodes| {
            let wanted = (kind, fabric.ranks, nodes);
            self.collectives.iter().find(|it| (it.collective, it.ranks, it.nodes) == wanted)
        };
        with(Some(fabric.nodes)).or_else(|| with(None))
    }

    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.collectives.hash(&mut hasher);
        hasher.finish()
    }
}

/// At each size, each choice's best time.
type Timings = BTreeMap<u64, BTreeMap<Choice, f64>>;

/// Collects timings, and makes a table of their winners.
#[derive(Clone, Debug)]
pub struct TuningBuilder {
    device: String,
    timings: BTreeMap<(CollectiveKind, usize, usize), Timings>,
}

impl TuningBuilder {
    pub fn new(device: impl Into<String>) -> Self {
        TuningBuilder { device: device.into(), timings: BTreeMap::new() }
    }

    /// `bytes` is that of the larger buffer. Of several timings of one thing, the best counts.
    pub fn record(&mut self, candidate: &Candidate, bytes: u64, time_us: f64) {
        let timings = self.timings.entry(candidate.call()).or_default();
        let (algorithm, form) = (candidate.name.clone(), candidate.form());
        let choice =
            Choice { algorithm, form, protocol: candidate.protocol, stages: candidate.stages() };
        let best = timings.entry(bytes).or_default().entry(choice).or_insert(time_us);
        *best = best.min(time_us);
    }

    /// Each measured size stands for those nearer to it than to its neighbours, by ratio. Beyond
    /// half the smallest and twice the largest, the choice is left to the model.
    pub fn finish(self) -> TuningTable {
        let tuned = |((collective, ranks, nodes), timings)| Tuned {
            collective,
            ranks,
            nodes: Some(nodes),
            ranges: ranges_of_winners(&timings),
        };
        let collectives = self.timings.into_iter().map(tuned).collect();
        TuningTable { format: FORMAT.into(), version: VERSION, device: self.device, collectives }
    }
}

fn ranges_of_winners(timings: &Timings) -> Vec<TunedRange> {
    let mut ranges: Vec<TunedRange> = Vec::new();
    let mut sizes = timings.iter().peekable();
    while let Some((&bytes, times)) = sizes.next() {
        let between = |next: u64| (u128::from(bytes) * u128::from(next)).isqrt() as u64;
        let max_bytes = sizes.peek().map_or(bytes.saturating_mul(2), |next| between(*next.0));
        let best = |admit: fn(&Choice) -> bool| {
            let admitted = times.iter().filter(|(choice, _)| admit(choice));
            admitted.min_by(|a, b| a.1.total_cmp(b.1)).map(|(choice, _)| choice.clone())
        };
        let winners = [best(|_| true), best(|choice| choice.form != Form::Direct)];
        let mut choices: Vec<_> = winners.into_iter().flatten().collect();
        choices.dedup();
        match ranges.last_mut() {
            Some(last) if last.choices == choices => last.max_bytes = max_bytes,
            last => {
                let min_bytes = last.map_or(bytes / 2, |last| last.max_bytes + 1);
                ranges.push(TunedRange { min_bytes, max_bytes, choices });
            }
        }
    }
    ranges
}

/// Stores a value as the word that users know it by.
pub(super) mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(it: &impl std::fmt::Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(it)
    }

    pub fn deserialize<'de, T, D>(from: D) -> Result<T, D::Error>
    where
        T: std::str::FromStr<Err = String>,
        D: Deserializer<'de>,
    {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
