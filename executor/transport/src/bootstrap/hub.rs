//! The thread that all ranks connect to. It lasts until one of them leaves.

use super::frame::{self, Hello, Secret};
use sha2::{Digest, Sha256};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

/// Connections that have not yet shown the secret. Past this many, the oldest is dropped.
const MOST_STRANGERS: usize = 256;

#[derive(Default)]
struct Hub {
    members: BTreeMap<u32, TcpStream>,
    ranks: u32,
    timeout: Duration,
}

pub(super) fn spawn(listener: TcpListener, secret: Secret) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let serve = move || {
        let mut hub = Hub::default();
        let Err(reason) = hub.admit(listener, secret).and_then(|()| hub.relay());
        for member in hub.members.values() {
            let _ = frame::write(member, Err(&reason));
        }
    };
    std::thread::Builder::new().name("msccl-hub".into()).spawn(serve).map(drop)
}

/// Says which descriptors can be read, once any can or the deadline has come.
fn readable(descriptors: impl Iterator<Item = RawFd>, deadline: Option<Instant>) -> Vec<bool> {
    let mut polled: Vec<_> =
        descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let left = deadline
        .map(|it| it.saturating_duration_since(Instant::now()).as_millis().min(60_000) as i32 + 1);
    // SAFETY: the pointer and the length are those of `polled`.
    unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as _, left.unwrap_or(-1)) };
    polled.iter().map(|it| it.revents != 0).collect()
}

impl Hub {
    /// Never blocks on one connection, so that a stranger cannot hold up the ranks.
    fn admit(&mut self, listener: TcpListener, secret: Secret) -> Result<(), String> {
        let mut strangers: VecDeque<(TcpStream, Vec<u8>)> = VecDeque::new();
        let mut deadline = None;
        while self.members.is_empty() || self.members.len() < self.ranks as usize {
            if deadline.is_some_and(|it| Instant::now() > it) {
                return Err(self.late(|rank| !self.members.contains_key(&rank), "join"));
            }
            let descriptors = strangers.iter().map(|it| it.0.as_raw_fd());
            readable(descriptors.chain([listener.as_raw_fd()]), deadline);
            if let Ok((stream, _)) = listener.accept()
                && stream.set_nonblocking(true).is_ok()
            {
                strangers.drain(..strangers.len().saturating_sub(MOST_STRANGERS));
                strangers.push_back((stream, Vec::new()));
            }
            for (stream, mut heard) in std::mem::take(&mut strangers) {
                let wanted = (size_of::<Hello>() - heard.len()) as u64;
                let outcome = (&stream).take(wanted).read_to_end(&mut heard);
                if let Ok(hello) = bytemuck::try_pod_read_unaligned::<Hello>(&heard) {
                    // Comparing digests tells a stranger nothing through its timing.
                    if Sha256::digest(hello.secret) == Sha256::digest(secret) {
                        self.seat(stream, hello)?;
                        deadline.get_or_insert(Instant::now() + self.timeout);
                    }
                } else if outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                    strangers.push_back((stream, heard));
                }
            }
        }
        Ok(())
    }

    fn seat(&mut self, stream: TcpStream, hello: Hello) -> Result<(), String> {
        let Hello { rank, ranks, .. } = hello;
        if self.members.is_empty() {
            (self.ranks, self.timeout) = (ranks, Duration::from_millis(hello.timeout_ms.max(1)));
        }
        let configured = (stream.set_nonblocking(false).and(stream.set_nodelay(true)))
            .and(stream.set_read_timeout(Some(self.timeout)))
            .and(stream.set_write_timeout(Some(self.timeout)));
        let refusal = if let Err(error) = configured {
            format!("cannot talk to rank {rank}: {error}")
        } else if ranks != self.ranks {
            format!("rank {rank} counts {ranks} ranks, and another counts {}", self.ranks)
        } else if let Entry::Vacant(seat) = self.members.entry(rank) {
            seat.insert(stream);
            return Ok(());
        } else {
            format!("two ranks both say that they are rank {rank}")
        };
        let _ = frame::write(stream, Err(&refusal));
        Err(refusal)
    }

    fn relay(&self) -> Result<std::convert::Infallible, String> {
        loop {
            let mut records = BTreeMap::new();
            let mut deadline = None;
            while records.len() < self.members.len() {
                if deadline.is_some_and(|it| Instant::now() > it) {
                    return Err(self.late(|rank| !records.contains_key(&rank), "make this call"));
                }
                let ready = readable(self.members.values().map(AsRawFd::as_raw_fd), deadline);
                for ((&rank, member), _) in self.members.iter().zip(ready).filter(|it| it.1) {
                    let Ok(Ok(record)) = frame::read(member) else {
                        return Err(format!("rank {rank} has left the communicator"));
                    };
                    records.insert(rank, record);
                    deadline.get_or_insert(Instant::now() + self.timeout);
                }
            }
            let mut answer = Vec::new();
            records.values().for_each(|record| frame::push(&mut answer, Ok(record)));
            // Rank 0 comes last, since this thread usually ends with its process.
            for mut member in self.members.values().rev() {
                let _ = member.write_all(&answer);
            }
        }
    }

    fn late(&self, missing: impl Fn(u32) -> bool, action: &str) -> String {
        let late: Vec<_> = (0..self.ranks).filter(|&rank| missing(rank)).collect();
        let others =
            if late.len() > 1 { format!(" and {} more", late.len() - 1) } else { String::new() };
        format!(
            "rank {}{others} did not {action} within {:?} (MSCCL_TIMEOUT)",
            late[0], self.timeout
        )
    }
}
