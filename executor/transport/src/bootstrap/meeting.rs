//! Meetings of a communicator's ranks. The first member gathers the records and sends all to each.
//! Whoever waits also asks from time to time whether the other is still there.

use super::lobby::{Member, ROSTER};
use super::mailbox::{Contact, Letter, Mailbox};
use super::request::{Kind, Outcome, Reply};
use super::{Interrupt, UniqueId, name_missing};
use msccl_base::{Error, ErrorKind, Result, parts};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

/// How long a wait goes without a look at its interrupt.
const NAP: Duration = Duration::from_millis(20);
/// The time between questions, for every so many ranks, which bounds the load on the leader.
const ASKING_PERIOD: Duration = Duration::from_millis(250);
const RANKS_PER_PERIOD: usize = 64;

/// One rank's way to meet the others.
pub struct Bootstrap {
    rank: usize,
    contacts: Vec<Contact>,
    mailbox: Mailbox,
    timeout: Duration,
    /// How often each list of members has met. `None` stands for all ranks, in [`Self::all_gather`].
    meetings: HashMap<Option<u64>, u64>,
    /// After a failed meeting of all ranks, they no longer count meetings alike.
    failure: Option<Error>,
    /// That of a communicator which the present meetings serve to make.
    other_interrupt: Interrupt,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Bootstrap {
    fn new(rank: usize, contacts: Vec<Contact>, mailbox: Mailbox, timeout: Duration) -> Self {
        Bootstrap {
            rank,
            contacts,
            mailbox,
            timeout,
            meetings: HashMap::new(),
            failure: None,
            other_interrupt: Interrupt::default(),
        }
    }

    /// All ranks of a communicator within this process, which need no socket.
    pub fn local(ranks: usize, timeout: Duration) -> Result<Vec<Bootstrap>> {
        let mailboxes = (0..ranks).map(|_| Mailbox::open(None, Interrupt::default()));
        let mailboxes = mailboxes.collect::<Result<Vec<_>>>()?;
        let contacts: Vec<_> =
            mailboxes.iter().map(|it| Contact { address: None, key: it.key }).collect();
        let seat = |(rank, mailbox)| Bootstrap::new(rank, contacts.clone(), mailbox, timeout);
        Ok(mailboxes.into_iter().enumerate().map(seat).collect())
    }

    /// Returns when all `ranks` have joined with the same id.
    pub fn join(
        id: &UniqueId,
        (rank, ranks): (usize, usize),
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<Bootstrap> {
        let (listener, address) = id.prepare(rank)?;
        let mut it =
            Bootstrap::new(rank, Vec::new(), Mailbox::open(Some(listener), interrupt)?, timeout);
        let member = Member {
            rank,
            ranks,
            contact: Contact { address: Some(address), key: it.mailbox.key },
        };
        let (lobby, wait) = (id.lobby(), it.wait(ranks));
        let lost = || {
            Error::remote("lost the process that made the unique id, or it refused this rank's id")
        };
        let request = serde_json::to_vec(&member).map_err(Error::usage)?;
        let reply = wait.deliver(&lobby, (Kind::Join, ROSTER, &request), id.is_agreed())?;
        if let Some(refusal) = reply.ok_or_else(lost)?.refusal {
            return Err(Error::remote(refusal));
        }
        let roster =
            wait.for_answer(&lobby, ROSTER, lost, ("the process that made the unique id", "join"));
        let roster = roster.inspect_err(|error| {
            _ = lobby.request(Kind::Leave, ROSTER, error.to_string().as_bytes())
        })?;
        drop(wait);
        it.contacts = serde_json::from_slice(&roster).map_err(Error::remote)?;
        it.contacts.iter_mut().flat_map(|it| &mut it.address).for_each(|it| id.correct(it));
        Ok(it)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.mailbox.inbox.interrupt
    }

    /// Runs meetings that `interrupt` ends too.
    pub fn heeding<T>(&mut self, interrupt: &Interrupt, meet: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.other_interrupt, interrupt.clone());
        let outcome = meet(self);
        self.other_interrupt = before;
        outcome
    }

    /// Gives every rank's record, in rank order, once all have given theirs.
    pub(super) fn all_gather(&mut self, record: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let all: Vec<_> = (0..self.contacts.len()).collect();
        self.meet(None, &all, record).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// The bootstrap of a new communicator of `members`, in that order. Only they take part, so the
    /// other ranks may be dead.
    pub fn regroup(&mut self, members: &[usize], interrupt: Interrupt) -> Result<Bootstrap> {
        let mailbox = Mailbox::open(self.mailbox.listener.clone(), interrupt)?;
        let keys = self.meet(Some(hash(members)), members, &mailbox.key)?;
        let contact = |(&member, key): (&usize, Vec<u8>)| {
            let key = key
                .try_into()
                .map_err(|_| Error::remote(format!("rank {member} made another call")))?;
            Ok(Contact { key, ..self.contacts[member] })
        };
        let contacts = members.iter().zip(keys).map(contact).collect::<Result<_>>()?;
        let rank = members.iter().take_while(|&&member| member != self.rank).count();
        Ok(Bootstrap::new(rank, contacts, mailbox, self.timeout))
    }

    fn meet(
        &mut self,
        series: Option<u64>,
        members: &[usize],
        record: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        let count = self.meetings.entry(series).or_default();
        *count += 1;
        let (meeting, leader) = (hash((series, *count)), members[0]);
        let wait = self.wait(members.len());
        if leader != self.rank {
            let letter = Letter::encode(self.rank, Ok(record));
            // A leader that is gone may have left its reason, which the wait finds.
            wait.deliver(&self.contacts[leader], (Kind::Post, meeting, &letter), false)?;
            let answer = wait.for_answer(
                &self.contacts[leader],
                meeting,
                || left(leader),
                (&format!("rank {leader}"), ACTION),
            );
            let records: Vec<_> = parts::split(&answer?).map(<[u8]>::to_vec).collect();
            let whole = records.len() == members.len();
            return whole
                .then_some(records)
                .ok_or_else(|| Error::remote(format!("rank {leader} made another call")));
        }
        let others = || members[1..].iter().map(|&member| &self.contacts[member]);
        match self.gather(&wait, members, meeting, record) {
            Ok(records) => {
                let letter =
                    Letter::encode(leader, Ok(&parts::join(records.iter().map(Vec::as_slice))));
                others().try_for_each(|it| {
                    wait.deliver(it, (Kind::Post, meeting, &letter), false).map(drop)
                })?;
                Ok(records)
            }
            Err(error) => {
                let letter = Letter::encode(leader, Err(&error.to_string()));
                others().for_each(|it| _ = it.request(Kind::Post, meeting, &letter));
                Err(error)
            }
        }
    }

    fn gather(
        &self,
        wait: &Wait,
        members: &[usize],
        meeting: u64,
        own: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        let inbox = &self.mailbox.inbox;
        let mut records = HashMap::from([(self.rank, own.to_vec())]);
        let (mut asked_at, mut asked, mut gone) = (Instant::now(), 0, None);
        let mut patience = Duration::ZERO;
        loop {
            records.extend(
                inbox
                    .take(meeting, patience)
                    .into_iter()
                    .filter_map(|it| Some((it.from, it.content.ok()?))),
            );
            let missing: Vec<_> =
                members.iter().copied().filter(|it| !records.contains_key(it)).collect();
            let Some(names) = name_missing(missing.iter().copied()) else {
                return Ok(members.iter().filter_map(|it| records.remove(it)).collect());
            };
            // A rank may have posted its record just before it left, hence the look in between.
            if let Some(rank) = gone.take().filter(|it| missing.contains(it)) {
                return Err(left(rank));
            }
            (wait.check_interrupt)()?;
            if wait.is_over() {
                return Err(wait.late(&names, ACTION));
            }
            inbox.show_missing(meeting, names);
            if asked_at.elapsed() > ASKING_PERIOD {
                let turn = missing
                    .iter()
                    .cycle()
                    .skip(asked % missing.len())
                    .take(missing.len().min(RANKS_PER_PERIOD));
                gone = turn.copied().find(|&it| {
                    matches!(self.contacts[it].request(Kind::Ask, meeting, &[]), Outcome::Gone)
                });
                (asked_at, asked) = (Instant::now(), asked + RANKS_PER_PERIOD);
            }
            patience = NAP;
        }
    }

    fn wait(&self, ranks: usize) -> Wait<'_> {
        let (own, other) =
            (self.interrupt().watch(self.rank), self.other_interrupt.watch(self.rank));
        Wait {
            mailbox: &self.mailbox,
            check_interrupt: Box::new(move || own.check().and(other.check())),
            start: Instant::now(),
            timeout: self.timeout,
            asking_period: ASKING_PERIOD * ranks.div_ceil(RANKS_PER_PERIOD) as u32,
        }
    }
}

const ACTION: &str = "make this call";

fn left(rank: usize) -> Error {
    Error::remote(format!("rank {rank} has left the communicator"))
}

/// One rank's part in one meeting, which the timeout and the interrupt bound.
struct Wait<'a> {
    mailbox: &'a Mailbox,
    check_interrupt: Box<dyn Fn() -> Result<()> + 'a>,
    start: Instant,
    timeout: Duration,
    asking_period: Duration,
}

