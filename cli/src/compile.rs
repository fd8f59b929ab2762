//! `msccl compile`.

mod forms;

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::{output, progress, report};
use msccl_algorithms::LoadOptions;
use msccl_compiler::xml::{self, Target};
use msccl_compiler::{Form, Placement, Schedule, Verified, plan};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A longer diff is for a diff tool.
const DIFF_LINES: usize = 200;
/// After this long, the diff is still right but no longer the shortest.
const DIFF_EFFORT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl compile allreduce_ring -D ranks=4 --form direct
  msccl compile my_ring.msccl -o my_ring.plan --check
  msccl compile my_ring.msccl --target rccl -o my_ring.xml")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// What to write [default: by OUT's extension, or else plan]
    #[arg(long, value_enum)]
    emit: Option<Emit>,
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
enum Emit {
    /// A listing, to read and to diff
    Plan,
    /// A plan that every command loads
    Json,
    /// MSCCL XML
    Xml,
}

enum Artifact<'a> {
    /// With the text that ends it.
    Listing(&'a [Verified], String),
    Json(&'a [Verified]),
    Xml(String),
}

impl Artifact<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Artifact::Listing(proofs, end) => write!(out, "{}{end}", plan::listing(proofs)),
            Artifact::Json(proofs) => plan::write_json(out, proofs),
            Artifact::Xml(text) => out.write_all(text.as_bytes()),
        }
    }
}

pub fn run(args: &Args) -> Outcome {
    let emit = args.emit()?;
    let schedule = args.schedule.load_with(&LoadOptions {
        placement: args.placement(),
        block_budget: (emit == Emit::Xml).then(|| args.target.unwrap_or_default().block_limit()),
        ..args.schedule.options.to_options()
    })?;
    let proofs = &args.in_form(&schedule)?;
    let artifact = match emit {
        Emit::Plan if args.no_optimize || args.form.is_some() => {
            Artifact::Listing(proofs, String::new())
        }
        Emit::Plan => Artifact::Listing(proofs, forms::summary(proofs)),
        Emit::Json => Artifact::Json(proofs),
        Emit::Xml => Artifact::Xml(args.xml(&schedule, proofs)?),
    };
    match &args.output {
        None => output::to_stdout(|out| artifact.write(out)),
        Some(path) if args.check => compare(path, &artifact),
        Some(path) => progress::during(&args.schedule.file, |bar| {
            bar.set_message("writing");
            output::to_file(path, |out| artifact.write(out))
        }),
    }
}

impl Args {
    fn emit(&self) -> Outcome<Emit> {
        let extension = self.output.as_deref().and_then(Path::extension).unwrap_or_default();
        if extension.eq_ignore_ascii_case("msccl")
            && self.emit.is_none_or(|it| it == Emit::Plan)
            && !self.json
            && self.target.is_none()
        {
            let message = "cannot write a listing to a .msccl file, which holds a source; name the output \
                .json or .xml for a file that loads, or .plan for a listing to read";
            return Err(Failure::Usage(message.to_owned()));
        }
        let emit = match self.emit {
            Some(emit) => emit,
            None if self.json => Emit::Json,
            None if self.target.is_some() || extension.eq_ignore_ascii_case("xml") => Emit::Xml,
            None if extension.eq_ignore_ascii_case("json") => Emit::Json,
            None => Emit::Plan,
        };
        if self.target.is_some_and(|target| target != Target::Native) && emit != Emit::Xml {
            return Err(Failure::Usage("--target applies to --emit xml only".to_owned()));
        }
        if emit == Emit::Xml && self.form.is_some_and(|form| form != Form::Written) {
            return Err(Failure::Usage("MSCCL XML holds only --form written".to_owned()));
        }
        Ok(emit)
    }

    fn placement(&self) -> Option<Placement> {
        let out_of_place = self.out_of_place.then_some(Placement::OutOfPlace);
        self.in_place.then_some(Placement::InPlace).or(out_of_place)
    }

    fn proofs<'a>(&self, schedule: &'a Schedule) -> Outcome<&'a [Verified]> {
        let Some(placement) = self.placement() else { return Ok(schedule.proofs()) };
        schedule.for_placement(placement).map(std::slice::from_ref).ok_or_else(|| {
            Failure::Usage(format!("`{}` serves no {placement} calls", self.schedule.file))
        })
    }

    fn in_form(&self, schedule: &Schedule) -> Outcome<Vec<Verified>> {
        let proofs = self.proofs(schedule)?;
        let rewritten = progress::during(&self.schedule.file, |bar| {
            bar.set_message("optimising");
            forms::rewrite(proofs, self.form.unwrap_or(Form::Written))
        });
        rewritten.map_err(|faults| {
            report::show(&faults, schedule.sources());
            Failure::Reported(1)
        })
    }

    fn xml(&self, schedule: &Schedule, proofs: &[Verified]) -> Outcome<String> {
        let written = progress::during(&self.schedule.file, |bar| {
            bar.set_message("converting to XML");
            xml::write(proofs, self.target.unwrap_or_default())
        });
        let (Ok((_, diagnostics)) | Err(diagnostics)) = &written;
        report::show(diagnostics, schedule.sources());
        written.map(|(text, _)| text).map_err(|_| Failure::Reported(1))
    }
}

fn compare(path: &Path, artifact: &Artifact<'_>) -> Outcome {
    let name = path.display().to_string();
    let stored = std::fs::read_to_string(path).map_err(|error| {
        Failure::Usage(format!("cannot read `{name}`: {error}; run without --check to write it"))
    })?;
    // Git and editors on Windows change these, and the plan stays the same.
    let stored = stored.trim_start_matches('\u{feff}').trim_end().replace("\r\n", "\n") + "\n";
    let mut fresh = Vec::new();
    artifact.write(&mut fresh).map_err(|error| Failure::Failed(error.to_string()))?;
    let fresh = String::from_utf8_lossy(&fresh);
    if stored == fresh {
        return Ok(());
    }
    let diff = similar::TextDiff::configure().timeout(DIFF_EFFORT).diff_lines(&*stored, &*fresh);
    let diff = diff.unified_diff().header(&name, "compiled now").to_string();
    output::to_stdout(|out| {
        let mut lines = diff.lines();
        lines.by_ref().take(DIFF_LINES).try_for_each(|line| writeln!(out, "{line}"))?;
        match lines.count() {
            0 => Ok(()),
            more => writeln!(out, "... and {more} more lines"),
        }
    })?;
    Err(Failure::Failed(format!("`{name}` differs; run without --check to update it")))
}
