//! The command within another program, which gives it schedules from memory and gets back all that
//! it would have printed or written. The Python module works so, and cannot differ from the command.

use crate::{Cli, report};
use clap::Parser;
use msccl_algorithms::{LoadError, LoadOptions, Loaded};
use msccl_compiler::{Diagnostic, Schedule, Sources};
use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

/// Compiles and proves one schedule, under any options.
pub type Loader = Arc<dyn Fn(&LoadOptions) -> Result<Loaded, LoadError> + Send + Sync>;

/// What a command did.
#[derive(Default)]
pub struct Transcript {
    pub status: u8,
    pub output: Vec<u8>,
    pub remarks: Vec<Remark>,
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The last of the given schedules that it proved.
    pub proved: Option<Schedule>,
}

/// One message that standard error would have had.
#[derive(serde::Serialize)]
pub struct Remark {
    pub text: String,
    /// As in the JSON of `msccl check`, if the message is a diagnostic.
    pub diagnostic: Option<serde_json::Value>,
}

impl Remark {
    pub fn of(diagnostic: &Diagnostic, sources: &Sources) -> Remark {
        let json = report::to_json(std::slice::from_ref(diagnostic), sources)[0].take();
        Remark { text: report::render(diagnostic, sources, false), diagnostic: Some(json) }
    }
}

thread_local! {
    static GIVEN: RefCell<HashMap<String, Loader>> = RefCell::default();
    static TRANSCRIPT: RefCell<Option<Transcript>> = const { RefCell::new(None) };
}

/// Runs `msccl ARGUMENTS` on this thread. Where a file is expected, the keys of `given` name those schedules.
pub fn run(arguments: &[String], given: HashMap<String, Loader>) -> Transcript {
    GIVEN.set(given);
    TRANSCRIPT.set(Some(Transcript::default()));
    let words = std::iter::once("msccl").chain(arguments.iter().map(String::as_str));
    let status = match Cli::try_parse_from(words) {
        Ok(cli) => crate::run(cli.command),
        Err(error) => {
            // The rest is advice on the command line.
            crate::output::note(error.to_string().split("\n\n").next().unwrap_or_default());
            2
        }
    };
    GIVEN.take();
    Transcript { status, ..TRANSCRIPT.take().unwrap_or_default() }
}

pub(crate) fn is_active() -> bool {
    TRANSCRIPT.with_borrow(Option::is_some)
}

/// Does nothing unless the command is embedded.
pub(crate) fn record(add: impl FnOnce(&mut Transcript)) {
    TRANSCRIPT.with_borrow_mut(|transcript| transcript.as_mut().map(add));
}

pub(crate) fn given(name: &str) -> Option<Loader> {
    GIVEN.with_borrow(|given| given.get(name).cloned())
}