impl Wait<'_> {
    fn is_over(&self) -> bool {
        self.start.elapsed() > self.timeout
    }

    fn late(&self, who: &str, action: &str) -> Error {
        Error::remote(format!("{who} did not {action} within {:?} (MSCCL_TIMEOUT)", self.timeout))
    }

    /// `None` if the recipient is gone. One that `may_start_later` is waited for.
    fn deliver(
        &self,
        to: &Contact,
        (kind, meeting, body): (Kind, u64, &[u8]),
        may_start_later: bool,
    ) -> Result<Option<Reply>> {
        loop {
            (self.check_interrupt)()?;
            let cause = match to.request(kind, meeting, body) {
                Outcome::Answered(reply) => return Ok(Some(reply)),
                Outcome::Gone if !may_start_later => return Ok(None),
                Outcome::Gone => "rank 0 does not listen there, or has another secret".to_owned(),
                Outcome::Unanswered(error) if is_passing(&error) || may_start_later => {
                    error.to_string()
                }
                Outcome::Unanswered(error) => return Err(unreachable(to, error)),
            };
            if self.is_over() {
                return Err(unreachable(
                    to,
                    format_args!("{cause}, after {:?} (MSCCL_TIMEOUT)", self.timeout),
                ));
            }
            std::thread::sleep(NAP);
        }
    }

    /// Waits for the one letter that `leader` sends. `name` and `action` are for the timeout's message.
    fn for_answer(
        &self,
        leader: &Contact,
        meeting: u64,
        gone: impl Fn() -> Error,
        (name, action): (&str, &str),
    ) -> Result<Vec<u8>> {
        let (mut asked_at, mut verdict) = (Instant::now(), None);
        loop {
            if let Some(letter) = self.mailbox.inbox.take(meeting, NAP).pop() {
                return letter.content.map_err(Error::remote);
            }
            verdict.map_or_else(&self.check_interrupt, Err)?;
            let is_over = self.is_over();
            verdict = None;
            if is_over || asked_at.elapsed() > self.asking_period {
                verdict = match leader.request(Kind::Ask, meeting, &[]) {
                    Outcome::Gone => Some(gone()),
                    Outcome::Answered(Reply { missing: Some(ranks), .. }) if is_over => {
                        Some(self.late(&ranks, action))
                    }
                    _ => is_over.then(|| self.late(name, action)),
                };
                asked_at = Instant::now();
            }
        }
    }
}

/// Whether the listener may answer another time. No route, or no descriptor, will not mend.
fn is_passing(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::*;
    matches!(
        error.kind(),
        TimedOut
            | WouldBlock
            | Interrupted
            | ResourceBusy
            | ConnectionReset
            | BrokenPipe
            | AddrNotAvailable
    )
}

fn unreachable(contact: &Contact, cause: impl std::fmt::Display) -> Error {
    let address = contact.address.map(|it| it.to_string()).unwrap_or_default();
    Error::new(ErrorKind::System, format!("cannot reach the other ranks at {address}: {cause}"))
}
