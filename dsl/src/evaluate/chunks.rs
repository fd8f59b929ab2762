//! The statements that speak of chunks: assignments and postconditions.

use super::Machine;
use super::buffers::{BufferId, View};
use super::expression::terms;
use super::value::{Fault, Result, Value, mismatch};
use crate::suggest::counted;
use crate::tree::{Expression, ExpressionKind};
use msccl_compiler::{Assignment, Code, CollectiveKind, Diagnostic, Span};

fn refuse(message: String, span: Span, label: &str) -> Result<()> {
    Err(Diagnostic::error(Code::Shape, message).label(span, label).into())
}

impl Machine<'_> {
    pub(super) fn assign(
        &mut self,
        destination: &Expression,
        accumulate: bool,
        source: &Expression,
        span: Span,
    ) -> Result<()> {
        let place = self.place(destination)?;
        self.check_writable(place, destination.span)?;
        let mut sum = self.value(source)?;
        if accumulate {
            sum = self.add(Value::Chunks(place), destination.span, sum, source.span)?;
        }
        let reader = if accumulate { span } else { source.span };
        self.record((place, destination.span), (&sum, source.span), reader, span)
    }

    pub(super) fn check_writable(&self, place: View, span: Span) -> Result<()> {
        if place.buffer == BufferId::INPUT {
            return Err(Diagnostic::error(Code::ClobberedInput, "the input cannot be written")
                .label(span, format!("this is `{}`", self.name(place)))
                .help("write to `output` or to scratch; in-place calls need nothing special")
                .into());
        }
        Ok(())
    }

    /// Writes down the assignment at `span`. A read of nothing is blamed on `reader`.
    pub(super) fn record(
        &mut self,
        (place, place_span): (View, Span),
        (sum, sum_span): (&Value, Span),
        reader: Span,
        span: Span,
    ) -> Result<()> {
        let sources = self.matching_terms("assigned", (place, place_span), sum, sum_span)?;
        self.operands.spend(sources.len() as u64 + 1, span)?;
        self.accesses.spend((sources.len() as u64 + 1) * u64::from(place.count()), span)?;
        let hints = self.hints;
        let buffers = self.buffers(span)?;
        sources.iter().try_for_each(|&source| buffers.check_written(source, reader))?;
        if place.count() > 0 && sources != [place] {
            buffers.mark_written(place);
            let (destination, count) = (buffers.slot(place), place.count());
            let sources = sources.iter().map(|&source| buffers.slot(source)).collect();
            self.note_callers();
            self.assignments.push(Assignment { destination, sources, count, hints, span });
        }
        Ok(())
    }

    pub(super) fn ensure(
        &mut self,
        place: &Expression,
        sum: &Expression,
        span: Span,
    ) -> Result<()> {
        self.check_custom(span)?;
        let (output, value) = (self.place(place)?, self.value(sum)?);
        self.postulate((output, place.span), (&value, sum.span), span)
    }

    pub(super) fn check_custom(&self, span: Span) -> Result<()> {
        if self.collective != CollectiveKind::Custom {
            let message = format!("the result of {} is already defined", self.collective);
            return refuse(message, span, "only a `custom` collective has a postcondition");
        }
        Ok(())
    }

    /// Adds the `ensure` at `span` to the postcondition.
    pub(super) fn postulate(
        &mut self,
        (output, output_span): (View, Span),
        (sum, sum_span): (&Value, Span),
        span: Span,
    ) -> Result<()> {
        let inputs = self.matching_terms("compared", (output, output_span), sum, sum_span)?;
        if output.buffer != BufferId::OUTPUT {
            return refuse("`ensure` describes the output".into(), output_span, "not in `output`");
        }
        if inputs.iter().any(|input| input.buffer != BufferId::INPUT) {
            return refuse("a result is a sum of inputs".into(), sum_span, "not all in `input`");
        }
        self.operands.spend((inputs.len() as u64 + 1) * u64::from(output.count().max(1)), span)?;
        let buffers = self.buffers(span)?;
        let inputs: Vec<_> = inputs.iter().map(|&input| buffers.slot(input)).collect();
        let first = buffers.slot(output);
        for chunk in 0..output.count() {
            let (slot, sum) = (first.plus(chunk), inputs.iter().map(|it| it.plus(chunk)).collect());
            if self.postcondition.insert(slot, sum).is_some() {
                return refuse(format!("`{slot}` has two postconditions"), span, "the second");
            }
        }
        Ok(())
    }

    fn place(&mut self, expression: &Expression) -> Result<View> {
        match self.value(expression)? {
            Value::Chunks(view) => Ok(view),
            other => {
                let mut fault = mismatch("a place for chunks", &other, expression.span);
                if matches!(expression.kind, ExpressionKind::Variable(_)) {
                    fault
                        .help
                        .get_or_insert("a name never changes: make a new one with `let`".into());
                }
                Err(fault.into())
            }
        }
    }

    /// The terms of `sum`, which must be as long as `place`.
    fn matching_terms<'v>(
        &self,
        verb: &str,
        place: (View, Span),
        sum: &'v Value,
        span: Span,
    ) -> Result<&'v [View]> {
        let terms = terms(sum, span)?;
        if terms[0].count() != place.0.count() {
            return Err(self.unequal(verb, place, (terms[0], span)));
        }
        Ok(terms)
    }

    #[cold]
    pub(super) fn unequal(
        &self,
        verb: &str,
        left: (View, Span),
        right: (View, Span),
    ) -> Box<Fault> {
        let chunks = |view: View| counted(view.count(), "chunk");
        let message = format!("{} cannot be {verb} to {}", chunks(right.0), chunks(left.0));
        let labelled = |fault: Diagnostic, (view, span): (View, Span)| {
            fault.label(span, format!("`{}` is {}", self.name(view), chunks(view)))
        };
        [left, right].into_iter().fold(Diagnostic::error(Code::Shape, message), labelled).into()
    }

    pub(super) fn name(&self, view: View) -> String {
        self.buffers.as_ref().map(|(buffers, _)| buffers.name(view)).unwrap_or_default()
    }
}
