//! Faults and warnings, as plain values that point at source text.

use crate::Span;
use std::fmt;

/// The stable kind of a diagnostic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum Code {
    /// Text that cannot be parsed.
    Syntax,
    /// Ranks, blocks, chunks or buffers whose numbers or sizes do not fit together.
    Shape,
    /// A schedule that is larger than the compiler, or the target, can take.
    Limit,
    /// Sends and receives that do not pair up, or a connection that several blocks share.
    Connection,
    /// An access outside a buffer.
    OutOfBounds,
    /// A read of a chunk that nothing has written.
    Uninitialized,
    /// Two accesses to one chunk that nothing orders, of which at least one is a write.
    Race,
    /// Steps that can never run, since each waits for another.
    Deadlock,
    /// A write to the input of an out-of-place call.
    ClobberedInput,
    /// An output that is not what the collective requires.
    WrongResult,
    /// Text that has no effect.
    Ignored,
    /// A schedule that is right here, but not on other MSCCL runtimes.
    Portability,
    /// A schedule that is right, but uses a path that the hardware lacks.
    Topology,
    /// A name that is not defined where it is used.
    UnknownName,
    /// A value of the wrong kind, such as a number where chunks belong.
    Type,
    /// An overflow, or a division by zero.
    Arithmetic,
    /// A `require` whose condition is false.
    Require,
    /// A value for a parameter that is missing, unknown or of the wrong kind.
    Parameter,
    /// An import that cannot be followed.
    Import,
    /// A line that a source's `print` wrote.
    Print,
}

#[warn(missing_docs)]
impl Code {
    /// The word for it in reports, such as `out_of_bounds`.
    pub fn name(self) -> &'static str {
        match self {
            Code::Syntax => "syntax",
            Code::Shape => "shape",
            Code::Limit => "limit",
            Code::Connection => "connection",
            Code::OutOfBounds => "out_of_bounds",
            Code::Uninitialized => "uninitialized",
            Code::Race => "race",
            Code::Deadlock => "deadlock",
            Code::ClobberedInput => "clobbered_input",
            Code::WrongResult => "wrong_result",
            Code::Ignored => "ignored",
            Code::Portability => "portability",
            Code::Topology => "topology",
            Code::UnknownName => "unknown_name",
            Code::Type => "type",
            Code::Arithmetic => "arithmetic",
            Code::Require => "require",
            Code::Parameter => "parameter",
            Code::Import => "import",
            Code::Print => "print",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "msccl::{}", self.name())
    }
}

/// How serious a diagnostic is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[warn(missing_docs)]
pub enum Severity {
    /// Only information, such as a line that the source printed.
    Note,
    /// The schedule is accepted, but may not do what its author meant.
    Warning,
    /// The schedule is rejected.
    Error,
}

#[warn(missing_docs)]
impl Severity {
    /// The word for it in reports, such as `warning`.
    pub fn name(self) -> &'static str {
        match self {
            Severity::Note => "note",
            Severity::Warning => "warning",
            Severity::Error => "error",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub span: Span,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    pub labels: Vec<Label>,
    pub help: Option<String>,
    /// The steps at fault: a race's two, or a deadlock's cycle in the order of waiting.
    pub steps: Vec<crate::StepRef>,
}

impl Diagnostic {
    pub fn error(code: Code, message: impl Into<String>) -> Self {
        Diagnostic {
            code,
            severity: Severity::Error,
            message: message.into(),
            labels: Vec::new(),
            help: None,
            steps: Vec::new(),
        }
    }

    pub fn warning(code: Code, message: impl Into<String>) -> Self {
        Diagnostic { severity: Severity::Warning, ..Self::error(code, message) }
    }

    pub fn note(code: Code, message: impl Into<String>) -> Self {
        Diagnostic { severity: Severity::Note, ..Self::error(code, message) }
    }

    #[must_use]
    pub fn label(mut self, span: Span, text: impl Into<String>) -> Self {
        self.labels.push(Label { span, text: text.into() });
        self
    }

    #[must_use]
    pub fn help(mut self, text: impl Into<String>) -> Self {
        self.help = Some(text.into());
        self
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}
