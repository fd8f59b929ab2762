//! Runs an imported algorithm on some of the caller's chunks.
//!
//! The algorithm is evaluated as if it stood alone, with ranks and buffers of its own. Then its
//! assignments are moved to the caller's ranks and places. Each of its chunks may become several of
//! the caller's, so one algorithm serves any multiple of its own number. Nothing is taken on trust:
//! the whole is proved like any other source.

use super::Machine;
use super::buffers::{BufferId, Buffers, View};
use super::value::{Result, Value, mismatch};
use crate::suggest::counted;
use crate::tree::{Composition, Definition, Expression};
use crate::{Argument, Signature};
use msccl_compiler::{Buffer, Code, Diagnostic, Rank, Shape, Slot, Span};
use std::collections::BTreeSet;
use std::mem::{replace, take};

/// The input or the output of a call.
struct Side {
    /// For each rank of the callee. A buffer that only a root has gives the others a fault.
    places: Vec<Result<View>>,
    span: Span,
}

/// Where the callee's buffers lie in the caller's.
struct Embedding {
    /// For each rank of the callee, its input, output and scratch, where it has them.
    places: Vec<[Option<View>; 3]>,
    /// The caller's chunks in one of the callee's.
    scale: u32,
}

fn misfit<T>(message: String, span: Span, label: impl Into<String>) -> Result<T> {
    Err(Diagnostic::error(Code::Shape, message).label(span, label).into())
}

