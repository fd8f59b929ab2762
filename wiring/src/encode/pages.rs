//! Packs steps into the pages that a GPU block holds in shared memory, one at a time.

use bytemuck::cast;
use msccl_kernels::records::*;
use serde::{Deserialize, Serialize};

pub(super) struct Move {
    /// Sources, then destinations.
    pub operands: Vec<Entry>,
    pub sources: usize,
    pub position: u32,
    pub flags: u8,
}

fn is_flagged(operand: &&Entry) -> bool {
    operand.kind == KIND_FLAGGED
}

impl Move {
    fn entry(&self, first: usize) -> MoveEntry {
        let (sources, destinations) = self.operands.split_at(self.sources);
        let mut plain = 0;
        let batch = sources.iter().take(BATCH_SOURCES as usize).take_while(|it| {
            plain += usize::from(!is_flagged(it));
            plain <= 1
        });
        let (batch_sources, batch_messages) = batch.fold((0, 0), |(count, bits), it| {
            (count + 1, bits | u8::from(is_flagged(&it)) << count)
        });
        MoveEntry {
            first: first as u16,
            sources: sources.len() as u16,
            destinations: destinations.len() as u16,
            batch_sources,
            batch_messages,
            extent: self.position,
            sent_messages: destinations.iter().filter(is_flagged).count() as u16,
            kind: KIND_MOVE,
            flags: self.flags,
        }
    }
}

/// A part of a step. They come in this order.
pub(super) enum Part {
    Wait(Entry),
    CreditWait(Entry),
    Move(Move),
    Signal(Entry),
    CreditSignal(Entry),
}

impl Part {
    fn entries(&self) -> usize {
        match self {
            Part::Move(it) => 1 + it.operands.len(),
            _ => 1,
        }
    }
}

/// The pages of one block.
#[derive(Default)]
pub(super) struct Pages {
    pages: Vec<Vec<Entry>>,
    last_step: usize,
}

impl Pages {
    /// A step that is too long for a page becomes several. One move that is too long gets an
    /// oversize page, which only the CPU can run.
    pub fn push_step(&mut self, mut parts: &[Part], flags: u8) {
        loop {
            let mut entries = 1;
            let fits = |part: &&Part| {
                entries += part.entries();
                entries <= PAGE_ENTRIES as usize
            };
            let taken = parts.iter().take_while(fits).count().max(1).min(parts.len());
            let piece;
            (piece, parts) = parts.split_at(taken);
            if parts.is_empty() {
                return self.push_piece(piece, flags);
            }
            self.push_piece(piece, flags | STEP_GOES_ON);
        }
    }

    fn push_piece(&mut self, parts: &[Part], flags: u8) {
        let entries = 1 + parts.iter().map(Part::entries).sum::<usize>();
        if self.pages.last().is_none_or(|page| page.len() + entries > PAGE_ENTRIES as usize) {
            self.mark_last_step(STEP_ENDS_PAGE);
            self.pages.push(Vec::new());
        }
        let mut step = StepEntry { kind: KIND_STEP, flags, ..StepEntry::default() };
        for part in parts {
            *match part {
                Part::Wait(_) => &mut step.waits,
                Part::CreditWait(_) => &mut step.credit_waits,
                Part::Move(_) => &mut step.moves,
                Part::Signal(_) => &mut step.signals,
                Part::CreditSignal(_) => &mut step.credit_signals,
            } += 1;
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        self.last_step = page.len();
        step.moves_log2 = step.moves.next_power_of_two().ilog2() as u16;
        step.first_signal = (page.len() + entries) as u16 - step.signals - step.credit_signals;
        page.push(cast(step));

        let first_operand = page.len() + usize::from(step.waits + step.credit_waits + step.moves);
        let mut rest = Vec::new();
        for part in parts {
            match part {
                Part::Wait(entry) | Part::CreditWait(entry) => page.push(*entry),
                Part::Signal(entry) | Part::CreditSignal(entry) => rest.push(*entry),
                Part::Move(it) => {
                    page.push(cast(it.entry(first_operand + rest.len())));
                    let (sources, destinations) = it.operands.split_at(it.sources);
                    rest.extend(sources);
                    rest.extend(destinations.iter().filter(is_flagged));
                    rest.extend(destinations.iter().filter(|it| !is_flagged(it)));
                }
            }
        }
        page.extend(rest);
    }

    fn mark_last_step(&mut self, flags: u8) {
        if let Some(page) = self.pages.last_mut() {
            page[self.last_step].flags |= flags;
        }
    }
}

/// Blocks of equal length, each of pages of equal length, so that a GPU block finds its first entry
/// without reading any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Assembled {
    pub entries: Vec<[u64; 2]>,
    pub blocks: u32,
    pub page_entries: u32,
}

/// Every block must have a step.
pub(super) fn assemble(mut blocks: Vec<Pages>) -> Assembled {
    let all_pages = blocks.iter().flat_map(|block| &block.pages);
    let page_entries = all_pages.map(Vec::len).max().unwrap_or(0);
    let pages = blocks.iter().map(|block| block.pages.len()).max().unwrap_or(0);
    let mut entries = Vec::new();
    for block in &mut blocks {
        block.mark_last_step(STEP_ENDS_PAGE | STEP_ENDS_BLOCK);
        block.pages.resize(pages, Vec::new());
        for page in &mut block.pages {
            page.resize(page_entries, Entry::default());
            entries.extend(page.drain(..).map(cast::<Entry, [u64; 2]>));
        }
    }
    Assembled { entries, blocks: blocks.len() as u32, page_entries: page_entries as u32 }
}
