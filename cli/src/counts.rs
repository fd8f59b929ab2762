//! `--counts`: the shares of an uneven all-to-all, from a file or a named skew.

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::simulate::collective;
use crate::{npy, ranks};
use msccl_compiler::{CollectiveKind, limits};
use msccl_executor::{Algorithm, DataType};
use msccl_harness::Counts;
use std::path::Path;
use std::sync::Arc;

pub const HELP: &str = "Make an all-to-all uneven: a .npy file of ranks by ranks with the elements \
    that each row's rank sends, or uniform, zipf, hot, sparse or pair";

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

pub struct Traffic {
    pub name: String,
    pattern: Pattern,
}

enum Pattern {
    Skew(Skew),
    File(Counts),
}

impl Traffic {
    /// A file of that name wins.
    pub fn find(name: &str) -> Outcome<Traffic> {
        let path = Path::new(name);
        let pattern = match SKEWS.iter().find(|it| it.0 == name && !path.is_file()) {
            Some(&(_, skew)) => Pattern::Skew(skew),
            None if path.extension().is_none() && !path.exists() => {
                let skews = SKEWS.map(|it| it.0).join(", ");
                return Err(Failure::Usage(format!(
                    "`{name}` is no file and no skew; the skews are {skews}"
                )));
            }
            None => Pattern::File(counts_in(&npy::read(path, None)?).map_err(|problem| {
                Failure::Usage(format!("`{name}` holds no counts: {problem}"))
            })?),
        };
        Ok(Traffic { name: name.to_owned(), pattern })
    }

    /// A file has ranks and a size of its own.
    pub fn ranks(&self) -> Option<usize> {
        match &self.pattern {
            Pattern::Skew(_) => None,
            Pattern::File(counts) => Some(counts.0.len()),
        }
    }

    /// Scaled so that the largest buffer of any rank has at most `bytes`. With no size, a file's
    /// counts stay as they are, and a skew gets `default_bytes`.
    pub fn counts(
        &self,
        ranks: usize,
        dtype: DataType,
        (bytes, default_bytes): (Option<u64>, u64),
    ) -> Outcome<Counts> {
        let weight = |from: usize, to: usize| match &self.pattern {
            Pattern::Skew(skew) => skew(from, to, ranks),
            Pattern::File(counts) => counts.0[from][to] as f64,
        };
        match &self.pattern {
            Pattern::File(counts) if counts.0.len() != ranks => {
                let (name, own) = (&self.name, counts.0.len());
                return Err(Failure::Usage(format!(
                    "`{name}` has counts for {own} ranks, and the call has {ranks}"
                )));
            }
            Pattern::File(counts) if bytes.is_none() => return Ok(counts.clone()),
            _ => {}
        }
        let elements = bytes.unwrap_or(default_bytes) / dtype.size() as u64;
        if elements > MOST_ELEMENTS {
            return Err(Failure::Usage(format!(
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

fn counts_in(npy::Rows { dtype, rows }: &npy::Rows) -> Result<Counts, String> {
    let (size, ranks) = (dtype.size(), rows.len());
    let columns = rows.first().map_or(0, Vec::len) / size;
    if dtype.is_float() {
        return Err(format!("it is of {dtype}, and counts are integers"));
    } else if columns != ranks || ranks == 0 {
        return Err(format!(
            "it is {ranks} by {columns}, and needs a row and a column for each rank"
        ));
    }
    let is_signed = matches!(dtype, DataType::I8 | DataType::I32 | DataType::I64);
    let count = |from: usize, (to, bytes): (usize, &[u8])| {
        let mut wide = [if is_signed && bytes[size - 1] >= 0x80 { 0xff } else { 0 }; 16];
        wide[..size].copy_from_slice(bytes);
        match i128::from_le_bytes(wide) {
            count if (0..=MOST_ELEMENTS.into()).contains(&count) => Ok(count as usize),
            count => Err(format!(
                "row {from}, column {to} is {count}, and a count is 0 to {MOST_ELEMENTS}"
            )),
        }
    };
    let row = |(from, row): (usize, &Vec<u8>)| {
        row.chunks(size).enumerate().map(|it| count(from, it)).collect()
    };
    rows.iter().enumerate().map(row).collect::<Result<_, _>>().map(Counts)
}

/// Whether the word leaves the schedule of an uneven all-to-all to selection.
pub fn names_all_to_all(word: &str) -> bool {
    word.strip_suffix(['v', 'V']).unwrap_or(word).parse() == Ok(CollectiveKind::AllToAll)
        && !Path::new(word).is_file()
}

pub fn check_all_to_all(name: &str, kind: CollectiveKind) -> Outcome {
    match kind {
        CollectiveKind::AllToAll => Ok(()),
        _ => Err(Failure::Usage(format!(
            "only an all-to-all carries uneven shares, and `{name}` computes {kind}"
        ))),
    }
}

/// The all-to-all that `schedule` names, unless that is left to selection, and the number of ranks.
pub fn subject(
    schedule: &ScheduleArgs,
    (ranks, default_ranks): (Option<usize>, usize),
    is_selected: bool,
) -> Outcome<(Option<Algorithm>, usize)> {
    let is_selected = is_selected || names_all_to_all(&schedule.file);
    let defined = if is_selected { collective::ranks(&schedule.options)? } else { None };
    let ranks = defined.or(ranks).or(ranks::job()?.map(|job| job.ranks));
    if let Some(ranks) = ranks.filter(|it| !(1..=limits::RANKS).contains(it)) {
        return Err(Failure::Usage(format!(
            "a call has 1 to {} ranks, not {ranks}",
            limits::RANKS
        )));
    } else if is_selected {
        return Ok((None, ranks.unwrap_or(default_ranks)));
    } else if let Some(kind) = collective::named(&schedule.file) {
        check_all_to_all(&schedule.file, kind)?;
    }
    let algorithm = Algorithm::of(Arc::new(schedule.load_for(ranks)?));
    check_all_to_all(&schedule.file, algorithm.shape().collective.kind())?;
    let ranks = algorithm.ranks();
    Ok((Some(algorithm), ranks))
}
