//! What a simulation found. Times are microseconds from the start of the call.

use msccl_compiler::{Protocol, Rank, StepRef};

#[derive(Clone, Debug)]
pub struct Simulation {
    pub time_us: f64,
    /// For one call among many, which is what selection and benchmarks go by. It is less where a
    /// rank's part ends early, and the rank starts the next call.
    pub in_a_row_us: f64,
    /// The launch, and the swap of pointers if there is one.
    pub start_us: f64,
    pub tiles: u64,
    /// The tiles that were played out. Further ones are taken to follow at the same pace.
    pub simulated_tiles: u32,
    /// The chain of steps that ends last, first to last, through the simulated tiles.
    pub critical_path: Vec<CriticalStep>,
    /// Every link and memory that was used, the busiest first, over all tiles.
    pub links: Vec<LinkUse>,
    /// Only if it was asked for.
    pub timeline: Option<Timeline>,
}

#[derive(Clone, Copy, Debug)]
pub struct CriticalStep {
    pub at: StepRef,
    pub tile: u32,
    /// From the end of the step before it on the path to its start.
    pub latency_us: f64,
    /// From its start to its end.
    pub work_us: f64,
}

#[derive(Clone, Debug)]
pub struct LinkUse {
    /// Such as `gpu0 -> nvswitch` or `memory of gpu0`.
    pub name: String,
    pub bytes: f64,
    pub busy_us: f64,
}

/// Every step and message of the simulated tiles.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// By tile, rank, block and position.
    pub steps: Vec<StepTime>,
    pub messages: Vec<Message>,
    /// The bytes of the whole call that go from one rank to another, without flags, for each pair
    /// that has any. Reads and writes of a peer's buffers count too.
    pub traffic: Vec<(Rank, Rank, f64)>,
}

#[derive(Clone, Copy, Debug)]
pub struct StepTime {
    pub at: StepRef,
    pub tile: u32,
    /// When its block came to it. It waits from here until it starts.
    pub began_us: f64,
    pub started_us: f64,
    pub ended_us: f64,
}

/// What one step hands to a step of another block.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: StepRef,
    pub to: StepRef,
    pub tile: u32,
    /// `None` for a bare wait.
    pub protocol: Option<Protocol>,
    /// Without flags, and zero for a bare wait.
    pub bytes: f64,
    /// When the sending step ended.
    pub sent_us: f64,
    pub arrived_us: f64,
}
