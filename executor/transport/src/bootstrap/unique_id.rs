//! The name of a communicator that is yet to be made: where its rendezvous is, and a secret.

use super::listener::Listener;
use super::mailbox::Contact;
use super::rendezvous;
use super::request::Key;
use super::socket::Endpoint;
use crate::interface::{Interface, resolve, source_towards, unspecified_like};
use crate::{Error, Result, host, variables};
use sha2::{Digest, Sha256};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

const MAGIC: &[u8; 8] = b"msccl\0\0\x03";

/// Names a communicator that is yet to be made, like an `ncclUniqueId`. One rank makes it and hands its
/// bytes to the others. It serves one communicator.
#[derive(Clone, Copy)]
#[warn(missing_docs)]
pub struct UniqueId {
    address: SocketAddr,
    secret: Key,
    /// Each rank worked it out by itself, and rank 0 opens the rendezvous when it joins.
    agreed: bool,
    /// On Debian a host's own name means loopback to it, and a real address to the others.
    may_mislead: bool,
}

#[warn(missing_docs)]
impl UniqueId {
    /// Makes a new id. This process will introduce the ranks to each other, so it must live until all have
    /// joined.
    pub fn new() -> Result<UniqueId> {
        let ip = Interface::chosen(None)?[0].address;
        let (listener, port) = Listener::on_interface(ip)?;
        let id = UniqueId {
            address: (ip, port).into(),
            secret: host::random()?,
            agreed: false,
            may_mislead: false,
        };
        rendezvous::open(&id.secret, listener);
        Ok(id)
    }

    pub(super) fn agreed(address: SocketAddr, secret: Key, may_mislead: bool) -> UniqueId {
        UniqueId { address, secret, agreed: true, may_mislead }
    }

    /// The bytes to hand to the other ranks. They hold the key with which a process may join.
    pub fn to_bytes(&self) -> [u8; 128] {
        let address = match self.address.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let (port, flags) =
            (self.address.port().to_le_bytes(), [self.agreed, self.may_mislead].map(u8::from));
        let fields = [&MAGIC[..], &self.secret, &address.octets(), &port, &flags].concat();
        std::array::from_fn(|at| fields.get(at).copied().unwrap_or(0))
    }

    /// Reads what [`UniqueId::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<UniqueId> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::argument("the unique id was not made by this version of msccl"));
        }
        let address = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| bytes[40 + at]));
        let port = u16::from_le_bytes([bytes[56], bytes[57]]);
        Ok(UniqueId {
            address: (address.to_canonical(), port).into(),
            secret: std::array::from_fn(|at| bytes[8 + at]),
            agreed: bytes[58] != 0,
            may_mislead: bytes[59] != 0,
        })
    }

    pub(super) fn is_agreed(&self) -> bool {
        self.agreed
    }

    pub(super) fn rendezvous(&self) -> Contact {
        Contact { endpoint: Some(Endpoint::Tcp(self.address)), key: self.secret }
    }

    /// Gives the listener for `rank`'s mailbox and its address, on the interface that reaches the rendezvous.
    pub(super) fn prepare(&self, rank: usize) -> Result<(Arc<Listener>, SocketAddr)> {
        let listening = |ip: IpAddr| {
            if self.may_mislead && ip.is_loopback() { unspecified_like(ip) } else { ip }
        };
        let ip = source_towards(self.address)
            .map_err(Error::system(format!("reach the other ranks at {}", self.address)))?;
        let (listener, port) = Listener::on_interface(listening(ip))?;
        if self.agreed && rank == 0 {
            let address = (listening(self.address.ip()), self.address.port()).into();
            rendezvous::open(&self.secret, Listener::at(Endpoint::Tcp(address))?);
        }
        Ok((listener, (ip, port).into()))
    }

    /// A rank that reached the rendezvous over loopback is on the rendezvous's host.
    pub(super) fn correct(&self, peer: Endpoint) -> Endpoint {
        match peer {
            Endpoint::Tcp(it) if it.ip().is_loopback() && !self.address.ip().is_loopback() => {
                Endpoint::Tcp((self.address.ip(), it.port()).into())
            }
            _ => peer,
        }
    }
}

/// The id that NCCL_COMM_ID gives every rank: `place` is the host and port at which rank 0 listens.
pub fn id_at(place: &str) -> Result<UniqueId> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::argument(format!("NCCL_COMM_ID: `{place}` is not a host and a port: {cause}"))
    };
    let found = resolve(place).map_err(|cause| invalid(&cause))?;
    let address = found.ok_or_else(|| invalid(&"it has no address"))?;
    let secret = Sha256::digest(format!("{} {:?}", address.port(), variables::get("MSCCL_SECRET")));
    let is_name = place.parse::<SocketAddr>().is_err() && !place.starts_with("localhost:");
    Ok(UniqueId::agreed(address, secret.into(), is_name))
}

/// Without the secret.
impl std::fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UniqueId at {}", self.address)
    }
}
