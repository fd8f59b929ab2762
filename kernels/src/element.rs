//! Element types, and the ways in which the kernel combines them.

use std::fmt;

/// The type of a call's elements. The first twelve are those of `ncclDataType_t`, in its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum DataType {
    /// A signed integer of 8 bits.
    I8,
    /// An unsigned integer of 8 bits.
    U8,
    /// A signed integer of 32 bits.
    I32,
    /// An unsigned integer of 32 bits.
    U32,
    /// A signed integer of 64 bits.
    I64,
    /// An unsigned integer of 64 bits.
    U64,
    /// IEEE 754 half precision.
    F16,
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 double precision.
    F64,
    /// bfloat16, which is the upper half of an f32.
    Bf16,
    /// fp8 with 4 bits of exponent. As in NCCL and RCCL, it has the device's own format: FNUZ on gfx942,
    /// and OCP elsewhere.
    F8E4M3,
    /// fp8 with 5 bits of exponent, also in the device's own format.
    F8E5M2,
    /// fp8 with 4 bits of exponent, in the OCP format on every device.
    F8E4M3Ocp,
    /// fp8 with 5 bits of exponent, in the OCP format on every device.
    F8E5M2Ocp,
    /// fp8 with 4 bits of exponent, in AMD's FNUZ format on every device.
    F8E4M3Fnuz,
    /// fp8 with 5 bits of exponent, in AMD's FNUZ format on every device.
    F8E5M2Fnuz,
}

#[warn(missing_docs)]
impl DataType {
    /// Every type.
    pub const ALL: &[DataType] = {
        use DataType::*;
        &[
            I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2, F8E4M3Ocp, F8E5M2Ocp,
            F8E4M3Fnuz, F8E5M2Fnuz,
        ]
    };

    /// Bytes in one element.
    pub fn size(self) -> usize {
        use DataType::*;
        match self {
            I8 | U8 | F8E4M3 | F8E5M2 | F8E4M3Ocp | F8E5M2Ocp | F8E4M3Fnuz | F8E5M2Fnuz => 1,
            F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        self >= DataType::F16
    }

    /// Whether it is a float that is summed in f32.
    #[doc(hidden)]
    pub fn is_narrow_float(self) -> bool {
        self.is_float() && self.size() < size_of::<f32>()
    }

    /// What this type stands for on a device whose own fp8 is `fp8`. The kernel knows only such types.
    #[doc(hidden)]
    pub fn in_flavour(self, fp8: Fp8Flavour) -> DataType {
        match (self, fp8) {
            (DataType::F8E4M3, Fp8Flavour::Ocp) => DataType::F8E4M3Ocp,
            (DataType::F8E5M2, Fp8Flavour::Ocp) => DataType::F8E5M2Ocp,
            (DataType::F8E4M3, Fp8Flavour::Fnuz) => DataType::F8E4M3Fnuz,
            (DataType::F8E5M2, Fp8Flavour::Fnuz) => DataType::F8E5M2Fnuz,
            _ => self,
        }
    }

    /// Whether it means the same numbers on every device.
    #[doc(hidden)]
    pub fn is_fixed(self) -> bool {
        !matches!(self, DataType::F8E4M3 | DataType::F8E5M2)
    }

    /// The word for it in reports and on the command line, such as `bf16`.
    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    /// Ours first, then those of nccl-tests and rccl-tests.
    fn names(self) -> &'static [&'static str] {
        match self {
            DataType::I8 => &["i8", "int8"],
            DataType::U8 => &["u8", "uint8"],
            DataType::I32 => &["i32", "int32"],
            DataType::U32 => &["u32", "uint32"],
            DataType::I64 => &["i64", "int64"],
            DataType::U64 => &["u64", "uint64"],
            DataType::F16 => &["f16", "half", "float16"],
            DataType::F32 => &["f32", "float", "float32"],
            DataType::F64 => &["f64", "double", "float64"],
            DataType::Bf16 => &["bf16", "bfloat16"],
            DataType::F8E4M3 => &["f8e4m3", "fp8_e4m3"],
            DataType::F8E5M2 => &["f8e5m2", "fp8_e5m2"],
            DataType::F8E4M3Ocp => &["f8e4m3ocp"],
            DataType::F8E5M2Ocp => &["f8e5m2ocp"],
            DataType::F8E4M3Fnuz => &["f8e4m3fnuz"],
            DataType::F8E5M2Fnuz => &["f8e5m2fnuz"],
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for DataType {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let named = |dtype: &&Self| dtype.names().iter().any(|n| n.eq_ignore_ascii_case(word));
        Self::ALL.iter().find(named).copied().ok_or_else(|| {
            let valid: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            format!("`{word}` is not a type; the types are {}", valid.join(", "))
        })
    }
}

/// A reduce op as the kernel knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
    /// Each input is multiplied by a scalar when it is read. This is also the average of f32 and f64
    /// if the rank count is a power of two: the products are then exact, and their sum cannot overflow.
    ScaledSum,
    /// The average of the other types. Integers are divided by the rank count once their sum is
    /// complete. Narrow floats are divided in f32, wherever a sum is rounded.
    DividedSum,
    /// A scaled sum in which finite terms give at most the largest finite value. It serves the other
    /// averages of scaled inputs, whose rounding errors could add up to an overflow.
    SaturatedSum,
}

impl Reduction {
    pub fn adds(self) -> bool {
        !matches!(self, Reduction::Prod | Reduction::Max | Reduction::Min)
    }

    /// Whether each input is multiplied by the call's scalar.
    pub fn scales(self) -> bool {
        matches!(self, Reduction::ScaledSum | Reduction::SaturatedSum)
    }
}

/// A device's own formats of fp8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Fp8Flavour {
    /// The Open Compute formats: NVIDIA, gfx950 and the CPU.
    #[default]
    Ocp,
    /// gfx942's: a bias greater by one, no infinity, and a NaN in the place of negative zero.
    Fnuz,
}
