//! The memory model: how each operation of a kernel passes knowledge from thread to thread.
//!
//! Visibility follows PTX. It passes through barriers, and from a release pattern to an acquire pattern
//! if the scope of each includes the other's thread. The other facts of [`Fact`] are what the kernel
//! relies on beyond PTX. They pass through every strong store that a thread reads, and order an access
//! only before later stores, since a GPU makes no store before the loop that polls for it has ended.

use super::clock::{Clock, Fact, Joins, Thread, Time};
use super::history::{Access, Conflict, History, Kind, LINE_BYTES, Message};
use crate::emulated::shim::{Event, Operation, Site};
use msccl_base::Address;
use msccl_kernels::Routine;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Block,
    Device,
    System,
}

/// The scope of an operation that orders memory. The order of a stream's launches counts as the device's.
pub fn scope_of(operation: Operation) -> Option<Scope> {
    use Operation::*;
    match operation {
        LoadAcquire | StoreRelease | FenceSystem | ReleaseEarlierLaunches => Some(Scope::System),
        StoreReleaseDevice | AwaitEarlierLaunches => Some(Scope::Device),
        _ => None,
    }
}

/// A thread's number has its GPU's above this many bits. In those, zero stands for the host's copies, and the
/// threads of each launch follow in turn.
const GPU_SHIFT: u32 = 40;

#[derive(Clone, Copy)]
pub struct Grid {
    pub routine: Routine,
    pub blocks: u32,
    pub threads: u32,
    pub warp_lanes: u32,
}

struct Gpu {
    host: Thread,
    /// With the first thread of each.
    launches: Vec<(Thread, Grid)>,
    next_thread: Thread,
    /// What its ended launches and its host's copies have done and learnt.
    ended: Clock,
}

/// A strong load that may turn out to be a failed poll, whose value nothing uses.
struct Poll {
    line: Address,
    load: Access,
    /// The thread and the time of the store that it read.
    source: Option<(Thread, Time)>,
}

#[derive(Clone, Default)]
struct Fences {
    /// What the thread's strong stores release, at each scope.
    released: [Clock; 3],
    /// What its strong loads have read, by the scope that a fence needs to acquire it.
    acquirable: [Clock; 3],
}

#[derive(Default)]
struct Lane {
    clock: Clock,
    fences: Fences,
    has_awaited: bool,
    polls: Vec<Poll>,
}

pub struct Running {
    gpu: usize,
    first_thread: Thread,
    grid: Grid,
    earlier_work: Clock,
    lanes: Vec<Lane>,
    /// The latest store's, with the clock that it was made from. The next lane's is mostly the same.
    message: Option<(Clock, Arc<Message>)>,
}

impl Running {
    /// The group of `size` threads that has this lane.
    fn threads_around(&self, lane: usize, size: u32) -> Range<Thread> {
        let first = self.first_thread + (lane - lane % size as usize) as u64;
        first..first + u64::from(size)
    }

    /// The narrowest scope that has both the lane and another thread.
    fn scope_to(&self, lane: usize, other: Thread) -> Scope {
        match self.threads_around(lane, self.grid.threads).contains(&other) {
            true => Scope::Block,
            false if other >> GPU_SHIFT == self.gpu as u64 => Scope::Device,
            false => Scope::System,
        }
    }
}

pub type Outcome = Result<(), Box<Conflict>>;

#[derive(Default)]
pub struct Model {
    pub history: History,
    gpus: Vec<Gpu>,
    elapsed: Time,
    joins: Joins,
}

/// Cuts memory into lines, and gives each with a bit for each of its bytes that is meant.
fn lines(memory: Range<Address>) -> impl Iterator<Item = (Address, u16)> {
    let starts =
        (memory.start - memory.start % LINE_BYTES..memory.end).step_by(LINE_BYTES as usize);
    starts.map(move |line| (line, byte_mask(line, &memory)))
}

fn byte_mask(line: Address, memory: &Range<Address>) -> u16 {
    let below = |address: Address| (1u32 << address.saturating_sub(line).min(LINE_BYTES)) - 1;
    (below(memory.end) - below(memory.start)) as u16
}

impl Model {
    pub fn add_gpu(&mut self) -> usize {
        let host = (self.gpus.len() as u64) << GPU_SHIFT;
        self.gpus.push(Gpu {
            host,
            launches: Vec::new(),
            next_thread: host + 1,
            ended: Clock::default(),
        });
        self.gpus.len() - 1
    }

    /// A clock that has these facts of all that the threads have done so far.
    fn so_far(&mut self, threads: Range<Thread>, facts: &[Fact]) -> Clock {
        self.elapsed += 1;
        Clock::of(threads, self.elapsed, facts)
    }

