//! One rank's use of the network: a worker for each of its rails.
//!
//! A *rail* is a network device that hosts have in common, such as each one's second Ethernet link. A message
//! arrives on the rail on which it left, so rails need not be connected to each other.
//!
//! Over TCP a worker holds a socket for each worker that it talks to. So a device has only a few for a rail, and
//! further communicators share them. Those that do not share never wait for each other's bytes. Nor does a channel
//! with registered memory share, since only closing its connections stops a peer's puts.

use super::api::Api;
use super::demux::ChannelId;
use super::puts::RemoteMemory;
use super::settings::Settings;
use super::worker::Worker;
use super::{Bell, Devices, Event, Landing, Lanes, MemoryType};
use crate::{Address, Error, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const WORKERS_OF_A_RAIL: usize = 4;
/// How long a channel that closes waits for its bytes, before it breaks connections that others use.
const DRAINING: Duration = Duration::from_secs(10);

/// Each with the ordinal of its device, and its settings.
type Pool = Vec<((usize, Settings), Weak<Mutex<Worker>>)>;

fn least_used_worker(key: (usize, Settings)) -> Result<Arc<Mutex<Worker>>> {
    static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
    if key.1.puts.is_some() {
        return Ok(Arc::new(Mutex::new(Worker::open(&key.1)?)));
    }
    let mut pool = lock(POOL.get());
    pool.retain(|it| it.1.strong_count() > 0);
    let own = pool.iter().filter(|it| it.0 == key).filter_map(|it| it.1.upgrade());
    let own: Vec<_> = own.filter(|it| lock(it).is_open()).collect();
    let is_full = own.len() >= WORKERS_OF_A_RAIL;
    if let Some(worker) = own.into_iter().min_by_key(Arc::strong_count).filter(|_| is_full) {
        return Ok(worker);
    }
    let worker = Arc::new(Mutex::new(Worker::open(&key.1)?));
    pool.push((key, Arc::downgrade(&worker)));
    Ok(worker)
}

struct Rail {
    worker: Arc<Mutex<Worker>>,
    id: ChannelId,
}

/// How a channel is reached: for each rail, its id, its worker's address and its registered memory.
type RailAddresses = Vec<(ChannelId, Vec<u8>, Option<RemoteMemory>)>;

pub struct Channel {
    /// It receives on all of them.
    rails: Vec<Rail>,
    /// The indexes of those on which it sends.
    own: Vec<usize>,
    /// The first of the devices on which it sends.
    device: String,
    /// For each connection, how many bodies it has sent. They take the rails in turn.
    bodies: Vec<usize>,
    /// It rings when another channel's thread has done work for this one.
    pub bell: Arc<Bell>,
    /// A longer body is better sent as several.
    pub longest_body: u64,
}

impl Channel {
    /// `puts` is the type of the memory that it is to register, if any.
    ///
    /// # Safety
    /// What `landing` gives may be written, by any thread, until the channel is dropped.
    pub unsafe fn open(
        (device, devices): (usize, &Devices),
        puts: Option<MemoryType>,
        landing: Landing,
    ) -> Result<Channel> {
        let (settings, own) = Settings::of_rails(Api::get()?.version(), devices, puts)?;
        let (bell, landing) = (Arc::new(Bell::new()?), Arc::new(Mutex::new(landing)));
        let longest_body = settings[0].longest_body;
        let first_device = settings[own[0]].first_device().to_owned();
        let open = |settings| {
            let (worker, landing) = (least_used_worker((device, settings))?, Arc::clone(&landing));
            let landing = Box::new(move |header: &[u8], bytes| lock(&landing)(header, bytes));
            // SAFETY: as the caller promises, and dropping the rail removes the channel.
            let id = unsafe { lock(&worker).add_channel(landing, Arc::clone(&bell)) };
            Ok(Rail { worker, id })
        };
        let rails = settings.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Channel { rails, own, device: first_device, bodies: Vec::new(), bell, longest_body })
    }

    /// Comes before the channel's address is taken.
    ///
    /// # Safety
    /// The channel was opened for this type of memory, which peers may write until it is dropped.
    pub unsafe fn register(&mut self, memory: Range<Address>, kind: MemoryType) -> Result<()> {
        // SAFETY: as the caller promises, and such a channel has its workers to itself.
        let register =
            |it: &Rail| unsafe { lock(&it.worker).register(it.id, (memory.clone(), kind)) };
        self.rails.iter().try_for_each(register)
    }

    /// How many rails it sends on. Bodies take them in turn.
    pub fn sending_rails(&self) -> usize {
        self.own.len()
    }

    fn own_rails(&self) -> impl Iterator<Item = &Rail> {
        self.own.iter().map(|&index| &self.rails[index])
    }

    /// For a thread that does nothing but move this channel's bytes.
    pub fn move_this_thread_near(&self) {
        super::cores::move_near(&self.device);
    }

    /// What another channel needs to connect to this one.
    pub fn address(&self) -> Result<Vec<u8>> {
        let rails = self.rails.iter().map(|it| {
            let worker = lock(&it.worker);
            Ok((it.id, worker.address()?, worker.registered_memory()))
        });
        postcard::to_allocvec(&rails.collect::<Result<RailAddresses>>()?).map_err(Error::usage)
    }

    /// Gives the number of the connection. One that fails uses up a number too, which events may then name.
    ///
    /// # Safety
    /// `address` is what another channel gave.
    pub unsafe fn connect(&mut self, address: &[u8], name: &str) -> Result<usize> {
        let theirs =
            postcard::from_bytes::<RailAddresses>(address).ok().filter(|it| !it.is_empty());
        let theirs = theirs.ok_or_else(|| Error::remote(format!("{name} has no address")))?;
        let mut outcome = Ok(self.bodies.len());
        self.bodies.push(0);
        for &index in &self.own {
            let (rail, (remote, worker, memory)) =
                (&self.rails[index], &theirs[index % theirs.len()]);
            let worker = (&worker[..], memory.as_ref());
            // SAFETY: as the caller promises.
            let connected = unsafe { lock(&rail.worker).connect(rail.id, worker, *remote, name) };
            outcome = outcome.and_then(|number| connected.map(|()| number));
        }
        outcome
    }

    /// Whether the ends of an RDMA connection have yet to reach each other, on any rail.
    pub fn is_connecting(&self, connection: usize) -> bool {
        self.own_rails().any(|it| lock(&it.worker).is_connecting(it.id, connection))
    }

    pub fn lanes(&self, connection: usize) -> Lanes {
        self.own_rails().map(|it| lock(&it.worker).lanes(it.id, connection)).collect()
    }

    /// # Safety
    /// `body` may be read until nothing is [`Channel::unsent`], or the channel is dropped.
    pub unsafe fn send(&mut self, connection: usize, header: &[&[u8]], body: Range<Address>) {
        let rail = self.next_rail(connection, !body.is_empty());
        // SAFETY: as the caller promises.
        unsafe { lock(&rail.worker).send(rail.id, connection, header, body) }
    }

    /// Writes `body` to this `offset` of the peer's registered memory. Once it has landed, the header is sent as a
    /// message without a body.
    ///
    /// # Safety
    /// Both ranges lie in registered memory.
    pub unsafe fn put(
        &mut self,
        connection: usize,
        header: &[&[u8]],
        body: Range<Address>,
        offset: u64,
    ) {
        // SAFETY: as the caller promises.
        unsafe {
            lock(&self.next_rail(connection, true).worker).put(connection, header, (body, offset))
        }
    }

    fn next_rail(&mut self, connection: usize, has_body: bool) -> &Rail {
        self.bodies[connection] += usize::from(has_body);
        &self.rails[self.own[self.bodies[connection] % self.own.len()]]
    }

    /// A connection on which a message has yet to leave.
    pub fn unsent(&self) -> Option<usize> {
        self.own_rails().find_map(|it| lock(&it.worker).unsent(it.id))
    }

    /// Moves bytes without blocking. Gives what has happened, and whether to call again at once.
    pub fn progress(&mut self) -> (Vec<Event>, bool) {
        let (mut events, mut is_busy) = (Vec::new(), false);
        for rail in &self.rails {
            let mut worker = lock(&rail.worker);
            // Another channel's traffic may never pause.
            is_busy |= worker.progress(rail.id) && !worker.is_shared();
            worker.take_events(rail.id, &mut events);
        }
        (events, is_busy)
    }

    /// Descriptors that turn readable when there is work, or `None` if there is some already.
    pub fn arm(&mut self) -> Option<Vec<RawFd>> {
        self.rails.iter().map(|it| lock(&it.worker).arm(it.id)).collect()
    }
}

/// A worker's last channel drops whatever is still on its way.
impl Drop for Rail {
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
