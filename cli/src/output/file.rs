//! Files that are written whole or not at all, and never over the command's own input.

use super::BUFFER_BYTES;
use crate::failure::{Failure, Outcome};
use std::ffi::{CString, c_char, c_int};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

/// A plain file's device and inode, which are the same under all its names.
type Identity = (u64, u64);

/// The files that this command has read or written.
static PROTECTED: Mutex<Vec<Identity>> = Mutex::new(Vec::new());
/// The path of the latest unfinished file, for the signal handler.
static DRAFT: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

fn identity(path: &Path) -> Option<Identity> {
    path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
}

/// From now on [`to_file`] refuses to replace this file.
pub fn protect(path: impl AsRef<Path>) {
    PROTECTED.lock().unwrap_or_else(PoisonError::into_inner).extend(identity(path.as_ref()));
}

/// Fails as [`to_file`] would for a protected file, so that a long job need not run first.
pub fn check_free(path: &Path) -> Outcome {
    let protected = PROTECTED.lock().unwrap_or_else(PoisonError::into_inner);
    if identity(path).is_some_and(|it| protected.contains(&it)) {
        return Err(Failure::Usage(format!(
            "cannot write `{}`: it is an input or another output of this command; choose another name",
            path.display()
        )));
    }
    Ok(())
}

/// Streams to a new file that takes the place of `path` once it is complete.
pub fn to_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome {
    check_free(path)?;
    replace(path, write)
        .map_err(|error| Failure::Usage(format!("cannot write `{}`: {error}", path.display())))?;
    protect(path);
    Ok(())
}

fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let fill = |file: &File| {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, file);
        write(&mut out).and_then(|()| out.flush())
    };
    let existing = path.metadata().ok();
    // A pipe or a device, such as /dev/stdout, must stay what it is.
    if existing.as_ref().is_some_and(|it| !it.is_file()) {
        return fill(&File::create(path)?);
    }
    let path = if existing.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
    // Unlike the default temporary file, this gets the permissions of any new file.
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |draft| {
        remove_on_signal(draft)?;
        File::create_new(draft)
    })?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    fill(draft.as_file())?;
    draft.persist(&path)?;
    Ok(())
}

/// A signal that ends the process runs no destructors. Signals that are ignored, as under `nohup`,
/// or that a library handles, stay as they are.
#[allow(unsafe_code)]
fn remove_on_signal(draft: &Path) -> io::Result<()> {
    extern "C" fn remove_and_end(signal: c_int) {
        // SAFETY: all three calls are allowed in a handler, and the path is set and never freed.
        unsafe {
            libc::unlink(DRAFT.load(Ordering::Acquire));
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    DRAFT.store(CString::new(draft.as_os_str().as_bytes())?.into_raw(), Ordering::Release);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGXFSZ] {
        // SAFETY: zeros are a valid `sigaction`, and the handler is safe at any moment.
        unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut current);
            if current.sa_sigaction == libc::SIG_DFL {
                libc::signal(signal, remove_and_end as extern "C" fn(c_int) as libc::sighandler_t);
            }
        }
    }
    Ok(())
}