    fn access(&self, thread: Thread, site: Site, bytes: u16, kind: Kind, is_store: bool) -> Access {
        let time = self.elapsed + 1;
        Access {
            first_thread: thread,
            threads: 1,
            time,
            site,
            bytes,
            kind,
            is_store,
            message: None,
        }
    }

    /// A copy stands for an application's kernel on the same stream. It follows the GPU's launches, and
    /// other GPUs see it only through a release.
    pub fn copy(&mut self, gpu: usize, memory: Range<Address>, is_store: bool) -> Outcome {
        let (host, mut clock) = (self.gpus[gpu].host, self.gpus[gpu].ended.clone());
        for (line, bytes) in lines(memory) {
            let access = self.access(host, Site::new(c"", 0), bytes, Kind::Plain, is_store);
            if is_store {
                self.history.add_store(line, access, &clock, |_| false)?;
            } else {
                self.history.check_load(line, &access, &clock)?;
                self.history.add_load(line, access, host..host + 1, &clock)?;
            }
        }
        let copies = self.so_far(host..host + 1, &[Fact::Visible, Fact::Loaded, Fact::Ended]);
        self.joins.add(&mut clock, &copies);
        self.gpus[gpu].ended = clock;
        Ok(())
    }

    /// A thread of the host that has not waited for any stream acquires the flags, and then reads `data`.
    pub fn poll_from_host(
        &mut self,
        gpu: usize,
        flags: &[Address],
        data: Range<Address>,
    ) -> Outcome {
        let (host, mut clock) = (self.gpus[gpu].host, Clock::default());
        for (line, bytes) in flags.iter().flat_map(|&flag| lines(flag..flag + 8)) {
            for message in self.history.stores(line, bytes).filter_map(|it| it.message.as_ref()) {
                self.joins.add(&mut clock, &message.released[Scope::System as usize]);
            }
        }
        lines(data).try_for_each(|(line, bytes)| {
            let load = self.access(host, Site::new(c"", 0), bytes, Kind::Plain, false);
            self.history.check_load(line, &load, &clock)
        })
    }

    /// A launch that `starts_early` sees only the host's copies until it awaits the earlier launches.
    pub fn start(&mut self, gpu: usize, grid: Grid, starts_early: bool) -> Running {
        let Gpu { host, next_thread: first_thread, .. } = self.gpus[gpu];
        let lanes = grid.blocks * grid.threads;
        self.gpus[gpu].launches.push((first_thread, grid));
        self.gpus[gpu].next_thread += u64::from(lanes);
        let earlier_work = self.gpus[gpu].ended.clone();
        let clock = match starts_early {
            true => self.so_far(host..host + 1, &[Fact::Visible, Fact::Loaded]),
            false => earlier_work.clone(),
        };
        let lane = |_| Lane { clock: clock.clone(), has_awaited: !starts_early, ..Lane::default() };
        Running {
            gpu,
            first_thread,
            grid,
            earlier_work,
            lanes: (0..lanes).map(lane).collect(),
            message: None,
        }
    }

    /// The end of a launch orders it before the GPU's later work, but releases nothing to other GPUs.
    pub fn end(&mut self, launch: &mut Running) -> Outcome {
        let mut ended = self.gpus[launch.gpu].ended.clone();
        for lane in 0..launch.lanes.len() {
            self.use_polls(launch, lane)?;
            self.joins.add(&mut ended, &launch.lanes[lane].clock);
        }
        let threads =
            self.gpus[launch.gpu].host + 1..launch.first_thread + launch.lanes.len() as u64;
        let launches = self.so_far(threads, &[Fact::Visible, Fact::Loaded, Fact::Ended]);
        self.joins.add(&mut ended, &launches);
        self.gpus[launch.gpu].ended = ended;
        Ok(())
    }

