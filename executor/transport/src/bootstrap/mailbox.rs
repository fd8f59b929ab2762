//! Holds the bootstrap messages that have arrived for a rank until it asks for them. Each rank of each
//! communicator has one mailbox.

use super::listener::{self, Listener};
use super::request::{self, Key, Kind, Outcome, Reply};
use super::socket::Endpoint;
use super::{Interrupt, digest};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::{Error, Result, host, lock};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// The way to a rendezvous or a mailbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Contact {
    /// `None` if all ranks are in one process.
    pub endpoint: Option<Endpoint>,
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
        match (listener::answer(&self.key, kind, meeting, body), self.endpoint) {
            (Some(reply), _) => Outcome::Answered(reply),
            (None, Some(endpoint)) => request::send(endpoint, &self.key, kind, meeting, body),
            (None, None) => Outcome::Gone,
        }
    }
}

pub(super) struct Letter {
    pub from: usize,
    pub content: Content,
}

pub(super) enum Content {
    Record(Vec<u8>),
    /// The rank attends, but the step that it was to report on has failed.
    RecordOfFailure(Vec<u8>),
    /// The reason why the meeting is over.
    End(String),
}

impl Letter {
    pub fn encode(&self) -> Vec<u8> {
        let (variant, body) = match &self.content {
            Content::Record(bytes) => (0, &bytes[..]),
            Content::RecordOfFailure(bytes) => (1, &bytes[..]),
            Content::End(reason) => (2, reason.as_bytes()),
        };
        [&(self.from as u32).to_le_bytes()[..], &[variant], body].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Letter> {
        let (from, [variant, body @ ..]) = bytes.split_first_chunk()? else { return None };
        let content = match variant {
            0 => Content::Record(body.to_vec()),
            1 => Content::RecordOfFailure(body.to_vec()),
            _ => Content::End(String::from_utf8_lossy(body).into_owned()),
        };
        Some(Letter { from: u32::from_le_bytes(*from) as usize, content })
    }
}

/// What a meeting is for, which decides what keeps a rank away from it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// All ranks meet for a call, such as a suspend. One whose communicator has failed does not come.
    Call,
    /// All ranks meet for a split or a grow, even if their communicator has failed.
    Regrouping,
    /// The members of a new communicator meet, whatever became of earlier meetings.
    Forming,
}

/// Says why a rank of the communicator has failed, if that is known here.
pub(super) type Health = Arc<dyn Fn(usize) -> Option<Error> + Send + Sync>;

#[derive(Default)]
struct Contents {
    letters: HashMap<u64, Vec<Letter>>,
    /// The meeting that this rank leads, and who has yet to come.
    missing: Option<(u64, String)>,
    /// The latest meeting that has failed for this rank.
    abandoned: Option<(u64, Error)>,
    /// After a failed meeting of all ranks, they no longer count meetings alike, so it is their last.
    failed_meeting: Option<Error>,
    /// With this rank's number.
    health: Option<(usize, Health)>,
}

impl Contents {
    /// Why this rank takes no part in a meeting.
    fn refusal(&self, meeting: u64, purpose: &[u8]) -> Option<Error> {
        let is_for = |it: Purpose| purpose == [it as u8];
        let abandoned = self.abandoned.as_ref().filter(|it| it.0 == meeting).map(|it| &it.1);
        let earlier = self.failed_meeting.as_ref().filter(|_| !is_for(Purpose::Forming));
        let health = self.health.as_ref().filter(|_| is_for(Purpose::Call));
        abandoned.or(earlier).cloned().or_else(|| health.and_then(|(rank, health)| health(*rank)))
    }
}

pub(super) struct Inbox {
    pub key: Key,
    contents: Mutex<Contents>,
    arrived: Condvar,
    pub interrupt: Interrupt,
}

static INBOXES: PerProcess<Mutex<HashMap<Key, Arc<Inbox>>>> = PerProcess::new();

/// `name` is the digest of its key. To its peers, a rank that has been aborted is gone.
pub(super) fn find(name: &Key) -> Option<Arc<Inbox>> {
    lock(INBOXES.get()).get(name).filter(|it| !it.interrupt.is_aborted()).cloned()
}

impl Inbox {
    pub fn answer(&self, kind: Kind, meeting: u64, body: &[u8]) -> Reply {
        let mut contents = lock(&self.contents);
        if kind == Kind::Post {
            contents.letters.entry(meeting).or_default().extend(Letter::decode(body));
            self.arrived.notify_all();
            return Reply::default();
        }
        let missing = contents.missing.as_ref().filter(|it| it.0 == meeting);
        let refusal = contents.refusal(meeting, body).map(|it| it.to_string());
        Reply { missing: missing.map(|it| it.1.clone()), refusal }
    }

    /// The meeting's letters, as soon as there are any or `timeout` has passed.
    pub fn take(&self, meeting: u64, timeout: Duration) -> Vec<Letter> {
        let empty = |contents: &mut Contents| !contents.letters.contains_key(&meeting);
        let waited = self.arrived.wait_timeout_while(lock(&self.contents), timeout, empty);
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

    pub fn give_up(&self, meeting: u64, purpose: Purpose, reason: &Error) {
        let mut contents = lock(&self.contents);
        contents.abandoned = Some((meeting, reason.clone()));
        if purpose != Purpose::Forming {
            contents.failed_meeting = Some(reason.clone());
        }
    }

    pub fn failed_meeting(&self) -> Option<Error> {
        lock(&self.contents).failed_meeting.clone()
    }

    pub fn health(&self) -> Option<Health> {
        lock(&self.contents).health.as_ref().map(|it| Arc::clone(&it.1))
    }

    pub fn set_health(&self, health: Option<(usize, Health)>) {
        lock(&self.contents).health = health;
    }
}

/// The listeners that a mailbox keeps open. Ranks that are all in one process need none.
#[derive(Clone, Default)]
pub(super) struct Listeners {
    tcp: Option<Arc<Listener>>,
    _unix: Option<Arc<Listener>>,
}

impl Listeners {
    /// Also gives the endpoint for the processes of this host.
    pub fn beside(tcp: Arc<Listener>) -> Result<(Listeners, Endpoint)> {
        let unix = Listener::within_host()?;
        let endpoint = unix.endpoint;
        Ok((Listeners { tcp: Some(tcp), _unix: Some(unix) }, endpoint))
    }

    /// Lets the port close unless a peer is on another host. Two ranks reach each other the same way.
    pub fn keep_for(&mut self, peers: &[Contact]) {
        if !peers.iter().any(|it| matches!(it.endpoint, Some(Endpoint::Tcp(_)))) {
            self.tcp = None;
        }
    }
}

/// Letters reach its inbox until it is dropped.
pub(super) struct Mailbox {
    pub key: Key,
    pub inbox: Arc<Inbox>,
    pub listeners: Listeners,
    origin: Origin,
}

impl Mailbox {
    pub fn open(listeners: Listeners, interrupt: Interrupt) -> Result<Mailbox> {
        let (key, (contents, arrived)) = (host::random()?, Default::default());
        let inbox = Arc::new(Inbox { key, contents, arrived, interrupt });
        lock(INBOXES.get()).insert(digest(&key), Arc::clone(&inbox));
        Ok(Mailbox { key, inbox, listeners, origin: Origin::here() })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            lock(INBOXES.get()).remove(&digest(&self.key));
            // A listener's thread may be the inbox's last owner, and must not free a GPU's memory.
            self.inbox.set_health(None);
        }
    }
}
