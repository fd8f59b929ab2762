//! What a rank knows of its communicator from the start, and what the parts that prepare calls share.

use super::control::Control;
use super::launcher::{Handshake, LaunchConfig, Launcher};
use super::recorder::Recorder;
use super::registration::Windows;
use super::team::Team;
use super::watch::{Faults, Signature};
use crate::cpu::Polling;
use crate::network::{Network, Table};
use crate::{Address, Device, Options, Result};
use msccl_base::wait;
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::Routine;
use msccl_kernels::records::{LAUNCH_TELLS, Launch, NOT_CURRENT};
use msccl_selection::Selector;
use msccl_transport::bootstrap::Interrupt;
use msccl_wiring::flows::CarrierRules;
use msccl_wiring::{ArenaLayout, Budget, Grid, Path, Paths};
use std::sync::Arc;

/// Which buffers of a call the peers on a direct path can reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BufferAccess {
    /// Any buffer of any rank, so the direct form needs no fallback.
    All,
    /// Those that their rank offers in that call.
    Offered,
    /// The same, and this rank can offer only plain allocations, since a rank of its process is on another GPU.
    OfferedIfPlain,
}

/// It never changes.
pub(super) struct World {
    pub rank: usize,
    pub ranks: usize,
    /// Runs of equally many consecutive ranks, within which nothing crosses the network.
    pub nodes: usize,
    pub device: Device,
    /// Whether another rank is a thread of this process on the same device.
    pub shares_context: bool,
    pub options: Options,
    pub interrupt: Interrupt,
    pub selector: Selector,
    pub layout: ArenaLayout,
    pub paths: Paths,
    /// Where this rank stores for each, and then its own boxes if it has any; see [`msccl_wiring::Executable::place`].
    pub arenas: Vec<Address>,
    pub access: BufferAccess,
    pub carriers: CarrierRules,
    pub polling: Polling,
}

impl World {
    /// `None` on the CPU.
    pub fn budget(&self) -> Option<Budget> {
        self.layout.processor.gpu()
    }

    pub fn path_to(&self, peer: usize) -> Path {
        self.paths.between(Rank::new(self.rank), Rank::new(peer))
    }

    /// Where the stores of `peer` arrive.
    pub fn arrivals_from(&self, peer: usize) -> Address {
        self.arenas[if self.path_to(peer).uses_inbox() { self.ranks } else { self.rank }]
    }

    pub fn may_withhold(&self) -> bool {
        self.access != BufferAccess::All
    }

    /// Runs work that may wait for another process, as for a lock of the cache or for a peer's
    /// descriptor. This communicator's timeout and abort end such waits.
    pub fn bounded<T>(&self, work: impl FnOnce() -> T) -> T {
        wait::bounded(self.options.bounded_timeout(), Some(self.interrupt.watch(self.rank)), work)
    }
}

/// What all kinds of call change.
pub(super) struct Resources {
    /// It is dropped first, and waits for the launches that use the rest.
    pub launcher: Launcher,
    /// `None` without MSCCL_RECORD. When it is dropped it reads `control`'s memory a last time.
    pub recorder: Option<Recorder>,
    pub control: Control,
    /// `None` if the ranks of each host are in one process.
    pub windows: Option<Windows>,
}

/// A list of the ranks with which a call swaps headers, and its address on the device.
pub(super) type PeerList = (Arc<[Rank]>, Address);

/// All that it takes to prepare a call.
pub(super) struct Context<'a> {
    pub world: &'a World,
    pub faults: &'a Faults,
    pub network: Option<&'a Network>,
    pub team: &'a Team,
    pub resources: &'a mut Resources,
    /// The flags that name the tally of the uneven call that is being prepared, if it is recorded.
    pub tally: u32,
}

impl Context<'_> {
    pub fn peer_list(&mut self, peers: &[Rank]) -> Result<PeerList> {
        let list = self.resources.control.peer_list(self.world, peers, NOT_CURRENT)?;
        self.network.iter().for_each(|it| it.learn(list.1, Table::Peers(Arc::clone(&list.0))));
        Ok(list)
    }

    /// What is the same for all of a communicator's collective launches, and the signature.
    pub fn blank_launch(&self, signature: Signature) -> Launch {
        let (World { rank, ranks, layout, arenas, .. }, control) =
            (self.world, &self.resources.control);
        let ll = layout.slots(Protocol::Ll);
        Launch {
            watch: signature.sign(self.faults.watch),
            epochs: control.epochs,
            wiped: control.wiped,
            arena: arenas[*rank],
            inbox: arenas.get(*ranks).copied().unwrap_or(0),
            notices: self
                .network
                .filter(|_| layout.is_networked())
                .map_or(0, |it| it.mailbox.notices),
            half_bytes: layout.half_bytes as u32,
            ll_offset: ll.start as u32,
            ll_bytes: (ll.end - ll.start) as u32,
            rank: *rank as u32,
            ranks: *ranks as u32,
            flags: if self.faults.notes_mechanisms() { LAUNCH_TELLS } else { 0 },
            ..Launch::default()
        }
    }

    /// For the routines that know no op, which all run in the general module.
    pub fn general_config(
        &self,
        routine: Routine,
        grid: Grid,
        handshake: Handshake,
    ) -> Result<LaunchConfig> {
        let launcher = &self.resources.launcher;
        launcher.configure(self.world, (launcher.general, routine), grid, handshake)
    }
}
