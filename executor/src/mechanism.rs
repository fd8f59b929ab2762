//! The ways in which the runtime can carry a call, as the log and the tests name them.

use msccl_kernels::records::*;
use std::fmt;

macro_rules! mechanisms {
    ($($name:ident $(= $word:ident)?: $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[doc(hidden)]
        pub enum Mechanism {
            $(#[doc = $text] $name,)*
        }

        impl Mechanism {
            pub const ALL: &[Mechanism] = &[$(Mechanism::$name),*];

            /// Those that are chosen on the device, each with the word of the report that tells of it.
            pub(crate) const ON_DEVICE: &[(Mechanism, u32)] = &[$($((Mechanism::$name, $word),)?)*];
        }

        impl fmt::Display for Mechanism {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Mechanism::$name => $text,)*
                })
            }
        }
    };
}

mechanisms! {
    Ll: "the interpreter, with LL messages",
    Ll128: "the interpreter, with LL128 messages",
    Simple: "the interpreter, with Simple messages",
    Direct = RAN_DIRECT: "the interpreter, on the peers' own buffers",
    Fallback = RAN_FALLBACK: "the staged fallback, since some rank's buffers were out of reach",
    Substitute: "the staged form, since the written one cannot serve the count, type or op",
    ShortLl: "the short routine, with LL messages",
    ShortLl128: "the short routine, with LL128 messages",
    ShortDirect = RAN_SHORT_DIRECT: "the short routine, on the peers' own buffers",
    GeneralKernel: "the general kernel, in place of the one for the type and op",
    SeveralTiles: "several tiles, which use their slots again after a credit",
    HostMemory: "messages through host memory",
    Network: "messages across the network",
    CutForTcp: "tiles and rings of the sizes that suit TCP",
    NetworkLl: "LL messages across the network",
    GpuDirect: "puts across the network, from GPU memory to GPU memory",
    ZeroCopy: "the network, straight from and to the call's buffers",
    NewPeers = RAN_NEW_PEERS: "a handshake before the data, since the call before had other peers",
    Gate: "a gate of one block that waits for the peers, before the blocks that move data",
    SendGate: "a gate of one block that waits for a send's or a receive's partner",
    SendsByWarps: "sends and receives that share blocks",
    OverlappedSends: "sends and receives that let the next launch start before they end",
    LlSend: "a send through an LL ring",
    Ll128Send: "a send through an LL128 ring",
    SimpleSend: "a send through a Simple ring",
    WindowSend: "a send that the receiver reads through a window",
    GpuDirectSend: "a send whose pieces are put from GPU memory to GPU memory",
    GroupAsAllToAll: "an uneven all-to-all in place of a group's sends and receives",
    LlShare: "shares through LL rings",
    Ll128Share: "shares through LL128 rings",
    SimpleShare: "shares through Simple rings",
    WindowShare = RAN_WINDOW: "a share that the receiver reads through a window",
    OneHopShares: "the routine for shares that take one LL128 ring or a window",
    Relay: "shares that other ranks pass on",
    FlowsInTurn: "flows that take turns, since a rank has more of them than warps",
    EagerDispatch: "an eager dispatch",
    SlowPairDispatch: "an eager dispatch, with Simple rings for the pairs that lack LL128",
    DirectDispatch: "a dispatch that stores to the peers' arrays",
    PackedDispatch: "a dispatch of packed rows",
    ReferringDispatch: "a dispatch of packs that refer to the rows, for the peers that have a window",
    EagerCombine: "an eager combine",
    SlowPairCombine: "an eager combine, with Simple rings for the pairs that lack LL128",
    DirectCombine: "a combine that reads the peers' results in place",
    RelayedCombine: "a combine of relayed results",
    ReferringCombine: "a combine that relays only the results that no window reaches",
    LentWorkspace: "the dispatcher's workspace, since this rank's arrays were out of reach",
    RowsByExpert: "a sort of the received rows by expert",
    ForwardedTokens: "tokens that cross the network once for each host, and are passed on there",
    SumsPerHost: "results that are summed on their host before they cross the network",
    TwoHalves: "a stream of the dispatcher's own, beside the caller's",
}

const _: () = assert!(Mechanism::ALL.len() <= u64::BITS as usize);
