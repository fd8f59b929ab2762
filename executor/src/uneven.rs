//! Descriptions of all-to-alls whose shares differ in length.

use crate::operation::{Action, MOST_BYTES, PerCall, Transfer, bytes_of};
use crate::{Address, Algorithm, DataType, Error, Operation, Result};
use std::ops::Range;

/// An all-to-all whose counts are in device memory, and are read when the call runs. The host never
/// sees them, so a graph can be replayed with new ones.
///
/// Counts and offsets are lists with an `i64` for each rank, in rows. The received shares are packed
/// in the order of their senders.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCounts {
    /// The rows to send.
    pub input: Address,
    /// The rows that the input has. A share outside them fails the communicator.
    pub input_rows: usize,
    /// How many rows go to each rank.
    pub sent_counts: Address,
    /// The row at which each rank's share starts. `None` if the shares follow each other in the order of
    /// the ranks.
    pub sent_offsets: Option<Address>,
    /// Where the received rows are written.
    pub output: Address,
    /// The rows that the output has, which are as many on every rank. More fail the communicator.
    pub capacity: usize,
    /// The call writes here how many rows came from each rank.
    pub received_counts: Address,
    /// If given, the call writes here the row at which each rank's share starts in the output.
    pub received_offsets: Option<Address>,
    /// The elements in one row.
    pub row_elements: usize,
    /// The type of those elements.
    pub dtype: DataType,
}

/// The shares of an all-to-all whose counts are on the host.
#[derive(Clone, Debug)]
pub(crate) struct Shares {
    /// The address and the bytes of each: first those that are sent, and then those that are received.
    buffers: PerCall<(Address, u64)>,
    sends: usize,
    pub dtype: DataType,
}

impl Shares {
    /// A send and a receive for each of `ranks`. A peer that a list leaves out has an empty share.
    pub fn transfers(&self, ranks: usize) -> PerCall<Transfer> {
        let (sent, received) = self.buffers.split_at(self.sends);
        let mut transfers = PerCall::new();
        for (sends, shares) in [(true, sent), (false, received)] {
            transfers.extend((0..ranks.max(shares.len())).map(|peer| {
                let (buffer, bytes) = shares.get(peer).copied().unwrap_or_default();
                Transfer { sends, peer, buffer, bytes }
            }));
        }
        transfers
    }
}

impl Operation {
    /// An all-to-all of uneven shares. Each list has the offset and the count, in elements, for
    /// each peer in turn. Shares that are received must not overlap each other.
    pub fn all_to_all_v(
        input: Address,
        sent: &[(usize, usize)],
        output: Address,
        received: &[(usize, usize)],
        dtype: DataType,
    ) -> Self {
        let mut buffers = PerCall::with_capacity(sent.len() + received.len());
        for (start, shares) in [(input, sent), (output, received)] {
            buffers.extend(shares.iter().map(|&(offset, count)| {
                (start.wrapping_add(bytes_of(offset, dtype)), bytes_of(count, dtype))
            }));
        }
        Operation(Action::Shares(Shares { buffers, sends: sent.len(), dtype }, None))
    }

    /// As [`Operation::all_to_all_v`], where a rank knows only what it sends, and only on its device.
    pub fn all_to_all_v_device(call: &DeviceCounts) -> Self {
        Operation(Action::DeviceCounts(*call, None))
    }

    /// Makes an uneven all-to-all follow the routes of `algorithm`, and not those of the schedule
    /// that selection picks. Any other operation stays as it is.
    #[must_use]
    pub fn along(mut self, algorithm: &Algorithm) -> Self {
        if let Action::Shares(_, named) | Action::DeviceCounts(_, named) = &mut self.0 {
            *named = Some(algorithm.clone());
        }
        self
    }
}

/// A buffer that a call names.
#[derive(Clone, Copy)]
pub(crate) struct Argument {
    name: &'static str,
    address: Address,
    bytes: u64,
    alignment: u64,
}

impl Argument {
    pub fn new(name: &'static str, address: Address, bytes: u64, alignment: usize) -> Self {
        Argument { name, address, bytes, alignment: alignment as u64 }
    }

    pub fn range(&self) -> Range<Address> {
        self.address..self.address + self.bytes
    }
}

/// Refuses what is no buffer, and a buffer that is written and overlaps any other.
pub(crate) fn check_arguments(call: &str, read: &[Argument], written: &[Argument]) -> Result<()> {
    let refuse = |problem: String| Err(Error::argument(format!("{call}: {problem}")));
    let all = || written.iter().chain(read).filter(|it| it.bytes > 0);
    for &Argument { name, address, bytes, alignment } in all() {
        if bytes > MOST_BYTES {
            return refuse(format!("the {name} would be past the limit of {MOST_BYTES} bytes"));
        } else if address == 0 || address >> 56 != 0 {
            return refuse(format!("the {name} cannot be at {address:#x}, which is no address"));
        } else if !address.is_multiple_of(alignment) {
            return refuse(format!(
                "the {name} at {address:#x} must be aligned to {alignment} bytes"
            ));
        }
    }
    for (index, one) in written.iter().filter(|it| it.bytes > 0).enumerate() {
        let overlaps =
            |it: &&Argument| it.address < one.range().end && one.address < it.range().end;
        if let Some(other) = all().skip(index + 1).find(overlaps) {
            return refuse(format!("the {} and the {} overlap", one.name, other.name));
        }
    }
    Ok(())
}

impl DeviceCounts {
    pub(crate) fn row_bytes(&self) -> u64 {
        bytes_of(self.row_elements, self.dtype)
    }

    pub(crate) fn check(&self, ranks: usize) -> Result<()> {
        if !(1..=MOST_BYTES).contains(&self.row_bytes()) {
            let elements = self.row_elements;
            return Err(Error::argument(format!(
                "alltoallv: a row has 1 to {MOST_BYTES} bytes, so it cannot have {elements} elements"
            )));
        }
        let rows = |name, address, rows: usize| {
            Argument::new(
                name,
                address,
                self.row_bytes().saturating_mul(rows as u64),
                self.dtype.size(),
            )
        };
        let list = |name, address: Option<Address>| {
            Argument::new(name, address.unwrap_or(0), address.map_or(0, |_| 8 * ranks as u64), 8)
        };
        let read = [
            rows("input", self.input, self.input_rows),
            list("sent counts", Some(self.sent_counts)),
            list("sent offsets", self.sent_offsets),
        ];
        let written = [
            rows("output", self.output, self.capacity),
            list("received counts", Some(self.received_counts)),
            list("received offsets", self.received_offsets),
        ];
        check_arguments("alltoallv", &read, &written)
    }
}
