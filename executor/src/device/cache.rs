//! Compiled kernels on disk. A file starts with its own digest, so a damaged one is compiled again.

use crate::{Error, Result};
use sha2::{Digest, Sha256};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

fn directory() -> Option<PathBuf> {
    let var = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
    var("MSCCL_CACHE_DIR").or_else(|| Some(user_cache()?.join("msccl")))
}

/// `key` must hold all that the image depends on. Without a directory that can be written, every
/// process compiles for itself.
pub(super) fn cached(key: &[&str], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    match directory() {
        Some(directory) => cached_in(&directory, key, compile),
        None => compile(),
    }
}

fn cached_in(
    directory: &Path,
    key: &[&str],
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
    // SAFETY: the call has no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    if directory.metadata().is_ok_and(|it| it.uid() != user || it.mode() & 0o022 != 0) {
        return Err(Error::usage(format!(
            "others can write to the kernel cache `{}`; make it private or set MSCCL_CACHE_DIR",
            directory.display()
        )));
    }
    let path = directory.join(format!("v1-{:x}", Sha256::digest(key.join("\0"))));
    if let Ok(file) = std::fs::read(&path)
        && let Some((digest, image)) = file.split_at_checked(Sha256::output_size())
        && *Sha256::digest(image) == *digest
    {
        return Ok(image.to_vec());
    }
    let image = compile()?;
    let _ = store(directory, &path, &image);
    Ok(image)
}

fn store(directory: &Path, path: &Path, image: &[u8]) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(&Sha256::digest(image))?;
    draft.write_all(image)?;
    draft.persist(path)?;
    Ok(())
}
