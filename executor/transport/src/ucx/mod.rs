//! Messages over UCX, each a small header and a body that lands where its header says. They may
//! arrive in any order. A body in registered memory travels as a one-sided put, and its header follows.

mod api;
mod bell;
mod channel;
mod cores;
mod demux;
mod descriptors;
mod landing;
mod lanes;
mod puts;
mod settings;
mod signals;
mod worker;

pub use bell::Bell;
pub use channel::Channel;
pub use landing::{Landing, Reader};
pub use lanes::Lanes;
pub use puts::MemoryType;
pub use settings::Devices;

/// Every transport of UCX takes a header of this length. A message without a body may have a longer one.
pub const LONGEST_HEADER_WITH_BODY: usize = 768;

pub enum Event {
    /// The header of a message whose body has landed.
    Arrived(Vec<u8>),
    /// The number of a connection, and why it broke.
    Broken(usize, String),
    /// The number of a connection that still works, and why a message could not be sent on it.
    Unsent(usize, String),
    /// The body of the message with this header has not landed.
    Unreceived { header: Vec<u8>, reason: String, is_connection_lost: bool },
    /// Why the worker cannot wait for messages, from any peer.
    Failed(String),
}
