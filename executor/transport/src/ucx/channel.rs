//! One rank's use of a worker.
//!
//! Over TCP a worker holds a socket for each worker that it talks to. So a device has only a few, and
//! further communicators share them. Those that do not share never wait for each other's bytes.

use super::demux::ChannelId;
use super::worker::Worker;
use super::{Bell, Event, Landing, Rdma};
use crate::{Address, Error, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const WORKERS_OF_A_DEVICE: usize = 4;
/// How long a channel that closes waits for its bytes, before it breaks connections that others use.
const DRAINING: Duration = Duration::from_secs(10);

/// Each with the ordinal of its device, and its settings.
type Pool = Vec<((usize, Rdma), Weak<Mutex<Worker>>)>;

fn least_used_worker(device: usize, rdma: &Rdma) -> Result<Arc<Mutex<Worker>>> {
    static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
    let mut pool = lock(POOL.get());
    pool.retain(|it| it.1.strong_count() > 0);
    let key = (device, rdma.clone());
    let own = pool.iter().filter(|it| it.0 == key).filter_map(|it| it.1.upgrade());
    let own: Vec<_> = own.filter(|it| lock(it).is_open()).collect();
    let is_full = own.len() >= WORKERS_OF_A_DEVICE;
    if let Some(worker) = own.into_iter().min_by_key(Arc::strong_count).filter(|_| is_full) {
        return Ok(worker);
    }
    let worker = Arc::new(Mutex::new(Worker::open(rdma)?));
    pool.push((key, Arc::downgrade(&worker)));
    Ok(worker)
}

pub struct Channel {
    worker: Arc<Mutex<Worker>>,
    id: ChannelId,
    /// It rings when another channel's thread has done work for this one.
    pub bell: Arc<Bell>,
    /// A longer body is better sent as several.
    pub longest_body: u64,
}

impl Channel {
    /// # Safety
    /// What `landing` gives may be written, by any thread, until the channel is dropped.
    pub unsafe fn open(device: usize, rdma: &Rdma, landing: Landing) -> Result<Channel> {
        let (worker, bell) = (least_used_worker(device, rdma)?, Arc::new(Bell::new()?));
        // SAFETY: as the caller promises, and dropping the channel removes it.
        let id = unsafe { lock(&worker).add_channel(landing, Arc::clone(&bell)) };
        let longest_body = lock(&worker).longest_body;
        Ok(Channel { worker, id, bell, longest_body })
    }

    /// What another channel needs to connect to this one.
    pub fn address(&self) -> Result<Vec<u8>> {
        Ok([&self.id.to_le_bytes()[..], &lock(&self.worker).address()?].concat())
    }

    /// Gives the number of the connection.
    ///
    /// # Safety
    /// `address` is what another channel gave.
    pub unsafe fn connect(&mut self, address: &[u8], name: &str) -> Result<usize> {
        let (id, worker) = (address.split_first_chunk())
            .ok_or_else(|| Error::remote(format!("{name} has no address")))?;
        // SAFETY: as the caller promises.
        unsafe { lock(&self.worker).connect(self.id, worker, ChannelId::from_le_bytes(*id), name) }
    }

    /// # Safety
    /// `body` may be read until nothing is [`Channel::unsent`], or the channel is dropped.
    pub unsafe fn send(&mut self, connection: usize, header: &[&[u8]], body: Range<Address>) {
        // SAFETY: as the caller promises.
        unsafe { lock(&self.worker).send(self.id, connection, header, body) }
    }

    /// A connection on which a message has yet to leave.
    pub fn unsent(&self) -> Option<usize> {
        lock(&self.worker).unsent(self.id)
    }

    /// Moves bytes without blocking. Gives what has happened, and whether to call again at once.
    pub fn progress(&mut self) -> (Vec<Event>, bool) {
        let mut worker = lock(&self.worker);
        // Another channel's traffic may never pause.
        let is_busy = worker.progress(self.id) && !worker.is_shared();
        (worker.take_events(self.id), is_busy)
    }

    /// A descriptor that turns readable when there is work, or `None` if there is some already.
    pub fn arm(&mut self) -> Option<RawFd> {
        lock(&self.worker).arm(self.id)
    }
}

/// A worker's last channel drops whatever is still on its way.
impl Drop for Channel {
    fn drop(&mut self) {
        lock(&self.worker).refuse_messages(self.id);
        let deadline = Instant::now() + DRAINING;
        loop {
            let mut worker = lock(&self.worker);
            worker.progress(self.id);
            if !worker.uses_memory_of(self.id) || !worker.is_shared() || Instant::now() > deadline {
                return worker.remove_channel(self.id);
            }
            drop(worker);
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
