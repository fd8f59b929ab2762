//! Faults and warnings, as plain values that point at source text.

use crate::Span;
use std::fmt;

/// The stable kind of a diagnostic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Code {
    Syntax,
    Shape,
    Limit,
    Connection,
    OutOfBounds,
    Uninitialized,
    Race,
    Deadlock,
    ClobberedInput,
    WrongResult,
    /// Text that has no effect.
    Ignored,
    /// Right here, but not on upstream's runtimes.
    Portability,
    /// Right, but over a path that the hardware lacks.
    Topology,
    UnknownName,
    /// A value of the wrong kind, such as a number where chunks belong.
    Type,
    Arithmetic,
    /// A `require` whose condition is false.
    Require,
    Parameter,
    Import,
    /// A line that a source's `print` wrote.
    Print,
}

impl Code {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Note,
    Warning,
    Error,
}

impl Severity {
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
