//! `msccl fmt`.

use crate::failure::{Failure, Outcome};
use crate::{input, output};
use msccl_dsl::limits;
use std::path::Path;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl fmt my_ring.msccl
  msccl fmt --check *.msccl")]
pub struct Args {
    /// .msccl sources to rewrite; `-` goes from standard input to standard output
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    /// Change nothing: print what would change, and exit with status 1 if anything would
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args) -> Outcome {
    let statuses =
        args.files.iter().map(|file| format(file, args.check).err().map_or(0, |it| it.report()));
    match statuses.max().unwrap_or(0) {
        0 => Ok(()),
        status => Err(Failure::Reported(status)),
    }
}

fn format(file: &str, check: bool) -> Outcome {
    let bytes = input::read_bytes(file, limits::SOURCE_BYTES as u64)?;
    // A character that cannot be decoded would be lost from its comment.
    let (text, _, is_lossy) = encoding_rs::UTF_8.decode(&bytes);
    let name = if file == input::STDIN { input::STDIN_NAME } else { file };
    if is_lossy {
        return Err(Failure::Usage(format!("`{name}` is not UTF-8; save it as that first")));
    }
    let formatted = msccl::format_source(name, &text)?;
    if file == input::STDIN && !check {
        output::to_stdout(|out| out.write_all(formatted.as_bytes()))
    } else if formatted.as_bytes() == bytes {
        Ok(())
    } else if check {
        output::diff((name, &text), (name, &formatted))?;
        output::note(format_args!("{name}: not formatted"));
        Err(Failure::Reported(1))
    } else {
        output::to_file(Path::new(file), |out| out.write_all(formatted.as_bytes()))
    }
}
