//! The arguments that name a schedule or a collective, which commands share by flattening.

use crate::failure::{Failure, Outcome};
use crate::{output, progress};
use msccl::{Argument, Call, CollectiveKind, Error, Protocol, Schedule, Source, Stage};
use msccl_compiler::limits;
use std::io::{self, Read};
use std::path::Path;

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
        self.options.load(&self.file, |source| source.for_ranks(ranks).load())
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
    /// What `prove` makes of the file with these options. Its warnings go to standard error.
    pub fn load(
        &self,
        file: &str,
        prove: impl FnOnce(Source) -> msccl::Result<Schedule>,
    ) -> Outcome<Schedule> {
        let schedule = self.load_silently(file, prove)?;
        output::diagnostics(&schedule.warnings());
        Ok(schedule)
    }

    /// As [`Self::load`], but it shows only its progress. No output may replace a file that it read.
    pub fn load_silently(
        &self,
        file: &str,
        prove: impl FnOnce(Source) -> msccl::Result<Schedule>,
    ) -> msccl::Result<Schedule> {
        let outcome = progress::during(file, |bar| {
            bar.set_message(stage_name(Stage::Reading));
            let (source, bar) = (self.apply(open(file)?), bar.clone());
            prove(source.on_progress(move |stage| bar.set_message(stage_name(stage))))
        });
        match &outcome {
            Ok(schedule) => schedule.files().for_each(output::protect),
            Err(Error::Rejected(rejection)) => rejection.files().for_each(output::protect),
            Err(_) => {}
        }
        outcome
    }

    fn apply(&self, source: Source) -> Source {
        let source =
            self.defines.iter().fold(source, |it, (name, value)| it.define(name, value.clone()));
        source
            .collective(self.collective)
            .root(self.root)
            .instances(self.instances)
            .protocol(self.protocol)
    }

    /// A call that leaves its schedule to selection.
    pub fn collective_call(&self, kind: CollectiveKind) -> Outcome<Call> {
        Ok(Call::rooted(kind, self.ranks()?, self.root.unwrap_or(0)).protocol(self.protocol))
    }

    /// The rank count that `-D` asks of a collective. Selection settles all else about its schedule.
    pub fn ranks(&self) -> Outcome<Option<usize>> {
        let count = |(name, value): &(String, Argument)| {
            usize::try_from(value.number()?).ok().filter(|&it| name == "ranks" && it > 0)
        };
        let counts: Option<Vec<_>> = self.defines.iter().map(count).collect();
        match counts.filter(|_| self.instances.is_none() && self.collective.is_none()) {
            Some(counts) => Ok(counts.last().copied()),
            None => Err(Failure::Usage(
                "a collective takes -D ranks=N, with N above 0, and no other -D, --instances or \
                 --collective; for those, name a schedule"
                    .into(),
            )),
        }
    }
}

/// The collective that an argument names in place of a schedule. A file of that name wins.
pub fn collective_named(argument: &str) -> Option<CollectiveKind> {
    let kind = argument.parse().ok().filter(|it| *it != CollectiveKind::Custom)?;
    (!Path::new(argument).is_file()).then_some(kind)
}

fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Reading => "reading",
        Stage::Evaluating => "evaluating",
        Stage::Lowering => "lowering",
        Stage::Verifying => "verifying",
    }
}

fn open(file: &str) -> msccl::Result<Source> {
    if file != STDIN {
        return Source::open(file);
    }
    output::protect("/dev/stdin");
    let bytes = read_bytes(STDIN, limits::FILE_BYTES)?;
    Ok(Source::from_text(STDIN_NAME, &encoding_rs::UTF_8.decode(&bytes).0))
}

/// A file or standard input, if it has at most `limit` bytes.
pub fn read_bytes(file: &str, limit: u64) -> msccl::Result<Vec<u8>> {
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
    read().map_err(|cause| Error::Unreadable { path: file.to_owned(), cause })
}

fn parse_define(text: &str) -> Result<(String, Argument), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as ranks=8")?;
    Ok((name.trim().to_owned(), value.parse()?))
}
