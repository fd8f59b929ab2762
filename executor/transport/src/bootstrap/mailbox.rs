//! Where a rank's letters wait for it. Each rank of each communicator has one.

use super::listener::{self, Listener};
use super::request::{self, Key, Kind, Outcome, Reply};
use super::{Interrupt, digest};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::{Result, host, lock};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// The way to a lobby or a mailbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Contact {
    /// `None` if all ranks are in one process.
    pub address: Option<SocketAddr>,
    #[serde(with = "as_words")]
    pub key: Key,
}

/// Four numbers are shorter in JSON than thirty-two.
mod as_words {
    use super::*;

    pub fn serialize<S: serde::Serializer>(
        key: &Key,
        to: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        bytemuck::cast::<Key, [u64; 4]>(*key).serialize(to)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(
        from: D,
    ) -> std::result::Result<Key, D::Error> {
        <[u64; 4]>::deserialize(from).map(bytemuck::cast)
    }
}

impl Contact {
    /// Within the process it needs no socket.
    pub fn request(&self, kind: Kind, meeting: u64, body: &[u8]) -> Outcome {
        match (listener::answer(&self.key, kind, meeting, body), self.address) {
            (Some(reply), _) => Outcome::Answered(reply),
            (None, Some(address)) => request::send(address, &self.key, kind, meeting, body),
            (None, None) => Outcome::Gone,
        }
    }
}

pub(super) struct Letter {
    pub from: usize,
    /// An error is the reason why the meeting is over.
    pub content: std::result::Result<Vec<u8>, String>,
}

impl Letter {
    pub fn encode(from: usize, content: std::result::Result<&[u8], &str>) -> Vec<u8> {
        let (failed, body) = content.map_or_else(|reason| (1, reason.as_bytes()), |body| (0, body));
        [&(from as u32).to_le_bytes()[..], &[failed], body].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Letter> {
        let (from, [failed, body @ ..]) = bytes.split_first_chunk()? else { return None };
        let content = if *failed == 0 {
            Ok(body.to_vec())
        } else {
            Err(String::from_utf8_lossy(body).into_owned())
        };
        Some(Letter { from: u32::from_le_bytes(*from) as usize, content })
    }
}

#[derive(Default)]
struct Contents {
    letters: HashMap<u64, Vec<Letter>>,
    /// The meeting that this rank leads, and who has yet to come.
    missing: Option<(u64, String)>,
}

pub(super) struct Inbox {
    contents: Mutex<Contents>,
    arrived: Condvar,
    pub interrupt: Interrupt,
}

static INBOXES: PerProcess<Mutex<HashMap<Key, Arc<Inbox>>>> = PerProcess::new();

/// To its peers, a rank that has been aborted is gone.
pub(super) fn find(key: &Key) -> Option<Arc<Inbox>> {
    lock(INBOXES.get()).get(&digest(key)).filter(|it| !it.interrupt.is_aborted()).cloned()
}

impl Inbox {
    pub fn answer(&self, kind: Kind, meeting: u64, body: &[u8]) -> Reply {
        let mut contents = lock(&self.contents);
        if let Some(letter) = Letter::decode(body).filter(|_| kind == Kind::Post) {
            contents.letters.entry(meeting).or_default().push(letter);
            self.arrived.notify_all();
        }
        let missing = contents.missing.as_ref().filter(|it| it.0 == meeting);
        Reply { missing: missing.map(|it| it.1.clone()), refusal: None }
    }

    /// The meeting's letters, as soon as there are any or `patience` has passed.
    pub fn take(&self, meeting: u64, patience: Duration) -> Vec<Letter> {
        let empty = |contents: &mut Contents| !contents.letters.contains_key(&meeting);
        let waited = self.arrived.wait_timeout_while(lock(&self.contents), patience, empty);
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .letters
            .remove(&meeting)
            .unwrap_or_default()
    }

    pub fn show_missing(&self, meeting: u64, ranks: String) {
        lock(&self.contents).missing = Some((meeting, ranks));
    }
}

/// Letters reach its inbox until it is dropped.
pub(super) struct Mailbox {
    pub key: Key,
    pub inbox: Arc<Inbox>,
    pub listener: Option<Arc<Listener>>,
    origin: Origin,
}

impl Mailbox {
    pub fn open(listener: Option<Arc<Listener>>, interrupt: Interrupt) -> Result<Mailbox> {
        let key = host::random()?;
        let inbox =
            Arc::new(Inbox { contents: Mutex::default(), arrived: Condvar::new(), interrupt });
        lock(INBOXES.get()).insert(digest(&key), Arc::clone(&inbox));
        Ok(Mailbox { key, inbox, listener, origin: Origin::here() })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            lock(INBOXES.get()).remove(&digest(&self.key));
        }
    }
}
