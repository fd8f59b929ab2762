//! The arguments that name a schedule, which commands share by flattening.

use crate::failure::Outcome;
use crate::{output, progress, report};
use msccl_algorithms::{LoadError, LoadOptions, Loaded, Stage, load_with_progress};
use msccl_compiler::{CollectiveKind, Protocol, Rank, Schedule};

/// One schedule and its options.
#[derive(clap::Args)]
pub struct ScheduleArgs {
    /// A .msccl source, MSCCL XML, a compiled plan, or the name of a built-in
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
    /// Set a parameter of a source or built-in
    #[arg(short = 'D', long = "define", value_name = "NAME=VALUE", value_parser = parse_define)]
    pub defines: Vec<(String, i64)>,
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
    let outcome = progress::during(file, |bar| {
        load_with_progress(file, options, &|stage| {
            bar.set_message(match stage {
                Stage::Reading => "reading",
                Stage::Evaluating => "evaluating",
                Stage::Lowering => "lowering",
                Stage::Verifying => "verifying",
            });
        })
    });
    match &outcome {
        Ok(loaded) => output::protect_sources(loaded.schedule.sources()),
        Err(LoadError::Rejected(rejection)) => output::protect_sources(&rejection.sources),
        Err(_) => {}
    }
    outcome
}

fn parse_define(text: &str) -> Result<(String, i64), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as ranks=8")?;
    let number = value.trim().parse().map_err(|_| format!("`{value}` is not a whole number"))?;
    Ok((name.trim().to_owned(), number))
}
