//! The log, whose level NCCL_DEBUG sets and which NCCL_DEBUG_FILE redirects.

use msccl_base::fork::PerProcess;
use msccl_base::{host, lock, variables};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Silent,
    /// What a user would otherwise never learn, since no call's result tells of it.
    #[default]
    Notice,
    Warn,
    Info,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    level: Level,
    file: Option<String>,
    /// The name of the communicator that writes, once its ranks have agreed on one.
    pub communicator: Option<String>,
}

fn from_env() -> Log {
    Log::from_vars(variables::get)
}

/// Logs a warning that belongs to no rank, if the environment asks for warnings.
pub fn log_warning(message: impl Display) {
    from_env().write(Level::Warn, "-", message);
}

/// As [`log_warning`], but once in a process: for a wish that is accepted and has no effect.
pub fn log_unused(message: impl Display) {
    from_env().unused(message);
}

impl Log {
    /// No value is an error, since NCCL takes any.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Self {
        let word = var("NCCL_DEBUG").unwrap_or_default();
        let level = match word.trim().to_ascii_uppercase().as_str() {
            "NONE" | "OFF" | "0" => Some(Level::Silent),
            "" | "VERSION" => Some(Level::Notice),
            "WARN" | "WARNING" | "ERROR" => Some(Level::Warn),
            "INFO" | "ABORT" | "TRACE" | "DEBUG" => Some(Level::Info),
            _ => None,
        };
        let file = var("NCCL_DEBUG_FILE").map(|path| {
            path.replace("%h", &host::name()).replace("%p", &std::process::id().to_string())
        });
        let mut log = Log { level: level.unwrap_or(Level::Warn), file, communicator: None };
        if let Some((cause, path)) =
            log.open().err().and_then(|cause| Some((cause, log.file.take()?)))
        {
            log.unhonoured(format_args!(
                "NCCL_DEBUG_FILE: cannot open `{path}`: {cause}; the log goes to standard error"
            ));
        }
        if level.is_none() {
            log.unhonoured(format_args!("NCCL_DEBUG: `{word}` is not NONE, VERSION, WARN, INFO or TRACE; it is taken for WARN"));
        }
        log
    }

    pub fn shows_info(&self) -> bool {
        self.level >= Level::Info
    }

    pub fn info(&self, rank: usize, message: impl Display) {
        self.write(Level::Info, rank, message);
    }

    pub fn warn(&self, rank: usize, message: impl Display) {
        self.write(Level::Warn, rank, message);
    }

    /// A warning that shows by default.
    pub fn notice(&self, rank: usize, message: impl Display) {
        self.write(Level::Notice, rank, message);
    }

    /// The last words of a process, which no setting silences. They go to standard error too.
    pub fn fatal(&self, rank: usize, message: impl Display) {
        for file in self.file.iter().cloned().map(Some).chain([None]) {
            Log { file, ..self.clone() }.write(Level::Silent, rank, &message);
        }
    }

    /// Says once in a process, by default, that a setting is not obeyed.
    pub fn unhonoured(&self, message: impl Display) {
        self.write_once(Level::Notice, message);
    }

    /// Says once in a process that a setting has nothing to act on here.
    pub fn unused(&self, message: impl Display) {
        self.write_once(Level::Warn, message);
    }

    fn write_once(&self, level: Level, message: impl Display) {
        type Said = BTreeSet<(Option<String>, String)>;
        static SAID: PerProcess<Mutex<Said>> = PerProcess::new();
        if self.level >= level && lock(SAID.get()).insert((self.file.clone(), message.to_string()))
        {
            self.write(level, "-", message);
        }
    }

    fn open(&self) -> std::io::Result<Box<dyn Write>> {
        Ok(match &self.file {
            Some(path) => Box::new(std::fs::File::options().create(true).append(true).open(path)?),
            None => Box::new(std::io::stderr()),
        })
    }

    fn write(&self, level: Level, rank: impl Display, message: impl Display) {
        if self.level >= level {
            let (host, process) = (host::name(), std::process::id());
            let communicator =
                self.communicator.as_ref().map(|name| format!(" comm {name}")).unwrap_or_default();
            let word = if level == Level::Info { "INFO" } else { "WARN" };
            // One write keeps the lines of different ranks apart. A lost line must not fail a call.
            let line = format!("{host}:{process}{communicator} [{rank}] MSCCL {word} {message}\n");
            let _ = self.open().and_then(|mut out| out.write_all(line.as_bytes()));
        }
    }
}
