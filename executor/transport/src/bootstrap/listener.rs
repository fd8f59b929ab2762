//! The sockets and threads through which other processes reach this one's rendezvous points and mailboxes.
//! All of a process's ids and communicators share one for each endpoint, and it closes with the last.

use super::request::{ACCEPTED, BUSY, Header, Hello, Key, Kind, Reply};
use super::session::{End, Proof, Session};
use super::socket::{Endpoint, Stream};
use super::{digest, mailbox, rendezvous};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::{Error, Result, host, lock};
use socket2::Socket;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

/// Connections that have not yet proved a key. Past this many, the oldest is dropped.
const MOST_STRANGERS: usize = 128;

pub(super) struct Listener {
    pub endpoint: Endpoint,
    served: Arc<Served>,
    origin: Origin,
}

/// What a listener shares with its thread.
struct Served {
    socket: Socket,
    is_closed: AtomicBool,
}

impl Listener {
    /// The process's listener on that interface, and its port.
    pub fn on_interface(ip: IpAddr) -> Result<(Arc<Listener>, u16)> {
        let port = |endpoint| match endpoint {
            Endpoint::Tcp(address) if address.ip() == ip => Some(address.port()),
            _ => None,
        };
        let listener = Listener::shared(|it| port(it).is_some(), Endpoint::Tcp((ip, 0).into()))?;
        let port = port(listener.endpoint).unwrap_or_default();
        Ok((listener, port))
    }

    /// The process's listener for the other processes of its host.
    pub fn within_host() -> Result<Arc<Listener>> {
        let fresh = Endpoint::Unix(u64::from_le_bytes(host::random()?));
        Listener::shared(|it| matches!(it, Endpoint::Unix(_)), fresh)
    }

    fn shared(fits: impl Fn(Endpoint) -> bool, otherwise: Endpoint) -> Result<Arc<Listener>> {
        static OPEN: PerProcess<Mutex<Vec<Weak<Listener>>>> = PerProcess::new();
        let mut open = lock(OPEN.get());
        open.retain(|it| it.strong_count() > 0);
        if let Some(found) = open.iter().filter_map(Weak::upgrade).find(|it| fits(it.endpoint)) {
            return Ok(found);
        }
        Listener::at(otherwise).inspect(|it| open.push(Arc::downgrade(it)))
    }

    pub fn at(endpoint: Endpoint) -> Result<Arc<Listener>> {
        let open = || {
            let (socket, endpoint) = endpoint.listen()?;
            let served = Arc::new(Served { socket, is_closed: false.into() });
            let (shared, thread) = (Arc::clone(&served), std::thread::Builder::new());
            thread.name("msccl-bootstrap".into()).spawn(move || serve(&shared))?;
            close_in_children(served.socket.as_raw_fd());
            Ok(Arc::new(Listener { endpoint, served, origin: Origin::here() }))
        };
        open().map_err(Error::system(format!("listen on {endpoint}")))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let descriptor = self.served.socket.as_raw_fd();
            _ = LISTENING
                .iter()
                .any(|it| it.compare_exchange(descriptor, -1, SeqCst, SeqCst).is_ok());
            self.served.is_closed.store(true, SeqCst);
            // This frees the port, and wakes the thread.
            let _ = self.served.socket.shutdown(Shutdown::Both);
        }
    }
}

static LISTENING: [AtomicI32; 16] = [const { AtomicI32::new(-1) }; 16];

