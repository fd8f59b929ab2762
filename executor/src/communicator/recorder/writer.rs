//! The one thread that keeps the files of a process's communicators up to date. It runs while there are any.
//!
//! It is not the watchdog's, since it calls the GPU's driver, and a disk may be slow.

use super::reading;
use crate::communicator::world::World;
use crate::log::Log;
use crate::{Address, Device, Error, Result};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::lock;
use msccl_record::{Entry, Record};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, mpsc};
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(1);
/// The longest that a process's exit is held up by a driver or a disk that does not answer.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// `None` while the thread does not run.
static FILES: PerProcess<Mutex<Option<Vec<Arc<Shared>>>>> = PerProcess::new();

/// One rank's file. It is written a last time when this is dropped.
pub(super) struct File {
    shared: Arc<Shared>,
    origin: Origin,
}

struct Shared {
    /// The entries that the writer has yet to take, each with its tally's offsets from the counters. They have a
    /// lock of their own, so that no call waits for the disk.
    new_entries: Mutex<Vec<(Entry, Range<u32>)>>,
    /// `None` once the tallies' memory may be gone.
    writer: Mutex<Option<Writer>>,
}

struct Writer {
    folder: PathBuf,
    record: Record,
    device: Device,
    log: Log,
    counters: Address,
    /// For each of the record's entries.
    tallies: Vec<Range<u32>>,
    /// The words that the file was made from.
    written: Vec<u64>,
    has_warned: bool,
}

impl File {
    /// Writes it at once, so that a bad folder fails start-up.
    pub fn create(folder: &Path, record: Record, world: &World, counters: Address) -> Result<File> {
        // The program may change its working directory.
        let folder = std::path::absolute(folder)
            .and_then(|folder| {
                std::fs::create_dir_all(&folder)?;
                record.write_in(&folder).map(|()| folder)
            })
            .map_err(|cause| {
                Error::usage(format!("MSCCL_RECORD: {}", cannot_write(folder, &cause)))
            })?;
        let writer = Writer {
            folder,
            record,
            device: world.device.clone(),
            log: world.options.log.clone(),
            counters,
            tallies: Vec::new(),
            written: Vec::new(),
            has_warned: false,
        };
        let shared =
            Arc::new(Shared { new_entries: Mutex::default(), writer: Mutex::new(Some(writer)) });

        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler takes nothing. It is registered after the GPU's driver has started, and so runs before
        // that shuts down.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(save_at_exit) });
        let mut files = lock(FILES.get());
        if files.is_none() {
            let thread = std::thread::Builder::new().name("msccl-record".into());
            thread.spawn(run).map_err(Error::system("start a thread"))?;
        }
        files.get_or_insert_default().push(Arc::clone(&shared));
        Ok(File { shared, origin: Origin::here() })
    }

    pub fn add(&self, entry: Entry, tally: Range<u32>) {
        lock(&self.shared.new_entries).push((entry, tally));
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // A forked child must leave its parent's file alone.
        if !self.origin.is_inherited() {
            self.shared.save();
            *lock(&self.shared.writer) = None;
            lock(FILES.get())
                .iter_mut()
                .for_each(|all| all.retain(|it| !Arc::ptr_eq(it, &self.shared)));
        }
    }
}

fn cannot_write(folder: &Path, cause: &std::io::Error) -> String {
    format!("cannot write in `{}`: {cause}", folder.display())
}

impl Shared {
    /// A record that cannot be kept must not end the job. It gets one warning, and is tried again.
    fn save(&self) {
        let Some(writer) = &mut *lock(&self.writer) else { return };
        for (entry, tally) in std::mem::take(&mut *lock(&self.new_entries)) {
            writer.record.entries.push(entry);
            writer.tallies.push(tally);
        }
        if let Err(problem) = writer.save()
            && !std::mem::replace(&mut writer.has_warned, true)
        {
            let line = format_args!("MSCCL_RECORD: the record lacks the latest calls: {problem}");
            writer.log.notice(writer.record.rank, line);
        }
    }
}

impl Writer {
    fn save(&mut self) -> std::result::Result<(), String> {
        let Some((first, last)) = self.tallies.first().zip(self.tallies.last()) else {
            return Ok(());
        };
        let index = |offset: u32| (offset - first.start) as usize / 8;
        let start = self.counters + u64::from(first.start);
        // SAFETY: the tallies follow each other, and their memory outlives the writer.
        let words = unsafe { reading::copy(&self.device, start, index(last.end)) };
        let words = words.map_err(|it| it.to_string())?;
        if words != self.written {
            for (entry, tally) in self.record.entries.iter_mut().zip(&self.tallies) {
                reading::fill(
                    entry,
                    &words[index(tally.start)..index(tally.end)],
                    self.record.ranks,
                );
            }
            self.record.write_in(&self.folder).map_err(|it| cannot_write(&self.folder, &it))?;
            self.written = words;
        }
        Ok(())
    }
}

fn run() {
    loop {
        std::thread::sleep(PERIOD);
        let mut files = lock(FILES.get());
        files.take_if(|all| all.is_empty());
        let Some(all) = files.clone() else { return };
        drop(files);
        all.iter().for_each(|it| it.save());
    }
}

/// Many programs exit without destroying their communicators.
extern "C" fn save_at_exit() {
    let Some(all) = lock(FILES.get()).clone().filter(|all| !all.is_empty()) else { return };
    let (saved, wait) = mpsc::channel::<()>();
    let save = move || {
        all.iter().for_each(|it| it.save());
        drop(saved);
    };
    if std::thread::Builder::new().spawn(save).is_ok() {
        let _ = wait.recv_timeout(EXIT_TIMEOUT);
    }
}
