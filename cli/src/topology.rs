//! `msccl topology`.

use crate::failure::Outcome;
use crate::{machine, output};
use msccl::Description;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl topology
  msccl topology -o this_machine.toml
  msccl topology dgx1 --json")]
pub struct Args {
    /// The machine to show, in place of MSCCL_TOPOLOGY's or else this one
    #[arg(value_name = "T", long_help = machine::HELP)]
    topology: Option<String>,
    /// Write it as a TOML description, in place of the matrix
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print its parts, links and paths as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    if args.topology.is_none() && args.output.is_none() {
        let description = Description::here()?;
        output::remarks("note", &description.notes());
        return output::report(&description, args.json);
    }
    let machine = machine::find_or_here(args.topology.as_deref())?;
    if let Some(path) = &args.output {
        let text = machine.to_toml()?;
        output::to_file(path, |out| out.write_all(text.as_bytes()))?;
    }
    if args.json || args.output.is_none() {
        output::report(&machine.describe()?, args.json)?;
    }
    Ok(())
}
