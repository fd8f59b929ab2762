//! Standard output, standard error, and files that are written whole or not at all.

mod diff;
mod file;
mod folder;

pub use diff::diff;
pub use file::{check_free, protect, to_file};
pub use folder::to_folder;

use crate::failure::{Failure, Outcome};
use msccl::Diagnostic;
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};

const BUFFER_BYTES: usize = 1 << 16;

/// A line on standard error. If that is closed, there is nobody left to tell.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// On standard error, each line after its kind, which is `note` or `warning`.
pub fn remarks(kind: &str, lines: &[String]) {
    lines.iter().for_each(|line| note(format_args!("{kind}: {line}")));
}

/// On standard error. Only a terminal gets colour and wrapped lines.
pub fn diagnostics(diagnostics: &[Diagnostic]) {
    let colour = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    for diagnostic in diagnostics {
        match io::stderr().is_terminal() {
            true => note(diagnostic.for_terminal(colour)),
            false => note(diagnostic),
        }
    }
}

/// Streams to standard output. A reader that stops early, as `head` does, is no failure.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Usage(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn line(line: impl Display) -> Outcome {
    to_stdout(|out| writeln!(out, "{line}"))
}

pub fn json(value: &impl Serialize) -> Outcome {
    to_stdout(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// One of the library's reports, for programs or for people.
pub fn report(report: &(impl Serialize + Display), as_json: bool) -> Outcome {
    if as_json { json(report) } else { to_stdout(|out| write!(out, "{report}")) }
}

/// Columns that are each as wide as their widest cell.
pub fn table(out: &mut dyn Write, rows: &[impl AsRef<[String]>]) -> io::Result<()> {
    out.write_all(msccl::internal::table(rows).as_bytes())
}
