//! The lock by which one process compiles an entry of the cache while the others wait for it.
//!
//! It only saves work. So a process that cannot have it goes on without, and compiles for itself.

use crate::wait::Wait;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A process that a debugger or a scheduler has stopped keeps its locks. To show that it runs, the
/// holder changes the length of the lock's file this often.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// After this long without a heartbeat, the holder is taken to be stopped.
const SILENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct EntryLock {
    file: Arc<File>,
    path: PathBuf,
    /// Dropping it ends the heartbeat.
    _beating: mpsc::Sender<()>,
}

impl EntryLock {
    /// `None` if the holder is stopped, or the thread's [`Wait`] has ended, or the folder has no locks.
    pub fn take(path: PathBuf) -> Option<EntryLock> {
        let file = File::options().create(true).truncate(false).write(true).open(&path).ok()?;
        let (wait, mut length, mut changed) = (Wait::start(), 0, Instant::now());
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(_)) => return None,
            }
            if std::mem::replace(&mut length, file.metadata().ok()?.len()) != length {
                changed = Instant::now();
            }
            if changed.elapsed() > SILENCE {
                // Later jobs then make a new lock, and do not wait at all.
                let _ = std::fs::remove_file(&path);
                return None;
            }
            if wait.has_timed_out() || wait.check_abort().is_err() {
                return None;
            }
            std::thread::sleep(POLL);
        }
        let (file, (beating, released)) = (Arc::new(file), mpsc::channel());
        let beaten = Arc::clone(&file);
        let beat = move || {
            while released.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                length += 1;
                let _ = beaten.set_len(length);
            }
        };
        // Without the thread, the others only give up sooner.
        let _ = std::thread::Builder::new().name("msccl-cache".into()).spawn(beat);
        Some(EntryLock { file, path, _beating: beating })
    }
}

impl Drop for EntryLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        // Closing would not do while a forked child shares the file.
        let _ = self.file.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::{Interrupt, bounded};

    /// No test waits nearly as long, unless it has gone wrong.
    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_holder_that_is_stopped_is_not_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let (path, start) = (folder.path().join("lock"), Instant::now());
        let without_heartbeat = File::create(&path).unwrap();
        without_heartbeat.lock().unwrap();
        assert!(bounded(2 * LONG, None, || EntryLock::take(path.clone())).is_none());
        assert!(start.elapsed() < LONG);
        assert!(bounded(Duration::ZERO, None, || EntryLock::take(path)).is_some());
    }

    #[test]
    fn a_holder_that_runs_is_waited_for_until_the_timeout_or_an_abort() {
        let folder = tempfile::tempdir().unwrap();
        let (path, start) = (folder.path().join("lock"), Instant::now());
        let (held, interrupt) = (EntryLock::take(path.clone()).unwrap(), Interrupt::default());
        let gets = |timeout, watch| bounded(timeout, watch, || EntryLock::take(path.clone()));
        std::thread::scope(|scope| {
            let patient = scope.spawn(|| gets(LONG, None).is_some());
            let aborted = scope.spawn(|| gets(2 * LONG, Some(interrupt.watch(0))).is_some());
            assert!(gets(SILENCE + 2 * HEARTBEAT, None).is_none());
            interrupt.abort();
            assert!(!aborted.join().unwrap() && start.elapsed() < LONG);
            drop(held);
            assert!(patient.join().unwrap());
        });
    }
}
