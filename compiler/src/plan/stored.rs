//! The records of a JSON plan. They stand apart from the program's types, so that those can change
//! while stored plans keep loading. Any change here but a new optional key needs a new [`VERSION`].

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::num::NonZeroU32;

pub(super) const FORMAT: &str = "msccl-plan";
pub(super) const VERSION: u64 = 1;

/// What every version starts with.
#[derive(Deserialize)]
pub(super) struct Envelope {
    pub format: String,
    pub version: u64,
}

/// `B` is a block: a list of [`Step`]s, in a form that is converted one step at a time.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Plan<B> {
    pub format: String,
    pub version: u64,
    pub name: String,
    pub collective: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<u16>,
    pub ranks: usize,
    pub protocol: String,
    pub min_bytes: u64,
    pub max_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stages: Option<u8>,
    pub programs: Vec<Program<B>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Program<B> {
    pub placements: Vec<Placement>,
    pub segment_chunks: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authored_chunks: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom: Option<Custom>,
    pub ranks: Vec<Rank<B>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Placement {
    OutOfPlace,
    InPlace,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Custom {
    pub input_chunks: u32,
    pub output_chunks: u32,
    pub postcondition: Option<Vec<Sum>>,
}

/// Chunks as rank and offset.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sum {
    pub output: (u16, u32),
    pub inputs: Vec<(u16, u32)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rank<B> {
    pub scratch_chunks: u32,
    pub blocks: Vec<B>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Step {
    /// Steps as rank, block and position.
    #[serde(default, skip_serializing_if = "SmallVec::is_empty")]
    pub after: SmallVec<[(u16, u16, u32); 2]>,
    #[serde(rename = "do")]
    pub transfers: SmallVec<[Transfer; 1]>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Transfer {
    pub n: u32,
    pub src: SmallVec<[Operand; 2]>,
    pub dst: SmallVec<[Operand; 2]>,
}

/// A buffer with rank and offset, or a link with peer and channel.
pub(super) type Operand = (OperandKind, u16, u32);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum OperandKind {
    #[serde(rename = "i")]
    Input,
    #[serde(rename = "o")]
    Output,
    #[serde(rename = "s")]
    Scratch,
    #[serde(rename = "link")]
    Link,
}
