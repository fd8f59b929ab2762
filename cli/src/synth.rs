//! `msccl synth`.

use crate::failure::{Failure, Outcome};
use crate::simulate::{Sizes, parse_sizes};
use crate::{machine, output, progress};
use msccl::{CollectiveKind, Goal};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl synth allgather --topology mi250:2 --bytes 256M -o allgather.msccl
  msccl synth allreduce --bytes 1K..1G -o schedules")]
pub struct Args {
    /// allgather, reducescatter, allreduce, alltoall, broadcast or reduce
    collective: CollectiveKind,
    #[arg(long, value_name = "T", help = format!("{} [default: this machine]", machine::HELP))]
    topology: Option<String>,
    #[command(flatten)]
    group: machine::GroupArgs,
    /// The size of a rank's larger buffer; or several, as 1K,1M; or a range to double through, as 1K..1G
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes)]
    bytes: Sizes,
    /// The source to write; for several sizes, a folder, which gets a file for each stretch of them
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The root of a broadcast or reduce [default: 0]
    #[arg(long, value_name = "RANK")]
    root: Option<u16>,
    /// Choose by the times of calls whose input and output share memory
    #[arg(long)]
    in_place: bool,
    /// The most chunks that a rank's share is cut in
    #[arg(long, value_name = "N", default_value_t = NonZero::new(Goal::DEFAULT_CHUNKS).unwrap())]
    max_chunks: NonZero<usize>,
    /// The most messages on the way of any chunk
    #[arg(long, value_name = "N")]
    max_hops: Option<usize>,
    /// Stop searching after this long, and take the best so far
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    time_limit: Option<Duration>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    seconds.ok_or_else(|| format!("`{text}` is not a number of seconds"))
}

pub fn run(args: &Args) -> Outcome {
    let mut goal = Goal::new(args.collective, &args.bytes.0[..]);
    (goal.root, goal.in_place, goal.time_limit) = (args.root, args.in_place, args.time_limit);
    (goal.max_chunks, goal.max_hops) = (args.max_chunks.get(), args.max_hops);
    let machine = args.group.of(machine::find_or_here(args.topology.as_deref())?)?;
    let machine = machine.with_environment()?;
    let to_folder = goal.sizes.len() > 1 || args.output.is_dir();
    if to_folder
        && (args.output.is_file() || args.output.extension().is_some_and(|it| it == "msccl"))
    {
        let output = args.output.display();
        return Err(Failure::Usage(format!(
            "several sizes need a folder, and `{output}` names a file"
        )));
    }
    output::check_free(&args.output)?;
    goal.for_folder = to_folder;

    let mut synthesis = progress::during(goal.collective.name(), |bar| {
        machine.synthesise_with_progress(&goal, &|stage| bar.set_message(stage.to_owned()))
    })?;
    output::remarks("note", &synthesis.notes);
    if to_folder {
        output::to_folder(&args.output, &synthesis.files, &synthesis.stem)?;
    } else {
        output::to_file(&args.output, |out| out.write_all(synthesis.files[0].text.as_bytes()))?;
    }
    for result in &mut synthesis.results {
        let path = if to_folder { args.output.join(&result.file) } else { args.output.clone() };
        result.file = path.display().to_string();
    }
    output::report(&synthesis, args.json)
}
