//! Compares each output chunk's final value with what the collective puts there.
//!
//! A value with the wrong number of terms is wrong without being expanded, and a sum that many
//! ranks hold is expanded once.

use super::graph::Graph;
use super::memory::{Cell, Memory};
use super::report::{Report, Site, numbered};
use super::sums::{Sums, UNKNOWN, Value};
use super::values::Contents;
use crate::{Buffer, Code, Collective, Diagnostic, Slot, Span};
use rustc_hash::FxHashMap;
use std::cmp::Ordering;
use std::collections::BTreeMap;

/// Terms that all expansions together may have.
const TERMS: u64 = 1 << 30;
/// Input offsets that a description of a wrong sum spells out.
const OFFSETS: usize = 3;

pub(super) fn check(graph: &Graph<'_>, memory: &Memory, contents: &Contents, report: &mut Report) {
    let verdicts = FxHashMap::default();
    if (Judge { graph, memory, contents, report, verdicts, expanded: 0 }).check_all().is_none() {
        let message =
            format!("the distinct results have more than {TERMS} terms, which is the limit");
        report.single(
            Diagnostic::error(Code::Limit, message)
                .label(graph.program.header.span, "this schedule")
                .help("cut the buffers into fewer chunks"),
        );
    }
}

struct Judge<'a> {
    graph: &'a Graph<'a>,
    memory: &'a Memory,
    contents: &'a Contents,
    report: &'a mut Report,
    /// Whether a sum is the one that starts with this input. In a standard collective the first
    /// input decides the others.
    verdicts: FxHashMap<(Value, Slot), bool>,
    /// Terms so far.
    expanded: u64,
}

impl Judge<'_> {
    /// Gives `None` at the limit.
    fn check_all(&mut self) -> Option<()> {
        let shape = self.graph.program.shape();
        if let Collective::Custom(custom) = &shape.collective {
            for (output, inputs) in custom.postcondition.iter().flatten() {
                self.verdicts.clear();
                self.check(*output, || inputs.iter().copied());
            }
            return Some(());
        }
        for rank in shape.all_ranks() {
            for offset in 0..shape.output_chunks(rank) {
                let output = Slot { rank, buffer: Buffer::Output, offset };
                self.check(output, || shape.contributions(rank, offset));
                if self.expanded > TERMS {
                    return None;
                }
            }
        }
        Some(())
    }

    /// `inputs` gives at least one input, and knows how many.
    fn check<I: Iterator<Item = Slot>>(&mut self, output: Slot, inputs: impl Fn() -> I) {
        let (graph, memory, contents) = (self.graph, self.memory, self.contents);
        let value = contents.get(memory, output);
        let writer = contents.writer(memory, output);
        let rule = match value {
            Some(UNKNOWN) => return,
            None => "never written",
            Some(value) => match (contents.sums.terms(value) as usize).cmp(&inputs().size_hint().0)
            {
                Ordering::Equal if self.is_sum_of(value, &inputs) => return,
                _ if writer.is_none() => "never written",
                Ordering::Equal => "other terms",
                Ordering::Less => "too few terms",
                Ordering::Greater => "too many terms",
            },
        };
        let rank_span = || graph.program.ranks[output.rank.index()].span;
        let span = writer.map_or_else(rank_span, |node| graph.span(node));
        let site = Site { rank: output.rank, span, name: output };
        self.report.add((rule, None), site, || {
            let wrong = Wrong { graph, memory, contents, output, span };
            wrong.describe(value, &inputs().collect::<Vec<_>>())
        });
    }

    /// For a value with as many terms as there are inputs.
    fn is_sum_of<I: Iterator<Item = Slot>>(
        &mut self,
        value: Value,
        inputs: &impl Fn() -> I,
    ) -> bool {
        let (memory, sums) = (self.memory, &self.contents.sums);
        let Some(first) = inputs().next() else { return false };
        if sums.terms(value) == 1 {
            return value == Sums::input(memory.cell(first));
        }
        *self.verdicts.entry((value, first)).or_insert_with(|| {
            let mut expected: Vec<Cell> = inputs().map(|slot| memory.cell(slot)).collect();
            expected.sort_unstable();
            self.expanded += expected.len() as u64;
            sums.expand(value) == expected
        })
    }
}

