//! Where the ranks of a unique id gather, in the process that made it. Once all have come, each is
//! told how to reach the others, and the id is spent. An id that nobody uses costs one entry here.

use super::listener::Listener;
use super::mailbox::{self, Contact, Content, Letter};
use super::request::{Key, Kind, Outcome, Reply};
use super::socket::Endpoint;
use super::{digest, name_missing};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

/// The meeting whose one letter is the list of all ranks' contacts.
pub(super) const ROSTER: u64 = 0;
/// A member that does not answer so often in a row finds the rendezvous gone, and fails by itself.
const DELIVERY_ATTEMPTS: usize = 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    pub rank: usize,
    pub ranks: usize,
    pub listing: Listing,
}

/// A rank's entry in the roster.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Listing {
    /// Over TCP.
    pub contact: Contact,
    /// Ranks with the same `namespace` reach it here instead.
    pub unix: Endpoint,
    /// Stands for the host and its network namespace.
    pub namespace: u64,
}

struct Rendezvous {
    secret: Key,
    ranks: usize,
    members: BTreeMap<usize, Listing>,
    /// The members are being told the outcome.
    closing: bool,
    _listener: Arc<Listener>,
}

static RENDEZVOUS_POINTS: PerProcess<Mutex<HashMap<Key, Rendezvous>>> = PerProcess::new();

pub(super) fn open(secret: &Key, listener: Arc<Listener>) {
    let members = BTreeMap::new();
    let rendezvous =
        Rendezvous { secret: *secret, ranks: 0, members, closing: false, _listener: listener };
    lock(RENDEZVOUS_POINTS.get()).insert(digest(secret), rendezvous);
}

pub(super) fn key_of(name: &Key) -> Option<Key> {
    lock(RENDEZVOUS_POINTS.get()).get(name).map(|it| it.secret)
}

pub(super) fn answer(name: &Key, kind: Kind, body: &[u8]) -> Option<Reply> {
    let mut rendezvous_points = lock(RENDEZVOUS_POINTS.get());
    let rendezvous = rendezvous_points.get_mut(name)?;
    let refusal = match kind {
        Kind::Join if rendezvous.closing => {
            Some("the unique id has served another communicator".into())
        }
        Kind::Join => rendezvous.admit(body).err(),
        Kind::Leave => Some(String::from_utf8_lossy(body).into_owned()),
        Kind::Post | Kind::Ask => None,
    };
    let complete = rendezvous.ranks > 0 && rendezvous.members.len() == rendezvous.ranks;
    if (complete || refusal.is_some()) && !std::mem::replace(&mut rendezvous.closing, true) {
        let (name, members, failure) =
            (*name, rendezvous.members.values().copied().collect(), refusal.clone());
        // The listener's thread must not wait for another listener, which may be waiting for it.
        let thread = std::thread::Builder::new().name("msccl-rendezvous".into());
        if thread.spawn(move || close(&name, members, failure)).is_err() {
            return rendezvous_points.remove(&name).and(None);
        }
    }
    let missing =
        name_missing((0..rendezvous.ranks).filter(|rank| !rendezvous.members.contains_key(rank)));
    Some(Reply { missing, refusal })
}

impl Rendezvous {
    fn admit(&mut self, request: &[u8]) -> Result<(), String> {
        let member = serde_json::from_slice(request);
        let Member { rank, ranks, listing } =
            member.map_err(|_| "a rank runs another version of msccl")?;
        if self.members.is_empty() {
            self.ranks = ranks;
        }
        if ranks != self.ranks {
            return Err(format!(
                "rank {rank} counts {ranks} ranks, and another counts {}",
                self.ranks
            ));
        }
        if self.members.contains_key(&rank) {
            return Err(format!("two ranks both say that they are rank {rank}"));
        }
        self.members.insert(rank, listing);
        Ok(())
    }
}

/// This process's own ranks hear last, since it may exit once they have, or listen on the port anew.
fn close(name: &Key, members: Vec<Listing>, failure: Option<String>) {
    let roster = serde_json::to_vec(&members).unwrap_or_default();
    let content = failure.map_or(Content::Record(roster), Content::End);
    let letter = Letter { from: 0, content }.encode();
    let mut own = Vec::new();
    for member in members.iter().map(|it| it.contact) {
        let is_settled =
            |_| !matches!(member.request(Kind::Post, ROSTER, &letter), Outcome::Unanswered(_));
        match mailbox::find(&digest(&member.key)) {
            Some(inbox) => own.push(inbox),
            None => _ = (0..DELIVERY_ATTEMPTS).any(is_settled),
        }
    }
    // Under the lock, no rank finds the rendezvous gone before it has its letter.
    let mut rendezvous_points = lock(RENDEZVOUS_POINTS.get());
    rendezvous_points.remove(name);
    own.iter().for_each(|inbox| _ = inbox.answer(Kind::Post, ROSTER, &letter));
}
