//! A dispatch and its combine on made-up tokens, with a plain reference for both.

mod reference;

use crate::image::{Image, Room};
use crate::{Calls, Findings, Rig};
use msccl_executor::{Combine, Crossing, DataType, Dispatch, Dispatcher, DispatcherConfig};
use msccl_executor::{Operation, Result, RowLayout, Tokens};
use reference::{Part, Row, Token};
use std::ops::Range;

/// One dispatch and one combine, as all ranks make them. A salt picks the routing and the data.
#[derive(Clone, Debug)]
pub struct ExpertTrial {
    /// For each rank.
    pub tokens: Vec<usize>,
    pub experts: usize,
    pub top_k: usize,
    pub id_type: DataType,
    pub capacity: Option<usize>,
    /// Of a dispatched row, and of its scales.
    pub row_bytes: usize,
    pub scale_bytes: usize,
    /// Of a result.
    pub hidden: usize,
    pub dtype: DataType,
    pub sends_weights: bool,
    pub applies_weights: bool,
    /// Some choices are -1 or repeat an expert, and the first experts are chosen most.
    pub is_irregular: bool,
    /// Elements by which the rows are moved off their alignment.
    pub offset: usize,
    pub layout: RowLayout,
    pub crossing: Crossing,
    /// The ranks of a node, on which the bits of sums per host depend.
    pub node_ranks: usize,
    /// Each rank has a spare slot, and a table of its own that changes with the salt.
    pub moves_experts: bool,
    pub has_halves: bool,
}

/// Which of the two calls are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Dispatch,
    /// With the handle of the latest dispatch.
    Combine,
    Both,
    /// Both, with experts that do nothing: the received rows are the results, if they are as wide.
    Echo,
}

struct Addresses {
    /// Rows, scales, ids and weights.
    sent: [Range<usize>; 4],
    slots: Range<usize>,
    results: Range<usize>,
    received: [Range<usize>; 4],
    counts: Range<usize>,
    offsets: Range<usize>,
    handle: Range<usize>,
    output: Range<usize>,
    ends: [usize; 2],
}

impl ExpertTrial {
    /// With bf16 rows both ways, and weights that are sent along but not applied.
    pub fn new(tokens: Vec<usize>, hidden: usize, top_k: usize, experts: usize) -> Self {
        ExpertTrial {
            tokens,
            experts,
            top_k,
            id_type: DataType::I32,
            capacity: None,
            row_bytes: 2 * hidden,
            scale_bytes: 0,
            hidden,
            dtype: DataType::Bf16,
            sends_weights: true,
            applies_weights: false,
            is_irregular: false,
            offset: 0,
            layout: RowLayout::BySender,
            crossing: Crossing::OncePerHost,
            node_ranks: 1,
            moves_experts: false,
            has_halves: false,
        }
    }

    pub fn config(&self) -> DispatcherConfig {
        let row_bytes = self.row_bytes.max(self.result_bytes());
        let mut config =
            DispatcherConfig::new(self.experts, self.top_k, self.max_tokens(), row_bytes);
        (config.capacity, config.max_scale_bytes) = (self.capacity, self.scale_bytes);
        (config.id_type, config.layout, config.crossing) =
            (self.id_type, self.layout, self.crossing);
        config.slots_per_rank = self.moves_experts.then(|| self.rank_slots());
        config
    }

    fn max_tokens(&self) -> usize {
        self.tokens.iter().copied().max().unwrap_or(0)
    }

    fn rank_slots(&self) -> usize {
        self.experts.div_ceil(self.tokens.len()) + usize::from(self.moves_experts)
    }

    /// `None` unless rows are grouped by expert.
    fn alignment(&self) -> Option<usize> {
        if let RowLayout::ByExpert { alignment } = self.layout { Some(alignment) } else { None }
    }

    fn capacity(&self) -> usize {
        self.capacity.unwrap_or(self.tokens.len() * self.max_tokens())
    }

    fn grouped_rows(&self) -> Option<usize> {
        let rows = self.capacity() * self.top_k.min(self.rank_slots());
        self.alignment().map(|alignment| rows + self.rank_slots() * (alignment - 1))
    }

    /// A combine by expert takes the weights that were received.
    fn has_weights(&self) -> bool {
        self.sends_weights || (self.applies_weights && self.alignment().is_some())
    }

    pub fn result_bytes(&self) -> usize {
        self.hidden * self.dtype.size()
    }

    fn widths(&self) -> [usize; 4] {
        [self.row_bytes, self.scale_bytes, self.top_k * self.id_type.size(), self.top_k * 4]
    }

    fn received_widths(&self) -> [usize; 4] {
        let [rows, scales, ids, weights] = self.widths();
        [rows, scales, ids, self.alignment().map_or(weights, |_| 4)]
    }

