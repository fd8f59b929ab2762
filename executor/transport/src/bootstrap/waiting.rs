//! One rank's waits in one meeting. The timeout and the interrupt bound them all, and whoever waits
//! asks from time to time whether the others are still there, and still mean to come.

use super::mailbox::{Contact, Content, Health, Inbox, Purpose};
use super::name_missing;
use super::request::{Kind, Outcome, Reply};
use msccl_base::wait::Watch;
use msccl_base::{Error, ErrorKind, Result};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How long a wait goes without a look at its interrupt.
const NAP: Duration = Duration::from_millis(20);
/// The time between questions, for every so many ranks, which bounds the load on the leader.
const ASKING_PERIOD: Duration = Duration::from_millis(250);
const RANKS_PER_PERIOD: usize = 64;

/// Whom a rank talks to.
#[derive(Clone, Copy)]
pub(super) enum Party {
    /// The process that made the unique id.
    Rendezvous,
    Rank(usize),
}

impl std::fmt::Display for Party {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Party::Rendezvous => f.write_str("the process that made the unique id"),
            Party::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

pub(super) struct Waiting<'a> {
    pub rank: usize,
    pub inbox: &'a Inbox,
    pub meeting: u64,
    pub purpose: Purpose,
    /// `None` unless a failure of the communicator ends the meeting.
    pub health: Option<Health>,
    pub interrupts: [Watch; 2],
    pub start: Instant,
    pub timeout: Duration,
}

