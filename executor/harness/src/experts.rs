//! A dispatch and its combine on made-up tokens, with a plain reference for both.

use crate::image::{Image, Noise, Room};
use crate::{Calls, Findings, Rig};
use msccl_executor::{Combine, DataType, Dispatch, Dispatcher, DispatcherConfig, Result, Tokens};
use msccl_kernels::arithmetic::{Bf16, F16, F32, Number};
use msccl_kernels::records::handle_choices;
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
    results: Range<usize>,
    received: [Range<usize>; 4],
    counts: Range<usize>,
    handle: Range<usize>,
    output: Range<usize>,
    ends: [usize; 2],
}

/// What a rank's token is made of.
#[derive(Clone, Copy)]
enum Part {
    Row,
    Scales,
    Ids,
    Weights,
    Result,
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
        }
    }

    pub fn config(&self) -> DispatcherConfig {
        DispatcherConfig {
            max_tokens: self.tokens.iter().copied().max().unwrap_or(0),
            capacity: self.capacity,
            max_row_bytes: self.row_bytes.max(self.result_bytes()),
            max_scale_bytes: self.scale_bytes,
            experts: self.experts,
            top_k: self.top_k,
            id_type: self.id_type,
        }
    }

    pub fn result_bytes(&self) -> usize {
        self.hidden * self.dtype.size()
    }

    fn widths(&self) -> [usize; 4] {
        [self.row_bytes, self.scale_bytes, self.top_k * self.id_type.size(), self.top_k * 4]
    }

    fn places(&self) -> Addresses {
        let (ranks, tokens) = (self.tokens.len(), self.config().max_tokens);
        let (capacity, skew) =
            (self.capacity.unwrap_or(ranks * tokens), self.offset * self.dtype.size());
        let (mut first, mut second) = (Room::new(), Room::new());
        let arrays = |room: &mut Room, rows: usize| {
            [0, 1, 2, 3].map(|k| room.take(rows * self.widths()[k], if k < 2 { skew } else { 0 }))
        };
        Addresses {
            sent: arrays(&mut first, tokens),
            results: first.take(capacity * self.result_bytes(), skew),
            received: arrays(&mut second, capacity),
            counts: second.take(8 * ranks, 0),
            handle: second
                .take(8 * (handle_choices(ranks as u32) as usize + tokens * self.top_k), 0),
            output: second.take(tokens * self.result_bytes(), skew),
            ends: [first.end, second.end],
        }
    }

    /// What a rig needs for it.
    pub fn bytes(&self) -> usize {
        let [first, second] = self.places().ends;
        first.max(second)
    }

    fn noise(salt: u64, (rank, token): (usize, usize), part: Part, of_rank: usize) -> Noise {
        Noise::new([salt, (rank << 32 | token) as u64, part as u64, of_rank as u64])
    }

    fn ids(&self, salt: u64, token: (usize, usize)) -> Vec<i64> {
        let (mut noise, mut ids) = (Self::noise(salt, token, Part::Ids, 0), Vec::new());
        while ids.len() < self.top_k {
            let id = noise.below(self.experts) as i64;
            match self.is_irregular {
                true if noise.below(5) == 0 => ids.push(-1),
                true => ids.push(id.min(noise.below(self.experts) as i64)),
                false => {
                    ids.extend(Some(id).filter(|it| ids.len() >= self.experts || !ids.contains(it)))
                }
            }
        }
        ids
    }

    fn weights(&self, salt: u64, token: (usize, usize)) -> Vec<f32> {
        let mut noise = Self::noise(salt, token, Part::Weights, 0);
        (0..self.top_k).map(|_| noise.fraction()).collect()
    }

    /// An expert's rank, and its number there.
    fn home(&self, id: i64) -> Option<(usize, i64)> {
        let each = self.experts.div_ceil(self.tokens.len()) as i64;
        (id >= 0).then(|| ((id / each) as usize, id % each))
    }

    /// The tokens that reach `rank`, in their order there.
    pub fn arrivals(&self, rank: usize, salt: u64) -> Vec<(usize, usize)> {
        let all = self
            .tokens
            .iter()
            .enumerate()
            .flat_map(|(from, &count)| (0..count).map(move |it| (from, it)));
        let is_here = |id: i64| self.home(id).is_some_and(|it| it.0 == rank);
        all.filter(|&token| self.ids(salt, token).into_iter().any(is_here)).collect()
    }

    /// Writes a token's row of each array, as it is sent or as rank `on` gets it.
    fn put_token(
        &self,
        image: &mut Image,
        (arrays, row): (&[Range<usize>; 4], usize),
        (salt, token): (u64, (usize, usize)),
        on: Option<usize>,
    ) {
        let at = [0, 1, 2, 3].map(|k| arrays[k].start + row * self.widths()[k]);
        Self::noise(salt, token, Part::Row, 0).fill(&mut image.0[at[0]..][..self.row_bytes]);
        Self::noise(salt, token, Part::Scales, 0).fill(&mut image.0[at[1]..][..self.scale_bytes]);
        for (k, (id, weight)) in
            self.ids(salt, token).into_iter().zip(self.weights(salt, token)).enumerate()
        {
            let (id, weight) = match (on, self.home(id)) {
                (None, _) => (id, weight),
                (Some(rank), Some((home, local))) if home == rank => (local, weight),
                _ => (-1, 0.0),
            };
            let size = self.id_type.size();
            image.put(at[2] + k * size, &id.to_le_bytes()[..size]);
            if self.sends_weights || on.is_none() {
                image.put(at[3] + 4 * k, &[weight]);
            }
        }
    }

    /// What rank `on` makes of a token, before it is rounded to the results' type.
    fn result(&self, salt: u64, token: (usize, usize), on: usize) -> impl Iterator<Item = f32> {
        let mut noise = Self::noise(salt, token, Part::Result, on);
        (0..self.hidden).map(move |_| noise.fraction())
    }

    /// Gives the bits, and the value that they stand for.
    fn rounded(&self, value: f32) -> (u32, f32) {
        fn to<N: Number>(value: f32) -> (u32, f32) {
            let bits = N::nearest(value.into());
            (bits.into() as u32, N::value(bits) as f32)
        }
        match self.dtype {
            DataType::F16 => to::<F16>(value),
            DataType::Bf16 => to::<Bf16>(value),
            _ => to::<F32>(value),
        }
    }

    fn put_numbers(&self, image: &mut Image, at: usize, values: impl Iterator<Item = f32>) {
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
            self.put_token(&mut image, (&places.sent, token), (salt, (rank, token)), None);
        }
        let rows = places.results.clone().step_by(self.result_bytes().max(1));
        for (at, token) in rows.zip(self.arrivals(rank, salt)) {
            self.put_numbers(&mut image, at, self.result(salt, token, rank));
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
        let (sent, handle) = (arrays(0, &places.sent), at(1, &places.handle));
        let dispatch = Dispatch {
            sent,
            tokens,
            row_bytes: self.row_bytes,
            scale_bytes: self.scale_bytes,
            has_weights: self.sends_weights,
            received: arrays(1, &places.received),
            received_counts: at(1, &places.counts),
            handle,
        };
        let combine = Combine {
            results: at(0, &places.results),
            weights: self.applies_weights.then_some(sent.weights),
            output: at(1, &places.output),
            tokens,
            row_elements: self.hidden,
            dtype: self.dtype,
            handle,
        };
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
        let (dispatch, combine) = (dispatcher.dispatch(&dispatch), dispatcher.combine(&combine));
        let operations = match turn {
            Turn::Dispatch => vec![dispatch],
            Turn::Combine => vec![combine],
            Turn::Both | Turn::Echo => vec![dispatch, combine],
        };
        Ok(Calls { rig, operations, _dispatcher: Some(dispatcher) })
    }

    fn combined(&self, salt: u64, token: (usize, usize)) -> Vec<f32> {
        let mut terms: Vec<(usize, f32)> = Vec::new();
        for (id, weight) in self.ids(salt, token).into_iter().zip(self.weights(salt, token)) {
            let Some((rank, _)) = self.home(id) else { continue };
            match terms.iter_mut().find(|it| it.0 == rank) {
                Some(term) => term.1 += weight,
                None => terms.push((rank, weight)),
            }
        }
        let mut sums = vec![0.0; self.hidden];
        for (rank, weight) in terms {
            let weight = if self.applies_weights { weight } else { 1.0 };
            sums.iter_mut()
                .zip(self.result(salt, token, rank))
                .for_each(|(sum, it)| *sum += weight * self.rounded(it).1);
        }
        sums
    }

    /// Compares all that both calls may write, guards included, bit for bit.
    pub fn check(&self, rig: &Rig, salt: u64) -> Result<Findings> {
        let (rank, places) = (rig.comm.rank(), self.places());
        let (arrivals, mut image) = (self.arrivals(rank, salt), Image::poisoned(places.ends[1]));
        image.0[places.received[2].clone()].fill(0xff);
        let mut counts = vec![0u64; self.tokens.len()];
        for (row, &token) in arrivals.iter().enumerate() {
            self.put_token(&mut image, (&places.received, row), (salt, token), Some(rank));
            counts[token.0] += 1;
        }
        image.put(places.counts.start, &counts);
        for token in 0..self.tokens[rank] {
            let at = places.output.start + token * self.result_bytes();
            self.put_numbers(&mut image, at, self.combined(salt, (rank, token)).into_iter());
        }
        let names = ["received rows", "received scales", "received ids", "received weights"];
        let others = [("counts", &places.counts), ("combined tokens", &places.output)];
        let arrays: Vec<_> = names.into_iter().zip(&places.received).chain(others).collect();
        let findings = image.compare(
            &rig.buffers()[1],
            (rank, self.dtype.size()),
            &arrays,
            places.handle.clone(),
        )?;
        Ok(Findings {
            checked: ((arrivals.len() + self.tokens[rank]) * self.hidden) as u64,
            ..findings
        })
    }

    pub fn run_checked(&self, rig: &Rig, dispatcher: &Dispatcher, salt: u64) -> Result<Findings> {
        self.fill(rig, salt)?;
        self.calls(rig, dispatcher, Turn::Both)?.run()?;
        self.check(rig, salt)
    }
}
