//! What proxies say to each other.
//!
//! A message is a tag, an [`Envelope`] and a list of [`Item`]s, and may have a body of data. The items take effect in
//! order, once the body has landed and all of the sender's earlier messages have taken effect. So a flag never
//! overtakes its data, and all that a proxy has for one peer at one time travels together. A body in the GPU's memory
//! goes ahead as a put, and its message leaves when that has landed.

use super::tags::Tag;
use serde::{Deserialize, Serialize};

/// The memory of a receiver that a peer may write.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Region {
    Inbox,
    /// The inbox's Simple slots and the pairs' places, where those are in the GPU's memory. Only puts can write them.
    GpuInbox,
    /// What it has for the sends between the two.
    Pair,
    /// The output that it lends in the call with this number.
    Output {
        call: u64,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    pub region: Region,
    pub offset: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Envelope {
    pub sender: u32,
    pub sequence: u64,
    /// An earlier message could not be sent, so this one does not wait for its turn.
    pub follows_gap: bool,
    pub body: Option<Place>,
}

impl Envelope {
    /// Takes all of a message but its body, and also gives its encoded items.
    pub fn read(message: &[u8]) -> Option<(Envelope, &[u8])> {
        postcard::take_from_bytes(message.get(size_of::<Tag>()..)?).ok()
    }
}

/// LL lines that are to be made of data which has come. Both offsets are in the inbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Lines {
    pub packed: u64,
    pub to: u64,
    pub count: u64,
    pub round: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Item<'a> {
    /// Data that is too short to be worth a message of its own.
    Bytes(Place, &'a [u8]),
    /// A flag or a credit.
    Word(Place, u64),
    Lines(Lines),
    /// No addresses cross the network, so a call's header has only these.
    CallHeader {
        call: u64,
        program: u64,
        stamp: u64,
        lends_output: bool,
    },
    /// Whether all ranks on the sender's side of the tree offer their buffers, in the call with this number.
    Vote {
        call: u64,
        is_direct: bool,
    },
    /// The offset in the sender's [`Region::GpuInbox`] of its place for the sends between the two, if it has one.
    PairPlace(Option<u64>),
    /// Follows the puts with which start-up tries GPUDirect.
    EndOfTrial,
    Heartbeat,
    /// A rank has left after so many calls, so no later one can end.
    Left {
        rank: u32,
        calls: u64,
    },
    Failure(&'a str),
    /// The last of a connection. The peer answers in kind, which shows that all before it has landed.
    Goodbye,
}
