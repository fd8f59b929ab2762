//! `--counts`, and the schedule that an uneven all-to-all runs along.

use crate::failure::{Failure, Outcome};
use crate::input::{self, ScheduleArgs};
use crate::{output, ranks};
use msccl::internal::check_all_to_all;
use msccl::{CollectiveKind, Traffic};
use msccl_compiler::limits;
use msccl_executor::Algorithm;
use std::path::Path;

pub const HELP: &str = "Make an all-to-all uneven: a .npy, .npz or CSV file of ranks by ranks with \
    the elements that each row's rank sends; a folder from MSCCL_RECORD; or uniform, zipf, hot, sparse or pair";

pub fn find(name: &str) -> Outcome<Traffic> {
    output::protect(name);
    Ok(Traffic::find(name)?)
}

/// Whether the word leaves the schedule of an uneven all-to-all to selection.
pub fn names_all_to_all(word: &str) -> bool {
    word.strip_suffix(['v', 'V']).unwrap_or(word).parse() == Ok(CollectiveKind::AllToAll)
        && !Path::new(word).is_file()
}

/// The all-to-all that `schedule` names, unless that is left to selection, and the number of ranks.
pub fn subject(
    schedule: &ScheduleArgs,
    (ranks, default_ranks): (Option<usize>, usize),
    is_selected: bool,
) -> Outcome<(Option<Algorithm>, usize)> {
    let is_selected = is_selected || names_all_to_all(&schedule.file);
    let defined = if is_selected { schedule.options.ranks()? } else { None };
    let ranks = defined.or(ranks).or(ranks::job()?.map(|job| job.ranks));
    if let Some(ranks) = ranks.filter(|it| !(1..=limits::RANKS).contains(it)) {
        return Err(Failure::Usage(format!(
            "a call has 1 to {} ranks, not {ranks}",
            limits::RANKS
        )));
    } else if is_selected {
        return Ok((None, ranks.unwrap_or(default_ranks)));
    } else if let Some(kind) = input::collective_named(&schedule.file) {
        check_all_to_all(&schedule.file, kind)?;
    }
    let algorithm = schedule.load_for(ranks)?.algorithm();
    check_all_to_all(&schedule.file, algorithm.shape().collective.kind())?;
    let ranks = algorithm.ranks();
    Ok((Some(algorithm), ranks))
}
