//! What a `--check` prints when a file is not what would be written.

use crate::failure::Outcome;
use std::time::Duration;

/// A longer diff is for a diff tool.
const LINES_SHOWN: usize = 200;
/// Finding the shortest diff takes time in the square of the changed lines. After this long, the
/// diff is still right but no longer the shortest.
const EFFORT: Duration = Duration::from_millis(500);

/// A unified diff on standard output. Each side is a name and a text.
pub fn diff((old_name, old): (&str, &str), (new_name, new): (&str, &str)) -> Outcome {
    let diff = similar::TextDiff::configure().timeout(EFFORT).diff_lines(old, new);
    let diff = diff.unified_diff().header(old_name, new_name).to_string();
    super::to_stdout(|out| {
        let mut lines = diff.lines();
        lines.by_ref().take(LINES_SHOWN).try_for_each(|line| writeln!(out, "{line}"))?;
        match lines.count() {
            0 => Ok(()),
            more => writeln!(out, "... and {more} more lines"),
        }
    })
}
