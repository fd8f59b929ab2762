//! The cache of predictions and encoded programs, and compiles that there is no memory for.

use crate::commands::msccl;
use crate::{Folder, assert_mentions};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;

/// Makes checked calls on more ranks than load all their programs at once, and
/// gives the log's line on what they ran.
fn call(cache: &str, bytes: &str) -> String {
    let line = format!("bench allreduce --backend cpu --ranks 17 -b {bytes} -e {bytes} -n 1 -w 0");
    let (status, _, log) = msccl(&[("MSCCL_CACHE_DIR", cache), ("NCCL_DEBUG", "INFO")], &line);
    assert_eq!(status, 0, "{log}");
    let choice = log.lines().find_map(|line| line.split_once("allreduce of "));
    choice.unwrap_or_else(|| panic!("{log}")).1.to_owned()
}

/// Each entry with its inode, which changes if it is made again. Locks are empty.
fn entries(cache: &str) -> BTreeMap<PathBuf, u64> {
    let files = fs::read_dir(cache).unwrap().map(|it| it.unwrap());
    let files = files.map(|it| (it.path(), it.metadata().unwrap()));
    files.filter(|it| it.1.len() > 0).map(|(path, metadata)| (path, metadata.ino())).collect()
}

#[test]
fn a_second_process_compiles_nothing_and_a_damaged_entry_is_made_again() {
    let folder = Folder::new();
    let cache = format!("{}/cache", folder.path());
    let choice = call(&cache, "68");
    let first = entries(&cache);
    assert_eq!((call(&cache, "68"), entries(&cache)), (choice.clone(), first.clone()));

    // Only what a call runs is compiled, so a size with another winner adds to the cache.
    assert_ne!(call(&cache, "1M").split(": ").nth(1), choice.split(": ").nth(1));
    assert!(entries(&cache).len() > first.len());

    let whole: Vec<_> = first.keys().map(|path| fs::read(path).unwrap()).collect();
    for (index, (path, bytes)) in first.keys().zip(&whole).enumerate() {
        let mut damaged = bytes.clone();
        match index % 2 {
            0 => *damaged.last_mut().unwrap() ^= 1,
            _ => damaged.truncate(bytes.len() / 2),
        }
        fs::write(path, damaged).unwrap();
    }
    assert_eq!(call(&cache, "68"), choice);
    assert!(first.keys().map(|path| fs::read(path).unwrap()).eq(whole));
}

#[test]
fn the_choice_is_the_same_whatever_the_cache_holds() {
    let folder = Folder::new();
    let cache = format!("{}/cache", folder.path());
    let calls = [
        ("--ranks 12", ("A", "")),
        ("--ranks 12 --in-place", ("A", "")),
        ("--ranks 12 --nodes 3", ("A", "")),
        ("--ranks 12 --no-ll128", ("A", "")),
        ("--ranks 12", ("NCCL_PROTO", "Simple")),
        ("--ranks 12", ("MSCCL_OPTIMIZE", "0")),
        ("--ranks 12 --root 5", ("MSCCL_ALGO", "^alltoall_direct")),
    ];
    for (kind, (call, var)) in
        ["alltoall", "reduce"].into_iter().flat_map(|it| calls.map(|call| (it, call)))
    {
        let line = format!("select {kind} --bytes 1M --json {call}");
        let uncached = msccl(&[var], &line).1;
        for _ in 0..2 {
            assert_eq!(msccl(&[var, ("MSCCL_CACHE_DIR", &cache)], &line).1, uncached, "{line}");
        }
    }
}

#[test]
fn a_cache_that_others_can_write_is_left_alone_with_a_warning() {
    let folder = Folder::new();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let (status, _, stderr) =
        msccl(&[("MSCCL_CACHE_DIR", folder.path())], "select allgather --ranks 12 --bytes 1M");
    assert_eq!((status, entries(folder.path()).len()), (0, 0));
    assert_mentions(&stderr, &["warning", "others can write"]);
}

#[test]
fn a_compile_that_would_run_out_of_memory_is_refused() {
    let script = format!(
        "ulimit -v 1500000; exec '{}' check alltoall_direct -D ranks=256 --instances 200",
        env!("CARGO_BIN_EXE_msccl")
    );
    let run = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(run.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&run.stderr), &["msccl::limit", "MiB of memory"]);
}
