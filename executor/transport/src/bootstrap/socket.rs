//! The two kinds of socket on which a process listens, behind one type.

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;
use std::{fmt, slice};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Endpoint {
    Tcp(SocketAddr),
    /// The name of an abstract Unix socket, which only its own network namespace can reach.
    Unix(u64),
}

impl Endpoint {
    /// Gives a socket that never blocks, and its endpoint, which has a port even if this had none.
    pub fn listen(self) -> io::Result<(Socket, Endpoint)> {
        let (socket, bound) = match self {
            Endpoint::Tcp(address) => {
                let socket = TcpListener::bind(address)?;
                let address = socket.local_addr()?;
                (socket.into(), Endpoint::Tcp(address))
            }
            Endpoint::Unix(name) => {
                let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
                socket.bind(&unix_address(name)?)?;
                (socket, self)
            }
        };
        // All ranks may connect at once.
        socket.listen(libc::SOMAXCONN)?;
        socket.set_nonblocking(true).map(|()| (socket, bound))
    }

    /// `timeout` bounds the connecting, and then each read and write.
    pub fn connect(self, timeout: Duration) -> io::Result<Stream> {
        let socket: Socket = match self {
            Endpoint::Tcp(address) => {
                let stream = TcpStream::connect_timeout(&address, timeout)?;
                stream.set_nodelay(true).map(|()| stream.into())?
            }
            Endpoint::Unix(_) => Socket::new(Domain::UNIX, Type::STREAM, None)?,
        };
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        if let Endpoint::Unix(name) = self {
            // While the listener's queue is full, this waits as long as a write would.
            socket.connect(&unix_address(name)?)?;
        }
        Ok(Stream(socket))
    }
}

fn unix_address(name: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0msccl-bootstrap-{name:016x}"))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Endpoint::Tcp(address) => address.fmt(f),
            Endpoint::Unix(name) => write!(f, "@msccl-bootstrap-{name:016x}"),
        }
    }
}

pub(super) struct Stream(Socket);

impl Stream {
    /// Gives a stream that never blocks.
    pub fn accept(listener: &Socket) -> io::Result<Stream> {
        let (socket, from) = listener.accept()?;
        if !from.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        socket.set_nonblocking(true).map(|()| Stream(socket))
    }

    /// `None` if the other end has closed the connection.
    pub fn read_byte(&mut self) -> io::Result<Option<u8>> {
        let mut byte = 0;
        Ok((self.read(slice::from_mut(&mut byte))? == 1).then_some(byte))
    }
}

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Stream {
    /// Without the flag, a peer's death would raise SIGPIPE, which ends most C programs.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRawFd for Stream {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
