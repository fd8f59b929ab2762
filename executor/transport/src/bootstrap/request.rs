//! What one process asks of another's listener. Each request has a connection of its own, so a
//! communicator holds no descriptor between its meetings.
//!
//! 1. The caller sends a [`Hello`], which names a rendezvous or a mailbox.
//! 2. The listener answers with its own challenge, and its proof that it has the key.
//! 3. The caller sends a [`Header`] with its proof.
//! 4. Once the listener has accepted that, the caller sends the body, and gets a [`Reply`].
//!
//! A request that fails before the last step has had no effect, so it can be made again.

use super::digest;
use super::session::{Challenge, End, Proof, Session};
use super::socket::{Endpoint, Stream};
use bytemuck::{Pod, Zeroable, bytes_of};
use msccl_base::host;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::time::Duration;

/// The right to use a rendezvous or a mailbox.
pub(super) type Key = [u8; 32];

pub(super) const ACCEPTED: u8 = 1;
/// The listener has too many connections that have not proved a key.
pub(super) const BUSY: u8 = 2;

/// How long one attempt waits for a listener that does not answer.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// To a rendezvous. The body is a member.
    Join = 1,
    /// To a rendezvous. The body is the reason why no communicator will form.
    Leave,
    /// To a mailbox. The body is a letter.
    Post,
    /// To either: is it still there, and whom does it wait for? The body is the meeting's purpose.
    Ask,
}

impl Kind {
    pub fn of(number: u32) -> Option<Kind> {
        [Kind::Join, Kind::Leave, Kind::Post, Kind::Ask].into_iter().find(|&it| it as u32 == number)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hello {
    pub name: Key,
    pub challenge: Challenge,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Header {
    pub kind: u32,
    pub body_bytes: u32,
    /// The meeting that a letter or a question belongs to.
    pub meeting: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reply {
    /// The ranks that have yet to come, as a message names them.
    pub missing: Option<String>,
    /// Why the one that is asked takes no part.
    pub refusal: Option<String>,
}

pub(super) enum Outcome {
    Answered(Reply),
    /// Nothing listens there, or what does has not the key.
    Gone,
    /// The request may be made again.
    Unanswered(io::Error),
}

pub(super) fn send(to: Endpoint, key: &Key, kind: Kind, meeting: u64, body: &[u8]) -> Outcome {
    let attempt = || {
        let mut stream = to.connect(TIMEOUT)?;
        let hello =
            Hello { name: digest(key), challenge: host::random().map_err(io::Error::other)? };
        stream.write_all(bytes_of(&hello))?;
        if !is_accepted(&mut stream)? {
            return Ok(Outcome::Gone);
        }
        let (mut challenge, mut proof) = (Challenge::default(), Proof::default());
        stream.read_exact(&mut challenge).and_then(|()| stream.read_exact(&mut proof))?;
        let session = Session::new(key, &hello.challenge, &challenge);
        if !session.is_proved(End::Listener, &[], &proof) {
            return Ok(Outcome::Gone);
        }
        let body = session.encrypt(End::Caller, body)?;
        let header = Header { kind: kind as u32, body_bytes: body.len() as u32, meeting };
        let proof = session.prove(End::Caller, bytes_of(&header));
        stream.write_all(&[bytes_of(&header), &proof].concat())?;
        if !is_accepted(&mut stream)? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        stream.write_all(&body)?;
        // The process may act on the body and exit before its listener has answered.
        Ok(Outcome::Answered(read_reply(stream, &session).unwrap_or_default()))
    };
    attempt().unwrap_or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::ConnectionRefused => Outcome::Gone,
        _ => Outcome::Unanswered(error),
    })
}

/// False if the listener has closed the connection.
fn is_accepted(stream: &mut Stream) -> io::Result<bool> {
    match stream.read_byte()? {
        None => Ok(false),
        Some(ACCEPTED) => Ok(true),
        Some(_) => Err(io::ErrorKind::ResourceBusy.into()),
    }
}

/// The reply follows its length. A forked child may hold the connection open, so its end is no sign.
fn read_reply(mut stream: Stream, session: &Session) -> io::Result<Reply> {
    let (mut length, mut reply) = ([0; 4], Vec::new());
    stream.read_exact(&mut length)?;
    stream.take(u32::from_le_bytes(length).min(1 << 16).into()).read_to_end(&mut reply)?;
    Ok(serde_json::from_slice(&session.decrypt(End::Listener, &reply)?)?)
}
