//! What the executor's own work costs on one kind of device.

use serde::{Deserialize, Serialize};

const DEVICES: [(&str, &str); 3] = [
    ("h100", include_str!("devices/h100.toml")),
    ("cpu", include_str!("devices/cpu.toml")),
    ("ideal", include_str!("devices/ideal.toml")),
];

/// An array has a value for each protocol: LL, LL128, Simple.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    /// A call that does nothing.
    pub launch_us: f64,
    /// More for a call that has a gate, and for any other whose blocks are too large to start early.
    pub gate_us: f64,
    pub full_blocks_us: f64,
    /// More for each other rank on the GPU.
    pub neighbour_us: f64,
    /// For the formula: what a call's time counts once a rank has gone on to the next call, and what
    /// is added when threads and memory take equally long, beside that time.
    pub overlap_weight: f64,
    pub contention_weight: f64,
    /// The swap of pointers with which the direct form starts.
    pub greeting_us: f64,
    /// From a store to the poll that sees it, without the links between.
    pub flag_us: [f64; 3],
    /// More for a poll of a line that the cache has dropped.
    pub miss_us: f64,
    /// A step that moves next to nothing.
    pub step_us: [f64; 3],
    /// More for each operand of the step's widest transfer.
    pub operand_us: [f64; 3],
    /// More for each chunk that the step makes.
    pub move_us: [f64; 3],
    /// What a short routine takes, beside the interpreter: for its launch, a flag, a step, and a byte.
    pub short_launch_weight: [f64; 3],
    pub short_flag_weight: [f64; 3],
    pub short_step_weight: [f64; 3],
    pub short_threads_weight: [f64; 3],
    /// Before a Simple step tells another rank of what it wrote.
    pub fence_us: f64,
    /// More for a step and for a fence when the call's blocks fill the GPU.
    pub crowded_step_us: [f64; 3],
    pub crowded_fence_us: f64,
    /// What the widest steps of a GPU's blocks make together when half of that is due.
    pub crowd_bytes: [f64; 3],
    /// The steps after which a call's slices are half way to running out of step.
    pub drift_steps: [f64; 3],
    /// What all the threads of a GPU read and write.
    pub threads_gb_per_s: [f64; 3],
    /// What a byte stored costs those threads, beside a byte loaded.
    pub store_weight: [f64; 3],
    /// What a byte of a message costs the memory system, beside any other byte.
    pub message_weight: [f64; 3],
    pub cache_gb_per_s: f64,
    pub cache_bytes: f64,
    pub memory_gb_per_s: f64,
    /// The share of a link's line rate that data can reach, after packet headers and flow control:
    /// within a host, and on the network.
    pub link_efficiency: f64,
    pub network_efficiency: f64,
    /// Whether the runtime lets ranks on different GPUs of this kind touch each other's buffers.
    pub direct_access: bool,
    /// Whether the runtime lets NICs read and write the memory of such GPUs, where they are near enough.
    pub gpu_direct: bool,
    /// Whether the NICs have RDMA. Without it, TCP carries all that crosses the network.
    pub rdma: bool,
    /// A CPU has none.
    pub multiprocessors: Option<u32>,
    /// The most blocks of a call, where a job has another number than the executor's default. No file sets it.
    pub job_blocks: Option<u32>,
    /// These two take the place of the executor's own sizes: a rank's memory for the messages in
    /// flight, and how much of a chunk all the blocks of a GPU take in one tile.
    pub staging_bytes: Option<[f64; 3]>,
    pub tile_bytes: Option<f64>,
}

impl Parameters {
    /// Those of a known device, with some replaced.
    pub(crate) fn of(device: &str, changes: toml::Table) -> Result<Self, String> {
        let Some((_, text)) = DEVICES.iter().find(|(name, _)| *name == device) else {
            let valid = DEVICES.map(|(name, _)| name).join(", ");
            return Err(format!("`{device}` is not a device; the devices are {valid}"));
        };
        let mut table: toml::Table = text.parse().expect("the tests load every device");
        changes.iter().try_for_each(|(name, value)| check(name, value))?;
        table.extend(changes);
        table.try_into().map_err(|cause| format!("in [parameters]: {}", cause.to_string().trim()))
    }

    /// The share of a working set of this size that is not in the cache when it is needed.
    pub fn miss_rate(&self, working_set: f64) -> f64 {
        (working_set / self.cache_bytes - 1.0).clamp(0.0, 1.0)
    }
}

fn check(name: &str, value: &toml::Value) -> Result<(), String> {
    let number = match value {
        toml::Value::Array(values) => return values.iter().try_for_each(|it| check(name, it)),
        toml::Value::Boolean(_) if ["direct_access", "gpu_direct", "rdma"].contains(&name) => {
            return Ok(());
        }
        toml::Value::Integer(number) => *number as f64,
        toml::Value::Float(number) => *number,
        _ => f64::NAN,
    };
    match name.ends_with("_us") {
        _ if name.ends_with("_weight") && !(0.0..=1e3).contains(&number) => {
            Err(format!("`{name}` must be a positive number up to 1000"))
        }
        _ if name.ends_with("_efficiency") && !(1e-6..=1.0).contains(&number) => {
            Err(format!("`{name}` must be a positive number up to 1"))
        }
        _ if name == "job_blocks" => Err(format!("`{name}` is a job's own; set MSCCL_MAX_BLOCKS")),
        _ if name == "multiprocessors" && !(1.0..=4096.0).contains(&number) => {
            Err(format!("`{name}` must be from 1 to 4096"))
        }
        true if !(0.0..=1e9).contains(&number) => Err(format!("`{name}` must be from 0 to 1e9")),
        false if !(1e-6..).contains(&number) => Err(format!("`{name}` must be a positive number")),
        _ => Ok(()),
    }
}

/// A gigabyte a second is a thousand bytes a microsecond.
pub fn us_per_byte(gb_per_s: f64) -> f64 {
    1e-3 / gb_per_s
}
