//! Hands a file descriptor to other processes of this user and host, over a Unix socket. The CUDA
//! driver names shareable memory by descriptors that cannot be opened anew through `/proc`, and
//! another container's `/proc` does not show ours.

use msccl_base::{Error, Result, host};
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

const PATIENCE: Duration = Duration::from_secs(60);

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
            let serve = move || {
                served.incoming().map_while(io::Result::ok).for_each(|it| _ = give(&it, &find))
            };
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

/// Any user can find an abstract socket, so the asker's own user is checked.
fn give(mut to: &UnixStream, find: impl Fn(u64) -> Option<OwnedFd>) -> io::Result<()> {
    if user_of(to)? != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let mut key = [0; 8];
    to.set_read_timeout(Some(PATIENCE))?;
    to.read_exact(&mut key)?;
    let Some(descriptor) = find(u64::from_ne_bytes(key)) else { return Ok(()) };
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
        .map(drop)?)
}

/// False only if it is certain that nobody serves the name. It does not wait.
pub(crate) fn is_served(name: &[u8]) -> bool {
    let connect = || {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(socket, &SocketAddrUnix::new_abstract_name(&socket_name(name))?)
    };
    connect() != Err(rustix::io::Errno::CONNREFUSED)
}

pub(crate) fn take(name: &[u8]) -> Result<OwnedFd> {
    let action = "get a peer's memory (NCCL_CUMEM_ENABLE=0 shares it without a socket)";
    ask(name, 0).map_err(Error::system(action))
}

pub(crate) fn ask(name: &[u8], key: u64) -> io::Result<OwnedFd> {
    let from = UnixStream::connect_addr(&address(name)?)?;
    from.set_read_timeout(Some(PATIENCE))?;
    rustix::net::send(&from, &key.to_ne_bytes(), SendFlags::NOSIGNAL)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            &from,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let first = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    first.ok_or(io::ErrorKind::PermissionDenied.into())
}

#[cfg(test)]
mod tests {
    use super::*;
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
}