    fn places(&self) -> Addresses {
        let (ranks, tokens, skew) =
            (self.tokens.len(), self.max_tokens(), self.offset * self.dtype.size());
        let rows = self.grouped_rows().unwrap_or(self.capacity());
        let groups = self.alignment().map_or(ranks, |_| self.rank_slots());
        // How much of this a handle takes depends on the hosts, and the check holds it to what it says.
        let choices = ((2 + ranks / 2) * tokens + self.capacity()) * self.top_k;
        let handle_words = 8 + 4 * ranks + choices + self.capacity();
        let (mut first, mut second) = (Room::new(), Room::new());
        let arrays = |room: &mut Room, rows: usize, widths: [usize; 4]| {
            [0, 1, 2, 3].map(|k| room.take(rows * widths[k], if k < 2 { skew } else { 0 }))
        };
        Addresses {
            sent: arrays(&mut first, tokens, self.widths()),
            slots: first.take(if self.moves_experts { 4 * self.experts } else { 0 }, 0),
            results: first.take(rows * self.result_bytes(), skew),
            received: arrays(&mut second, rows, self.received_widths()),
            counts: second.take(8 * groups, 0),
            offsets: second.take(self.alignment().map_or(0, |_| 8 * (groups + 1)), 0),
            handle: second.take(8 * handle_words, 0),
            output: second.take(tokens * self.result_bytes(), skew),
            ends: [first.end, second.end],
        }
    }

    /// What a rig needs for it.
    pub fn bytes(&self) -> usize {
        let [first, second] = self.places().ends;
        first.max(second)
    }

    /// Writes a token's row of each array, as it is sent or as it is `received`.
    fn put_token(
        &self,
        image: &mut Image,
        at: [usize; 4],
        (salt, token): (u64, Token),
        received: Option<Row>,
    ) {
        Self::noise(salt, token, Part::Row, 0).fill(&mut image.0[at[0]..][..self.row_bytes]);
        Self::noise(salt, token, Part::Scales, 0).fill(&mut image.0[at[1]..][..self.scale_bytes]);
        let (mut ids, mut weights) = (self.ids(salt, token), self.weights(salt, token));
        if let Some(row) = received {
            for (choice, local) in self.local_ids(salt, row).into_iter().enumerate() {
                (ids[choice], weights[choice]) =
                    local.map_or((-1, 0.0), |it| (it as i64, weights[choice]));
            }
            row.expert.inspect(|_| weights = vec![self.row_weight(salt, row)]);
        }
        let size = self.id_type.size();
        for (choice, id) in ids.into_iter().enumerate() {
            image.put(at[2] + choice * size, &id.to_le_bytes()[..size]);
        }
        if self.has_weights() || received.is_none() {
            image.put(at[3], &weights);
        }
    }

    /// Each group's rows, and the `None`s that pad it.
    fn padded(&self, groups: &[Vec<Row>]) -> Vec<Vec<Option<Row>>> {
        let pad = |group: &Vec<Row>| {
            let rows = group.len().next_multiple_of(self.alignment().unwrap_or(1));
            (0..rows).map(|it| group.get(it).copied()).collect()
        };
        groups.iter().map(pad).collect()
    }

    fn put_numbers(&self, image: &mut Image, at: usize, values: Vec<f32>) {
        let size = self.dtype.size();
        for (element, value) in image.0[at..].chunks_exact_mut(size).zip(values) {
            element.copy_from_slice(&self.rounded(value).0.to_le_bytes()[..size]);
        }
    }

    /// Writes the tokens of `salt` and the results for those that will arrive, and poisons the rest.
    pub fn fill(&self, rig: &Rig, salt: u64) -> Result<()> {
        let (rank, places) = (rig.comm.rank(), self.places());
        let mut image = Image::poisoned(places.ends[0]);
        for token in 0..self.tokens[rank] {
            self.put_token(
                &mut image,
                row_of(&places.sent, self.widths(), token),
                (salt, (rank, token)),
                None,
            );
        }
        for (expert, at) in places.slots.clone().step_by(4).enumerate() {
            image.put(at, &[self.slot(salt, rank, expert) as u32]);
        }
        let results = places.results.clone().step_by(self.result_bytes().max(1));
        for (at, row) in results.zip(self.padded(&self.groups(rank, salt)).concat()) {
            row.inspect(|&row| self.put_numbers(&mut image, at, self.result(salt, row)));
        }
        rig.buffers()[0].write(0, &image.0)?;
        rig.buffers()[1].write(0, &Image::poisoned(places.ends[1]).0)
    }

