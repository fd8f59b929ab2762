//! Named buffers with shapes, the views that indexing cuts from them, and which chunks hold data.

use super::value::{Budget, OPEN_END, Result, Value, mismatch, range_text};
use crate::BufferShape;
use crate::suggest::counted;
use msccl_compiler::{Buffer, Code, Diagnostic, Rank, Shape, Slot, Span, limits};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(u32);

impl BufferId {
    pub const INPUT: Self = Self(0);
    pub const OUTPUT: Self = Self(1);
}

/// Consecutive chunks of one buffer on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    rank: Rank,
    /// How many of the buffer's axes were indexed away.
    axis: u16,
    offset: u32,
    /// Items along `axis`, each of `stride` chunks.
    length: u32,
    stride: u32,
}

impl View {
    pub fn count(self) -> u32 {
        self.length * self.stride
    }

    pub fn length(self) -> u32 {
        self.length
    }

    pub fn rank(self) -> Rank {
        self.rank
    }

    /// `count` of its chunks from `start` on, whatever its axes. The result cannot be indexed.
    pub fn stretch(self, start: u32, count: u32) -> View {
        View { axis: u16::MAX, offset: self.offset + start, length: count, stride: 1, ..self }
    }

    pub fn overlaps(self, other: View) -> bool {
        (self.buffer, self.rank) == (other.buffer, other.rank)
            && self.offset < other.offset + other.count()
            && other.offset < self.offset + self.count()
    }
}

struct Named {
    name: String,
    buffer: Buffer,
    span: Span,
    /// Where it starts in `buffer`.
    base: u32,
    chunks: u32,
    /// The length and the stride of each axis.
    axes: Vec<(u32, u32)>,
    /// By rank, then chunk. It stays empty for the input, which is never written.
    written: Vec<bool>,
}

pub struct Buffers {
    pub shape: Shape,
    pub scratch_chunks: u32,
    named: Vec<Named>,
    room: Budget,
}

/// The positions that a range picks among `length`, if they all exist.
pub fn positions(start: i64, end: i64, length: u64) -> Option<Range<usize>> {
    let end = if end == OPEN_END { length } else { u64::try_from(end).ok()? };
    let start = u64::try_from(start).ok()?;
    (start <= end && end <= length).then_some(start as usize..end as usize)
}

#[cold]
pub fn out_of_bounds(index: &Value, name: &str, length: u64, noun: &str, span: Span) -> Diagnostic {
    let text = match *index {
        Value::Range(start, end) => range_text(start, end),
        Value::Number(number) => number.to_string(),
        Value::List(_) => {
            let help = "a place is chunks in a row; to take several places, loop over the list";
            return mismatch("a number or a range", index, span).help(help);
        }
        _ => return mismatch("a number or a range", index, span),
    };
    let message = match *index {
        Value::Range(start, end) if end < start => format!("the range {text} runs backwards"),
        _ => format!("{text} is outside {name}, which has {}", counted(length, noun)),
    };
    Diagnostic::error(Code::OutOfBounds, message).label(span, format!("this is {text}"))
}

impl Buffers {
    pub fn new(shape: Shape, span: Span) -> Result<Self> {
        let holder = shape.collective.root().unwrap_or_default();
        let (input, output) = (shape.input_chunks(holder), shape.output_chunks(holder));
        let room = Budget::new(limits::TOTAL_CHUNKS, "chunks in all its buffers");
        let mut buffers = Buffers { shape, scratch_chunks: 0, named: Vec::new(), room };
        buffers.add("input", Buffer::Input, vec![(input, 1)], span)?;
        buffers.add("output", Buffer::Output, vec![(output, 1)], span)?;
        Ok(buffers)
    }

    /// New scratch on every rank, after all that was declared before.
    pub fn declare(&mut self, name: &str, lengths: &[u32], span: Span) -> Result<BufferId> {
        let refuse = |limit: usize, what: &str| {
            let message = format!("the schedule needs more than {limit} {what}");
            Diagnostic::error(Code::Limit, message).label(span, "the limit is passed here")
        };
        if self.named.len() - 2 == crate::limits::SCRATCH_BUFFERS {
            return Err(refuse(crate::limits::SCRATCH_BUFFERS, "scratch buffers").into());
        }
        if lengths.len() > crate::limits::NESTING {
            return Err(refuse(crate::limits::NESTING, "axes in one buffer").into());
        }
        let (mut axes, mut chunks) = (Vec::new(), 1u32);
        for &length in lengths.iter().rev() {
            axes.insert(0, (length, chunks));
            chunks = chunks.saturating_mul(length);
        }
        if chunks > limits::CHUNKS - self.scratch_chunks {
            return Err(refuse(limits::CHUNKS as usize, "chunks of scratch on a rank").into());
        }
        let id = self.add(name, Buffer::Scratch, axes, span)?;
        self.scratch_chunks += chunks;
        Ok(id)
    }

    fn add(
        &mut self,
        name: &str,
        buffer: Buffer,
        axes: Vec<(u32, u32)>,
        span: Span,
    ) -> Result<BufferId> {
        let chunks = axes.first().map_or(1, |(length, stride)| length * stride);
        let total = self.shape.ranks * chunks as usize;
        self.room.spend(total as u64, span)?;
        let written = vec![false; if buffer == Buffer::Input { 0 } else { total }];
        let base = self.scratch_chunks;
        self.named.push(Named { name: name.to_owned(), buffer, span, base, chunks, axes, written });
        Ok(BufferId(self.named.len() as u32 - 1))
    }

    fn named(&self, id: BufferId) -> &Named {
        &self.named[id.0 as usize]
    }

    pub fn buffer_name(&self, id: BufferId) -> &str {
        &self.named(id).name
    }

