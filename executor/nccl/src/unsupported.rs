//! Calls that only refuse. If they were missing, a program would not load, or would bind them to
//! NVIDIA's library and hand that one of our handles. They read no argument, so they declare none.

use crate::group;
use crate::status::{Failure, Status, entry};
use std::ffi::c_int;

const NO_DEVICE_API: &str = "msccl does not support NCCL's device API";

fn refuse(name: &str, reason: &str) -> Status {
    entry(name, || Err(Failure::usage(reason)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommShrink() -> Status {
    refuse("ncclCommShrink", "msccl does not support it; abort, and meet again by a new unique id")
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke() -> Status {
    refuse("ncclCommRevoke", "msccl does not support it; ncclCommAbort ends a communicator's calls")
}

/// It still closes the group, and nothing in that runs.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd() -> Status {
    entry("ncclGroupSimulateEnd", || {
        let refusal = Failure::usage("msccl does not support it; `msccl simulate` predicts times");
        group::spoil(refusal.clone());
        group::end().and(Err(refusal))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclDevCommCreate() -> Status {
    refuse("ncclDevCommCreate", NO_DEVICE_API)
}

#[unsafe(no_mangle)]
extern "C" fn ncclDevCommDestroy() -> Status {
    refuse("ncclDevCommDestroy", NO_DEVICE_API)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommQueryProperties() -> Status {
    refuse("ncclCommQueryProperties", NO_DEVICE_API)
}

/// `ncclTeam_t`: the number of ranks, this rank and the stride.
#[repr(C)]
struct Team([c_int; 3]);

/// It has no result code, so it gives a team of no ranks.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa() -> Team {
    refuse("ncclTeamLsa", NO_DEVICE_API);
    Team([0; 3])
}
