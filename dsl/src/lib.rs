//! The schedule language, in which an author writes a collective as assignments between ranks' chunks.
//!
//! It is a language of its own so that a source can be loaded inside a job, with no Python, and so that
//! every evaluation is certain to end.
//!
//! [`Algorithm::parse`] reads a source and its imports into a syntax tree with all names resolved.
//! [`Algorithm::evaluate`] runs that tree from first to last with values for its parameters, and records
//! each assignment to chunks in a [`Dataflow`]. Nothing here knows of thread blocks. [`Outline`] and
//! [`format`](fn@format) serve editors, and [`Recorder`] serves schedules that are written in other
//! languages, such as Python.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod argument;
mod evaluate;
mod format;
mod glossary;
pub mod limits;
mod outline;
mod recover;
mod resolve;
mod suggest;
mod syntax;
mod tree;

pub use argument::Argument;
pub use evaluate::{BufferView, Declaration, Index, Recorder};
pub use format::format;
pub use glossary::{Word, WordKind, glossary};
pub use outline::{Outline, Symbol, SymbolKind, likely_definitions};

use msccl_compiler::{Code, CollectiveKind, Dataflow, Diagnostic, FileId, Sources, Span};

/// What an `import` asks for.
#[derive(Clone, Copy, Debug)]
pub enum Import<'a> {
    /// `import name`
    Library(&'a str),
    /// `import "path"`, in the file that [`Sources`] calls `from`.
    File { from: &'a str, path: &'a str },
}

/// The answer to an [`Import`]. Imports with the same name are the same file.
#[derive(Clone, Debug)]
pub struct Imported {
    pub name: String,
    pub text: String,
}

/// Finds an import, or says why it cannot.
pub type Importer<'a> = &'a (dyn Fn(Import<'_>) -> Result<Imported, String> + Sync);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    /// The default as it is written, since it may depend on earlier parameters.
    pub default: Option<String>,
}

/// What an algorithm says about itself before it is evaluated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub name: String,
    pub collective: CollectiveKind,
    pub parameters: Vec<Parameter>,
    /// The first line of the comment just above `algorithm`.
    pub description: String,
}

impl Signature {
    pub fn declares(&self, parameter: &str) -> bool {
        self.parameters.iter().any(|declared| declared.name == parameter)
    }
}

/// A source that was read and found well formed.
#[derive(Debug)]
pub struct Algorithm {
    signature: Signature,
    tree: tree::Tree,
}

impl Algorithm {
    /// Reads `file`, and adds what it imports to `sources`.
    pub fn parse(
        sources: &mut Sources,
        file: FileId,
        importer: Importer<'_>,
    ) -> Result<Self, Vec<Diagnostic>> {
        on_large_stack(|| match resolve::resolve(sources, file, importer) {
            (Outline { faults, .. }, _) if !faults.is_empty() => Err(faults),
            (Outline { signature: Some(signature), .. }, Some(tree)) => {
                Ok(Algorithm { signature, tree })
            }
            _ => {
                let message =
                    format!("{} holds no algorithm", sources.name(file).unwrap_or_default());
                let help = "a schedule looks like `algorithm name(ranks = 8): allreduce { ... }`";
                Err(vec![Diagnostic::error(Code::Syntax, message).help(help)])
            }
        })
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Runs the algorithm. Of two values for one parameter, the later counts.
    pub fn run(&self, arguments: &[(String, Argument)]) -> Evaluation {
        on_large_stack(|| Ok(evaluate::evaluate(self, arguments))).unwrap_or_else(|faults| {
            Evaluation { dataflow: Err(faults), printed: Vec::new(), buffers: Vec::new() }
        })
    }

    /// As [`Self::run`], for a caller that wants only the result.
    pub fn evaluate(&self, arguments: &[(String, Argument)]) -> Result<Dataflow, Vec<Diagnostic>> {
        self.run(arguments).dataflow
    }
}

/// What running an algorithm gave. All but the dataflow is there even after a fault.
#[derive(Debug)]
pub struct Evaluation {
    pub dataflow: Result<Dataflow, Vec<Diagnostic>>,
    /// A note for each line of `print`.
    pub printed: Vec<Diagnostic>,
    /// `input`, `output`, and then each buffer of scratch in the order of making.
    pub buffers: Vec<BufferShape>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferShape {
    pub name: String,
    /// The `scratch` statement that made it.
    pub statement: Option<Span>,
    /// The number of ranks, and then the length of each axis.
    pub lengths: Vec<u32>,
    /// The one rank that has it, where only the root does.
    pub only_on: Option<msccl_compiler::Rank>,
}

/// Whether an author may give this name to something.
pub fn is_name(word: &str) -> bool {
    syntax::parse(syntax::Rule::name, word).is_ok_and(|name| name.as_str() == word)
}

/// Runs `job` with room for the deepest recursion that [`limits`] allows, whatever stack the caller
/// has. Only the pages that are touched take memory.
fn on_large_stack<T: Send>(
    job: impl FnOnce() -> Result<T, Vec<Diagnostic>> + Send,
) -> Result<T, Vec<Diagnostic>> {
    std::thread::scope(|scope| {
        match std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, job) {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(cause) => {
                Err(vec![Diagnostic::error(Code::Limit, format!("cannot start a thread: {cause}"))])
            }
        }
    })
}
