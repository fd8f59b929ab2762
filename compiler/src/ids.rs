//! Typed indices, so that a rank cannot be passed for a block or a channel.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! index_type {
    ($(#[$doc:meta])* $name:ident($repr:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            /// For an index that is already known to be within [`crate::limits`].
            pub fn new(index: usize) -> Self {
                debug_assert!(<$repr>::try_from(index).is_ok());
                Self(index as $repr)
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

index_type! {
    /// One participant of a collective.
    Rank(u16)
}
impl From<Rank> for usize {
    fn from(rank: Rank) -> usize {
        rank.index()
    }
}
index_type! {
    /// A block's position within its rank.
    BlockId(u16)
}
index_type! {
    /// Tells apart the connections from one rank to another.
    Channel(u32)
}

/// Names one step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepRef {
    pub rank: Rank,
    pub block: BlockId,
    pub step: u32,
}

impl fmt::Display for StepRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} block {} step {}", self.rank, self.block, self.step)
    }
}
