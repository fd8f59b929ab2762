//! A send from each rank to each, on made-up data.

use crate::image::{Image, Noise, Room};
use crate::{Findings, Rig};
use msccl_executor::{DataType, Group, Operation, Result};

impl Rig {
    /// Sends `bytes` to each rank and receives as many from each, in one group, and checks them.
    pub fn exchange_checked(&self, bytes: usize, salt: u64) -> Result<Findings> {
        let (rank, ranks, mut room) = (self.comm.rank(), self.comm.ranks(), Room::new());
        let (array, [input, output]) = (room.take(ranks * bytes, 0), self.buffers());
        let image = |ends: &dyn Fn(usize) -> [usize; 2]| {
            let mut image = Image::poisoned(room.end);
            for (peer, message) in image.0[array.clone()].chunks_mut(bytes.max(1)).enumerate() {
                let [from, to] = ends(peer).map(|it| it as u64);
                Noise::new([salt, from, to, 1]).fill(message);
            }
            image
        };
        input.write(0, &image(&|peer| [rank, peer]).0)?;
        output.write(0, &Image::poisoned(room.end).0)?;

        let (mut group, stream) = (Group::new(), self.stream.stream());
        for peer in 0..ranks {
            let [from, to] =
                [input, output].map(|it| it.address() + (array.start + peer * bytes) as u64);
            group.push(&self.comm, Operation::send(from, bytes, DataType::U8, peer), stream);
            group.push(&self.comm, Operation::receive(to, bytes, DataType::U8, peer), stream);
        }
        // SAFETY: the writes above show that the messages lie in the buffers, which outlive the wait.
        unsafe { group.submit() }.and_then(|()| self.wait())?;
        let expected = image(&|peer| [peer, rank]);
        let findings = expected.compare(output, (rank, 1), &[("messages", &array)], 0..0)?;
        Ok(Findings { checked: array.len() as u64, ..findings })
    }
}
