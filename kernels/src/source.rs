//! Puts together the source of one specialised interpreter.

use crate::{DataType, Fp8Flavour, Reduction, records};

macro_rules! device_files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../device/", $name))),*)
    };
}

const GPU_PLATFORMS: &str = device_files!("integers.h", "cuda.h", "hip.h");
const BODY: &str = device_files!(
    "numbers.h",
    "widening.h",
    "arithmetic.h",
    "lanes.h",
    "wait.h",
    "tally.h",
    "plain.h",
    "flagged.h",
    "handshake.h",
    "interpreter.h",
    "short.h",
    "short_direct.h",
    "bytes.h",
    "packet.h",
    "ring.h",
    "window.h",
    "sends.h",
    "shares.h",
    "flows.h",
    "pairs.h",
    "slow_pairs.h",
    "experts.h",
    "sort.h",
    "dispatch.h",
    "eager_dispatch.h",
    "terms.h",
    "combine.h",
    "eager_combine.h",
    "entry_points.h"
);

/// An entry point of the module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    Ll,
    Ll128,
    Simple,
    /// These three are for programs that fit in a launch's arguments. The general module's do nothing.
    ShortLl,
    ShortLl128,
    ShortDirect,
    Sends,
    Accumulate,
    Flows,
    /// The same, compiled for whole shares that take one LL128 ring or a window.
    OneHopFlows,
    Dispatch,
    Combine,
    /// These two do the same as those before them, through rings.
    EagerDispatch,
    EagerCombine,
    /// The eager ones again, for a rank that has no LL128 to some of its peers.
    SlowPairDispatch,
    SlowPairCombine,
    /// Packs, groups or copies the rows of a dispatch within one rank.
    Sort,
}

impl Routine {
    pub const ALL: [Routine; 17] = {
        use Routine::*;
        [
            Ll,
            Ll128,
            Simple,
            ShortLl,
            ShortLl128,
            ShortDirect,
            Sends,
            Accumulate,
            Flows,
            OneHopFlows,
            Dispatch,
            Combine,
            EagerDispatch,
            EagerCombine,
            SlowPairDispatch,
            SlowPairCombine,
            Sort,
        ]
    };

    pub fn symbol(self) -> &'static str {
        match self {
            Routine::Ll => "msccl_ll",
            Routine::Ll128 => "msccl_ll128",
            Routine::Simple => "msccl_simple",
            Routine::ShortLl => "msccl_short_ll",
            Routine::ShortLl128 => "msccl_short_ll128",
            Routine::ShortDirect => "msccl_short_direct",
            Routine::Sends => "msccl_sends",
            Routine::Accumulate => "msccl_accumulate",
            Routine::Flows => "msccl_flows",
            Routine::OneHopFlows => "msccl_one_hop_flows",
            Routine::Dispatch => "msccl_dispatch",
            Routine::Combine => "msccl_combine",
            Routine::EagerDispatch => "msccl_eager_dispatch",
            Routine::EagerCombine => "msccl_eager_combine",
            Routine::SlowPairDispatch => "msccl_slow_pair_dispatch",
            Routine::SlowPairCombine => "msccl_slow_pair_combine",
            Routine::Sort => "msccl_sort",
        }
    }
}

/// All that a module is specialised for, but the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelSpec {
    /// It must be [fixed](DataType::is_fixed).
    pub dtype: DataType,
    pub reduction: Reduction,
    /// It serves every type and op, slowly, and moves its data as bytes.
    pub general: bool,
    /// Records when each step ran.
    pub trace: bool,
    /// Delays blocks at random, to shake out ordering faults.
    pub jitter: bool,
    /// Counts and times its calls, for MSCCL_RECORD.
    pub record: bool,
}

impl KernelSpec {
    pub fn new(dtype: DataType, reduction: Reduction) -> Self {
        KernelSpec { dtype, reduction, general: false, trace: false, jitter: false, record: false }
    }

    /// The module that every communicator loads at start-up.
    pub fn general() -> Self {
        KernelSpec { general: true, ..KernelSpec::new(DataType::U8, Reduction::Sum) }
    }

    /// For a GPU whose own fp8 is `fp8`.
    pub fn in_flavour(self, fp8: Fp8Flavour) -> Self {
        KernelSpec { dtype: self.dtype.in_flavour(fp8), ..self }
    }

    /// For NVRTC, hipRTC or clang. `host/build` replaces all that comes before the records.
    pub fn source(&self, routines: &[Routine]) -> String {
        let omitted = Routine::ALL.into_iter().filter(|it| !routines.contains(it));
        let omitted: String = omitted.map(|it| format!("#define OMIT_{}\n", it.symbol())).collect();
        let KernelSpec { dtype, reduction, general, trace, jitter, record } = *self;
        let fixed = DataType::ALL.iter().filter(|it| it.is_fixed());
        let elements: String = fixed.map(|&it| format!(" EACH({}, {it:?})", it as u32)).collect();
        let [f16, bf16] = [DataType::F16, DataType::Bf16].map(|it| it as u32);
        let declarations = records::declarations()
            + &records::short::declarations()
            + &records::rings::declarations()
            + &records::experts::declarations()
            + &records::tally::declarations();
        format!(
            "{omitted}{GPU_PLATFORMS}\n#line 1 \"records\"\n{declarations}\
             #define MSCCL_ELEMENT {dtype:?}\n\
             #define MSCCL_REDUCTION {reduction:?}\n\
             #define MSCCL_ELEMENTS(EACH){elements}\n\
             constexpr u32 ELEMENT_F16 = {f16}, ELEMENT_BF16 = {bf16};\n\
             constexpr bool GENERAL = {general}, TRACE = {trace}, JITTER = {jitter}, RECORD = {record};\n\
             {BODY}"
        )
    }
}
