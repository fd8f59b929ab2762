//! The shares of an uneven all-to-all: counts, or a named skew.

mod array;
mod text;

use crate::{DataType, Error, Job, Result};
use msccl_compiler::{CollectiveKind, limits};
use msccl_harness::Counts;
use std::io::{self, Read};
use std::path::Path;

/// No call is larger, and no sum of such counts overflows.
const MOST_ELEMENTS: u64 = 1 << 40;

/// A share's weight, by sender, receiver and number of ranks.
type Skew = fn(usize, usize, usize) -> f64;

const SKEWS: [(&str, Skew); 5] = [
    ("uniform", |_, _, _| 1.0),
    ("zipf", |_, to, _| 1.0 / (to + 1) as f64),
    ("hot", |_, to, ranks| if to == 0 { (ranks - 1).max(1) as f64 } else { 1.0 }),
    ("sparse", |from, to, ranks| {
        f64::from([1, ranks / 2].iter().any(|it| (from + it) % ranks == to))
    }),
    ("pair", |from, to, ranks| f64::from((from, to) == (0, ranks - 1))),
];

/// The elements that each rank sends to each in an uneven all-to-all.
#[derive(Clone, Debug)]
pub struct Traffic {
    name: String,
    pattern: Pattern,
}

#[derive(Clone, Debug)]
enum Pattern {
    Skew(Skew),
    Counts(Counts),
    /// From a job's files, which give no type.
    Bytes(Counts),
}

impl Traffic {
    /// Finds traffic by name or path.
    ///
    /// A name is that of a skew: `uniform`, `zipf`, `hot`, `sparse` or `pair`. A path leads to a .npy, .npz
    /// or CSV file with a row for each sender and a column for each receiver; a file that has a skew's name
    /// wins over the skew. A folder is opened as a [`Job`], and gives what [`Job::traffic`] does.
    pub fn find(name: &str) -> Result<Traffic> {
        let path = Path::new(name);
        if let Some(&(_, skew)) = SKEWS.iter().find(|it| it.0 == name && !path.is_file()) {
            return Ok(Traffic { name: name.to_owned(), pattern: Pattern::Skew(skew) });
        } else if path.is_dir() {
            return Job::open([path])?.traffic(name);
        } else if path.extension().is_none() && !path.exists() {
            let skews = SKEWS.map(|it| it.0).join(", ");
            return Err(Error::Usage(format!(
                "`{name}` is no file and no skew; the skews are {skews}"
            )));
        }
        let bytes = std::fs::File::open(path).and_then(read_within_limit);
        let bytes = bytes.map_err(|cause| Error::Unreadable { path: name.to_owned(), cause })?;
        let rows = if bytes.starts_with(array::NPZ_MAGIC) {
            array::read_npz(&bytes)
        } else if bytes.starts_with(array::NPY_MAGIC)
            || path.extension().is_some_and(|it| it == "npy")
        {
            array::read_npy(&bytes)
        } else {
            text::read(&encoding_rs::UTF_8.decode(&bytes).0)
        };
        Traffic::from_rows(name, &rows.map_err(|problem| no_counts(name, problem))?)
    }

    /// Makes traffic from a row for each sender, with a whole number for each receiver. `name` is what
    /// reports call it.
    pub fn from_rows(name: &str, rows: &[impl AsRef<[f64]>]) -> Result<Traffic> {
        let counts = counts_in(rows).map_err(|problem| no_counts(name, problem))?;
        Ok(Traffic { name: name.to_owned(), pattern: Pattern::Counts(counts) })
    }

    /// What reports call it: the name or the path that it was made with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of ranks that the counts are for. `None` for a skew, which serves any number.
    pub fn ranks(&self) -> Option<usize> {
        match &self.pattern {
            Pattern::Skew(_) => None,
            Pattern::Counts(counts) | Pattern::Bytes(counts) => Some(counts.0.len()),
        }
    }

