//! Wakes a thread that sleeps on the network.

use crate::{Error, Result};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

pub struct Bell(File);

impl Bell {
    pub(super) fn new() -> Result<Bell> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        unsafe {
            match libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
                ..0 => Err(Error::system("make an event descriptor")(io::Error::last_os_error())),
                descriptor => Ok(Bell(File::from_raw_fd(descriptor))),
            }
        }
    }

    pub fn ring(&self) {
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    /// Until any of `network` can be read or the bell has rung since the last sleep, at the longest for `limit`.
    pub fn sleep(&self, network: &[RawFd], limit: Duration) {
        let all = network.iter().copied().chain([self.0.as_raw_fd()]);
        let mut polled: Vec<_> =
            all.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the pointer and the length are those of `polled`.
        unsafe { libc::ppoll(polled.as_mut_ptr(), polled.len() as _, &limit, std::ptr::null()) };
        let _ = (&self.0).read(&mut [0; 8]);
    }
}
