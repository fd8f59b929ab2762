//! A job that needs entries of the cache whose locks another process holds.

use crate::*;
use std::fs::File;

/// Smaller communicators keep their plans off the disk.
const RANKS: usize = 9;

/// Rank 0 learns the entries' names from a job of its own, and then poses as a process that compiles
/// them without end. Rank 1 is the other job.
#[test]
fn an_abort_ends_the_wait_for_a_lock() {
    on_ranks_under(&["env", "MSCCL_CACHE_DIR=cache"], 2, |me| {
        if me.rank == 1 {
            me.await_post("locked");
        }
        let options = options(&[("MSCCL_ALGO", "allreduce_ring")]);
        let comms = Communicator::local(&vec![cpu(); RANKS], &options).unwrap();
        if me.rank == 1 {
            std::thread::scope(|scope| {
                let call = scope.spawn(|| small_sum(&comms[0], 10));
                std::thread::sleep(Duration::from_millis(300));
                comms[0].abort();
                assert_says(call.join().unwrap(), &["rank 0 was aborted"]);
            });
            return me.post("ended", &[]);
        }
        std::thread::scope(|scope| {
            comms.iter().for_each(|comm| _ = scope.spawn(|| small_sum(comm, 10).unwrap()));
        });
        let lock = |entry: PathBuf| {
            std::fs::remove_file(&entry).unwrap();
            let file = File::create(entry.with_extension("lock")).unwrap();
            file.lock().map(|()| file).unwrap()
        };
        let entries: Vec<_> = std::fs::read_dir("cache").unwrap().map(|it| it.unwrap()).collect();
        let locks: Vec<_> = entries.iter().map(|it| lock(it.path())).collect();
        assert!(!locks.is_empty());
        me.post("locked", &[]);
        let start = Instant::now();
        while !me.folder.join("ended").exists() {
            assert!(start.elapsed() < TIMEOUT / 2, "the other job still waits");
            // A holder that runs shows so by its lock's length.
            locks.iter().for_each(|it| it.set_len(start.elapsed().as_millis() as u64).unwrap());
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}
