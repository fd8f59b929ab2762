//! `msccl compile`.

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::{output, progress};
use msccl::{Emit, Form, Format, Placement, Target};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl compile allreduce_ring -D ranks=4 --form direct
  msccl compile my_ring.msccl -o my_ring.plan --emit short --check
  msccl compile my_ring.msccl --target rccl -o my_ring.xml")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// What to write [default: by OUT's extension, or else plan]
    #[arg(long, value_enum)]
    emit: Option<FormatName>,
    /// The same as --emit json
    #[arg(long, conflicts_with = "emit")]
    json: bool,
    /// The runtime to write XML for: native, rccl, azure or msccl [default: native]
    #[arg(long)]
    target: Option<Target>,
    /// Keep only the program for in-place calls
    #[arg(long)]
    in_place: bool,
    /// Keep only the program for out-of-place calls
    #[arg(long, conflicts_with = "in_place")]
    out_of_place: bool,
    /// Write the program in this form: written, staged or direct
    #[arg(long)]
    form: Option<Form>,
    /// Leave out the listing's summary of the optimised forms
    #[arg(long, conflicts_with = "form")]
    no_optimize: bool,
    /// Write nothing, and fail with a diff if OUT is not what would be written
    #[arg(long, requires = "output")]
    check: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FormatName {
    /// A listing, to read and to diff
    Plan,
    /// A listing with like ranks once, for snapshots
    Short,
    /// A plan that every command loads
    Json,
    /// MSCCL XML
    Xml,
}

pub fn run(args: &Args) -> Outcome {
    let (format, ScheduleArgs { file, options }) = (args.format()?, &args.schedule);
    let target = if let Format::Xml(target) = format { Some(target) } else { None };
    let schedule = options
        .load(file, |source| source.for_placement(args.placement()).for_target(target).load())?;
    let form = args.no_optimize.then_some(Form::Written).or(args.form);
    let artifact = progress::during(file, |bar| {
        bar.set_message(if target.is_some() { "converting to XML" } else { "optimising" });
        schedule.emit(&Emit::new(format).form(form).placement(args.placement()))
    })?;
    output::diagnostics(&artifact.warnings);
    match &args.output {
        None => output::to_stdout(|out| artifact.write_to(out)),
        Some(path) if args.check => compare(path, &artifact.text()),
        Some(path) => progress::during(file, |bar| {
            bar.set_message("writing");
            output::to_file(path, |out| artifact.write_to(out))
        }),
    }
}

impl Args {
    fn format(&self) -> Outcome<Format> {
        let extension = self.output.as_deref().and_then(Path::extension).unwrap_or_default();
        if extension.eq_ignore_ascii_case("msccl")
            && self.emit.is_none_or(|it| matches!(it, FormatName::Plan | FormatName::Short))
            && !self.json
            && self.target.is_none()
        {
            let message = "cannot write a listing to a .msccl file, which holds a source; name the output \
                .json or .xml for a file that loads, or .plan for a listing to read";
            return Err(Failure::Usage(message.to_owned()));
        }
        let emit = match self.emit {
            Some(emit) => emit,
            None if self.json => FormatName::Json,
            None if self.target.is_some() || extension.eq_ignore_ascii_case("xml") => {
                FormatName::Xml
            }
            None if extension.eq_ignore_ascii_case("json") => FormatName::Json,
            None => FormatName::Plan,
        };
        if self.target.is_some_and(|target| target != Target::Native) && emit != FormatName::Xml {
            return Err(Failure::Usage("--target applies to --emit xml only".to_owned()));
        }
        Ok(match emit {
            FormatName::Plan => Format::Listing,
            FormatName::Short => Format::ShortListing,
            FormatName::Json => Format::Json,
            FormatName::Xml => Format::Xml(self.target.unwrap_or_default()),
        })
    }

    fn placement(&self) -> Option<Placement> {
        let out_of_place = self.out_of_place.then_some(Placement::OutOfPlace);
        self.in_place.then_some(Placement::InPlace).or(out_of_place)
    }
}

fn compare(path: &Path, fresh: &str) -> Outcome {
    let name = path.display().to_string();
    let stored = std::fs::read_to_string(path).map_err(|error| {
        Failure::Usage(format!("cannot read `{name}`: {error}; run without --check to write it"))
    })?;
    // Git and editors on Windows change these, and the plan stays the same.
    let stored = stored.trim_start_matches('\u{feff}').trim_end().replace("\r\n", "\n") + "\n";
    if stored == fresh {
        return Ok(());
    }
    output::diff((&name, &stored), ("compiled now", fresh))?;
    Err(Failure::Failed(format!("`{name}` differs; run without --check to update it")))
}
