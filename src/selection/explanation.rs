//! Why a call runs what it runs, and nothing else.

use super::{Choice, Selection, Subject};
use crate::table::table;
use crate::{Result, by_name};
use msccl_compiler::{Form, Protocol};
use msccl_selection::{Reach, Verdict};
use serde::Serialize;
use std::fmt;

/// Why a call runs what it runs, and why it runs nothing else. `msccl select` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// What runs.
    #[serde(flatten)]
    pub choice: Choice,
    /// Why that was chosen.
    pub reason: String,
    /// The chosen schedule's other forms and protocols, and then each other schedule at its best.
    /// There are none for a call that names its schedule, or is uneven.
    pub others: Vec<Alternative>,
}

/// A schedule, or a form and protocol of one, that does not run. Its optional fields are `None` if it
/// cannot serve such a call at all.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// The schedule's name.
    pub algorithm: String,
    /// The path of the schedule's file, or `built-in`.
    pub source: String,
    /// The form in which it would run.
    #[serde(serialize_with = "by_name::optional")]
    pub form: Option<Form>,
    /// The protocol with which it would run.
    #[serde(serialize_with = "by_name::optional")]
    pub protocol: Option<Protocol>,
    /// As in [`Choice::stages`].
    pub stages: Option<u64>,
    /// Its time by selection's formula, in microseconds.
    pub time_us: Option<f64>,
    /// As in [`Choice::extrapolated`].
    pub extrapolated: Option<bool>,
    /// Why it was not chosen.
    pub reason: String,
}

impl Selection {
    /// What runs for a call of `bytes`, with the reasons for it and against each alternative.
    pub fn explain(&self, bytes: u64) -> Result<Explanation> {
        let choice = self.choice(bytes)?;
        let Subject::Collective { kind, root, .. } = self.subject else {
            let reason = self
                .named()
                .map_or("selection picks it for uneven shares", |_| "the call names it");
            return Ok(Explanation { choice, reason: reason.into(), others: Vec::new() });
        };
        let found =
            self.group.selector.explain(kind, root, self.placement, bytes, Reach::Expected)?;
        let others = found.others.into_iter().map(|it| Alternative::of(it, bytes)).collect();
        Ok(Explanation { choice, reason: found.chosen.reason, others })
    }
}

impl Alternative {
    fn of(Verdict { algorithm, source, candidate, reason }: Verdict, bytes: u64) -> Self {
        let choice = candidate.map(|it| Choice::of(&it, bytes));
        Alternative {
            algorithm,
            source,
            form: choice.as_ref().map(|it| it.form),
            protocol: choice.as_ref().map(|it| it.protocol),
            stages: choice.as_ref().and_then(|it| it.stages),
            time_us: choice.as_ref().map(|it| it.time_us),
            extrapolated: choice.map(|it| it.extrapolated),
            reason,
        }
    }

    fn cells(&self) -> [String; 6] {
        let cells = [
            Some(self.algorithm.clone()),
            Some(self.source.clone()),
            self.form.map(|it| in_stages(it, self.stages)),
            self.protocol.map(|it| it.to_string()),
            self.time_us.map(|it| format!("{it:.1}")),
            Some(self.reason.clone()),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }
}

fn in_stages(form: Form, stages: Option<u64>) -> String {
    stages.map_or(form.to_string(), |stages| format!("{form} in {stages} stages"))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Choice { algorithm, source, form, protocol, stages, time_us, .. } = &self.choice;
        let form = in_stages(*form, *stages);
        writeln!(f, "{algorithm} ({source}), {form}, {protocol}, predicted {time_us:.1} us")?;
        writeln!(f, "because {}\n", self.reason)?;
        let heading = ["ALGORITHM", "SOURCE", "FORM", "PROTOCOL", "TIME (us)", "WHY NOT"];
        let mut rows = vec![heading.map(String::from)];
        rows.extend(self.others.iter().map(Alternative::cells));
        f.write_str(&table(&rows))
    }
}