    /// `scope` is that of [`scope_of`], unless a mutant has weakened the operation.
    pub fn apply(&mut self, launch: &mut Running, event: &Event, scope: Option<Scope>) -> Outcome {
        use Operation::*;
        let lane = event.thread as usize;
        match (event.operation, scope) {
            (LoadPlain, _) => self.load(launch, event, Kind::Plain, None)?,
            (LoadLine, _) => self.load(launch, event, Kind::Line, None)?,
            (LoadRelaxed | LoadAcquire, _) => self.load(launch, event, Kind::Word, scope)?,
            (StorePlain, _) => self.store(launch, event, Kind::Plain, None)?,
            (StoreLine, _) => self.store(launch, event, Kind::Line, None)?,
            (StoreRelaxed | StoreRelease | StoreReleaseDevice | Claim, _) => {
                self.store(launch, event, Kind::Word, scope)?
            }
            (FenceSystem, Some(scope)) => {
                let Lane { clock, fences, .. } = &mut launch.lanes[lane];
                fences.acquirable[..=scope as usize]
                    .iter()
                    .for_each(|it| self.joins.add(clock, it));
                let past = self.past_of(launch, lane);
                self.release(&mut launch.lanes[lane].fences.released, &past, scope);
            }
            // On NVIDIA's GPUs this is no instruction, so it releases nothing of the running launch.
            (ReleaseEarlierLaunches, Some(scope)) if launch.lanes[lane].has_awaited => {
                self.release(&mut launch.lanes[lane].fences.released, &launch.earlier_work, scope)
            }
            (AwaitEarlierLaunches, Some(_)) => {
                launch.lanes[lane].has_awaited = true;
                self.joins.add(&mut launch.lanes[lane].clock, &launch.earlier_work);
            }
            (Barrier, _) => {
                let threads = launch.grid.threads;
                (lane..lane + threads as usize).try_for_each(|it| self.use_polls(launch, it))?;
                self.meet(launch, lane, threads, true)
            }
            (WarpConverge, _) => self.meet(launch, lane, launch.grid.warp_lanes, true),
            (WarpVote, _) => self.meet(launch, lane, launch.grid.warp_lanes, false),
            (PollFailed, _) => launch.lanes[lane].polls.clear(),
            (FenceSystem | ReleaseEarlierLaunches | AwaitEarlierLaunches | Pause | Resume, _) => {}
        }
        Ok(())
    }

    fn meet(&mut self, launch: &mut Running, first: usize, size: u32, orders_memory: bool) {
        let threads = launch.threads_around(first, size);
        let lanes = &mut launch.lanes[first..first + size as usize];
        let mut shared = self.so_far(threads, &[Fact::Visible, Fact::Loaded]);
        for alike in lanes.chunk_by(|one, next| one.clock.identity() == next.clock.identity()) {
            self.joins.add(&mut shared, &alike[0].clock);
        }
        if orders_memory {
            lanes.iter_mut().for_each(|lane| lane.clock = shared.clone());
        } else {
            shared = shared.without_visibility();
            lanes.iter_mut().for_each(|lane| self.joins.add(&mut lane.clock, &shared));
        }
    }

    /// The lane's own accesses so far, and all that it knows.
    fn past_of(&mut self, launch: &Running, lane: usize) -> Clock {
        let mut past = self.so_far(launch.threads_around(lane, 1), &[Fact::Visible, Fact::Loaded]);
        self.joins.add(&mut past, &launch.lanes[lane].clock);
        past
    }

    fn release(&mut self, released: &mut [Clock; 3], past: &Clock, scope: Scope) {
        let past = if scope == Scope::System { &past.flushed() } else { past };
        self.joins.add(&mut released[scope as usize], past);
    }

    fn load(
        &mut self,
        launch: &mut Running,
        event: &Event,
        kind: Kind,
        acquires: Option<Scope>,
    ) -> Outcome {
        let (lane, line, load) = self.access_of(launch, event, kind, false);
        self.history.check_load(line, &load, &launch.lanes[lane].clock)?;
        if kind == Kind::Plain {
            let warp = launch.threads_around(lane, launch.grid.warp_lanes);
            return self.history.add_load(line, load, warp, &launch.lanes[lane].clock);
        }
        let mut source = None;
        for store in self.history.stores(line, load.bytes) {
            source = Some((store.first_thread, store.time));
            let Some(message) = &store.message else { continue };
            let needed = launch.scope_to(lane, store.first_thread);
            let Lane { clock, fences, .. } = &mut launch.lanes[lane];
            self.joins.add(clock, &message.relaxed);
            let learner = if acquires >= Some(needed) {
                clock
            } else {
                &mut fences.acquirable[needed as usize]
            };
            message.released[needed as usize..].iter().for_each(|it| self.joins.add(learner, it));
        }
        launch.lanes[lane].polls.push(Poll { line, load, source });
        Ok(())
    }

    /// The lane has gone on without polling again, so it uses what its latest strong loads have read.
    fn use_polls(&mut self, launch: &mut Running, lane: usize) -> Outcome {
        if launch.lanes[lane].polls.is_empty() {
            return Ok(());
        }
        let warp = launch.threads_around(lane, launch.grid.warp_lanes);
        let Lane { polls, clock, .. } = &mut launch.lanes[lane];
        for Poll { line, load, source } in polls.drain(..) {
            let latest = self.history.stores(line, load.bytes).last();
            if latest.map(|it| (it.first_thread, it.time)) == source {
                self.history.add_load(line, load, warp.clone(), clock)?;
            }
        }
        Ok(())
    }