    pub fn shapes(&self) -> Vec<BufferShape> {
        let shape = |named: &Named| {
            let lengths = named.axes.iter().map(|&(length, _)| length);
            let is_everywhere = named.buffer == Buffer::Scratch
                || self.shape.all_ranks().all(|rank| self.holds(rank, named.buffer));
            BufferShape {
                name: named.name.clone(),
                statement: (named.buffer == Buffer::Scratch).then_some(named.span),
                lengths: [self.shape.ranks as u32].into_iter().chain(lengths).collect(),
                only_on: self.shape.collective.root().filter(|_| !is_everywhere),
            }
        };
        self.named.iter().map(shape).collect()
    }

    fn holds(&self, rank: Rank, buffer: Buffer) -> bool {
        match buffer {
            Buffer::Input => self.shape.input_chunks(rank) > 0,
            Buffer::Output => self.shape.output_chunks(rank) > 0,
            Buffer::Scratch => true,
        }
    }

    /// The whole of a buffer on one rank.
    pub fn on_rank(&self, buffer: BufferId, index: &Value, span: Span) -> Result<View> {
        let (named, ranks) = (self.named(buffer), self.shape.ranks);
        let rank = match *index {
            Value::Number(rank) if (0..ranks as i64).contains(&rank) => Rank::new(rank as usize),
            Value::Number(rank) => {
                let message = format!("there is no rank {rank}: the last is {}", ranks - 1);
                let fault = Diagnostic::error(Code::OutOfBounds, message);
                return Err(fault.label(span, format!("this is {rank}")).into());
            }
            _ => return Err(mismatch("one rank", index, span).into()),
        };
        if let Some(root) = self.shape.collective.root()
            && !self.holds(rank, named.buffer)
        {
            let (name, kind) = (&named.name, self.shape.collective.kind());
            let message = format!("in a {kind}, only the root has an {name}");
            let label = format!("this is {rank}, and the root is {root}");
            return Err(Diagnostic::error(Code::OutOfBounds, message).label(span, label).into());
        }
        let (length, stride) = named.axes.first().copied().unwrap_or((1, 1));
        Ok(View { buffer, rank, axis: 0, offset: 0, length, stride })
    }

    /// A number drops an axis, and a range keeps it.
    pub fn index(&self, view: View, index: &Value, span: Span) -> Result<View> {
        let axes = &self.named(view.buffer).axes[usize::from(view.axis)..];
        if axes.is_empty() {
            let message = format!("`{}` is a single chunk", self.spell(view, view.axis));
            return Err(Diagnostic::error(Code::Type, message)
                .label(span, "one index too many")
                .into());
        }
        let at = |position: u32| view.offset + position * view.stride;
        match *index {
            Value::Number(position) if (0..view.length.into()).contains(&position) => {
                let (length, stride) = axes.get(1).copied().unwrap_or((1, 1));
                return Ok(View {
                    axis: view.axis + 1,
                    offset: at(position as u32),
                    length,
                    stride,
                    ..view
                });
            }
            Value::Range(start, end) => {
                if let Some(range) = positions(start, end, view.length.into()) {
                    return Ok(View {
                        offset: at(range.start as u32),
                        length: range.len() as u32,
                        ..view
                    });
                }
            }
            _ => {}
        }
        let noun = if axes.len() == 1 { "chunk" } else { "row" };
        Err(out_of_bounds(index, &format!("`{}`", self.name(view)), view.length.into(), noun, span)
            .into())
    }

    pub fn slot(&self, view: View) -> Slot {
        let Named { buffer, base, .. } = *self.named(view.buffer);
        Slot { rank: view.rank, buffer, offset: base + view.offset }
    }

    /// A view as the author could write it.
    pub fn name(&self, view: View) -> String {
        let prefix = self.spell(view, view.axis);
        match self.named(view.buffer).axes.get(usize::from(view.axis)) {
            Some(&(length, stride)) if view.length < length && stride > 0 => {
                let start = view.offset / stride % length;
                format!("{prefix}[{start}..{}]", start + view.length)
            }
            _ => prefix,
        }
    }

    /// The buffer, the rank and the first `axes` indices of a view's first chunk.
    fn spell(&self, view: View, axes: u16) -> String {
        let named = self.named(view.buffer);
        let indices = named.axes.iter().take(axes.into());
        let indices = indices.map(|&(length, stride)| view.offset / stride.max(1) % length.max(1));
        indices.fold(format!("{}[{}]", named.name, view.rank), |text, it| format!("{text}[{it}]"))
    }

    fn marks(&self, view: View) -> Range<usize> {
        let start =
            view.rank.index() * self.named(view.buffer).chunks as usize + view.offset as usize;
        start..start + view.count() as usize
    }

    pub fn mark_written(&mut self, view: View) {
        let marks = self.marks(view);
        self.named[view.buffer.0 as usize].written[marks].fill(true);
    }

    /// A read of nothing is blamed on `reader`.
    pub fn check_written(&self, view: View, reader: Span) -> Result<()> {
        let Some(name) = self.first_unwritten(view) else { return Ok(()) };
        let message = format!("`{name}` is read before anything is written to it");
        Err(Diagnostic::error(Code::Uninitialized, message).label(reader, "read here").into())
    }

    /// In the outputs and scratch of all ranks.
    pub fn total_chunks(&self) -> u64 {
        self.named.iter().map(|named| named.written.len() as u64).sum()
    }

    /// The name of the first chunk of `view` that holds nothing yet.
    pub fn first_unwritten(&self, view: View) -> Option<String> {
        let marks = self.named(view.buffer).written.get(self.marks(view))?;
        let offset = view.offset + marks.iter().position(|written| !written)? as u32;
        Some(self.spell(View { offset, ..view }, u16::MAX))
    }
}
