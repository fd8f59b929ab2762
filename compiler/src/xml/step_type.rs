//! The values of a step's `type`, and what each one moves.

use crate::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepType {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceSend,
    ReceiveReduceCopy,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Nop,
}

use StepType::*;

impl StepType {
    pub const ALL: [Self; 9] = [
        Send,
        Receive,
        ReceiveCopySend,
        ReceiveReduceSend,
        ReceiveReduceCopy,
        ReceiveReduceCopySend,
        Copy,
        Reduce,
        Nop,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Send => "s",
            Receive => "r",
            ReceiveCopySend => "rcs",
            ReceiveReduceSend => "rrs",
            ReceiveReduceCopy => "rrc",
            ReceiveReduceCopySend => "rrcs",
            Copy => "cpy",
            Reduce => "re",
            Nop => "nop",
        }
    }

    pub fn receives(self) -> bool {
        !matches!(self, Send | Copy | Reduce | Nop)
    }

    pub fn sends(self) -> bool {
        matches!(self, Send | ReceiveCopySend | ReceiveReduceSend | ReceiveReduceCopySend)
    }

    pub fn reads_source(self) -> bool {
        !matches!(self, Receive | ReceiveCopySend | Nop)
    }

    pub fn writes_destination(self) -> bool {
        !matches!(self, Send | ReceiveReduceSend | Nop)
    }
}

/// The values of `srcbuf` and `dstbuf`.
pub(super) fn buffer_letter(buffer: Buffer) -> &'static str {
    match buffer {
        Buffer::Input => "i",
        Buffer::Output => "o",
        Buffer::Scratch => "s",
    }
}
