//! `msccl synth`.

mod report;

use crate::failure::{Failure, Outcome};
use crate::simulate::{Sizes, parse_sizes};
use crate::topology::{self, Machine};
use crate::{output, progress, size};
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank};
use msccl_synthesis::{Choice, DEFAULT_CHUNKS, Error, Request};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl synth allgather --topology mi250:2 --bytes 256M -o allgather.msccl
  msccl synth allreduce --bytes 1K..1G -o schedules")]
pub struct Args {
    /// allgather, reducescatter, allreduce, alltoall, broadcast or reduce
    collective: CollectiveKind,
    #[arg(long, value_name = "T", help = format!("{} [default: this machine]", topology::HELP))]
    topology: Option<String>,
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
    #[arg(long, value_name = "N", default_value_t = NonZero::new(DEFAULT_CHUNKS).unwrap())]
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

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    seconds.ok_or_else(|| format!("`{text}` is not a number of seconds"))
}

pub fn run(args: &Args) -> Outcome {
    let deadline = args.time_limit.and_then(|limit| Instant::now().checked_add(limit));
    let (kind, sizes) = (args.collective, &args.bytes.0);
    if args.root.is_some() && !kind.is_rooted() {
        return Err(Failure::Usage(format!("a root was given, but {kind} has none")));
    }
    let collective = Collective::standard(kind, Rank(args.root.unwrap_or(0)));
    let collective = collective.ok_or(Error::Unsupported(kind))?;
    let machine = args.topology.as_deref().map_or_else(Machine::here, Machine::find)?;
    let topology = machine.whole().map_err(Failure::Usage)?;
    let to_folder = sizes.len() > 1 || args.output.is_dir();
    if to_folder
        && (args.output.is_file() || args.output.extension().is_some_and(|it| it == "msccl"))
    {
        let output = args.output.display();
        return Err(Failure::Usage(format!(
            "several sizes need a folder, and `{output}` names a file"
        )));
    }
    output::check_free(&args.output)?;

    let request = Request {
        placement: if args.in_place { Placement::InPlace } else { Placement::OutOfPlace },
        most_chunks: args.max_chunks.get(),
        most_hops: args.max_hops,
        deadline,
        ..Request::new(&topology, collective)
    };
    let choices = progress::during(kind.name(), |bar| {
        let progress = &|stage: &str| bar.set_message(stage.to_owned());
        msccl_synthesis::synthesise(&Request { progress, ..request.clone() }, sizes)
    })?;
    if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
        output::note("note: the time limit was reached, so a longer search may find better");
    }
    if !request.fits_a_table() {
        output::note(
            "note: the machine is too large for a table of routes, so only built-ins competed",
        );
    }
    let stem = match request.collective.root() {
        Some(root) => format!("{kind}_root{root}_synth"),
        None => format!("{kind}_synth"),
    };
    let files = if to_folder {
        write_folder(&args.output, &stem, &choices)?
    } else {
        write(&args.output, &stem, &choices[0])?;
        vec![args.output.clone()]
    };
    report::print(&request, &machine, &choices, &files, args.json)
}

fn write(path: &Path, name: &str, choice: &Choice) -> Outcome {
    output::to_file(path, |out| out.write_all(choice.source.text(name, choice.sizes).as_bytes()))
}

/// Names each file and its algorithm after the first size that it was chosen for.
fn write_folder(folder: &Path, stem: &str, choices: &[Choice]) -> Outcome<Vec<PathBuf>> {
    let unusable = |cause| Failure::Usage(format!("cannot write `{}`: {cause}", folder.display()));
    std::fs::create_dir_all(folder).map_err(unusable)?;
    let mut files = Vec::new();
    for choice in choices {
        let name = format!("{stem}_{}", size::format(choice.calls[0].bytes));
        let file = folder.join(format!("{name}.msccl"));
        write(&file, &name, choice)?;
        files.push(file);
    }
    // A person may have edited what an earlier run left, so it is not deleted.
    for entry in folder.read_dir().map_err(unusable)?.flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if name.starts_with(stem) && name.ends_with(".msccl") && !files.contains(&path) {
            let path = path.display();
            output::note(format_args!(
                "warning: `{path}` is from an earlier run, and may take calls from the new files"
            ));
        }
    }
    Ok(files)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Rejected(_) => Failure::Failed(error.to_string()),
            _ => Failure::Usage(error.to_string()),
        }
    }
}
