//! This rank's mappings of the buffers that other processes have posted.
//!
//! Large calls bring them up to date. On a GPU so does a thread, since a peer that captures a graph or
//! frees a buffer cannot wait for this rank's next call. Unmapping may wait for every running kernel,
//! so that thread does it only while no call of ours is pending.

use super::directory::{Directory, Entry, MAX_HANDLES, Neighbour};
use crate::{Error, Result};
use msccl_base::lock;
use msccl_devices::{DeviceInternals, Import};
use rustix::thread::futex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

/// How soon the thread looks again whether the GPU is idle.
const RETRY: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// What is mapped of one neighbour.
#[derive(Default)]
struct Mapped {
    changes_seen: u64,
    /// By place: the serial that was answered, and the import unless it failed.
    imports: Vec<Option<(u64, Option<Import>)>>,
    withdrawn: Vec<Import>,
}

struct Shared {
    directory: Arc<Directory>,
    mapped: Mutex<Vec<Mapped>>,
    has_ended: AtomicBool,
}

pub(super) struct Mappings {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Mappings {
    pub fn new(directory: &Arc<Directory>) -> Result<Mappings> {
        let mapped = Mutex::new(directory.neighbours.iter().map(|_| Mapped::default()).collect());
        let shared =
            Arc::new(Shared { directory: Arc::clone(directory), mapped, has_ended: false.into() });
        let start = || {
            let shared = Arc::clone(&shared);
            std::thread::Builder::new().name("msccl-mappings".into()).spawn(move || shared.serve())
        };
        let is_needed =
            directory.device.driver().gpu().is_some() && !directory.neighbours.is_empty();
        let thread = is_needed.then(start).transpose().map_err(Error::system("start a thread"))?;
        Ok(Mappings { shared, thread })
    }

    /// Maps what the neighbours have posted.
    pub fn refresh(&self) {
        self.shared.refresh(self.thread.is_none());
    }

    /// Unmaps everything for good. No call may be pending.
    pub fn end(&mut self) {
        let Shared { directory, mapped, has_ended } = &*self.shared;
        has_ended.store(true, SeqCst);
        directory.page().ring();
        self.thread.take().into_iter().for_each(|it| _ = it.join());
        lock(mapped).clear();
        let answers = directory.neighbours.iter().map(|it| &it.page().unmapped[directory.number]);
        answers.for_each(|it| it.store(u64::MAX, SeqCst));
    }
}

/// A forked child has the handle of a thread that it lacks.
impl Drop for Mappings {
    fn drop(&mut self) {
        std::mem::forget(self.thread.take());
    }
}

impl Shared {
    fn serve(&self) {
        let bell = &self.directory.page().bell;
        loop {
            let rung = bell.load(SeqCst);
            if self.has_ended.load(SeqCst) {
                return;
            }
            let is_settled = self.refresh(true);
            let _ = futex::wait(bell, futex::Flags::empty(), rung, (!is_settled).then_some(&RETRY));
        }
    }

    /// True if nothing that has been withdrawn is still mapped.
    fn refresh(&self, may_unmap: bool) -> bool {
        let Directory { neighbours, device, number, .. } = &*self.directory;
        let mut all = lock(&self.mapped);
        for (neighbour, mapped) in neighbours.iter().zip(all.iter_mut()) {
            let changes = neighbour.page().changes.load(SeqCst);
            if std::mem::replace(&mut mapped.changes_seen, changes) != changes {
                self.follow(neighbour, mapped);
            } else if mapped.withdrawn.is_empty() {
                continue;
            }
            match device.modules() {
                _ if !may_unmap || mapped.withdrawn.is_empty() => {}
                Some(modules) => _ = modules.while_idle(|| mapped.withdrawn.clear()),
                None => mapped.withdrawn.clear(),
            }
            if mapped.withdrawn.is_empty() {
                neighbour.page().unmapped[*number].store(changes, SeqCst);
            }
        }
        all.iter().all(|it| it.withdrawn.is_empty())
    }

    fn follow(&self, neighbour: &Neighbour, mapped: &mut Mapped) {
        mapped.imports.resize_with(MAX_HANDLES, || None);
        for (entry, import) in neighbour.page().entries.iter().zip(&mut mapped.imports) {
            let serial = entry.serial.load(SeqCst);
            mapped.withdrawn.extend(import.take_if(|it| it.0 != serial).and_then(|it| it.1));
            if serial != 0 && import.is_none() {
                *import = Some((serial, self.answer(neighbour, entry, serial)));
            }
        }
    }

    fn answer(&self, neighbour: &Neighbour, entry: &Entry, serial: u64) -> Option<Import> {
        let Directory { device, rank, number, log, .. } = &*self.directory;
        let warn = |error: &Error| {
            let peer = neighbour.rank;
            log.warn(
                *rank,
                format_args!("a buffer of rank {peer} stays on the staged path: {error}"),
            );
        };
        let import = device.import(&entry.export(serial)?).inspect_err(warn).ok();
        let [answered, address] = &entry.replies[*number];
        address.store(import.as_ref().map_or(0, |it| it.address), SeqCst);
        answered.store(serial, SeqCst);
        import
    }
}
