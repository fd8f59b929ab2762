//! Makes a communicator from another, and suspends one so that its memory can be given back.

use super::{Communicator, setup};
use crate::{Device, Error, Options, Result, UniqueId};
use msccl_base::lock;
use msccl_devices::{BufferInternals, DeviceInternals};
use msccl_transport::bootstrap::{Bootstrap, Interrupt, Joining, share};
use std::fmt::Display;

/// What a new communicator starts with.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Start {
    pub options: Options,
    /// Lets another thread abort it before it exists.
    pub interrupt: Interrupt,
}

/// Bytes of device memory that a communicator has allocated.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MemoryUse {
    pub suspendable: u64,
    pub persistent: u64,
    pub is_suspended: bool,
}

/// What NCCL's interface can do with a communicator, and the Rust API does not offer.
#[doc(hidden)]
pub trait Lifecycle: Sized {
    fn start(
        id: &UniqueId,
        rank_of: (usize, usize),
        device: &Device,
        start: &Start,
    ) -> Result<Self>;
    /// Tells the other ranks that this one cannot join, so that they do not wait for it.
    fn decline(id: &UniqueId, rank_of: (usize, usize), reason: &dyn Display, interrupt: &Interrupt);
    fn options(&self) -> &Options;
    /// As [`Communicator::split`].
    fn split_with(&self, color: Option<u32>, key: i32, start: &Start) -> Result<Option<Self>>;
    /// Called by all ranks but the `excluded`, which may be dead.
    fn shrink(&self, excluded: &[usize], start: &Start) -> Result<Self>;
    /// Called by all ranks, of which one at least knows the `id` with which the new ranks start.
    fn grow(&self, id: Option<UniqueId>, ranks: usize, start: &Start) -> Result<Self>;
    /// As [`Communicator::abort`], but it waits for the calls to end, and the ranks can still regroup.
    fn revoke(&self) -> Result<()>;
    /// Called by all ranks. It frees the arenas until they resume; captured graphs stay good.
    fn suspend(&self) -> Result<()>;
    fn resume(&self) -> Result<()>;
    fn memory_use(&self) -> MemoryUse;
}

impl Communicator {
    /// Runs meetings of this communicator that serve to make another, whose abort ends them too.
    fn meet_for<T>(
        &self,
        start: &Start,
        meet: impl FnOnce(&mut Bootstrap) -> Result<T>,
    ) -> Result<T> {
        self.bootstrap()?.regrouping(&start.interrupt, meet)
    }

    fn regroup(&self, members: &[usize], start: &Start) -> Result<Communicator> {
        let bootstrap = self.meet_for(start, |it| it.regroup(members, start.interrupt.clone()))?;
        setup::set_up(bootstrap, &self.world.device, &start.options)
    }
}

impl Lifecycle for Communicator {
    fn start(
        id: &UniqueId,
        (rank, ranks): (usize, usize),
        device: &Device,
        start: &Start,
    ) -> Result<Self> {
        setup::check_rank(rank, ranks)?;
        let Start { options, interrupt } = start;
        let joining =
            Joining::enter(id, (rank, ranks), options.bounded_timeout(), interrupt.clone())?;
        setup::set_up(joining.finish()?, device, options)
    }

    fn decline(
        id: &UniqueId,
        (rank, ranks): (usize, usize),
        reason: &dyn Display,
        interrupt: &Interrupt,
    ) {
        let brief = std::time::Duration::from_secs(20);
        let join = |()| Joining::enter(id, (rank, ranks), brief, interrupt.clone())?.finish();
        if let Ok(mut bootstrap) = setup::check_rank(rank, ranks).and_then(join) {
            let _ = share::<()>(&mut bootstrap, Err(Error::usage(reason)));
        }
    }

    fn options(&self) -> &Options {
        &self.world.options
    }

    fn split_with(&self, color: Option<u32>, key: i32, start: &Start) -> Result<Option<Self>> {
        let wishes = self.meet_for(start, |it| share(it, Ok((color, key))))?;
        let mut members: Vec<_> =
            (0..self.world.ranks).filter(|&rank| wishes[rank].0 == color).collect();
        members.sort_by_key(|&rank| wishes[rank].1);
        color.map(|_| self.regroup(&members, start)).transpose()
    }

