//! How far apart two GPUs may be and still use peer access, as NCCL's variables set it.

use crate::PathKind::{self, *};

/// The farthest kind of path over which GPUs use peer access. Beyond it they go through host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerLevel {
    /// Not even ranks that share a GPU do.
    Never,
    UpTo(PathKind),
}

/// NCCL's: peer access through a CPU is slow on many machines, and broken on some.
impl Default for PeerLevel {
    fn default() -> Self {
        PeerLevel::UpTo(Pxb)
    }
}

impl PeerLevel {
    /// What NCCL_P2P_DISABLE and NCCL_P2P_LEVEL ask for, if anything. The error is for a warning,
    /// since NCCL passes over a word that it does not know.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        if var("NCCL_P2P_DISABLE").is_some_and(|it| it.trim().parse() == Ok(1)) {
            return Ok(Some(PeerLevel::Never));
        }
        Self::named_by("NCCL_P2P_LEVEL", var)
    }

    /// The level in the variable `name`, if that is set.
    pub(crate) fn named_by(
        name: &str,
        var: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let word = var(name).unwrap_or_default();
        let kind = match word.trim().to_ascii_uppercase().as_str() {
            "" => return Ok(None),
            "LOC" | "0" => return Ok(Some(PeerLevel::Never)),
            "NVL" => Nvl,
            "NVB" | "C2C" => Nvb,
            "PIX" | "1" => Pix,
            // NCCL ranks its paths to NICs between PXB and PHB.
            "PXB" | "P2C" | "PXN" | "2" => Pxb,
            "PHB" | "3" => Phb,
            other if other == "SYS" || other.parse::<u32>().is_ok() => Sys,
            _ => {
                return Err(format!(
                    "{name}: `{word}` is not LOC, NVL, NVB, PIX, PXB, PHB, SYS or a number; \
                     it is passed over"
                ));
            }
        };
        Ok(Some(PeerLevel::UpTo(kind)))
    }

    /// Whether hosts that share an NVLink domain may use it. As in NCCL, they may unless this level or
    /// NCCL_MNNVL_ENABLE forbids it. The error is for a warning, and they then may.
    pub fn admits_nvlink_domains(
        self,
        var: impl Fn(&str) -> Option<String>,
    ) -> Result<bool, String> {
        let word = var("NCCL_MNNVL_ENABLE").unwrap_or_default();
        match word.trim() {
            _ if self == PeerLevel::Never => Ok(false),
            "0" => Ok(false),
            "" | "1" | "2" => Ok(true),
            _ => Err(format!("NCCL_MNNVL_ENABLE: `{word}` is not 0, 1 or 2; it is passed over")),
        }
    }

    /// For two ranks of one host. Those that share a GPU count as joined by NVLink.
    pub fn admits(self, kind: PathKind) -> bool {
        PeerLevel::UpTo(kind.min(Sys)) <= self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_are_read_as_nccl_reads_them() {
        let read = |disable: &str, level: &str| {
            let var =
                |name: &str| Some(if name == "NCCL_P2P_LEVEL" { level } else { disable }.into());
            PeerLevel::from_vars(var)
        };
        assert_eq!(read("1", "SYS"), Ok(Some(PeerLevel::Never)));
        assert_eq!(read("0", ""), Ok(None));
        for (word, kind) in [("NVL", Nvl), ("1", Pix), ("pxb", Pxb), ("3", Phb), ("7", Sys)] {
            assert_eq!(read("", word), Ok(Some(PeerLevel::UpTo(kind))));
        }
        assert!(read("", "FAR").unwrap_err().contains("`FAR`"));
        assert_eq!([Pxb, Phb].map(|it| PeerLevel::default().admits(it)), [true, false]);
        assert!(!PeerLevel::Never.admits(Nvl));
    }
}
