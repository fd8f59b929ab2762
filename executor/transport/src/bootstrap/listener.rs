//! The socket and the thread through which other processes reach this one's lobbies and mailboxes.
//! All of a process's ids and communicators share one for each address, and it closes with the last.

use super::request::{ACCEPTED, BUSY, Header, Key, Kind, Reply};
use super::{lobby, mailbox};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::{Error, Result, lock};
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

/// Connections that have not yet shown a key. Past this many, the oldest is dropped.
const MOST_STRANGERS: usize = 128;

pub(super) struct Listener {
    pub address: SocketAddr,
    socket: Arc<TcpListener>,
    origin: Origin,
}

impl Listener {
    /// The process's listener on that interface.
    pub fn shared(ip: IpAddr) -> Result<Arc<Listener>> {
        static OPEN: PerProcess<Mutex<Vec<Weak<Listener>>>> = PerProcess::new();
        let mut open = lock(OPEN.get());
        open.retain(|it| it.strong_count() > 0);
        if let Some(found) = open.iter().filter_map(Weak::upgrade).find(|it| it.address.ip() == ip)
        {
            return Ok(found);
        }
        Listener::at((ip, 0).into()).inspect(|it| open.push(Arc::downgrade(it)))
    }

    pub fn at(address: SocketAddr) -> Result<Arc<Listener>> {
        let open = || {
            let socket = Arc::new(TcpListener::bind(address)?);
            socket.set_nonblocking(true)?;
            // SAFETY: the call has no pointers. It makes room for all ranks to connect at once.
            unsafe { libc::listen(socket.as_raw_fd(), libc::SOMAXCONN) };
            let (address, served) = (socket.local_addr()?, Arc::clone(&socket));
            std::thread::Builder::new()
                .name("msccl-bootstrap".into())
                .spawn(move || serve(&served))?;
            close_in_children(socket.as_raw_fd());
            Ok(Arc::new(Listener { address, socket, origin: Origin::here() }))
        };
        open().map_err(Error::system(format!("listen on {address}")))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let descriptor = self.socket.as_raw_fd();
            _ = LISTENING
                .iter()
                .any(|it| it.compare_exchange(descriptor, -1, SeqCst, SeqCst).is_ok());
            // SAFETY: the call has no pointers. It frees the port, and wakes the thread.
            unsafe { libc::shutdown(descriptor, libc::SHUT_RDWR) };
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
    stream: TcpStream,
    /// Set once its key has been accepted.
    header: Option<Header>,
    heard: Vec<u8>,
}

/// Never blocks on one connection, so that a stranger cannot hold up the ranks.
fn serve(socket: &TcpListener) {
    let mut connections: VecDeque<Connection> = VecDeque::new();
    loop {
        let descriptors = connections.iter().map(|it| it.stream.as_raw_fd());
        let ready = readable(descriptors.chain([socket.as_raw_fd()]));
        let mut ready = ready.into_iter();
        connections
            .retain_mut(|it| ready.next() != Some(true) || it.advance().is_ok_and(|ended| !ended));
        match socket.accept() {
            Ok((stream, _))
                if stream.set_nonblocking(true).and(stream.set_nodelay(true)).is_ok() =>
            {
                connections.push_back(Connection { stream, header: None, heard: Vec::new() });
            }
            // The socket has been shut down.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Out of descriptors, the socket stays readable.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(10))
            }
            _ => {}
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
    /// Reads what has come. True once the request has been answered.
    fn advance(&mut self) -> io::Result<bool> {
        let header = match self.header {
            Some(header) => header,
            None => {
                if !self.fill(size_of::<Header>())? {
                    return Ok(false);
                }
                let header: Header = bytemuck::pod_read_unaligned(&std::mem::take(&mut self.heard));
                if !lobby::exists(&header.key) && mailbox::find(&header.key).is_none() {
                    return Ok(true);
                }
                self.stream.write_all(&[ACCEPTED])?;
                *self.header.insert(header)
            }
        };
        if !self.fill(header.body_bytes as usize)? {
            return Ok(false);
        }
        let kind = Kind::of(header.kind).ok_or(io::ErrorKind::InvalidData)?;
        let reply = answer(&header.key, kind, header.meeting, &self.heard).unwrap_or_default();
        self.stream.write_all(&serde_json::to_vec(&reply)?).map(|()| true)
    }

    /// True once `bytes` have come.
    fn fill(&mut self, bytes: usize) -> io::Result<bool> {
        let wanted = (bytes - self.heard.len()) as u64;
        match (&self.stream).take(wanted).read_to_end(&mut self.heard) {
            _ if self.heard.len() == bytes => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

/// `None` if this process has no lobby or mailbox with that key.
pub(super) fn answer(key: &Key, kind: Kind, meeting: u64, body: &[u8]) -> Option<Reply> {
    match mailbox::find(key) {
        Some(mailbox) => Some(mailbox.answer(kind, meeting, body)),
        None => lobby::answer(key, kind, body),
    }
}