    fn shrink(&self, excluded: &[usize], start: &Start) -> Result<Self> {
        excluded.iter().try_for_each(|&rank| setup::check_rank(rank, self.world.ranks))?;
        if excluded.contains(&self.world.rank) {
            return Err(Error::argument(format!(
                "rank {} is excluded, so it must not make this call",
                self.world.rank
            )));
        }
        let members: Vec<_> =
            (0..self.world.ranks).filter(|rank| !excluded.contains(rank)).collect();
        self.regroup(&members, start)
    }

    fn grow(&self, id: Option<UniqueId>, ranks: usize, start: &Start) -> Result<Self> {
        let has_room = ranks > self.world.ranks;
        let offer = has_room.then(|| id.map(|it| it.to_bytes().to_vec()));
        let offer = offer.ok_or_else(|| {
            Error::argument(format!("{} ranks cannot grow to {ranks}", self.world.ranks))
        });
        let offers = self.meet_for(start, |it| share(it, offer))?;
        let id = offers.iter().flatten().find_map(|bytes| bytes[..].try_into().ok());
        let id = id
            .ok_or_else(|| Error::usage("no rank has made the id with which the new ranks join"))?;
        let (id, Start { options, interrupt }) = (UniqueId::from_bytes(id)?, start);
        setup::check_rank(self.world.rank, ranks)?;
        let joining = Joining::enter(
            &id,
            (self.world.rank, ranks),
            options.bounded_timeout(),
            interrupt.clone(),
        );
        // The rendezvous would wait out the timeout for an old rank that has died, and a meeting names it.
        let entered = joining.as_ref().map(drop).map_err(Error::clone);
        self.meet_for(start, |it| share(it, entered))
            .inspect_err(|error| joining.iter().for_each(|it| it.leave(error)))?;
        setup::set_up(joining?.finish()?, &self.world.device, options)
    }

    fn revoke(&self) -> Result<()> {
        self.faults.abort();
        self.world.interrupt.revoke();
        lock(&self.state).resources.launcher.synchronize()
    }

    fn suspend(&self) -> Result<()> {
        self.check()?;
        let (state, mut bootstrap) = (&mut *lock(&self.state), self.bootstrap()?);
        if state.is_suspended {
            return Err(Error::usage("the communicator is suspended already"));
        }
        // Once every rank's calls have ended, nobody stores to an arena.
        let ended = self.faults.asking(|| state.resources.launcher.synchronize());
        share(&mut bootstrap, ended.and_then(|()| self.check()))?;
        state.is_suspended = true;
        // SAFETY: as above, and calls are refused from here on.
        unsafe { self.mapped.release() }
    }

    fn resume(&self) -> Result<()> {
        self.check()?;
        let (state, mut bootstrap) = (&mut *lock(&self.state), self.bootstrap()?);
        if !state.is_suspended {
            return Err(Error::usage("the communicator is not suspended"));
        }
        let releases = self.world.device.driver().releases_pages();
        let restored = match releases {
            true => state
                .calls
                .sends
                .restart_counts(&self.world)
                .and_then(|()| self.mapped.restore(&self.world.layout)),
            false => Ok(None),
        };
        let exports = share(&mut bootstrap, restored)?;
        share(&mut bootstrap, self.world.bounded(|| self.mapped.remap(&exports)))?;
        self.mapped.own.buffer().end_export();
        state.is_suspended = false;
        Ok(())
    }

    fn memory_use(&self) -> MemoryUse {
        let state = lock(&self.state);
        let suspendable =
            if self.world.device.driver().releases_pages() { self.world.layout.bytes } else { 0 };
        let persistent = self.world.layout.bytes - suspendable
            + state.resources.control.bytes()
            + self.network.as_ref().map_or(0, |it| it.gpu_bytes())
            + state.calls.sends.snapshots.bytes();
        MemoryUse { suspendable, persistent, is_suspended: state.is_suspended }
    }
}
