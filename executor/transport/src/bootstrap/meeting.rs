//! A *meeting* is an all-gather of small records among a communicator's ranks, on the host. The first
//! member, the leader, gathers the records and sends all to each. A rank for which a meeting fails tells
//! those that wait for it why, so that their errors name the rank at fault and not this one.

use super::Interrupt;
use super::mailbox::{Contact, Content, Health, Letter, Listeners, Mailbox, Purpose};
use super::request::Kind;
use super::socket::Endpoint;
use super::waiting::{Party, Waiting};
use crate::Signer;
use crate::interface::source_towards;
use msccl_base::{Error, Result, parts};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// How long a rank goes on telling others that a meeting has failed. The rest learn it by asking.
const TELLING: Duration = Duration::from_secs(5);

/// One rank's way to meet the others.
pub struct Bootstrap {
    rank: usize,
    contacts: Vec<Contact>,
    mailbox: Mailbox,
    timeout: Duration,
    /// How often each list of members has met. `None` stands for all ranks, in [`Self::all_gather`].
    meetings: HashMap<Option<u64>, u64>,
    /// While the meetings serve to make another communicator, this is its interrupt.
    regrouping: Option<Interrupt>,
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Bootstrap {
    pub(super) fn new(
        rank: usize,
        contacts: Vec<Contact>,
        mailbox: Mailbox,
        timeout: Duration,
    ) -> Self {
        Bootstrap { rank, contacts, mailbox, timeout, meetings: HashMap::new(), regrouping: None }
    }

    /// All ranks of a communicator within this process, which need no socket.
    pub fn local(ranks: usize, timeout: Duration) -> Result<Vec<Bootstrap>> {
        let open = |_| Mailbox::open(Listeners::default(), Interrupt::default());
        let mailboxes = (0..ranks).map(open).collect::<Result<Vec<_>>>()?;
        let contacts: Vec<_> =
            mailboxes.iter().map(|it| Contact { endpoint: None, key: it.key }).collect();
        let seat = |(rank, mailbox)| Bootstrap::new(rank, contacts.clone(), mailbox, timeout);
        Ok(mailboxes.into_iter().enumerate().map(seat).collect())
    }

    /// Closes the process's port if these are all on its host, and nothing else needs it.
    pub(super) fn with_contacts(mut self, contacts: Vec<Contact>) -> Bootstrap {
        self.mailbox.listeners.keep_for(&contacts);
        Bootstrap { contacts, ..self }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The address from which this rank reaches other hosts. `None` if all ranks are in its network namespace.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.contacts.iter().find_map(|it| match it.endpoint? {
            Endpoint::Tcp(peer) => source_towards(peer).ok(),
            Endpoint::Unix(_) => None,
        })
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.mailbox.inbox.interrupt
    }

    /// Has a key that all ranks of this communicator share, and that no other has.
    pub fn signer(&self) -> Signer {
        Signer::new(&Signer::new(&self.contacts[0].key).sign(&[b"messages"]))
    }

    /// From now on, a failure of the communicator ends the meetings of its calls, on every rank.
    /// `failure_of` says why a rank has failed, as far as this one knows.
    pub fn heed(&self, failure_of: impl Fn(usize) -> Option<Error> + Send + Sync + 'static) {
        self.mailbox.inbox.set_health(Some((self.rank, std::sync::Arc::new(failure_of) as Health)));
    }

    /// Runs meetings that serve to make another communicator, whose `interrupt` ends them too. Ranks
    /// attend those even after this communicator has failed.
    pub fn regrouping<T>(&mut self, interrupt: &Interrupt, meet: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.regrouping.replace(interrupt.clone());
        let outcome = meet(self);
        self.regrouping = before;
        outcome
    }

    /// Gives every rank's record, in rank order, once all have given theirs.
    pub(super) fn all_gather(&mut self, record: Content) -> Result<Vec<Vec<u8>>> {
        self.mailbox.inbox.failed_meeting().map_or(Ok(()), Err)?;
        let all: Vec<_> = (0..self.contacts.len()).collect();
        let purpose = if self.regrouping.is_some() { Purpose::Regrouping } else { Purpose::Call };
        self.meet(purpose, &all, record)
    }

    /// The bootstrap of a new communicator of `members`, in that order. Only they take part, so the
    /// other ranks may be dead.
    pub fn regroup(&mut self, members: &[usize], interrupt: Interrupt) -> Result<Bootstrap> {
        let mailbox = Mailbox::open(self.mailbox.listeners.clone(), interrupt)?;
        let keys = self.meet(Purpose::Forming, members, Content::Record(mailbox.key.into()))?;
        let contact = |(&member, key): (&usize, Vec<u8>)| {
            let key = key
                .try_into()
                .map_err(|_| Error::remote(format!("rank {member} made another call")))?;
            Ok(Contact { key, ..self.contacts[member] })
        };
        let contacts = members.iter().zip(keys).map(contact).collect::<Result<_>>()?;
        let rank = members.iter().take_while(|&&member| member != self.rank).count();
        Ok(Bootstrap::new(rank, Vec::new(), mailbox, self.timeout).with_contacts(contacts))
    }

    fn meet(&mut self, purpose: Purpose, members: &[usize], own: Content) -> Result<Vec<Vec<u8>>> {
        let series = (purpose == Purpose::Forming).then(|| hash(members));
        let count = self.meetings.entry(series).or_default();
        *count += 1;
        let meeting = hash((series, *count));
        let waiting = self.waiting(meeting, purpose);
        let (outcome, waiters) = match members[0] == self.rank {
            true => (self.lead(&waiting, members, own), &members[1..]),
            false => (self.attend(&waiting, members, own), &members[..1]),
        };
        outcome.inspect_err(|error| {
            self.mailbox.inbox.give_up(meeting, purpose, error);
            let letter = Letter { from: self.rank, content: Content::End(error.to_string()) };
            let (letter, start) = (letter.encode(), Instant::now());
            for &rank in waiters.iter().take_while(|_| start.elapsed() < TELLING) {
                self.contacts[rank].request(Kind::Post, meeting, &letter);
            }
        })
    }

    fn lead(&self, waiting: &Waiting, members: &[usize], own: Content) -> Result<Vec<Vec<u8>>> {
        let records = waiting.for_records(&self.contacts, members, own)?;
        let content = Content::Record(parts::join(records.iter().map(Vec::as_slice)));
        let letter = Letter { from: self.rank, content }.encode();
        for &rank in &members[1..] {
            waiting.deliver(self.party(rank), (Kind::Post, &letter), false)?;
        }
        Ok(records)
    }

    fn attend(&self, waiting: &Waiting, members: &[usize], own: Content) -> Result<Vec<Vec<u8>>> {
        let (leader, letter) = (self.party(members[0]), Letter { from: self.rank, content: own });
        // A leader that is gone may have left its reason, which the wait finds.
        waiting.deliver(leader, (Kind::Post, &letter.encode()), false)?;
        let answer = waiting.for_answer(leader, members.len())?;
        let records: Vec<_> = parts::split(&answer).map(<[u8]>::to_vec).collect();
        let whole = records.len() == members.len();
        whole
            .then_some(records)
            .ok_or_else(|| Error::remote(format!("{} made another call", leader.0)))
    }

    fn party(&self, rank: usize) -> (Party, &Contact) {
        (Party::Rank(rank), &self.contacts[rank])
    }

    pub(super) fn waiting(&self, meeting: u64, purpose: Purpose) -> Waiting<'_> {
        let (inbox, own) = (&*self.mailbox.inbox, self.interrupt());
        Waiting {
            rank: self.rank,
            inbox,
            meeting,
            purpose,
            health: inbox.health().filter(|_| purpose == Purpose::Call),
            interrupts: [own, self.regrouping.as_ref().unwrap_or(own)]
                .map(|it| it.watch(self.rank)),
            start: Instant::now(),
            timeout: self.timeout,
        }
    }
}
