//! Decides what carries bytes of any length between two ranks: a ring buffer in which protocol, and whether
//! a long message may be read from the sender's own buffer. Sends, uneven all-to-alls and dispatch share
//! this rule.

use crate::{Path, Paths};
use msccl_compiler::Protocol;
use std::fmt;

/// A message or share of up to this length is quicker through a ring than through a window.
pub const LONGEST_STAGED: u64 = 16 << 10;
/// Up to this capacity, even a share that takes all of it is.
pub const STAGED_CAPACITY: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Carrier {
    Ring(Protocol),
    /// The receiver reads long shares in the sender's buffer, if it can reach that. The rest take the ring.
    Window(Protocol),
}

/// What the settings and the processor allow. All ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CarrierRules {
    /// LL128 stands for all three protocols, and LL for itself and Simple.
    pub best_protocol: Protocol,
    pub windows: Windows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    Allowed,
    Never,
}

/// What both ends know of the length of what is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lengths {
    /// LL's flags cannot tell a ring's laps apart, so it carries only what is sure to fit the ring.
    Short,
    Any,
    /// The rows of an eager dispatch or combine: whole packets, and so few that no ring laps.
    Eager,
}

impl Lengths {
    /// The longest share that is short.
    pub const SHORT_SHARE: u64 = 64 << 10;

    /// `limit` is the longest that counts as short.
    pub fn of(bytes: u64, limit: u64) -> Lengths {
        if bytes <= limit { Lengths::Short } else { Lengths::Any }
    }
}

impl CarrierRules {
    pub const ALL: CarrierRules =
        CarrierRules { best_protocol: Protocol::Ll128, windows: Windows::Allowed };
    /// All that the CPU back end has.
    pub const SIMPLE: CarrierRules =
        CarrierRules { best_protocol: Protocol::Simple, windows: Windows::Never };

    /// The same, but without windows if a host has too many ranks for them.
    #[must_use]
    pub fn on(self, paths: &Paths) -> CarrierRules {
        match paths.may_share_buffers() {
            true => self,
            false => CarrierRules { windows: Windows::Never, ..self },
        }
    }

    /// It depends on no other pair's path.
    pub fn carrier(self, path: Path, lengths: Lengths) -> Carrier {
        let allows = |protocol| path.protocol(protocol) == protocol;
        let protocol = match self.best_protocol {
            // The proxy forwards only Simple rings.
            _ if path.is_network() => Protocol::Simple,
            Protocol::Ll128 if allows(Protocol::Ll128) => Protocol::Ll128,
            Protocol::Ll128 | Protocol::Ll if lengths == Lengths::Short => {
                path.protocol(Protocol::Ll)
            }
            _ => Protocol::Simple,
        };
        match self.windows == Windows::Allowed && path.is_direct() {
            true => Carrier::Window(protocol),
            false => Carrier::Ring(protocol),
        }
    }
}

impl Carrier {
    /// That of its ring.
    pub fn protocol(self) -> Protocol {
        let (Carrier::Ring(protocol) | Carrier::Window(protocol)) = self;
        protocol
    }

    pub fn has_window(self) -> bool {
        matches!(self, Carrier::Window(_))
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let window = if self.has_window() { "windows or " } else { "" };
        write!(f, "{window}{} rings", self.protocol())
    }
}
