//! Upstream's interpreter, on one number for each chunk and with its FIFOs of fixed depth.

use super::parser::{Algo, Block, Instruction};
use msccl_compiler::xml::Target;
use std::collections::{HashMap, VecDeque};

/// One rank's chunks, and where in them `i`, `o` and `s` start.
pub struct Memory {
    pub cells: Vec<u64>,
    pub starts: [usize; 3],
}

#[derive(Clone, Default)]
struct Progress {
    instruction: usize,
    chunks_done: usize,
    published: Option<usize>,
}

struct Machine<'a> {
    algo: &'a Algo,
    memories: &'a mut [Memory],
    progress: Vec<Vec<Progress>>,
    fifos: HashMap<(i64, i64, i64), VecDeque<Vec<u64>>>,
    piece_chunks: usize,
    pieces_in_flight: usize,
}

/// Runs one tile of a call of `bytes`, and says whether it ended.
pub fn run(algo: &Algo, bytes: u64, memories: &mut [Memory]) -> bool {
    let (payload, pieces_in_flight) = match (&*algo.proto, algo.target == Target::Rccl) {
        ("Simple", _) if ["reduce", "broadcast"].contains(&&*algo.coll) => (524_288, 2),
        ("Simple", _) => (2_097_152, 2),
        ("LL", amd) => (if amd { 16_384 } else { 32_768 }, 8),
        (_, amd) => (if amd { 50_176 } else { 576_000 }, 8),
    };
    let piece_chunks = (payload / bytes.div_ceil(algo.chunks as u64).max(1)).clamp(1, 71) as usize;
    let progress =
        algo.gpus.iter().map(|gpu| vec![Progress::default(); gpu.blocks.len()]).collect();
    let fifos = HashMap::new();
    let mut machine = Machine { algo, memories, progress, fifos, piece_chunks, pieces_in_flight };
    loop {
        let (mut moved, mut ended) = (false, true);
        for (rank, gpu) in algo.gpus.iter().enumerate() {
            for (id, block) in gpu.blocks.iter().enumerate() {
                while let Some(next) =
                    block.instructions.get(machine.progress[rank][id].instruction)
                {
                    if !machine.advance(rank, id, block, next) {
                        ended = false;
                        break;
                    }
                    moved = true;
                }
            }
        }
        if !moved {
            return ended;
        }
    }
}

impl Machine<'_> {
    /// Moves one piece, if nothing holds it up.
    fn advance(&mut self, rank: usize, id: usize, block: &Block, it: &Instruction) -> bool {
        let is = |kinds: &[&str]| kinds.contains(&&*it.kind);
        let (receives, sends) = (!is(&["s", "cpy", "re"]), is(&["s", "rcs", "rrs", "rrcs"]));
        let inward = (block.recv, rank as i64, block.chan);
        let outward = (rank as i64, block.send, block.chan);
        let held = |fifo| self.fifos.get(&fifo).map_or(0, VecDeque::len);
        if it.waits.iter().any(|&(block, step)| self.progress[rank][block].published < Some(step))
            || (receives && held(inward) == 0)
            || (sends && held(outward) == self.pieces_in_flight)
        {
            return false;
        }
        let progress = &mut self.progress[rank][id];
        let (done, memory) = (progress.chunks_done, &mut self.memories[rank]);
        let length = self.piece_chunks.min(it.count - done);
        let range = |(buffer, offset): (usize, i64)| {
            assert!(
                offset >= 0 && offset as usize + it.count <= self.algo.gpus[rank].sizes[buffer]
            );
            let start = memory.starts[buffer] + offset as usize + done;
            start..start + length
        };
        let mut sum = vec![0; length];
        if receives {
            sum = self.fifos.get_mut(&inward).unwrap().pop_front().unwrap();
            assert_eq!(sum.len(), length);
        }
        let sources = it.sources.iter().filter(|_| !is(&["r", "rcs"]));
        for &source in sources.chain(is(&["re"]).then_some(&it.destination)) {
            let terms = sum.iter_mut().zip(&memory.cells[range(source)]);
            terms.for_each(|(sum, term)| *sum = term.wrapping_add(*sum));
        }
        if !is(&["s", "rrs"]) {
            let destination = range(it.destination);
            memory.cells[destination].copy_from_slice(&sum);
        }
        if sends {
            self.fifos.entry(outward).or_default().push_back(sum);
        }
        progress.chunks_done += length;
        if progress.chunks_done == it.count {
            let published = it.publishes.then_some(it.position).or(progress.published);
            *progress =
                Progress { instruction: progress.instruction + 1, chunks_done: 0, published };
        }
        true
    }
}