impl Waiting<'_> {
    fn check_interrupts(&self) -> Result<()> {
        self.interrupts.iter().try_for_each(Watch::check)
    }

    fn failure_of(&self, rank: usize) -> Option<Error> {
        self.health.as_ref().and_then(|health| health(rank))
    }

    fn is_over(&self) -> bool {
        self.start.elapsed() > self.timeout
    }

    /// `awaited_by` is whoever gathers the ranks.
    fn late(&self, who: impl std::fmt::Display, awaited_by: Party) -> Error {
        let action =
            if matches!(awaited_by, Party::Rendezvous) { "join" } else { "make this call" };
        Error::remote(format!("{who} did not {action} within {:?} (MSCCL_TIMEOUT)", self.timeout))
    }

    /// A rank that has left because another one died is not at fault, so its reason is given if known.
    pub fn lost(&self, party: Party) -> Error {
        match party {
            Party::Rendezvous => {
                Error::remote(format!("lost {party}, or it refused this rank's id"))
            }
            Party::Rank(rank) => (self.failure_of(rank))
                .unwrap_or_else(|| Error::remote(format!("{party} has left the communicator"))),
        }
    }

    fn ask(&self, whom: &Contact) -> Outcome {
        whom.request(Kind::Ask, self.meeting, &[self.purpose as u8])
    }

    /// `None` if the recipient is gone. One that `may_start_later` is waited for.
    pub fn deliver(
        &self,
        (party, to): (Party, &Contact),
        (kind, body): (Kind, &[u8]),
        may_start_later: bool,
    ) -> Result<Option<Reply>> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            let place = to.endpoint.map(|it| format!(" at {it}")).unwrap_or_default();
            Error::new(ErrorKind::System, format!("cannot reach {party}{place}: {cause}"))
        };
        loop {
            self.check_interrupts()?;
            let cause = match to.request(kind, self.meeting, body) {
                Outcome::Answered(reply) => return Ok(Some(reply)),
                Outcome::Gone if !may_start_later => return Ok(None),
                Outcome::Gone => "rank 0 does not listen there, or has another secret".to_owned(),
                Outcome::Unanswered(error) if is_passing(&error) || may_start_later => {
                    error.to_string()
                }
                Outcome::Unanswered(error) => return Err(unreachable(&error)),
            };
            // The ranks that wait for this one's letter then name the right rank if they time out.
            self.inbox.show_missing(self.meeting, party.to_string());
            self.failure_of(self.rank).map_or(Ok(()), Err)?;
            if self.is_over() {
                let timeout = self.timeout;
                return Err(unreachable(&format_args!(
                    "{cause}, after {timeout:?} (MSCCL_TIMEOUT)"
                )));
            }
            std::thread::sleep(NAP);
        }
    }

    /// Waits for the one letter that the leader of `ranks` ranks sends.
    pub fn for_answer(&self, (leader, at): (Party, &Contact), ranks: usize) -> Result<Vec<u8>> {
        let period = ASKING_PERIOD * ranks.div_ceil(RANKS_PER_PERIOD) as u32;
        let (mut asked_at, mut verdict) = (Instant::now(), None);
        loop {
            // The letter may have come just before the leader left, hence this look before the verdict.
            match self.inbox.take(self.meeting, NAP).pop().map(|it| it.content) {
                Some(Content::Record(bytes) | Content::RecordOfFailure(bytes)) => return Ok(bytes),
                Some(Content::End(reason)) => return Err(Error::remote(reason)),
                None => self.check_interrupts()?,
            }
            if let Some(error) = verdict {
                return Err(self.failure_of(self.rank).unwrap_or(error));
            }
            verdict = self.failure_of(self.rank);
            let is_over = self.is_over();
            if verdict.is_none() && (is_over || asked_at.elapsed() > period) {
                verdict = match self.ask(at) {
                    Outcome::Gone => Some(self.lost(leader)),
                    Outcome::Answered(Reply { refusal: Some(reason), .. }) => {
                        Some(Error::remote(reason))
                    }
                    Outcome::Answered(Reply { missing: Some(ranks), .. }) if is_over => {
                        Some(self.late(ranks, leader))
                    }
                    _ => is_over.then(|| self.late(leader, leader)),
                };
                asked_at = Instant::now();
            }
        }
    }

    /// The leader's wait for the records of all `members`, of which it is the first.
    pub fn for_records(
        &self,
        contacts: &[Contact],
        members: &[usize],
        own: Content,
    ) -> Result<Vec<Vec<u8>>> {
        let (mut records, mut has_failure) = (HashMap::new(), false);
        let mut arrived = vec![(self.rank, own)];
        let (mut asked_at, mut asked, mut verdict) = (Instant::now(), 0, None);
        loop {
            for (rank, content) in arrived {
                has_failure |= matches!(content, Content::RecordOfFailure(_));
                match content {
                    Content::Record(it) | Content::RecordOfFailure(it) => records.insert(rank, it),
                    Content::End(reason) => return Err(Error::remote(reason)),
                };
            }
            // A rank that gives up says why before it leaves, hence the letters come before the verdict.
            if let Some(error) = verdict {
                return Err(self.failure_of(self.rank).unwrap_or(error));
            }
            let (present, missing): (Vec<_>, Vec<_>) =
                members[1..].iter().copied().partition(|it| records.contains_key(it));
            let Some(names) = name_missing(missing.iter().copied()) else {
                // A step also fails on a sound rank if it needs one that died after giving its record.
                let dead = present.into_iter().filter(|_| has_failure);
                self.first_absence(contacts, dead)?.map_or(Ok(()), Err)?;
                return Ok(members.iter().filter_map(|it| records.remove(it)).collect());
            };
            self.check_interrupts()?;
            self.failure_of(self.rank).map_or(Ok(()), Err)?;
            if self.is_over() {
                return Err(self.late(names, Party::Rank(self.rank)));
            }
            self.inbox.show_missing(self.meeting, names);
            verdict = None;
            if asked_at.elapsed() > ASKING_PERIOD {
                let turn = |ranks: Vec<usize>| {
                    let count = ranks.len();
                    (asked..asked + count.min(RANKS_PER_PERIOD)).map(move |at| ranks[at % count])
                };
                verdict = self.first_absence(contacts, turn(present).chain(turn(missing)))?;
                (asked_at, asked) = (Instant::now(), asked + RANKS_PER_PERIOD);
            }
            let letters = self.inbox.take(self.meeting, NAP);
            arrived = letters.into_iter().map(|it| (it.from, it.content)).collect();
        }
    }

    /// Why one of `ranks` takes no part, if any is gone or has given up.
    fn first_absence(
        &self,
        contacts: &[Contact],
        ranks: impl Iterator<Item = usize>,
    ) -> Result<Option<Error>> {
        // Each rank that is stopped takes seconds not to answer.
        for rank in ranks.take_while(|_| !self.is_over()) {
            self.check_interrupts()?;
            match self.ask(&contacts[rank]) {
                Outcome::Gone => return Ok(Some(self.lost(Party::Rank(rank)))),
                Outcome::Answered(Reply { refusal: Some(reason), .. }) => {
                    return Ok(Some(Error::remote(reason)));
                }
                _ => {}
            }
        }
        Ok(None)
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
            | UnexpectedEof
            | AddrNotAvailable
    )
}
