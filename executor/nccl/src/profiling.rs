//! NCCL's profiling interface: every call again with a `p` before its name, for tools that stand in
//! for the plain name. Each is one jump, which leaves the arguments as they are.

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    ($to:ident) => {
        concat!("jmp ", stringify!($to))
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    ($to:ident) => {
        concat!("b ", stringify!($to))
    };
}

macro_rules! twins {
    ($($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(export_name = concat!("p", stringify!($name)))]
        extern "C" fn $name() {
            std::arch::naked_asm!(jump!($name))
        }
    )*};
}

twins! {
    ncclAllGather ncclAllGatherConfig ncclAllReduce ncclAllReduceConfig ncclAlltoAll
    ncclAlltoAllConfig ncclBcast ncclBroadcast ncclBroadcastConfig ncclCommAbort ncclCommCount
    ncclCommCuDevice ncclCommDeregister ncclCommDestroy ncclCommFinalize ncclCommGetAsyncError
    ncclCommGetUniqueId ncclCommGrow ncclCommInitAll ncclCommInitRank ncclCommInitRankConfig
    ncclCommInitRankScalable ncclCommMemStats ncclCommQueryProperties ncclCommRegister
    ncclCommResume ncclCommRevoke ncclCommShrink ncclCommSplit ncclCommSuspend ncclCommUserRank
    ncclCommWindowDeregister ncclCommWindowRegister ncclDevCommCreate ncclDevCommDestroy ncclGather
    ncclGatherConfig ncclGetCftDeviceLeInfo ncclGetErrorString ncclGetLastError
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo
    ncclGetMultimemDevicePointer ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer ncclGetUniqueId
    ncclGetVersion ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
    ncclGinOutboxCreateRequirement ncclGroupEnd ncclGroupSimulateEnd ncclGroupStart
    ncclLLA2ACalcSlots ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement ncclMemAlloc
    ncclMemFree ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys
    ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetI8 ncclParamGetParameter
    ncclParamGetStr ncclParamGetU16 ncclParamGetU32 ncclParamGetU64 ncclParamGetU8 ncclPutSignal
    ncclRecv ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclReduce ncclReduceConfig
    ncclReduceScatter ncclReduceScatterConfig ncclResetDebugInit ncclScatter ncclScatterConfig
    ncclSend ncclSetEncryption ncclSignal ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail
    ncclTeamRankToLsa ncclTeamRankToWorld ncclTeamWorld ncclWaitSignal ncclWinGetUserPtr
    // Only RCCL has these.
    mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo ncclAllReduceWithBias ncclAllToAll ncclAllToAllv
    ncclAlltoAllv
}
