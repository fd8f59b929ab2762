//! The log that NCCL_DEBUG turns on and NCCL_DEBUG_FILE redirects.

use crate::{Error, Result};
use std::fmt::Display;
use std::io::Write;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    #[default]
    Silent,
    Warn,
    Info,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    level: Level,
    file: Option<String>,
}

/// Logs a warning that belongs to no rank, if the environment asks for warnings.
#[doc(hidden)]
pub fn log_warning(message: impl Display) {
    let log = Log::from_vars(|name| std::env::var(name).ok().filter(|it| !it.trim().is_empty()));
    // Whoever set these variables wrongly wanted a log, and this may be what tells them.
    log.unwrap_or(Log { level: Level::Warn, file: None }).write(Level::Warn, "WARN", "-", message);
}

impl Log {
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let level = match var("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase().as_str() {
            "" | "NONE" | "VERSION" => Level::Silent,
            "WARN" => Level::Warn,
            "INFO" | "ABORT" | "TRACE" => Level::Info,
            other => {
                return Err(Error::usage(format!(
                    "NCCL_DEBUG: `{other}` is not a level; the levels are VERSION, WARN, INFO, TRACE"
                )));
            }
        };
        let file = var("NCCL_DEBUG_FILE").map(|path| {
            path.replace("%h", &msccl_base::host::name())
                .replace("%p", &std::process::id().to_string())
        });
        let log = Log { level, file };
        log.open().map_err(Error::system("open NCCL_DEBUG_FILE"))?;
        Ok(log)
    }

    pub fn shows_info(&self) -> bool {
        self.level >= Level::Info
    }

    pub fn info(&self, rank: usize, message: impl Display) {
        self.write(Level::Info, "INFO", rank, message);
    }

    pub fn warn(&self, rank: usize, message: impl Display) {
        self.write(Level::Warn, "WARN", rank, message);
    }

    fn open(&self) -> std::io::Result<Box<dyn Write>> {
        Ok(match &self.file {
            Some(path) => Box::new(std::fs::File::options().create(true).append(true).open(path)?),
            None => Box::new(std::io::stderr()),
        })
    }

    fn write(&self, level: Level, word: &str, rank: impl Display, message: impl Display) {
        if self.level >= level {
            let (host, process) = (msccl_base::host::name(), std::process::id());
            // One write keeps the lines of different ranks apart. A lost line must not fail a call.
            let line = format!("{host}:{process} [{rank}] MSCCL {word} {message}\n");
            let _ = self.open().and_then(|mut out| out.write_all(line.as_bytes()));
        }
    }
}
