//! The kinds of call that a record tells apart.

use msccl_compiler::CollectiveKind;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The kinds of call that a job's record tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum CallKind {
    /// A collective with equal shares.
    Collective(CollectiveKind),
    /// An all-to-all with uneven shares.
    AllToAllV,
    /// The dispatch of a mixture-of-experts layer.
    Dispatch,
    /// The combine of a mixture-of-experts layer.
    Combine,
    /// The sends and receives of one group.
    SendRecv,
    /// The calls of any kind for which a full record had no entry left.
    Other,
}

#[warn(missing_docs)]
impl CallKind {
    /// The word for it in records and reports.
    pub fn name(self) -> &'static str {
        match self {
            CallKind::Collective(kind) => kind.name(),
            CallKind::AllToAllV => "alltoallv",
            CallKind::Dispatch => "dispatch",
            CallKind::Combine => "combine",
            CallKind::SendRecv => "sendrecv",
            CallKind::Other => "other",
        }
    }

    /// Whether it follows an all-to-all's routes, with shares of any length.
    pub fn is_uneven(self) -> bool {
        matches!(self, CallKind::AllToAllV | CallKind::Dispatch | CallKind::Combine)
    }

    /// Whether a call of this kind names a root.
    pub fn is_rooted(self) -> bool {
        matches!(self, CallKind::Collective(kind) if kind.is_rooted())
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl From<CallKind> for &str {
    fn from(kind: CallKind) -> Self {
        kind.name()
    }
}

impl TryFrom<String> for CallKind {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        use CallKind::*;
        let mut all = CollectiveKind::ALL
            .map(Collective)
            .into_iter()
            .chain([AllToAllV, Dispatch, Combine, SendRecv, Other]);
        all.find(|it| it.name() == word).ok_or_else(|| format!("`{word}` is no kind of call"))
    }
}
