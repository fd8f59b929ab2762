//! The made-up tokens of a trial, and what dispatch and combine must make of them.

use super::ExpertTrial;
use crate::image::Noise;
use msccl_executor::{Crossing, DataType, RowLayout};
use msccl_kernels::arithmetic::{Bf16, F16, F32, Number};

/// Its rank, and its number there.
pub type Token = (usize, usize);

/// What a rank's token is made of.
#[derive(Clone, Copy)]
pub enum Part {
    Row,
    Scales,
    Ids,
    Weights,
    Result,
    Slots,
}

/// A row that a rank receives: a token, for one local expert or for all of them.
#[derive(Clone, Copy)]
pub struct Row {
    pub token: Token,
    pub rank: usize,
    pub expert: Option<usize>,
}

/// The values, each once, in the order in which they first come.
fn distinct(values: impl Iterator<Item = usize>) -> Vec<usize> {
    values.fold(Vec::new(), |mut seen, it| {
        seen.extend(Some(it).filter(|it| !seen.contains(it)));
        seen
    })
}

impl ExpertTrial {
    pub(super) fn noise(salt: u64, (rank, token): Token, part: Part, of: usize) -> Noise {
        Noise::new([salt, (rank << 32 | token) as u64, part as u64, of as u64])
    }

    pub(super) fn ids(&self, salt: u64, token: Token) -> Vec<i64> {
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

    pub(super) fn weights(&self, salt: u64, token: Token) -> Vec<f32> {
        let mut noise = Self::noise(salt, token, Part::Weights, 0);
        (0..self.top_k).map(|_| noise.fraction()).collect()
    }

    /// Where `sender` finds an expert.
    pub(super) fn slot(&self, salt: u64, sender: usize, expert: usize) -> usize {
        let slots = self.tokens.len() * self.rank_slots();
        match self.moves_experts {
            true => {
                (Self::noise(salt, (sender, 0), Part::Slots, 0).below(slots) + slots - expert)
                    % slots
            }
            false => expert,
        }
    }

    /// The rank of each choice's expert, and its number there.
    fn homes(&self, salt: u64, token: Token) -> Vec<Option<(usize, usize)>> {
        let slot = |id: i64| Some(self.slot(salt, token.0, id.try_into().ok()?));
        let home = |slot: usize| (slot / self.rank_slots(), slot % self.rank_slots());
        self.ids(salt, token).into_iter().map(|id| slot(id).map(home)).collect()
    }

    /// The local expert of each choice that the row is for.
    pub(super) fn local_ids(&self, salt: u64, row: Row) -> Vec<Option<usize>> {
        let is_own = |it: &(usize, usize)| {
            it.0 == row.rank && row.expert.is_none_or(|expert| expert == it.1)
        };
        self.homes(salt, row.token).into_iter().map(|it| Some(it.filter(is_own)?.1)).collect()
    }

    /// The sum of the weights of those choices.
    pub(super) fn row_weight(&self, salt: u64, row: Row) -> f32 {
        let choices = self.weights(salt, row.token).into_iter().zip(self.local_ids(salt, row));
        choices.filter(|it| it.1.is_some()).fold(0.0, |sum, it| sum + it.0)
    }

    /// The tokens that reach `rank`, in the order of their senders.
    pub fn arrivals(&self, rank: usize, salt: u64) -> Vec<Token> {
        let all = self
            .tokens
            .iter()
            .enumerate()
            .flat_map(|(from, &count)| (0..count).map(move |it| (from, it)));
        all.filter(|&token| self.homes(salt, token).iter().flatten().any(|it| it.0 == rank))
            .collect()
    }

    /// The rows of `rank`, in groups by sender or by expert.
    pub(super) fn groups(&self, rank: usize, salt: u64) -> Vec<Vec<Row>> {
        let is_grouped = self.layout != RowLayout::BySender;
        let mut groups =
            vec![Vec::new(); if is_grouped { self.rank_slots() } else { self.tokens.len() }];
        for token in self.arrivals(rank, salt) {
            let row = Row { token, rank, expert: None };
            match is_grouped {
                true => {
                    self.own_rows(salt, row).for_each(|it| groups[it.expert.unwrap_or(0)].push(it))
                }
                false => groups[token.0].push(row),
            }
        }
        groups
    }

    /// The rows that grouping makes of one, in the order in which its choices name their experts.
    fn own_rows(&self, salt: u64, row: Row) -> impl Iterator<Item = Row> {
        let experts = distinct(self.local_ids(salt, row).into_iter().flatten());
        experts.into_iter().map(move |it| Row { expert: Some(it), ..row })
    }

    /// Gives the bits, and the value that they stand for.
    pub(super) fn rounded(&self, value: f32) -> (u32, f32) {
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

    /// What the experts make of a row, before it is rounded to the results' type.
    pub(super) fn result(&self, salt: u64, row: Row) -> Vec<f32> {
        let of = row.expert.unwrap_or(0) * self.tokens.len() + row.rank;
        let mut noise = Self::noise(salt, row.token, Part::Result, of);
        (0..self.hidden).map(|_| noise.fraction()).collect()
    }

    /// Each term is rounded, and then multiplied by its weight.
    fn sum(&self, terms: impl Iterator<Item = (f32, Vec<f32>)>) -> Vec<f32> {
        let mut sums = vec![0.0; self.hidden];
        for (weight, values) in terms {
            sums.iter_mut().zip(values).for_each(|(sum, it)| *sum += weight * self.rounded(it).1);
        }
        sums
    }

    pub(super) fn combined(&self, salt: u64, token: Token) -> Vec<f32> {
        let term = |row| {
            (
                if self.applies_weights { self.row_weight(salt, row) } else { 1.0 },
                self.result(salt, row),
            )
        };
        let of_rank = |&rank: &usize| {
            let row = Row { token, rank, expert: None };
            match self.layout {
                RowLayout::BySender => term(row),
                _ => (1.0, self.sum(self.own_rows(salt, row).map(term))),
            }
        };
        let ranks = distinct(self.homes(salt, token).iter().flatten().map(|it| it.0));
        if self.crossing != Crossing::SummedPerHost {
            return self.sum(ranks.iter().map(of_rank));
        }
        let of_node = |node| {
            (1.0, self.sum(ranks.iter().filter(|&it| it / self.node_ranks == node).map(of_rank)))
        };
        self.sum(distinct(ranks.iter().map(|it| it / self.node_ranks)).into_iter().map(of_node))
    }
}
