//! What an algorithm states about itself: its shape, sizes, protocol and hints.

use super::Machine;
use super::value::{OPEN_END, Result, Value, mismatch, range_text};
use crate::tree::{Dimension, Expression, Hint};
use msccl_compiler::{
    Code, Collective, CollectiveKind, Custom, Diagnostic, Protocol, Rank, Shape, SizeRange, Span,
    limits,
};
use std::ops::RangeInclusive;
use std::sync::Arc;

#[derive(Default)]
pub struct Settings {
    /// By [`Dimension`], with the place that gave each.
    dimensions: [Option<(i64, Span)>; 3],
    output_chunks: Option<(i64, Span)>,
    /// The settings that a statement gave, as against a parameter.
    stated: Vec<(&'static str, Span)>,
    pub protocol: Protocol,
    pub sizes: SizeRange,
    pub stages: Option<u8>,
}

pub fn within(what: &str, (value, span): (i64, Span), range: RangeInclusive<i64>) -> Result<i64> {
    if range.contains(&value) {
        return Ok(value);
    }
    let code = if value > *range.end() && what != "`root`" { Code::Limit } else { Code::Shape };
    let message = format!("{what} must be from {} to {}, not {value}", range.start(), range.end());
    Err(Diagnostic::error(code, message).label(span, format!("this is {value}")).into())
}

impl Settings {
    /// Refuses a second statement of `name`.
    pub fn claim(&mut self, name: &'static str, span: Span) -> Result<()> {
        if let Some(&(_, first)) = self.stated.iter().find(|(stated, _)| *stated == name) {
            let fault = Diagnostic::error(Code::Shape, format!("`{name}` is stated twice"));
            let fault = fault.label(span, "stated again");
            return Err(
                if first == span { fault } else { fault.label(first, "first stated") }.into()
            );
        }
        self.stated.push((name, span));
        Ok(())
    }

    pub fn set(&mut self, dimension: Dimension, value: i64, span: Span) -> Result<()> {
        // The other bounds depend on the rank count, which may come later.
        if dimension == Dimension::Ranks {
            within("`ranks`", (value, span), 1..=limits::RANKS as i64)?;
        }
        self.dimensions[dimension as usize] = Some((value, span));
        Ok(())
    }

    pub fn set_output_chunks(&mut self, value: i64, span: Span) {
        self.output_chunks = Some((value, span));
    }

    pub fn set_sizes(&mut self, start: i64, end: i64, span: Span) -> Result<()> {
        if start < 0 || end <= start {
            let message = format!("{} is not a range of sizes", range_text(start, end));
            return Err(Diagnostic::error(Code::Shape, message).label(span, "here").into());
        }
        let max = (end != OPEN_END).then(|| end.unsigned_abs() - 1);
        self.sizes = SizeRange { min: start.unsigned_abs(), max };
        Ok(())
    }

    /// `span` is the algorithm's first line.
    pub fn shape(&self, kind: CollectiveKind, span: Span) -> Result<Shape> {
        let required = |dimension: Dimension, example: &str| {
            let name = dimension.name();
            self.dimensions[dimension as usize].ok_or_else(|| {
                Diagnostic::error(Code::Shape, format!("the algorithm does not state its `{name}`"))
                    .label(span, "in this algorithm")
                    .help(format!("add a parameter called `{name}`, or begin with `{example}`"))
            })
        };
        let (ranks, _) = required(Dimension::Ranks, "ranks 8")?;
        let root = match kind.is_rooted() {
            true => within("`root`", required(Dimension::Root, "root 0")?, 0..=ranks - 1)?,
            false => 0,
        };
        let (inputs, outputs) = kind.segments(ranks as usize);
        let allowed = 1..=i64::from(limits::CHUNKS) / inputs.max(outputs) as i64;
        let chunks = self.dimensions[Dimension::Chunks as usize].unwrap_or((1, span));
        let input_chunks = within("`chunks`", chunks, allowed.clone())? as u32;
        let output_chunks =
            within("`chunks`", self.output_chunks.unwrap_or(chunks), allowed)? as u32;
        let collective =
            Collective::standard(kind, Rank::new(root as usize)).unwrap_or_else(|| {
                Collective::Custom(Arc::new(Custom {
                    input_chunks,
                    output_chunks,
                    postcondition: None,
                }))
            });
        Ok(Shape {
            collective,
            ranks: ranks as usize,
            segment_chunks: input_chunks.max(output_chunks),
        })
    }
}

impl Machine<'_> {
    pub(super) fn dimension(
        &mut self,
        dimension: Dimension,
        value: &Expression,
        span: Span,
    ) -> Result<i64> {
        let (name, number) = (dimension.name(), self.number(value)?);
        self.settings.claim(name, span)?;
        if let Some((_, first_use)) = self.buffers {
            let message = format!("`{name}` must come before any buffer is used");
            let fault = Diagnostic::error(Code::Shape, message).label(span, "too late");
            return Err(fault.label(first_use, "a buffer is used here").into());
        }
        if dimension == Dimension::Root && !self.collective.is_rooted() {
            let fault = Diagnostic::error(Code::Shape, format!("{} has no root", self.collective));
            return Err(fault.label(span, "stated here").into());
        }
        self.settings.set(dimension, number, value.span)?;
        Ok(number)
    }

    pub(super) fn unequal_chunks(
        &mut self,
        input: &Expression,
        output: &Expression,
        span: Span,
    ) -> Result<()> {
        if self.collective != CollectiveKind::Custom {
            let message =
                format!("the output's size follows from the input's in {}", self.collective);
            let label = "only a `custom` collective states this";
            return Err(Diagnostic::error(Code::Shape, message).label(output.span, label).into());
        }
        let chunks = self.number(output)?;
        self.settings.set_output_chunks(chunks, output.span);
        self.dimension(Dimension::Chunks, input, span).map(drop)
    }

    pub(super) fn sizes(&mut self, range: &Expression, span: Span) -> Result<()> {
        self.settings.claim("sizes", span)?;
        match self.value(range)? {
            Value::Range(start, end) => self.settings.set_sizes(start, end, range.span),
            other => Err(mismatch("a range of sizes", &other, range.span).into()),
        }
    }

    pub(super) fn stages(&mut self, count: &Expression, span: Span) -> Result<()> {
        self.settings.claim("stages", span)?;
        let count = (self.number(count)?, count.span);
        self.settings.stages = Some(within("`stages`", count, 1..=limits::STAGES.into())? as u8);
        Ok(())
    }

    pub(super) fn hint(&mut self, hint: Hint, value: &Expression) -> Result<()> {
        let number = (self.number(value)?, value.span);
        let (name, least, field) = match hint {
            Hint::Channel => ("`channel`", 0, &mut self.hints.channel),
            Hint::Block => ("`block`", 0, &mut self.hints.block),
            Hint::Instances => ("`instances`", 1, &mut self.hints.instances),
        };
        *field = Some(within(name, number, least..=u16::MAX.into())? as u16);
        Ok(())
    }
}