    /// Scaled so that the largest buffer of any rank has at most `bytes`. With no size, given
    /// counts stay as they are, and a skew gets `default_bytes`.
    #[doc(hidden)]
    pub fn counts(
        &self,
        ranks: usize,
        dtype: DataType,
        (bytes, default_bytes): (Option<u64>, u64),
    ) -> Result<Counts> {
        let weight = |from: usize, to: usize| match &self.pattern {
            Pattern::Skew(skew) => skew(from, to, ranks),
            Pattern::Counts(counts) | Pattern::Bytes(counts) => counts.0[from][to] as f64,
        };
        match &self.pattern {
            Pattern::Counts(counts) | Pattern::Bytes(counts) if counts.0.len() != ranks => {
                let (name, own) = (&self.name, counts.0.len());
                return Err(Error::Usage(format!(
                    "`{name}` has counts for {own} ranks, and the call has {ranks}"
                )));
            }
            Pattern::Counts(counts) if bytes.is_none() => return Ok(counts.clone()),
            Pattern::Bytes(shares) if bytes.is_none() => {
                return Ok(Counts::of(ranks, |from, to| shares.0[from][to].div_ceil(dtype.size())));
            }
            _ => {}
        }
        let elements = bytes.unwrap_or(default_bytes) / dtype.size() as u64;
        if elements > MOST_ELEMENTS {
            return Err(Error::Usage(format!(
                "{elements} elements are past the limit of {MOST_ELEMENTS}"
            )));
        }
        let sums = |rank| {
            [
                (0..ranks).map(|to| weight(rank, to)).sum(),
                (0..ranks).map(|from| weight(from, rank)).sum(),
            ]
        };
        let largest = (0..ranks).flat_map(sums).fold(f64::MIN_POSITIVE, f64::max);
        Ok(Counts::of(ranks, |from, to| (weight(from, to) * elements as f64 / largest) as usize))
    }
}

impl Job {
    /// The counts of one typical uneven call of this job. Of the class of uneven calls that has moved the
    /// most bytes, it is the sample of median size, since a mean would smooth away the skew. `name` is what
    /// reports call it.
    pub fn traffic(&self, name: &str) -> Result<Traffic> {
        let total =
            |shares: &Vec<Vec<u64>>| shares.iter().flatten().map(|&it| it as f64).sum::<f64>();
        let classes =
            self.communicators.values().flat_map(|it| it.classes().map(move |class| (it, class)));
        let typical = classes.filter_map(|(communicator, class)| {
            let mut samples = communicator.shares(class);
            samples.sort_by(|one, other| total(one).total_cmp(&total(other)));
            let middle = samples.get(samples.len() / 2)?.clone();
            Some((total(&middle) * communicator.calls(class) as f64, middle))
        });
        let (_, shares) =
            typical.max_by(|one, other| one.0.total_cmp(&other.0)).ok_or_else(|| {
                no_counts(name, "it has no uneven call whose shares all ranks have sampled".into())
            })?;
        let shares = Counts::of(shares.len(), |from, to| shares[from][to] as usize);
        Ok(Traffic { name: name.to_owned(), pattern: Pattern::Bytes(shares) })
    }
}

fn no_counts(name: &str, problem: String) -> Error {
    Error::Usage(format!("`{name}` holds no counts: {problem}"))
}

pub(crate) fn read_within_limit(source: impl Read) -> io::Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), limits::FILE_BYTES);
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is past the limit of {limit} bytes")));
    }
    Ok(bytes)
}

/// A float holds every count exactly, since counts end at [`MOST_ELEMENTS`].
fn counts_in(rows: &[impl AsRef<[f64]>]) -> Result<Counts, String> {
    let ranks = rows.len();
    let odd_length = rows.iter().map(|row| row.as_ref().len()).find(|&length| length != ranks);
    if let Some(columns) = odd_length.or(rows.is_empty().then_some(0)) {
        return Err(format!(
            "it is {ranks} by {columns}, and needs a row and a column for each rank"
        ));
    }
    let count = |from: usize, (to, &count): (usize, &f64)| {
        if count.fract() == 0.0 && (0.0..=MOST_ELEMENTS as f64).contains(&count) {
            return Ok(count as usize);
        }
        Err(format!(
            "row {from}, column {to} is {count}, and a count is a whole number from 0 to {MOST_ELEMENTS}"
        ))
    };
    let row =
        |from: usize| rows[from].as_ref().iter().enumerate().map(|it| count(from, it)).collect();
    (0..ranks).map(row).collect::<Result<_, _>>().map(Counts)
}

#[doc(hidden)]
pub fn check_all_to_all(name: &str, kind: CollectiveKind) -> Result<()> {
    match kind {
        CollectiveKind::AllToAll => Ok(()),
        _ => Err(Error::Usage(format!(
            "only an all-to-all carries uneven shares, and `{name}` computes {kind}"
        ))),
    }
}
