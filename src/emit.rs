//! A schedule as a listing, a JSON plan or MSCCL XML.

mod forms;
mod short;

use crate::{Diagnostic, Error, Result, Schedule};
use msccl_compiler::xml::{self, Target};
use msccl_compiler::{Code, Form, Placement, Verified, plan};
use std::io::{self, Write};

/// The formats in which a schedule can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A listing of every rank's steps, made to be read and to be compared with `diff`.
    Listing,
    /// For snapshots: a listing with one of each group of like ranks, and a digest of the others.
    ShortListing,
    /// A compiled plan as JSON, which [`Source::open`](crate::Source::open) loads again.
    Json,
    /// MSCCL XML that this runtime can run.
    Xml(Target),
}

/// What to write of a schedule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Emit {
    /// The format to write.
    pub format: Format,
    /// The form to write. Without one, the program is the one that its author wrote, and a listing ends
    /// with a table of all forms.
    pub form: Option<Form>,
    /// Keeps only this placement's program.
    pub placement: Option<Placement>,
}

impl Emit {
    /// Asks for the whole schedule, as it is written, in `format`.
    pub fn new(format: Format) -> Emit {
        Emit { format, form: None, placement: None }
    }

    /// Sets the field [`form`](field@Self::form).
    #[must_use]
    pub fn form(self, form: impl Into<Option<Form>>) -> Emit {
        Emit { form: form.into(), ..self }
    }

    /// Sets the field [`placement`](field@Self::placement).
    #[must_use]
    pub fn placement(self, placement: impl Into<Option<Placement>>) -> Emit {
        Emit { placement: placement.into(), ..self }
    }
}

/// An emitted schedule. A large plan is formatted only as it is written.
pub struct Artifact {
    body: Body,
    /// What the format or the target loses of the schedule.
    pub warnings: Vec<Diagnostic>,
}

enum Body {
    /// With the text that ends it.
    Listing(Vec<Verified>, String),
    Json(Vec<Verified>),
    Text(String),
}

impl Artifact {
    /// Writes it to `out`, without first holding all of its text in memory.
    pub fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        match &self.body {
            Body::Listing(proofs, end) => write!(out, "{}{end}", plan::listing(proofs)),
            Body::Json(proofs) => plan::write_json(out, proofs),
            Body::Text(text) => out.write_all(text.as_bytes()),
        }
    }

    /// All of it as one string.
    pub fn text(&self) -> String {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("a vector takes any bytes");
        String::from_utf8(bytes).expect("every format is UTF-8")
    }
}

impl Schedule {
    /// Turns the schedule into a listing, a plan or XML. It fails with
    /// [`Error::Rejected`](crate::Error::Rejected) if the format or its target cannot express the schedule.
    pub fn emit(&self, emit: &Emit) -> Result<Artifact> {
        let body = match emit.format {
            Format::Xml(target) => return self.to_xml(target, emit),
            Format::Json => Body::Json(self.proofs_for(emit)?),
            Format::Listing | Format::ShortListing => {
                let proofs = self.proofs_for(emit)?;
                let end = if emit.form.is_none() { forms::summary(&proofs) } else { String::new() };
                match emit.format {
                    Format::ShortListing => Body::Text(short::listing(&proofs) + &end),
                    _ => Body::Listing(proofs, end),
                }
            }
        };
        Ok(Artifact { body, warnings: Vec::new() })
    }

    fn proofs_for(&self, emit: &Emit) -> Result<Vec<Verified>> {
        let proved = self.proved();
        let proofs = match emit.placement {
            None => proved.proofs(),
            Some(placement) => {
                std::slice::from_ref(proved.for_placement(placement).ok_or_else(|| {
                    Error::Usage(format!("`{}` serves no {placement} calls", self.source.name()))
                })?)
            }
        };
        forms::rewrite(proofs, emit.form.unwrap_or(Form::Written))
            .map_err(|faults| Error::rejected(faults, proved.sources()))
    }

    fn to_xml(&self, target: Target, emit: &Emit) -> Result<Artifact> {
        if emit.form.is_some_and(|form| form != Form::Written) {
            return Err(Error::Usage("MSCCL XML holds only --form written".to_owned()));
        }
        if self.source.is_compiled()
            && self.source.options.block_budget != Some(target.block_limit())
        {
            return self.source.clone().for_target(target).load()?.to_xml(target, emit);
        }
        let (header, sources) = (self.proved().header(), self.proved().sources());
        let (text, mut warnings) = xml::write(&self.proofs_for(emit)?, target)
            .map_err(|faults| Error::rejected(faults, sources))?;
        if header.stages > 1 {
            let message = format!("MSCCL XML cannot say `stages {}`, so it is lost", header.stages);
            let warning = msccl_compiler::Diagnostic::warning(Code::Portability, message)
                .label(header.span, "this schedule")
                .help(
                    "the result stays right, but large calls may be slower; a JSON plan keeps it",
                );
            warnings.push(warning);
        }
        Ok(Artifact { body: Body::Text(text), warnings: Diagnostic::all(&warnings, sources) })
    }
}