/// A child, such as a data loader, would keep the port open after this process has died, and so
/// hide the death from its peers.
fn close_in_children(descriptor: RawFd) {
    extern "C" fn close_all() {
        for descriptor in LISTENING.iter().map(|it| it.swap(-1, SeqCst)).filter(|&it| it >= 0) {
            // SAFETY: the last owner of the socket is its thread, which the child does not have.
            unsafe { libc::close(descriptor) };
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler takes no lock.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
    _ = LISTENING.iter().any(|it| it.compare_exchange(-1, descriptor, SeqCst, SeqCst).is_ok());
}

struct Connection {
    stream: Stream,
    /// Set once it has named a rendezvous or a mailbox of this process.
    session: Option<(Key, Session)>,
    /// Set once it has proved that it has the key.
    header: Option<Header>,
    heard: Vec<u8>,
}

/// Never blocks on one connection, so that a stranger cannot hold up the ranks.
fn serve(Served { socket, is_closed }: &Served) {
    let mut connections: VecDeque<Connection> = VecDeque::new();
    while !is_closed.load(SeqCst) {
        let descriptors = connections.iter().map(|it| it.stream.as_raw_fd());
        let ready = readable(descriptors.chain([socket.as_raw_fd()]));
        let mut ready = ready.into_iter();
        connections
            .retain_mut(|it| ready.next() != Some(true) || it.advance().is_ok_and(|ended| !ended));
        match Stream::accept(socket) {
            Ok(stream) => {
                let heard = Vec::new();
                connections.push_back(Connection { stream, session: None, header: None, heard });
            }
            // Out of descriptors, the socket stays readable.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock && !is_closed.load(SeqCst) => {
                std::thread::sleep(Duration::from_millis(10))
            }
            Err(_) => {}
        }
        let mut strangers = (0..connections.len()).filter(|&at| connections[at].header.is_none());
        if let Some((oldest, _)) = strangers.next().zip(strangers.nth(MOST_STRANGERS - 1))
            && let Some(mut dropped) = connections.remove(oldest)
        {
            let _ = dropped.stream.write(&[BUSY]);
        }
    }
}

/// Says which descriptors can be read, once any can.
fn readable(descriptors: impl Iterator<Item = RawFd>) -> Vec<bool> {
    let mut polled: Vec<_> =
        descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    // SAFETY: the pointer and the length are those of `polled`.
    unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as _, -1) };
    polled.iter().map(|it| it.revents != 0).collect()
}

impl Connection {
    /// Takes the request's next step, if its bytes have come. True once the connection is to be closed.
    fn advance(&mut self) -> io::Result<bool> {
        let wanted = match (&self.session, self.header) {
            (None, _) => size_of::<Hello>(),
            (_, None) => size_of::<Header>() + size_of::<Proof>(),
            (_, Some(header)) => header.body_bytes as usize,
        };
        let Some(heard) = self.receive(wanted)? else { return Ok(false) };
        match (&self.session, self.header) {
            (None, _) => {
                let Hello { name, challenge: theirs } = bytemuck::pod_read_unaligned(&heard);
                let key = rendezvous::key_of(&name).or_else(|| Some(mailbox::find(&name)?.key));
                let Some(key) = key else { return Ok(true) };
                let challenge = host::random().map_err(io::Error::other)?;
                let session = Session::new(&key, &theirs, &challenge);
                let proof = session.prove(End::Listener, &[]);
                self.session = Some((key, session));
                self.stream.write_all(&[&[ACCEPTED][..], &challenge, &proof].concat())?;
            }
            (Some((_, session)), None) => {
                let (header, proof) = heard.split_at(size_of::<Header>());
                if !session.is_proved(End::Caller, header, bytemuck::from_bytes(proof)) {
                    return Ok(true);
                }
                self.header = Some(bytemuck::pod_read_unaligned(header));
                self.stream.write_all(&[ACCEPTED])?;
            }
            (Some((key, session)), Some(header)) => {
                let kind = Kind::of(header.kind).ok_or(io::ErrorKind::InvalidData)?;
                let body = session.decrypt(End::Caller, &heard)?;
                let reply = answer(key, kind, header.meeting, &body).unwrap_or_default();
                let reply = session.encrypt(End::Listener, &serde_json::to_vec(&reply)?)?;
                self.stream
                    .write_all(&[&(reply.len() as u32).to_le_bytes()[..], &reply].concat())?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The next `bytes`, once all of them have come.
    fn receive(&mut self, bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let wanted = (bytes - self.heard.len()) as u64;
        match (&mut self.stream).take(wanted).read_to_end(&mut self.heard) {
            _ if self.heard.len() == bytes => Ok(Some(std::mem::take(&mut self.heard))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

/// `None` if this process has no rendezvous or mailbox with that key.
pub(super) fn answer(key: &Key, kind: Kind, meeting: u64, body: &[u8]) -> Option<Reply> {
    let name = digest(key);
    match mailbox::find(&name) {
        Some(mailbox) => Some(mailbox.answer(kind, meeting, body)),
        None => rendezvous::answer(&name, kind, body),
    }
}