/// An output chunk that ends up wrong.
struct Wrong<'a> {
    graph: &'a Graph<'a>,
    memory: &'a Memory,
    contents: &'a Contents,
    output: Slot,
    span: Span,
}

impl Wrong<'_> {
    fn describe(&self, value: Option<Value>, inputs: &[Slot]) -> Diagnostic {
        let Wrong { graph, memory, contents, output, span } = *self;
        let wanted =
            format!("{}{}", if inputs.len() > 1 { "the sum of " } else { "" }, name(inputs));
        let (Some(value), Some(writer)) = (value, contents.writer(memory, output)) else {
            let message = format!("no step writes {output}, which must hold {wanted}");
            return Diagnostic::error(Code::WrongResult, message)
                .label(span, format!("rank {} leaves {output} as it was", output.rank))
                .help("a step is missing, or one writes to the wrong place");
        };
        let difference = Difference::new(memory, contents.sums.tally(value), inputs);
        let message =
            format!("{output} must hold {wanted}, but {}", difference.words(inputs.len()));
        let mut fault = Diagnostic::error(Code::WrongResult, message).help(difference.hint());
        let doubling = difference.doubled.first().and_then(|&input| {
            Some((contents.sums.doubling_step(value, memory.cell(input))?, input))
        });
        if let Some((step, input)) = doubling {
            let text = format!("{} adds {input} a second time", graph.at(step));
            fault.message += &format!("; {text}");
            fault = fault.label(graph.span(step), text);
        }
        if doubling.is_none_or(|(step, _)| step != writer) {
            fault.message += &format!("; {} writes it last", graph.at(writer));
            fault = fault.label(span, format!("the last write of {output}"));
        }
        fault
    }
}

/// How the inputs in a value differ from the right ones.
#[derive(Default)]
struct Difference {
    missing: Vec<Slot>,
    doubled: Vec<Slot>,
    foreign: Vec<Slot>,
}

impl Difference {
    fn new(memory: &Memory, mut found: BTreeMap<Cell, u32>, inputs: &[Slot]) -> Self {
        let mut expected = BTreeMap::new();
        inputs.iter().for_each(|&input| *expected.entry(input).or_insert(0) += 1);
        let mut difference = Difference::default();
        for (input, times) in expected {
            match found.remove(&memory.cell(input)).unwrap_or(0).cmp(&times) {
                Ordering::Less => difference.missing.push(input),
                Ordering::Greater => difference.doubled.push(input),
                Ordering::Equal => {}
            }
        }
        difference.foreign = found.into_keys().map(|cell| memory.input_at(cell)).collect();
        difference
    }

    fn words(&self, inputs: usize) -> String {
        if self.missing.len() == inputs && !self.foreign.is_empty() {
            return format!("it has {} instead", name(&self.foreign));
        }
        let clauses = [
            (&self.missing, "lacks", ""),
            (&self.doubled, "has", " more than once"),
            (&self.foreign, "has", if self.missing.is_empty() { " as well" } else { " instead" }),
        ];
        let present = clauses.into_iter().filter(|(inputs, ..)| !inputs.is_empty());
        let worded = present.map(|(inputs, verb, how)| format!("{verb} {}{how}", name(inputs)));
        format!("it {}", worded.collect::<Vec<_>>().join(" and "))
    }

    fn hint(&self) -> &'static str {
        if !self.foreign.is_empty() {
            "check the offsets on this chunk's way, and that sends are in their receives' order"
        } else if !self.doubled.is_empty() {
            "a partial sum is added to one that already holds part of it; a copy may be meant"
        } else {
            "a reduction is missing, or a copy overwrites a partial sum"
        }
    }
}

/// `input chunk 2 of ranks 0-3`, and likewise for each further offset.
fn name(inputs: &[Slot]) -> String {
    let mut keys: Vec<_> = inputs.iter().map(|it| (it.offset, u32::from(it.rank.0))).collect();
    keys.sort_unstable();
    let offsets: Vec<_> = keys.chunk_by(|a, b| a.0 == b.0).collect();
    let mut words: Vec<String> = (offsets.iter().take(OFFSETS))
        .map(|same| {
            let ranks = numbered("rank", same.iter().map(|&(_, rank)| rank));
            format!("input chunk {} of {ranks}", same[0].0)
        })
        .collect();
    words.extend((offsets.len() > OFFSETS).then(|| "others".to_owned()));
    words.join(" and ")
}
