//! Standard output, standard error, and files that are written whole or not at all.

mod file;

pub use file::{check_free, protect, protect_sources, to_file};

use crate::embedded::{self, Remark};
use crate::failure::{Failure, Outcome};
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

const BUFFER_BYTES: usize = 1 << 16;

/// A line on standard error. If that is closed, there is nobody left to tell.
pub fn note(line: impl Display) {
    if embedded::is_active() {
        let remark = Remark { text: line.to_string(), diagnostic: None };
        return embedded::record(|it| it.remarks.push(remark));
    }
    let _ = writeln!(io::stderr(), "{line}");
}

/// Streams to standard output. A reader that stops early, as `head` does, is no failure.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome {
    if embedded::is_active() {
        let bytes = to_memory(write)?;
        embedded::record(|it| it.output.extend(bytes));
        return Ok(());
    }
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Usage(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

fn to_memory(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&mut bytes).map_err(|error| Failure::Failed(error.to_string()))?;
    Ok(bytes)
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

/// Columns that are each as wide as their widest cell.
pub fn table(out: &mut dyn Write, rows: &[impl AsRef<[String]>]) -> io::Result<()> {
    let cells = |column| rows.iter().filter_map(move |row| row.as_ref().get(column));
    let width = |column: usize| cells(column).map(|cell: &String| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    rows.iter().try_for_each(|row| {
        let padded =
            row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", padded.collect::<String>().trim_end())
    })
}
