//! When UCX is loaded it takes over SIGHUP and the signals of crashes, for its own debugging. They
//! belong to the application, which would otherwise outlive a hang-up.

use std::ptr::{null, null_mut};

/// Each of UCX's variables that asks for handlers, and the signals that it takes unless told otherwise.
const TAKEN: [(&str, &[libc::c_int]); 2] = [
    ("UCX_DEBUG_SIGNO", &[libc::SIGHUP]),
    ("UCX_HANDLE_ERRORS", &[libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE]),
];

/// Runs `load`, and then puts back the handlers that the user has not given to UCX.
pub(super) fn kept<T>(load: impl FnOnce() -> T) -> T {
    let unasked = TAKEN.iter().filter(|it| std::env::var_os(it.0).is_none()).flat_map(|it| it.1);
    // SAFETY: zeros are a valid action, and each is put back as it was read.
    unsafe {
        let read = |&signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            (libc::sigaction(signal, null(), &mut action) == 0).then_some((signal, action))
        };
        let handlers: Vec<_> = unasked.filter_map(read).collect();
        let loaded = load();
        for (signal, action) in handlers {
            libc::sigaction(signal, &action, null_mut());
        }
        loaded
    }
}
