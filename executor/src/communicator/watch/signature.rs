//! The *signature* of a call: the two words in a handshake's header that say which call a rank makes. Only
//! the program is hashed, so a rank can decode a peer's signature and say how the two calls differ.

use crate::DataType;
use crate::operation::{Call, MOST_BYTES};
use msccl_compiler::{CollectiveKind, Placement, limits};
use msccl_kernels::Reduction;
use msccl_kernels::records::{FINGERPRINT_BIT, ROOT_BIT, Watch};

/// A field of a word: its lowest bit, and its width. A word has 56 bits.
#[derive(Clone, Copy)]
struct Field(u32, u32);

const COUNT: Field = Field(0, 44);
const DTYPE: Field = Field(44, 4);
const REDUCTION: Field = Field(48, 3);
const KIND: Field = Field(51, 4);

const IN_PLACE: Field = Field(0, 1);
const ROOT: Field = Field(ROOT_BIT, FINGERPRINT_BIT - ROOT_BIT);
const FINGERPRINT: Field = Field(FINGERPRINT_BIT, 56 - FINGERPRINT_BIT);

const _: () = assert!(MOST_BYTES >> COUNT.1 == 0 && limits::RANKS <= 1 << ROOT.1);

/// In place of a collective's kind.
const TRANSFERS: u64 = 15;

/// Likewise.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::communicator) enum UnevenKind {
    AllToAll = 12,
    Dispatch,
    Combine,
}

impl Field {
    fn put(self, value: u64) -> u64 {
        (value & ((1 << self.1) - 1)) << self.0
    }

    fn get(self, word: u64) -> u64 {
        word >> self.0 & ((1 << self.1) - 1)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::communicator) struct Signature {
    pub call: u64,
    pub program: u64,
}

impl Signature {
    pub fn of(call: &Call, placement: Placement, fingerprint: u64) -> Signature {
        Signature {
            call: COUNT.put(call.count as u64)
                | DTYPE.put(call.dtype as u64)
                | REDUCTION.put(call.op.reduction(call.element()) as u64)
                | KIND.put(call.kind as u64),
            program: IN_PLACE.put((placement == Placement::InPlace).into())
                | ROOT.put(call.root as u64)
                | FINGERPRINT.put(fingerprint),
        }
    }

    pub fn of_transfers(bytes: u64) -> Signature {
        Signature { call: COUNT.put(bytes.min(MOST_BYTES)) | KIND.put(TRANSFERS), program: 0 }
    }

    /// `count` is an all-to-all's capacity, or [`MOST_BYTES`] if it has none; otherwise a row's length.
    pub fn of_uneven(kind: UnevenKind, count: u64, dtype: DataType, fingerprint: u64) -> Signature {
        Signature {
            call: COUNT.put(count) | DTYPE.put(dtype as u64) | KIND.put(kind as u64),
            program: FINGERPRINT.put(fingerprint),
        }
    }

    pub fn sign(self, watch: Watch) -> Watch {
        Watch { call: self.call, program: self.program, ..watch }
    }

    /// What is left of a program's fingerprint in a signature.
    pub(super) fn shorten(fingerprint: u64) -> u64 {
        FINGERPRINT.get(FINGERPRINT.put(fingerprint))
    }

    pub(super) fn fingerprint(self) -> u64 {
        FINGERPRINT.get(self.program)
    }

    fn kind(self) -> Option<CollectiveKind> {
        CollectiveKind::ALL.get(KIND.get(self.call) as usize).copied()
    }

    /// The name of an uneven call, and what its count is.
    fn uneven(self) -> Option<(&'static str, &'static str)> {
        let names =
            [("alltoallv", "capacity"), ("dispatch", "row length"), ("combine", "row length")];
        names.get(KIND.get(self.call).wrapping_sub(UnevenKind::AllToAll as u64) as usize).copied()
    }

    /// The rows that an uneven all-to-all has room for.
    pub(super) fn capacity(self) -> Option<u64> {
        let count = COUNT.get(self.call);
        (KIND.get(self.call) == UnevenKind::AllToAll as u64 && count != MOST_BYTES).then_some(count)
    }

    fn dtype(self) -> DataType {
        DataType::ALL.get(DTYPE.get(self.call) as usize).copied().unwrap_or(DataType::U8)
    }

    fn op(self) -> &'static str {
        const NAMES: [(Reduction, &str); 5] = [
            (Reduction::Sum, "sum"),
            (Reduction::Prod, "prod"),
            (Reduction::Max, "max"),
            (Reduction::Min, "min"),
            (Reduction::ScaledSum, "avg or a pre-multiplied sum"),
        ];
        NAMES.iter().find(|it| it.0 as u64 == REDUCTION.get(self.call)).map_or("avg", |it| it.1)
    }

    /// Each thing that the ranks must agree on, with its value here.
    fn terms(self) -> [(&'static str, String); 5] {
        let even = (self.kind().map_or("none", CollectiveKind::name), "count");
        let ((collective, counted), count) = (self.uneven().unwrap_or(even), COUNT.get(self.call));
        [
            ("collective", collective.into()),
            (counted, if count == MOST_BYTES { "none".into() } else { count.to_string() }),
            ("type", self.dtype().to_string()),
            ("op", self.op().into()),
            ("root", ROOT.get(self.program).to_string()),
        ]
    }

    /// What differs, as the phrase for this call and the phrase for the `other`.
    pub(super) fn differences(
        self,
        other: Signature,
        schedule: impl Fn(Signature) -> String,
    ) -> [String; 2] {
        let differing: Vec<_> = self
            .terms()
            .into_iter()
            .zip(other.terms())
            .filter(|(own, other)| own != other)
            .collect();
        // Another collective has another op and root anyway, and any other call may have another schedule.
        let is_alike = KIND.get(self.call) == KIND.get(other.call);
        let shown = if is_alike { &differing[..] } else { &differing[..1] };
        if shown.is_empty() {
            let placement = |it: Signature| Placement::ALL[IN_PLACE.get(it.program) as usize];
            return [self, other].map(|it| format!("schedule {}, {}", schedule(it), placement(it)));
        }
        [0, 1].map(|side| {
            let term = |(own, other): &((&str, String), (&str, String))| {
                format!("{} {}", own.0, [&own.1, &other.1][side])
            };
            shown.iter().map(term).collect::<Vec<_>>().join(" and ")
        })
    }

    /// `number` counts the communicator's collectives up to this call.
    pub(super) fn describe(self, number: u64, schedule: &str) -> String {
        let count = COUNT.get(self.call);
        if let Some((name, _)) = self.uneven() {
            let [_, (counted, count), ..] = self.terms();
            return format!("{name} ({counted} {count}, {}; schedule {schedule})", self.dtype());
        }
        let Some(kind) = self.kind() else {
            return format!("sends and receives of {count} bytes after call {number}");
        };
        let op = if kind.reduces() { format!(", {}", self.op()) } else { String::new() };
        let root = if kind.is_rooted() {
            format!(", root {}", ROOT.get(self.program))
        } else {
            String::new()
        };
        format!("call {number} ({kind} of {count} {}{op}{root}; schedule {schedule})", self.dtype())
    }
}
