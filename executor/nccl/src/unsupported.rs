//! Calls that only refuse. If they were missing, a program would not load, or would bind them to
//! NVIDIA's library and hand that one of our handles. They read no argument, so they declare none.

use crate::group;
use crate::status::{Failure, Status, entry};
use std::ffi::c_int;

fn refuse(name: &str, what: &str) -> Status {
    entry(name, || Err(Failure::usage(format_args!("msccl does not support {what}"))))
}

/// `ncclTeam_t`: the number of ranks, this rank and the stride.
#[repr(C)]
struct Team([c_int; 3]);

const DEVICE_API: &str = "NCCL's device API";
const PARAMETERS: &str = "NCCL's parameter API";

/// A call without a result code gives the value that follows its group's type.
macro_rules! refusing {
    ($($what:expr => $type:ty $(, $value:expr)?; { $($name:ident)* })*) => {
        $(refusing!(@each $what, $type, [$($value)?], $($name)*);)*
    };
    (@each $what:expr, $type:ty, $value:tt, $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            refusing!(@result refuse(stringify!($name), $what), $value)
        }
    )*};
    (@result $refusal:expr, []) => { $refusal };
    (@result $refusal:expr, [$value:expr]) => {{
        $refusal;
        $value
    }};
}

refusing! {
    DEVICE_API => Status; {
        ncclDevCommCreate ncclDevCommDestroy
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
    }
    DEVICE_API => Team, Team([0; 3]); { ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail ncclTeamWorld }
    DEVICE_API => c_int, -1; { ncclLLA2ACalcSlots ncclTeamRankToLsa ncclTeamRankToWorld }
    "one-sided calls; use ncclSend and ncclRecv" => Status; { ncclPutSignal ncclSignal ncclWaitSignal }
    PARAMETERS => Status; {
        ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter ncclParamGetStr
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
    }
}

/// It still closes the group, and nothing in that runs.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd() -> Status {
    entry("ncclGroupSimulateEnd", || {
        let refusal = Failure::usage("msccl does not support it; `msccl simulate` predicts times");
        group::discard_calls();
        group::spoil(refusal.clone());
        group::end().and(Err(refusal))
    })
}

/// RCCL's `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`, which has C++
/// linkage. PyTorch's flight recorder would fail on a refusal, so it succeeds and adds no entry.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11\
                        char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn ncclCommDump() -> Status {
    Status::Success
}

/// The start of `ncclEncryptionConfig_t`.
#[repr(C)]
struct Encryption {
    _head: [u64; 2],
    mode: c_int,
}

/// To accept a key and send in the clear would be worse than to stop the job.
#[unsafe(no_mangle)]
extern "C" fn ncclSetEncryption(config: Option<&Encryption>) -> Status {
    match config {
        None | Some(Encryption { mode: 0, .. }) => Status::Success,
        Some(_) => refuse("ncclSetEncryption", "encryption"),
    }
}
