//! The transports and devices that UCX has really given a connection, which it calls its lanes.

use super::api::{Api, Handle};
use std::collections::BTreeSet;
use std::ffi::CStr;

/// Each as `TRANSPORT/DEVICE`, such as `rc_mlx5/mlx5_0:1` or `tcp/eth0`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lanes(BTreeSet<String>);

impl Lanes {
    /// UCX 1.13 tells of them only in the text that it prints for people.
    ///
    /// # Safety
    /// The endpoint is live.
    pub(super) unsafe fn of(api: &Api, endpoint: Handle) -> Lanes {
        let (mut text, mut bytes) = (std::ptr::null_mut(), 0);
        // SAFETY: closing the stream leaves a C string in `text`, which is read before it is freed.
        unsafe {
            let stream = libc::open_memstream(&mut text, &mut bytes);
            if stream.is_null() {
                return Lanes::default();
            }
            (api.ucp_ep_print_info)(endpoint, stream);
            libc::fclose(stream);
            let lanes = Lanes::read(&CStr::from_ptr(text).to_string_lossy());
            libc::free(text.cast());
            lanes
        }
    }

    /// A lane's line starts like `#  lane[0]:  2:tcp/eth0.0 md[1]`. After the dot is the number of its path.
    fn read(text: &str) -> Lanes {
        let lane = |line: &str| {
            let resource = line.split_once("lane[")?.1.split_whitespace().nth(1)?;
            Some(resource.split_once(':')?.1.rsplit_once('.')?.0.to_owned())
        };
        Lanes(text.lines().filter_map(lane).collect())
    }

    pub fn are_all_tcp(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|it| it.starts_with("tcp/"))
    }
}

impl FromIterator<Lanes> for Lanes {
    fn from_iter<T: IntoIterator<Item = Lanes>>(rails: T) -> Lanes {
        Lanes(rails.into_iter().flat_map(|it| it.0).collect())
    }
}

impl std::fmt::Display for Lanes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("a transport that UCX does not name"),
            false => f.write_str(&Vec::from_iter(self.0.iter().map(String::as_str)).join(", ")),
        }
    }
}
