//! Carries the source's statements from the written transfers to the values that they make, and from
//! the values to the transfers that the optimiser forms.

use super::graph::{Event, Value};
use crate::attribution::{Recorder, Roles, Set};
use crate::{Attribution, Program};

/// The statements behind one value.
#[derive(Clone, Copy, Default)]
struct Makers {
    /// Those that add it up, or that receive it.
    made: Set,
    /// Those that send it from its former rank.
    sent: Set,
    /// Those that copy it within its rank.
    copied: Set,
    /// Those that lowering had already absorbed.
    absorbed: Set,
}

pub(super) struct Authors {
    recorder: Recorder,
    values: Vec<Makers>,
    /// For each event, the statements that send its result.
    senders: Vec<Set>,
    /// The statements of the transfer that the replay is in.
    written: Roles,
    /// The statements of the transfer that is being formed.
    formed: Roles,
}

impl Authors {
    pub fn new(program: &Program) -> Self {
        Authors {
            recorder: Recorder::extending(&program.attributions),
            values: Vec::new(),
            senders: Vec::new(),
            written: Roles::default(),
            formed: Roles::default(),
        }
    }

    pub fn into_recorder(self) -> Recorder {
        self.recorder
    }

    pub fn watch(&mut self, program: &Program, event: &Event) {
        let Authors { recorder, values, senders, written, .. } = self;
        if event.chunk == 0 {
            let step = program.step(event.at);
            *written = recorder.roles(&step.transfers[event.transfer], event.at.rank, step.span);
        }
        values.resize(event.values, Makers::default());
        for (&(source, writer), &term) in event.sources.iter().zip(event.terms) {
            if term != source {
                let sender = writer.map_or(Set::default(), |it| senders[it as usize]);
                let makers = &mut values[term.index()];
                recorder.add(&mut makers.made, written.receives);
                recorder.add(&mut makers.sent, sender);
            }
        }
        for sum in event.sums {
            recorder.add(&mut values[sum.index()].made, written.computes);
        }
        for stored in event.stored {
            recorder.add(&mut values[stored.index()].sent, written.sends);
        }
        let result = &mut values[event.result.index()];
        recorder.add(&mut result.absorbed, written.absorbs);
        if event.sums.is_empty() {
            recorder.add(&mut result.copied, written.computes);
        }
        senders.push(written.sends);
    }

    fn makers(&self, value: Value) -> Makers {
        self.values.get(value.index()).copied().unwrap_or_default()
    }

    fn note(&mut self, roles: Roles, Makers { copied, absorbed, .. }: Makers) {
        self.recorder.merge(&mut self.formed, roles);
        self.recorder.add(&mut self.formed.absorbs, copied);
        self.recorder.add(&mut self.formed.absorbs, absorbed);
    }

    /// The transfer that is being formed adds up `sum`.
    pub fn adds(&mut self, sum: Value) {
        let makers = self.makers(sum);
        self.note(Roles { computes: makers.made, ..Roles::default() }, makers);
    }

    /// It reads `value`, and takes on whatever of it no earlier transfer has claimed.
    pub fn reads(&mut self, value: Value) {
        let makers = self.makers(value);
        self.note(Roles { receives: makers.made, sends: makers.sent, ..Roles::default() }, makers);
    }

    /// It copies the input `value` to an output of the same rank.
    pub fn copies(&mut self, value: Value) {
        if let Some(makers) = self.values.get_mut(value.index()) {
            self.recorder.add(&mut self.formed.computes, std::mem::take(&mut makers.copied));
        }
    }

    /// It sends `moved` as a message, which leaves the receiving to another transfer.
    pub fn sends(&mut self, moved: Value) {
        let sent = std::mem::take(&mut self.values[moved.index()].sent);
        self.recorder.add(&mut self.formed.sends, sent);
    }

    /// It writes `moved` straight into a peer's output, so nothing is left to receive.
    pub fn pushes(&mut self, moved: Value) {
        let makers = std::mem::take(&mut self.values[moved.index()]);
        self.note(Roles { sends: makers.sent, absorbs: makers.made, ..Roles::default() }, makers);
    }

    /// Ends the transfer that makes `value`.
    pub fn finish(&mut self, value: Value) -> Attribution {
        if let Some(makers) = self.values.get_mut(value.index()) {
            *makers = Makers::default();
        }
        self.recorder.attribute(std::mem::take(&mut self.formed))
    }
}