impl Machine<'_> {
    pub(super) fn compose(&mut self, call: &Composition, span: Span) -> Result<()> {
        let (signature, definition) = &self.tree.imported[call.algorithm];
        let (from, to) = (self.value(&call.from)?, self.value(&call.to)?);
        let ranks = self.group([(&from, call.from.span), (&to, call.to.span)], span)?;
        let mut from = self.side(&from, &ranks, call.from.span)?;
        let to = self.side(&to, &ranks, call.to.span)?;
        self.set_apart(&mut from, &to, span)?;

        let arguments = self.arguments(signature, &call.values, ranks.len() as i64)?;
        let first = self.assignments.len();
        let callee = self
            .called_from(span, |this| this.run_alone(signature, definition, &arguments))
            .map_err(|fault| self.note_call(fault, 0..0, span))?;
        if callee.shape.ranks != ranks.len() {
            let message =
                format!("`{}` is for {}", signature.name, counted(callee.shape.ranks, "rank"));
            return misfit(message, span, format!("this call has {}", ranks.len()));
        }
        let mut embedding = self.embed(&signature.name, &callee.shape, from, to)?;
        let scratch = [callee.scratch_chunks.saturating_mul(embedding.scale)];
        if callee.scratch_chunks > 0 {
            let buffer = self.buffers(span)?.declare(&signature.name, &scratch, span)?;
            for (places, &rank) in embedding.places.iter_mut().zip(&ranks) {
                places[2] = Some(self.whole(buffer, rank, span)?);
            }
        }
        self.move_assignments(first, &embedding, call.from.span)
    }

    fn whole(&mut self, buffer: BufferId, rank: Rank, span: Span) -> Result<View> {
        self.buffers(span)?.on_rank(buffer, &Value::Number(rank.0.into()), span)
    }

    /// The caller's ranks that take part: those of the first list of places, or else all.
    fn group(&mut self, sides: [(&Value, Span); 2], span: Span) -> Result<Vec<Rank>> {
        let all = self.buffers(span)?.shape.all_ranks();
        let Some((Value::List(list), span)) =
            sides.into_iter().find(|it| matches!(it.0, Value::List(_)))
        else {
            return Ok(all.collect());
        };
        let (mut ranks, mut seen) = (Vec::new(), BTreeSet::new());
        for item in &list.items {
            let rank = chunks_of(item, span)?.rank();
            if !seen.insert(rank) {
                let message = "a call has one place on each of its ranks".to_owned();
                return misfit(message, span, format!("this has two on rank {rank}"));
            }
            ranks.push(rank);
        }
        if ranks.is_empty() {
            return misfit("a call needs at least one rank".to_owned(), span, "this is empty");
        }
        Ok(ranks)
    }

    fn side(&mut self, value: &Value, ranks: &[Rank], span: Span) -> Result<Side> {
        self.work.spend(ranks.len() as u64, span)?;
        let places = match value {
            &Value::Buffer(buffer) => {
                ranks.iter().map(|&rank| self.whole(buffer, rank, span)).collect()
            }
            Value::List(list) => {
                let places = list.items.iter().map(|item| chunks_of(item, span));
                let places = places.collect::<Result<Vec<_>>>()?;
                if !places.iter().map(|it| it.rank()).eq(ranks.iter().copied()) {
                    let message =
                        "the input and the output must list the same ranks, in the same order";
                    return misfit(message.to_owned(), span, "this has others");
                }
                places.into_iter().map(Ok).collect()
            }
            other => return Err(mismatch("a buffer or a list of places", other, span).into()),
        };
        Ok(Side { places, span })
    }

    /// An algorithm is written as if its input and output were apart, so an input that lies in its
    /// output is copied first. Lowering drops the copy wherever it is not needed.
    fn set_apart(&mut self, from: &mut Side, to: &Side, span: Span) -> Result<()> {
        let mut copies = None;
        for (input, output) in from.places.iter_mut().zip(&to.places) {
            let (Ok(input), Ok(output)) = (input, output) else { continue };
            // Such an input has no data on some rank, as for a broadcast, or is refused when it is read.
            if !input.overlaps(*output) || self.buffers(span)?.first_unwritten(*input).is_some() {
                continue;
            }
            let buffer = match copies {
                Some((buffer, count)) if count == input.count() => buffer,
                _ => self.buffers(span)?.declare("a copy of the input", &[input.count()], span)?,
            };
            copies = Some((buffer, input.count()));
            let copy = self.whole(buffer, input.rank(), span)?;
            self.record(
                (copy, span),
                (&Value::Chunks(replace(input, copy)), from.span),
                from.span,
                span,
            )?;
        }
        Ok(())
    }

    /// The sizes follow from `ranks` as they do from a communicator's, on one node unless told otherwise.
    fn arguments(
        &mut self,
        signature: &Signature,
        values: &[(String, Expression)],
        ranks: i64,
    ) -> Result<Vec<(String, Argument)>> {
        let mut given = Vec::new();
        for (name, expression) in values {
            let value = self.value(expression)?;
            given.push((name.clone(), self.argument(&value, expression.span)?));
        }
        let number = |name: &str| given.iter().find(|it| it.0 == name).and_then(|it| it.1.number());
        let per = |divisor: i64| ranks.checked_div(divisor).unwrap_or(0);
        let nodes = number("nodes").or(number("gpus").map(per)).unwrap_or(1);
        let sizes = Composition::SIZES.into_iter().zip([ranks, nodes, per(nodes)]);
        let declared = sizes.filter(|(name, _)| signature.declares(name));
        Ok(declared.map(|(name, size)| (name.to_owned(), size.into())).chain(given).collect())
    }

    /// The caller's chunks would mean nothing among the callee's buffers, so they are refused.
    fn argument(&mut self, value: &Value, span: Span) -> Result<Argument> {
        if let Value::Number(number) = *value {
            return Ok(number.into());
        }
        let length = value.length().ok_or_else(|| mismatch("a number or a list", value, span))?;
        self.items.spend(length, span)?;
        let items = (0..length).map(|at| self.argument(&value.item(at), span));
        items.collect::<Result<_>>().map(Argument::List)
    }

    /// Adds the callee's assignments, which still name its own ranks and buffers, and gives those.
    fn run_alone(
        &mut self,
        signature: &Signature,
        definition: &Definition,
        arguments: &[(String, Argument)],
    ) -> Result<Buffers> {
        let callers = (
            replace(&mut self.collective, signature.collective),
            replace(&mut self.heading, definition.span),
            take(&mut self.settings),
            take(&mut self.buffers),
            take(&mut self.postcondition),
        );
        let outcome = (self.bind(signature, definition, arguments))
            .and_then(|()| self.block(&definition.body))
            .and_then(|()| self.buffers(definition.span).map(drop));
        let own = self.buffers.take();
        (self.collective, self.heading, self.settings, self.buffers, self.postcondition) = callers;
        outcome?;
        let (own, _) = own.expect("the shape was just fixed");
        // Making buffers takes time that no statement has paid for, and a loop may make many.
        self.work.spend(own.total_chunks(), definition.span)?;
        Ok(own)
    }

    /// Checks that every place holds the same multiple of the chunks that the callee has there.
    fn embed(&mut self, name: &str, shape: &Shape, from: Side, to: Side) -> Result<Embedding> {
        let (mut places, mut scale) = (vec![[None; 3]; shape.ranks], None);
        for (index, (side, noun)) in [(from, "input"), (to, "output")].into_iter().enumerate() {
            for (rank, place) in shape.all_ranks().zip(side.places) {
                let own =
                    if index == 0 { shape.input_chunks(rank) } else { shape.output_chunks(rank) };
                if own == 0 {
                    continue;
                }
                let place = place?;
                let wanted = match scale {
                    None => format!("a multiple of {}", counted(own, "chunk")),
                    Some(scale) => counted(u64::from(own) * u64::from(scale), "chunk"),
                };
                let scale = *scale.get_or_insert(place.count() / own);
                if scale == 0 || u64::from(place.count()) != u64::from(own) * u64::from(scale) {
                    let label =
                        format!("`{}` is {}", self.name(place), counted(place.count(), "chunk"));
                    return misfit(
                        format!("the {noun} of `{name}` must be {wanted}"),
                        side.span,
                        label,
                    );
                }
                if index == 1 {
                    self.check_writable(place, side.span)?;
                }
                places[rank.index()][index] = Some(place);
            }
        }
        Ok(Embedding { places, scale: scale.unwrap_or(1) })
    }

    /// Moves the assignments from `first` on to the caller's places. A read of nothing is blamed on `reader`.
    fn move_assignments(
        &mut self,
        first: usize,
        embedding: &Embedding,
        reader: Span,
    ) -> Result<()> {
        let (buffers, _) = self.buffers.as_mut().expect("the caller's places have fixed its shape");
        for assignment in &mut self.assignments[first..] {
            let operands = assignment.sources.len() as u64 + 1;
            let added = u64::from(assignment.count) * u64::from(embedding.scale - 1);
            self.accesses.spend(operands * added, assignment.span)?;
            for source in &mut assignment.sources {
                let place = embedding.place_of(*source, assignment.count);
                buffers.check_written(place, reader)?;
                *source = buffers.slot(place);
            }
            let place = embedding.place_of(assignment.destination, assignment.count);
            buffers.mark_written(place);
            (assignment.destination, assignment.count) = (buffers.slot(place), place.count());
        }
        Ok(())
    }
}

impl Embedding {
    fn place_of(&self, slot: Slot, count: u32) -> View {
        let [input, output, scratch] = self.places[slot.rank.index()];
        let whole = match slot.buffer {
            Buffer::Input => input,
            Buffer::Output => output,
            Buffer::Scratch => scratch,
        };
        let whole = whole.expect("the callee used only the buffers that its ranks have");
        whole.stretch(slot.offset * self.scale, count * self.scale)
    }
}

fn chunks_of(item: &Value, span: Span) -> Result<View> {
    match *item {
        Value::Chunks(view) => Ok(view),
        _ => Err(mismatch("a place for chunks", item, span).into()),
    }
}
