//! The GPUs that the kernel is written for.

use msccl_kernels::Fp8Flavour;
use std::fmt;

/// What the host must know of an AMD GPU. `hip.h` has the device's side.
#[derive(Debug, PartialEq, Eq)]
pub struct AmdGpu {
    name: &'static str,
    pub(crate) family: Family,
    pub(crate) fp8: Fp8Flavour,
    pub(super) least_rocm: (u32, u32),
    pub(super) least_clang: u32,
}

/// GPUs whose caches and links allow the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// gfx906 and gfx908, whose fences reach only the L1 cache.
    Vega,
    /// gfx90a.
    Cdna2,
    /// gfx942, and gfx950, which has the same memory model.
    Cdna3,
    /// Radeons, with 32 lanes.
    Rdna,
}

const AMD_GPUS: [AmdGpu; 12] = {
    use {Family::*, Fp8Flavour::*};
    const fn gpu(
        name: &'static str,
        (family, fp8): (Family, Fp8Flavour),
        least_rocm: (u32, u32),
        least_clang: u32,
    ) -> AmdGpu {
        AmdGpu { name, family, fp8, least_rocm, least_clang }
    }
    [
        gpu("gfx906", (Vega, Ocp), (5, 7), 17),
        gpu("gfx908", (Vega, Ocp), (5, 7), 17),
        gpu("gfx90a", (Cdna2, Ocp), (5, 7), 17),
        gpu("gfx942", (Cdna3, Fnuz), (6, 0), 17),
        gpu("gfx950", (Cdna3, Ocp), (7, 0), 20),
        gpu("gfx1030", (Rdna, Ocp), (5, 7), 17),
        gpu("gfx1100", (Rdna, Ocp), (5, 7), 17),
        gpu("gfx1101", (Rdna, Ocp), (5, 7), 17),
        gpu("gfx1102", (Rdna, Ocp), (5, 7), 17),
        gpu("gfx1151", (Rdna, Ocp), (6, 0), 18),
        gpu("gfx1200", (Rdna, Ocp), (6, 4), 20),
        gpu("gfx1201", (Rdna, Ocp), (6, 4), 20),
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
