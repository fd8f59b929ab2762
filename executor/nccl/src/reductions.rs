//! `ncclDataType_t` and `ncclRedOp_t`, and the ops that a caller makes.

use crate::comm::{Comm, Handle};
use crate::status::{Failure, Out, Result, Status, entry, required};
use msccl_base::lock;
use msccl_executor::{Address, DataType, ReduceOp, Scalar};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

/// In the order of their numbers. The numbers after them are a communicator's own ops.
const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];
const TYPES: [DataType; 12] = {
    use DataType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
};

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

type Slot = Option<(DataType, Scalar)>;
/// Those of a communicator's pre-multiplied sums.
pub type Scalars = Mutex<Vec<Slot>>;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RawType(c_int);

impl RawType {
    pub fn get(self) -> Result<DataType> {
        let found = TYPES.get(self.0 as usize).copied();
        found.ok_or_else(|| Failure::argument(format_args!("{} is not a data type", self.0)))
    }
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RawOp(c_int);

impl RawOp {
    /// The result holds the scalar itself, so the op may be destroyed before its group ends.
    pub fn get(self, comm: &Comm, dtype: DataType) -> Result<ReduceOp> {
        if let Some(&op) = OPS.get(self.0 as usize) {
            return Ok(op);
        }
        match self.own(comm, |held| *held)? {
            (made_for, scalar) if made_for == dtype => Ok(ReduceOp::PreMulSum(scalar)),
            (made_for, _) => Err(Failure::argument(format_args!(
                "op {} was made for {made_for}, not {dtype}",
                self.0
            ))),
        }
    }

    fn own(self, comm: &Comm, take: fn(&mut Slot) -> Slot) -> Result<(DataType, Scalar)> {
        let index = (self.0 as usize).wrapping_sub(OPS.len());
        lock(&comm.scalars).get_mut(index).and_then(take).ok_or_else(|| {
            Failure::argument(format_args!("{} is not an op that this communicator made", self.0))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    out: Out<RawOp>,
    scalar: Option<NonNull<u8>>,
    dtype: RawType,
    residence: c_int,
    comm: Handle,
) -> Status {
    entry("ncclRedOpCreatePreMulSum", || {
        let (out, scalar) = (required(out, "op")?, required(scalar, "scalar")?.as_ptr());
        let (comm, dtype) = (comm.find()?, dtype.get()?);
        let scalar = match residence {
            SCALAR_ON_DEVICE => Scalar::At(scalar as Address),
            SCALAR_ON_HOST => {
                let mut bytes = [0; 8];
                // SAFETY: `scalar` points at one element, and none is longer than `bytes`.
                unsafe { scalar.copy_to(bytes.as_mut_ptr(), dtype.size()) };
                Scalar::Bits(u64::from_le_bytes(bytes))
            }
            _ => return Err(Failure::argument(format_args!("{residence} is not a residence"))),
        };
        let mut scalars = lock(&comm.scalars);
        let index = scalars.iter().take_while(|it| it.is_some()).count();
        if index == scalars.len() {
            scalars.push(None);
        }
        scalars[index] = Some((dtype, scalar));
        out.write(RawOp((OPS.len() + index) as c_int));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: RawOp, comm: Handle) -> Status {
    entry("ncclRedOpDestroy", || op.own(&*comm.find()?, Option::take).map(drop))
}
