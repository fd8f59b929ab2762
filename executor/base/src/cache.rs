//! Compiled kernels and programs on disk.
//!
//! An entry appears whole, by a rename. It starts with its own digest, so one that a crash or a full
//! disk has damaged is compiled again. A lock makes the ranks of a host wait for one that compiles.

use crate::cache_lock::EntryLock;
use crate::{Error, Result, variables};
use sha2::{Digest, Sha256};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

fn directory() -> Option<PathBuf> {
    let var = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
    let named = var("MSCCL_CACHE_DIR").or_else(|| Some(variables::get("MSCCL_CACHE_DIR")?.into()));
    named.or_else(|| Some(user_cache()?.join("msccl")))
}

/// The cache's directory, which may not exist yet.
pub fn private_directory() -> Result<PathBuf> {
    let directory = directory()
        .ok_or_else(|| Error::usage("there is no kernel cache; set HOME or MSCCL_CACHE_DIR"))?;
    check_private(&directory).map(|()| directory)
}

/// Whoever can write to the cache can run code in this process's memory.
fn check_private(directory: &Path) -> Result<()> {
    // SAFETY: the call has no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    if directory.metadata().is_ok_and(|it| it.uid() != user || it.mode() & 0o022 != 0) {
        return Err(Error::usage(format!(
            "others can write to the kernel cache `{}`; make it private or set MSCCL_CACHE_DIR",
            directory.display()
        )));
    }
    Ok(())
}

/// `key` must hold all that the image depends on. Without a directory that can be written, every
/// process compiles for itself.
pub fn cached(key: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    match directory() {
        Some(directory) => Ok(cached_in(&directory, key, compile)?.0),
        None => compile(),
    }
}

/// As [`cached`], but the entry must be on disk afterwards. Gives its path too.
pub fn kept(key: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<(Vec<u8>, PathBuf)> {
    let directory = private_directory()?;
    let (image, path) = cached_in(&directory, key, compile)?;
    let action = format!("write to the kernel cache `{}`", directory.display());
    Ok((image, path.map_err(Error::system(action))?))
}

fn cached_in(
    directory: &Path,
    key: &[&str],
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, std::io::Result<PathBuf>)> {
    if let Err(cause) = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory) {
        return Ok((compile()?, Err(cause)));
    }
    check_private(directory)?;
    let path = directory.join(format!("v1-{:x}", Sha256::digest(key.join("\0"))));
    if let Some(image) = read(&path) {
        return Ok((image, Ok(path)));
    }
    let _lock = EntryLock::take(path.with_extension("lock"));
    if let Some(image) = read(&path) {
        return Ok((image, Ok(path)));
    }
    let image = compile()?;
    let stored = store(directory, &path, &image);
    Ok((image, stored.map(|()| path)))
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let mut file = std::fs::read(path).ok()?;
    let (digest, image) = file.split_at_checked(Sha256::output_size())?;
    (*Sha256::digest(image) == *digest).then(|| file.split_off(Sha256::output_size()))
}

fn store(directory: &Path, path: &Path, image: &[u8]) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(&Sha256::digest(image))?;
    draft.write_all(image)?;
    draft.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    /// A cache that does not exist yet.
    fn fresh() -> (tempfile::TempDir, PathBuf) {
        let home = tempfile::tempdir().unwrap();
        let cache = home.path().join("cache/msccl");
        (home, cache)
    }

    fn fetch(cache: &Path, key: &[&str], compiled: &[u8]) -> Vec<u8> {
        cached_in(cache, key, || Ok(compiled.to_vec())).unwrap().0
    }

    #[test]
    fn an_entry_is_private_and_found_by_its_whole_key() {
        let (_home, cache) = fresh();
        let (_, path) = cached_in(&cache, &["ab", "c"], || Ok(b"first".into())).unwrap();
        assert_eq!(fetch(&cache, &["ab", "c"], b"second"), b"first");
        assert_eq!(fetch(&cache, &["a", "bc"], b"third"), b"third");
        for path in [cache, path.unwrap()] {
            assert_eq!(path.metadata().unwrap().mode() & 0o077, 0, "{path:?}");
        }
    }

    #[test]
    fn a_half_written_or_altered_entry_is_replaced() {
        let (_home, cache) = fresh();
        let path = cached_in(&cache, &["key"], || Ok(vec![1; 100])).unwrap().1.unwrap();
        let whole = std::fs::read(&path).unwrap();
        let altered = [&whole[..whole.len() - 1], &[0]].concat();
        for damaged in [&[], &whole[..10], &whole[..32], &whole[..80], &altered[..]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(fetch(&cache, &["key"], b"again"), b"again");
            assert_eq!(fetch(&cache, &["key"], b"unused"), b"again");
        }
    }

    #[test]
    fn writers_at_once_compile_once_and_leave_one_whole_entry() {
        const WRITERS: u8 = 8;
        let (_home, cache) = fresh();
        let (together, compiled) =
            (std::sync::Barrier::new(WRITERS.into()), std::sync::Mutex::new(Vec::new()));
        let write = |writer| {
            let compile = || {
                compiled.lock().unwrap().push(writer);
                std::thread::sleep(Duration::from_millis(50));
                Ok(vec![writer; 1 << 20])
            };
            together.wait();
            let (found, _) = cached_in(&cache, &["key"], compile).unwrap();
            assert!(found == vec![compiled.lock().unwrap()[0]; 1 << 20]);
        };
        std::thread::scope(|scope| {
            for writer in 0..WRITERS {
                scope.spawn(move || write(writer));
            }
        });
        assert_eq!((compiled.lock().unwrap().len(), cache.read_dir().unwrap().count()), (1, 1));
    }

    #[test]
    fn a_directory_that_others_can_write_is_refused() {
        let (_home, cache) = fresh();
        fetch(&cache, &["key"], b"planted");
        for mode in [0o770, 0o707, 0o1777] {
            std::fs::set_permissions(&cache, Permissions::from_mode(mode)).unwrap();
            let error = cached_in(&cache, &["key"], || Ok(Vec::new())).unwrap_err();
            assert!(error.to_string().starts_with("others can write"), "{error}");
        }
    }

    #[test]
    fn a_cache_that_cannot_be_made_still_gives_the_image() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (image, path) =
            cached_in(&file.path().join("cache"), &["key"], || Ok(vec![7])).unwrap();
        assert_eq!((image, path.is_err()), (vec![7], true));
    }
}
