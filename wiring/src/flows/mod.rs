//! What carries bytes whose lengths no program knows: uneven shares, the rows of dispatch and combine,
//! and sends.
//!
//! ```text
//! Verified --> Routes + Paths --wire--> Flows --check--> CheckedFlows --encode(rank)--> FlowTable
//!                                                             +--> cost model, log
//! ```
//!
//! A schedule's scratch, slots and waits suit equal chunks. What holds for any lengths is the way that
//! each chunk takes, so [`Routes`] keeps only that. [`Flows`] gives each pair of ranks on those ways a
//! [`Carrier`], and each flow a ring on each of its hops. A send is a flow of one hop, whose ring lies in
//! the pair's [`PairMemory`]. `kernels/device/ring.h` and `window.h` describe the two protocols.

mod carrier;
mod check;
mod pair_memory;
mod pairs;
mod rings;
mod routes;
mod sends;
mod table;
mod wire;

pub use carrier::{Carrier, CarrierRules, LONGEST_STAGED, Lengths, STAGED_CAPACITY, Windows};
pub use check::{CheckedFlows, check_flows};
pub use pair_memory::PairMemory;
pub use rings::{RingShape, ring_protocol};
pub use routes::{Flow, Routes};
pub use sends::{SendGrid, plan_messages};
pub use table::{FlowTable, NetworkRing};
pub use wire::{Area, Flows, Link, wire_flows};