    /// The arguments of the dispatch and of the combine.
    pub fn arguments(&self, rig: &Rig) -> Result<(Dispatch, Combine)> {
        let (places, tokens) = (self.places(), self.tokens[rig.comm.rank()]);
        // A read of nothing at the end shows that the trial fits.
        rig.buffers()[0].read(self.bytes(), &mut [])?;
        let at = |buffer: usize, place: &Range<usize>| {
            rig.buffers()[buffer].address() + place.start as u64
        };
        let arrays = |buffer, places: &[Range<usize>; 4]| {
            let [rows, scales, ids, weights] = places.each_ref().map(|it| at(buffer, it));
            Tokens { rows, scales, ids, weights }
        };
        let mut dispatch = Dispatch::default();
        (dispatch.sent, dispatch.received) = (arrays(0, &places.sent), arrays(1, &places.received));
        (dispatch.tokens, dispatch.grouped_rows) = (tokens, self.grouped_rows());
        (dispatch.row_bytes, dispatch.scale_bytes) = (self.row_bytes, self.scale_bytes);
        (dispatch.has_weights, dispatch.send_only) = (self.has_weights(), self.has_halves);
        dispatch.slots = self.moves_experts.then(|| at(0, &places.slots));
        dispatch.received_counts = at(1, &places.counts);
        dispatch.received_offsets = self.alignment().map(|_| at(1, &places.offsets));
        dispatch.handle = at(1, &places.handle);
        let (results, output) = (at(0, &places.results), at(1, &places.output));
        let mut combine =
            Combine::new(dispatch.handle, results, output, (tokens, self.hidden), self.dtype);
        let weighted = self.alignment().map_or(dispatch.sent, |_| dispatch.received);
        combine.weights = self.applies_weights.then_some(weighted.weights);
        (combine.grouped_rows, combine.send_only) = (dispatch.grouped_rows, self.has_halves);
        Ok((dispatch, combine))
    }

    pub fn calls<'a>(
        &self,
        rig: &'a Rig,
        dispatcher: &'a Dispatcher,
        turn: Turn,
    ) -> Result<Calls<'a>> {
        let (dispatch, mut combine) = self.arguments(rig)?;
        if turn == Turn::Echo && self.row_bytes == self.result_bytes() {
            combine.results = dispatch.received.rows;
        }
        let whole = |first: Operation| {
            [first].into_iter().chain(self.has_halves.then(|| dispatcher.wait(dispatch.handle)))
        };
        let (dispatch, combine) =
            (whole(dispatcher.dispatch(&dispatch)), whole(dispatcher.combine(&combine)));
        let operations = match turn {
            Turn::Dispatch => dispatch.collect(),
            Turn::Combine => combine.collect(),
            Turn::Both | Turn::Echo => dispatch.chain(combine).collect(),
        };
        Ok(Calls { rig, operations, _dispatcher: Some(dispatcher) })
    }

    /// Compares all that both calls may write, guards included, bit for bit.
    pub fn check(&self, rig: &Rig, dispatcher: &Dispatcher, salt: u64) -> Result<Findings> {
        let (rank, places, widths) = (rig.comm.rank(), self.places(), self.received_widths());
        let (groups, mut image) = (self.groups(rank, salt), Image::poisoned(places.ends[1]));
        image.0[places.received[2].clone()].fill(0xff);
        let (mut rows, mut offsets) = (0, vec![0]);
        for group in self.padded(&groups) {
            for row in group {
                let at = row_of(&places.received, widths, rows);
                match row {
                    Some(row) => self.put_token(&mut image, at, (salt, row.token), Some(row)),
                    None => [0, 1, 3][..2 + usize::from(self.has_weights())]
                        .iter()
                        .for_each(|&k| image.0[at[k]..][..widths[k]].fill(0)),
                }
                rows += 1;
            }
            offsets.push(rows as u64);
        }
        image
            .put(places.counts.start, &groups.iter().map(|it| it.len() as u64).collect::<Vec<_>>());
        image.put(places.offsets.start, &offsets[..places.offsets.len() / 8]);
        for token in 0..self.tokens[rank] {
            let at = places.output.start + token * self.result_bytes();
            self.put_numbers(&mut image, at, self.combined(salt, (rank, token)));
        }
        let names = ["received rows", "received scales", "received ids", "received weights"];
        let others = [
            ("counts", &places.counts),
            ("offsets", &places.offsets),
            ("combined tokens", &places.output),
        ];
        let arrays: Vec<_> = names.into_iter().zip(&places.received).chain(others).collect();
        let findings = image.compare(
            &rig.buffers()[1],
            (rank, self.dtype.size()),
            &arrays,
            places.handle.start
                ..places.handle.end.min(places.handle.start + dispatcher.handle_bytes()),
        )?;
        Ok(Findings { checked: ((rows + self.tokens[rank]) * self.hidden) as u64, ..findings })
    }

    pub fn run_checked(&self, rig: &Rig, dispatcher: &Dispatcher, salt: u64) -> Result<Findings> {
        self.fill(rig, salt)?;
        self.calls(rig, dispatcher, Turn::Both)?.run()?;
        self.check(rig, dispatcher, salt)
    }
}

/// Where a row starts in each of the arrays.
fn row_of(arrays: &[Range<usize>; 4], widths: [usize; 4], row: usize) -> [usize; 4] {
    [0, 1, 2, 3].map(|k| arrays[k].start + row * widths[k])
}
