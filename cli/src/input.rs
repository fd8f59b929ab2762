//! The arguments that name a schedule, which commands share by flattening.

use crate::failure::Outcome;
use crate::{embedded, output, progress, report};
use msccl_algorithms::{
    Argument, LoadError, LoadOptions, Loaded, Stage, import, load_text, load_with_progress,
};
use msccl_compiler::{CollectiveKind, Protocol, Rank, Schedule, limits};
use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

/// The file name that stands for standard input, and what messages call it.
pub const STDIN: &str = "-";
pub const STDIN_NAME: &str = "<stdin>";

/// One schedule and its options.
#[derive(clap::Args)]
pub struct ScheduleArgs {
    /// A .msccl source, MSCCL XML, a compiled plan, the name of a built-in, or - for standard input
    pub file: String,
    #[command(flatten)]
    pub options: LoadArgs,
}

impl ScheduleArgs {
    /// The proved schedule, for this many ranks if given. Its warnings go to standard error.
    pub fn load_for(&self, ranks: Option<usize>) -> Outcome<Schedule> {
        self.load_with(&LoadOptions { ranks, ..self.options.to_options() })
    }

    /// As [`Self::load_for`], for a command that adds to the options.
    pub fn load_with(&self, options: &LoadOptions) -> Outcome<Schedule> {
        let Loaded { schedule, warnings } = load(&self.file, options)?;
        report::show(&warnings, schedule.sources());
        Ok(schedule)
    }
}

#[derive(clap::Args)]
pub struct LoadArgs {
    /// Set a parameter of a source or built-in, to a number or a list such as 0,2,1
    #[arg(short = 'D', long = "define", value_name = "NAME=VALUE", value_parser = parse_define)]
    pub defines: Vec<(String, Argument)>,
    /// State what an XML file computes, in place of its `coll`
    #[arg(long, value_name = "NAME")]
    pub collective: Option<CollectiveKind>,
    /// The root of a broadcast, reduce, gather or scatter
    #[arg(long, value_name = "RANK")]
    pub root: Option<u16>,
    /// Cut each chunk in this many parts, each with blocks and channels of its own
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub instances: Option<u16>,
    /// LL, LL128 or Simple, in place of the schedule's own
    #[arg(long)]
    pub protocol: Option<Protocol>,
}

impl LoadArgs {
    pub fn to_options(&self) -> LoadOptions {
        LoadOptions {
            defines: self.defines.clone(),
            collective: self.collective,
            root: self.root.map(Rank),
            instances: self.instances,
            protocol: self.protocol,
            ..LoadOptions::default()
        }
    }
}

/// Loads a schedule, with progress on a terminal. It prints no diagnostics.
pub fn load(file: &str, options: &LoadOptions) -> Result<Loaded, LoadError> {
    if let Some(load) = embedded::given(file) {
        let loaded = load(options)?;
        embedded::record(|it| it.proved = Some(loaded.schedule.clone()));
        return Ok(loaded);
    }
    let outcome = progress::during(file, |bar| {
        let progress = |stage| {
            bar.set_message(match stage {
                Stage::Reading => "reading",
                Stage::Evaluating => "evaluating",
                Stage::Lowering => "lowering",
                Stage::Verifying => "verifying",
            });
        };
        match file {
            STDIN => load_text(STDIN_NAME, standard_input()?, options, &import, &progress),
            _ => load_with_progress(file, options, &progress),
        }
    });
    match &outcome {
        Ok(loaded) => output::protect_sources(loaded.schedule.sources()),
        Err(LoadError::Rejected(rejection)) => output::protect_sources(&rejection.sources),
        Err(_) => {}
    }
    outcome
}

/// It is kept, since a command may load one schedule for several rank counts.
fn standard_input() -> Result<Arc<str>, LoadError> {
    static TEXT: OnceLock<Arc<str>> = OnceLock::new();
    if let Some(text) = TEXT.get() {
        return Ok(Arc::clone(text));
    }
    output::protect("/dev/stdin");
    let bytes = read_bytes(STDIN, limits::FILE_BYTES)?;
    Ok(Arc::clone(TEXT.get_or_init(|| encoding_rs::UTF_8.decode(&bytes).0.into())))
}

/// A file or standard input, if it has at most `limit` bytes.
pub fn read_bytes(file: &str, limit: u64) -> Result<Vec<u8>, LoadError> {
    let read = || {
        let source: Box<dyn Read> = if file == STDIN {
            Box::new(io::stdin())
        } else {
            Box::new(std::fs::File::open(file)?)
        };
        let mut bytes = Vec::new();
        if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
            return Err(io::Error::other(format!("it is past the limit of {limit} bytes")));
        }
        Ok(bytes)
    };
    read().map_err(|cause| LoadError::Unreadable { path: file.to_owned(), cause })
}

fn parse_define(text: &str) -> Result<(String, Argument), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as ranks=8")?;
    Ok((name.trim().to_owned(), value.parse()?))
}
