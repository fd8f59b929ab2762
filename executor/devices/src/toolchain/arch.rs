//! The GPUs that the kernel is written for.

use msccl_kernels::Fp8Flavour;
use std::fmt;

/// What the host must know of an AMD GPU. `hip.h` has the device's side.
#[derive(Debug, PartialEq, Eq)]
pub struct AmdGpu {
    name: &'static str,
    /// An Instinct accelerator: 64 lanes, and stores of 64 bytes that arrive whole.
    pub(crate) cdna: bool,
    pub(crate) fp8: Fp8Flavour,
    pub(super) least_rocm: (u32, u32),
    pub(super) least_clang: u32,
}

const AMD_GPUS: [AmdGpu; 4] = {
    use Fp8Flavour::*;
    [
        AmdGpu { name: "gfx90a", cdna: true, fp8: Ocp, least_rocm: (5, 7), least_clang: 17 },
        AmdGpu { name: "gfx942", cdna: true, fp8: Fnuz, least_rocm: (6, 0), least_clang: 17 },
        AmdGpu { name: "gfx950", cdna: true, fp8: Ocp, least_rocm: (7, 0), least_clang: 20 },
        AmdGpu { name: "gfx1100", cdna: false, fp8: Ocp, least_rocm: (5, 7), least_clang: 17 },
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// Ten times the compute capability.
    Nvidia(u32),
    Amd(&'static AmdGpu),
}

impl Arch {
    pub fn amd() -> impl Iterator<Item = Arch> {
        AMD_GPUS.iter().map(Arch::Amd)
    }

    pub(crate) fn fp8(self) -> Fp8Flavour {
        match self {
            Arch::Nvidia(_) => Fp8Flavour::Ocp,
            Arch::Amd(gpu) => gpu.fp8,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Arch::Nvidia(capability) => write!(f, "sm_{capability}"),
            Arch::Amd(gpu) => f.write_str(gpu.name),
        }
    }
}

/// It drops the features in `gfx942:sramecc+:xnack-`: code that names none runs with any.
impl std::str::FromStr for Arch {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let name = word.split(':').next().unwrap_or(word).to_ascii_lowercase();
        let digits = name.strip_prefix("sm_").filter(|it| !it.starts_with('+'));
        let capability = digits.and_then(|digits| digits.parse().ok());
        let nvidia = capability.filter(|it| (70..1000).contains(it)).map(Arch::Nvidia);
        nvidia.or_else(|| Arch::amd().find(|arch| arch.to_string() == name)).ok_or_else(|| {
            let amd = AMD_GPUS.each_ref().map(|gpu| gpu.name).join(", ");
            format!(
                "the kernel is not for `{word}`; it is for {amd}, and sm_70 or later (no suffix)"
            )
        })
    }
}
