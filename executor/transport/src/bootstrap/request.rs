//! What one process asks of another's listener. Each request has a connection of its own, so a
//! communicator holds no descriptor between its meetings.
//!
//! The caller sends a [`Header`], and the body only once the listener has accepted the header's key.
//! The listener then answers with a [`Reply`], and closes the connection.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// Names a lobby or a mailbox, and is also the right to use it.
pub(super) type Key = [u8; 32];

pub(super) const ACCEPTED: u8 = 1;
/// The listener has too many connections that have not shown a key.
pub(super) const BUSY: u8 = 2;

/// How long one attempt waits for a listener that does not answer.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// To a lobby. The body is a member.
    Join = 1,
    /// To a lobby. The body is the reason why no communicator will form.
    Leave,
    /// To a mailbox. The body is a letter.
    Post,
    /// To either: is it still there, and whom does it wait for?
    Ask,
}

impl Kind {
    pub fn of(number: u32) -> Option<Kind> {
        [Kind::Join, Kind::Leave, Kind::Post, Kind::Ask].into_iter().find(|&it| it as u32 == number)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Header {
    pub key: Key,
    pub kind: u32,
    pub body_bytes: u32,
    /// The meeting that a letter or a question belongs to.
    pub meeting: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reply {
    /// The ranks that have yet to come, as a message names them.
    pub missing: Option<String>,
    pub refusal: Option<String>,
}

pub(super) enum Outcome {
    Answered(Reply),
    /// Nothing listens there, or it does not know the key.
    Gone,
    /// The request may be made again.
    Unanswered(io::Error),
}

pub(super) fn send(to: SocketAddr, key: &Key, kind: Kind, meeting: u64, body: &[u8]) -> Outcome {
    let header = Header { key: *key, kind: kind as u32, body_bytes: body.len() as u32, meeting };
    let attempt = || {
        let mut stream = TcpStream::connect_timeout(&to, PATIENCE)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(bytemuck::bytes_of(&header))?;
        let mut verdict = [0];
        match (stream.read(&mut verdict)?, verdict[0]) {
            (0, _) => return Ok(Outcome::Gone),
            (_, ACCEPTED) => stream.write_all(body)?,
            _ => return Err(io::ErrorKind::ResourceBusy.into()),
        }
        // The process may act on the body and exit before its listener has answered.
        let reply = serde_json::from_reader(io::BufReader::new(stream.take(1 << 16)));
        Ok(Outcome::Answered(reply.unwrap_or_default()))
    };
    attempt().unwrap_or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::ConnectionRefused => Outcome::Gone,
        _ => Outcome::Unanswered(error),
    })
}
