//! Hands a file descriptor to other processes of this user and host, over a Unix socket. The CUDA
//! driver names shareable memory by descriptors that cannot be opened anew through `/proc`.

use msccl_base::{Error, Result, host};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

/// A thread gives the descriptor to whoever asks under `name`, until this is dropped.
pub(crate) struct Offer {
    pub name: [u8; 16],
    socket: Arc<UnixListener>,
}

fn address(name: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name([b"msccl-", name].concat())
}

impl Offer {
    pub fn new(descriptor: OwnedFd) -> Result<Offer> {
        let name = host::random()?;
        let offer = || {
            let socket = Arc::new(UnixListener::bind_addr(&address(&name)?)?);
            let served = Arc::clone(&socket);
            let serve = move || {
                served
                    .incoming()
                    .map_while(io::Result::ok)
                    .for_each(|it| _ = give(&it, &descriptor))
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

/// Any user can find an abstract socket, so the asker's own user is checked.
fn give(to: &UnixStream, descriptor: &OwnedFd) -> io::Result<()> {
    if rustix::net::sockopt::socket_peercred(to)?.uid != rustix::process::geteuid() {
        return Ok(());
    }
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
        .map(drop)?)
}

pub(crate) fn take(name: &[u8]) -> Result<OwnedFd> {
    let take = || {
        let from = UnixStream::connect_addr(&address(name)?)?;
        from.set_read_timeout(Some(std::time::Duration::from_secs(60)))?;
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
    };
    take().map_err(Error::system(
        "get a peer's memory (NCCL_CUMEM_ENABLE=0 shares it without a socket)",
    ))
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
