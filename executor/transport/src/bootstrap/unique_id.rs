//! The name of a communicator that is yet to be made: where its hub listens, and a secret.

use super::frame::{self, Hello, Secret};
use super::{Meeting, hub};
use crate::interface::Interface;
use crate::{Error, Result, host};
use std::io::{self, BufReader, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const MAGIC: &[u8; 8] = b"msccl\0\0\x01";
/// The hub's own timeout says who is late, so a rank waits a little longer than that.
const GRACE: Duration = Duration::from_secs(2);

/// One rank makes it and hands its bytes to the others. It serves one communicator.
#[derive(Clone, Copy)]
pub struct UniqueId {
    address: SocketAddr,
    secret: Secret,
    /// A launcher starts the ranks in any order, so the hub may not listen yet.
    patient: bool,
}

impl UniqueId {
    /// Starts the thread that introduces the ranks to each other. This process must outlive that.
    pub fn new() -> Result<UniqueId> {
        let address = SocketAddr::from((Interface::chosen()?.address, 0));
        UniqueId { address, secret: host::random()?, patient: false }.serve(address)
    }

    pub(super) fn agreed(address: SocketAddr, secret: Secret) -> UniqueId {
        UniqueId { address, secret, patient: true }
    }

    pub(super) fn serve(mut self, on: SocketAddr) -> Result<UniqueId> {
        let mut serve = || {
            let listener = TcpListener::bind(on)?;
            self.address.set_port(listener.local_addr()?.port());
            hub::spawn(listener, self.secret).map(|()| self)
        };
        serve().map_err(Error::system(format!("listen on {on}")))
    }

    pub fn to_bytes(&self) -> [u8; 128] {
        let address = match self.address.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let port = self.address.port().to_le_bytes();
        let fields =
            [&MAGIC[..], &self.secret, &address.octets(), &port, &[self.patient.into()]].concat();
        std::array::from_fn(|at| fields.get(at).copied().unwrap_or(0))
    }

    pub fn from_bytes(bytes: &[u8; 128]) -> Result<UniqueId> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::argument("the unique id was not made by this version of msccl"));
        }
        let address = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| bytes[40 + at]));
        let port = u16::from_le_bytes([bytes[56], bytes[57]]);
        let secret = std::array::from_fn(|at| bytes[8 + at]);
        Ok(UniqueId {
            address: (address.to_canonical(), port).into(),
            secret,
            patient: bytes[58] != 0,
        })
    }

    pub(super) fn attend(
        &self,
        rank: usize,
        ranks: usize,
        timeout: Duration,
    ) -> Result<impl Meeting + use<>> {
        let timeout_ms = timeout.as_millis() as u64;
        let hello =
            Hello { secret: self.secret, rank: rank as u32, ranks: ranks as u32, timeout_ms };
        let attend = || {
            let mut stream = self.connect(timeout)?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(timeout + GRACE))?;
            stream.write_all(bytemuck::bytes_of(&hello))?;
            Ok(SocketMeeting { stream: BufReader::new(stream), ranks })
        };
        attend().map_err(Error::system(format!("reach the other ranks at {}", self.address)))
    }

    fn connect(&self, timeout: Duration) -> io::Result<TcpStream> {
        let start = Instant::now();
        loop {
            match TcpStream::connect_timeout(&self.address, timeout) {
                Err(_) if self.patient && start.elapsed() < timeout => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                outcome => return outcome,
            }
        }
    }
}

/// Without the secret.
impl std::fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UniqueId at {}", self.address)
    }
}

struct SocketMeeting {
    stream: BufReader<TcpStream>,
    ranks: usize,
}

impl Meeting for SocketMeeting {
    fn all_gather(&mut self, record: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        // If the hub is gone, what it said before it went is the better message.
        let _ = frame::write(self.stream.get_ref(), Ok(&record));
        let mut next = || match frame::read(&mut self.stream) {
            Ok(frame) => frame.map_err(Error::remote),
            Err(error) => Err(Error::remote(format!(
                "lost the process that made the unique id, or it refused this rank's id: {error}"
            ))),
        };
        (0..self.ranks).map(|_| next()).collect()
    }
}