    fn store(
        &mut self,
        launch: &mut Running,
        event: &Event,
        kind: Kind,
        releases: Option<Scope>,
    ) -> Outcome {
        let (lane, line, mut store) = self.access_of(launch, event, kind, true);
        self.use_polls(launch, lane)?;
        if kind != Kind::Plain {
            store.message = Some(self.message(launch, (lane, line, &store), releases));
        }
        let own_launch = launch.first_thread..launch.first_thread + launch.lanes.len() as u64;
        let is_harmless = |earlier: &Access| match kind {
            // Several threads may store one value.
            Kind::Plain => event.changes_nothing && own_launch.contains(&earlier.first_thread),
            // A GPU's own strong stores are ordered by credits, which the rule for loads checks, or are
            // notes to the host, which any waiting thread may leave.
            _ => {
                earlier.kind != Kind::Plain
                    && launch.scope_to(lane, earlier.first_thread) < Scope::System
            }
        };
        self.history.add_store(line, store, &launch.lanes[lane].clock, is_harmless)
    }

    fn message(
        &mut self,
        launch: &mut Running,
        (lane, line, store): (usize, Address, &Access),
        releases: Option<Scope>,
    ) -> Arc<Message> {
        let mut released = launch.lanes[lane].fences.released.clone();
        if let Some(scope) = releases {
            let past = self.past_of(launch, lane);
            self.release(&mut released, &past, scope);
        }
        let clock = &launch.lanes[lane].clock;
        // A late reader may miss a word's value and get the next, which must release no less. PTX promises
        // that of one thread's stores, and the kernel relies on it for those that a block's barriers order.
        for earlier in self.history.stores(line, store.bytes).filter(|_| store.kind == Kind::Word) {
            if let Some(message) = &earlier.message
                && launch.scope_to(lane, earlier.first_thread) == Scope::Block
                && earlier.precedes(store, clock, &[Fact::Visible])
            {
                released
                    .iter_mut()
                    .zip(&message.released)
                    .for_each(|(own, it)| self.joins.add(own, it));
            }
        }
        let identities = |clocks: &[Clock; 3]| clocks.each_ref().map(Clock::identity);
        if let Some((source, message)) = &launch.message
            && source.identity() == clock.identity()
            && identities(&message.released) == identities(&released)
        {
            return Arc::clone(message);
        }
        let mut known = clock.clone();
        self.joins.add(&mut known, &released[Scope::System as usize]);
        let message = Arc::new(Message { relaxed: known.without_visibility(), released });
        launch.message = Some((clock.clone(), Arc::clone(&message)));
        message
    }

    fn access_of(
        &self,
        launch: &Running,
        event: &Event,
        kind: Kind,
        is_store: bool,
    ) -> (usize, Address, Access) {
        let (thread, line) = (
            launch.first_thread + u64::from(event.thread),
            event.address / LINE_BYTES * LINE_BYTES,
        );
        let bytes = byte_mask(line, &(event.address..event.address + u64::from(event.bytes)));
        (event.thread as usize, line, self.access(thread, event.site, bytes, kind, is_store))
    }

    pub fn describe(&self, Conflict { line, accesses }: &Conflict) -> String {
        let address = line + u64::from((accesses[0].bytes & accesses[1].bytes).trailing_zeros());
        let [earlier, later] = accesses.each_ref().map(|it| self.describe_access(it));
        format!("nothing orders two accesses to {address:#x}:\n  {earlier}\n  {later}")
    }

    fn describe_access(&self, access: &Access) -> String {
        let (thread, action) =
            (access.first_thread, if access.is_store { "store" } else { "load" });
        let gpu = (thread >> GPU_SHIFT) as usize;
        let launches = &self.gpus[gpu].launches;
        let number = launches.partition_point(|it| it.0 <= thread);
        let Some((first, Grid { routine, threads, .. })) = launches[..number].last() else {
            return format!("a {action} by the host of GPU {gpu}");
        };
        let (block, thread) =
            ((thread - first) / u64::from(*threads), (thread - first) % u64::from(*threads));
        let (file, line) = (access.site.file(), access.site.line);
        let who = if access.threads == 1 { "thread" } else { "the warp from thread" };
        format!(
            "a {action} at {file}:{line}, by {who} {thread} of block {block} in launch {number} of GPU {gpu} ({routine:?})"
        )
    }
}
