//! Watches a communicator's calls, and says why one waits or fails.
//!
//! A call that has waited some milliseconds leaves notes in host memory: which call it is, and whom it
//! waits for. One thread for the whole process reads them, and fails a call whose peer is gone.
//! A call that has failed on a GPU then [holds](hold) its stream until the program has the error.

mod faults;
mod hold;
mod mechanisms;
mod messages;
mod presence;
mod signature;
mod waits;
mod watchdog;

pub(super) use faults::{Faults, Peer};
pub(super) use presence::Presence;
pub(super) use signature::{Signature, UnevenKind};
pub(super) use watchdog::Watched;
