//! Hands a file descriptor to other processes of this user and host, over a Unix socket. The CUDA
//! driver names shareable memory by descriptors that cannot be opened anew through `/proc`, and
//! another container's `/proc` does not show ours.

use msccl_base::wait::Wait;
use msccl_base::{Error, Result, host};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, socket_with,
};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

/// How long a wait goes without a look at its limits.
const POLL: Duration = Duration::from_millis(20);

/// A thread gives descriptors to whoever asks under `name`, until this is dropped.
pub(crate) struct Offer {
    pub name: [u8; 16],
    socket: Arc<UnixListener>,
}

fn socket_name(name: &[u8]) -> Vec<u8> {
    [b"msccl-", name].concat()
}

fn address(name: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(socket_name(name))
}

impl Offer {
    pub fn new(descriptor: OwnedFd) -> Result<Offer> {
        Self::serving(host::random()?, move |_| descriptor.try_clone().ok())
    }

    /// `find` gives the descriptor for the key that is asked for.
    pub fn serving(
        name: [u8; 16],
        find: impl Fn(u64) -> Option<OwnedFd> + Send + 'static,
    ) -> Result<Offer> {
        let offer = || {
            let socket = Arc::new(UnixListener::bind_addr(&address(&name)?)?);
            let served = Arc::clone(&socket);
            let serve = move || serve(&served, find);
            std::thread::Builder::new().name("msccl-export".into()).spawn(serve)?;
            Ok(Offer { name, socket })
        };
        offer().map_err(Error::system("offer memory to other processes"))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // This ends the thread's wait for a connection.
        let _ = rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Both);
    }
}

/// Rustix refuses these credentials for a process of another PID namespace, whose number is zero.
fn user_of(peer: &UnixStream) -> io::Result<u32> {
    let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (place, mut bytes) = ((&raw mut found).cast(), size_of::<libc::ucred>() as u32);
    // SAFETY: the place has the size that is stated.
    match unsafe {
        libc::getsockopt(peer.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut bytes)
    } {
        0 => Ok(found.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Any user can connect to an abstract socket, or listen under a name that is free. So each end checks
/// the other's user.
fn check_user(peer: &UnixStream) -> io::Result<()> {
    let user = user_of(peer)?;
    let refusal = || io::Error::other(format!("its socket belongs to another user, {user}"));
    (user == rustix::process::geteuid().as_raw()).then_some(()).ok_or_else(refusal)
}

/// Returns when the socket is shut down. An asker that is stopped half-way holds up no other.
fn serve(socket: &UnixListener, find: impl Fn(u64) -> Option<OwnedFd>) {
    let mut askers = Vec::<UnixStream>::new();
    loop {
        let all = askers.iter().map(AsFd::as_fd).chain([socket.as_fd()]);
        let mut polled: Vec<_> =
            all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let _ = rustix::event::poll(&mut polled, None);
        let mut ready = polled.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
        let has_asked = |_: &mut UnixStream| ready.next().is_some_and(|it| !it.is_empty());
        askers.extract_if(.., has_asked).for_each(|it| _ = give(&it, &find));
        if ready.next().is_some_and(|it| !it.is_empty()) {
            let Ok((asker, _)) = socket.accept() else { return };
            askers.extend(check_user(&asker).is_ok().then_some(asker));
        }
    }
}

fn give(mut to: &UnixStream, find: impl Fn(u64) -> Option<OwnedFd>) -> io::Result<()> {
    let mut key = [0; 8];
    to.set_nonblocking(true)?;
    to.read_exact(&mut key)?;
    let Some(descriptor) = find(u64::from_ne_bytes(key)) else { return Ok(()) };
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
        .map(drop)?)
}

/// It does not wait: the error is `AGAIN` while the listener's queue is full.
fn connect(name: &[u8]) -> rustix::io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(&socket_name(name))?)?;
    Ok(socket.into())
}

/// False only if it is certain that nobody serves the name. It does not wait.
pub(crate) fn is_served(name: &[u8]) -> bool {
    connect(name).err() != Some(Errno::CONNREFUSED)
}

pub(crate) fn take(name: &[u8]) -> Result<OwnedFd> {
    let action = "get a peer's memory (NCCL_CUMEM_ENABLE=0 shares it without a socket)";
    ask(name, 0).map_err(Error::system(action))
}

/// The owner may be stopped, so the thread's [`Wait`] bounds this.
pub(crate) fn ask(name: &[u8], key: u64) -> io::Result<OwnedFd> {
    let wait = Wait::start();
    let check_limits = || {
        wait.check_abort().map_err(io::Error::other)?;
        let late = || format!("its owner did not answer within {:?} (MSCCL_TIMEOUT)", wait.timeout);
        if wait.has_timed_out() { Err(io::Error::other(late())) } else { Ok(()) }
    };
    let from = loop {
        match connect(name) {
            Err(Errno::AGAIN) => check_limits().map(|()| std::thread::sleep(POLL))?,
            outcome => break outcome?,
        }
    };
    check_user(&from)?;
    from.set_nonblocking(false).and(from.set_read_timeout(Some(POLL)))?;
    rustix::net::send(&from, &key.to_ne_bytes(), SendFlags::NOSIGNAL)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    loop {
        let flags = RecvFlags::CMSG_CLOEXEC;
        match rustix::net::recvmsg(&from, &mut [IoSliceMut::new(&mut [0])], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => check_limits()?,
            outcome => break outcome.map(drop)?,
        }
    }
    let first = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    first.ok_or(io::ErrorKind::PermissionDenied.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use msccl_base::wait::{Interrupt, bounded};
    use std::io::Write;
    use std::os::unix::fs::FileExt;

    #[test]
    fn a_descriptor_is_given_until_its_offer_ends() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"arena").unwrap();
        let offer = Offer::new(file.into()).unwrap();
        for _ in 0..3 {
            let mut text = [0; 5];
            std::fs::File::from(take(&offer.name).unwrap()).read_exact_at(&mut text, 0).unwrap();
            assert_eq!(&text, b"arena");
        }
        let name = offer.name;
        drop(offer);
        assert!(take(&name).is_err());
    }

    #[test]
    fn the_timeout_and_an_abort_end_the_wait_for_an_owner_that_is_stopped() {
        let name = host::random::<16>().unwrap();
        let _never_accepts = UnixListener::bind_addr(&address(&name).unwrap()).unwrap();
        let failure = |timeout, watch| bounded(timeout, watch, || take(&name)).unwrap_err();
        let late = failure(Duration::from_millis(50), None).to_string();
        assert!(late.ends_with("did not answer within 50ms (MSCCL_TIMEOUT)"), "{late}");
        let interrupt = Interrupt::default();
        interrupt.abort();
        let aborted = failure(Duration::from_secs(60), Some(interrupt.watch(3))).to_string();
        assert!(aborted.ends_with("rank 3 was aborted"), "{aborted}");
    }

    #[test]
    fn an_asker_that_is_stopped_holds_up_no_other() {
        let offer = Offer::new(tempfile::tempfile().unwrap().into()).unwrap();
        let _never_asks = connect(&offer.name).unwrap();
        bounded(Duration::from_secs(30), None, || take(&offer.name)).unwrap();
    }
}
