//! Joins the communicator that a unique id names: the rank connects to the id's rendezvous, and gets the
//! addresses of all other ranks.

use super::mailbox::{Contact, Listeners, Mailbox, Purpose};
use super::meeting::hash;
use super::rendezvous::{Listing, Member, ROSTER};
use super::request::Kind;
use super::socket::Endpoint;
use super::waiting::Party;
use super::{Bootstrap, Interrupt, UniqueId};
use msccl_base::{Error, Result, host};
use std::time::Duration;

/// A rank that the rendezvous has admitted.
pub struct Joining {
    /// It has no contacts yet.
    bootstrap: Bootstrap,
    id: UniqueId,
    ranks: usize,
    namespace: u64,
}

impl Joining {
    pub fn enter(
        id: &UniqueId,
        (rank, ranks): (usize, usize),
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<Joining> {
        let (tcp, address) = id.prepare(rank)?;
        let (listeners, unix) = Listeners::beside(tcp)?;
        let mailbox = Mailbox::open(listeners, interrupt)?;
        // Machines that are started from one snapshot have one identity, but not one address.
        let namespace = hash((host::identity(), host::socket_domain().0, address.ip()));
        let contact = Contact { endpoint: Some(Endpoint::Tcp(address)), key: mailbox.key };
        let member = Member { rank, ranks, listing: Listing { contact, unix, namespace } };
        let request = serde_json::to_vec(&member).map_err(Error::usage)?;
        let bootstrap = Bootstrap::new(rank, Vec::new(), mailbox, timeout);
        let (rendezvous, waiting) = (id.rendezvous(), bootstrap.waiting(ROSTER, Purpose::Forming));
        let reply = waiting.deliver(
            (Party::Rendezvous, &rendezvous),
            (Kind::Join, &request),
            id.is_agreed(),
        )?;
        match reply.ok_or_else(|| waiting.lost(Party::Rendezvous))?.refusal {
            Some(refusal) => Err(Error::remote(refusal)),
            None => Ok(Joining { bootstrap, id: *id, ranks, namespace }),
        }
    }

    /// Closes the rendezvous, so that all who are in it fail for this reason.
    pub fn leave(&self, reason: &Error) {
        self.id.rendezvous().request(Kind::Leave, ROSTER, reason.to_string().as_bytes());
    }

    /// Returns when all ranks have entered.
    pub fn finish(self) -> Result<Bootstrap> {
        let (rendezvous, waiting) =
            (self.id.rendezvous(), self.bootstrap.waiting(ROSTER, Purpose::Forming));
        let roster = waiting.for_answer((Party::Rendezvous, &rendezvous), self.ranks);
        let roster = roster.inspect_err(|error| self.leave(error))?;
        let roster: Vec<Listing> = serde_json::from_slice(&roster).map_err(Error::remote)?;
        let nearest_way = |Listing { contact, unix, namespace }| match namespace == self.namespace {
            true => Contact { endpoint: Some(unix), ..contact },
            false => {
                Contact { endpoint: contact.endpoint.map(|it| self.id.correct(it)), ..contact }
            }
        };
        let contacts = roster.into_iter().map(nearest_way).collect();
        Ok(self.bootstrap.with_contacts(contacts))
    }
}
