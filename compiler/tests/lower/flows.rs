//! Dataflows written by hand.

use msccl_compiler::{
    Assignment, Buffer, Collective, Dataflow, Header, Hints, Rank, Shape, Slot, Sources, Span,
};

fn slot(buffer: Buffer, rank: u32, offset: u32) -> Slot {
    Slot { rank: Rank::new(rank as usize), buffer, offset }
}

pub fn input(rank: u32, offset: u32) -> Slot {
    slot(Buffer::Input, rank, offset)
}

pub fn output(rank: u32, offset: u32) -> Slot {
    slot(Buffer::Output, rank, offset)
}

pub fn scratch(rank: u32, offset: u32) -> Slot {
    slot(Buffer::Scratch, rank, offset)
}

/// The span of an assignment made on `line` of the calling file.
pub fn span_of(line: u32) -> Span {
    Span::new(Sources::default().add("", ""), line as usize..line as usize + 1)
}

pub struct Flow {
    pub dataflow: Dataflow,
    /// For the assignments from here on.
    pub hints: Hints,
}

impl Flow {
    pub fn new(collective: Collective, ranks: u32, segment_chunks: u32) -> Self {
        let header = Header {
            name: "test".into(),
            shape: Shape { collective, ranks: ranks as usize, segment_chunks },
            authored_chunks: None,
            stages: 1,
            protocol: Default::default(),
            sizes: Default::default(),
            span: Span::NONE,
        };
        let dataflow =
            Dataflow { header, scratch_chunks: 1024, assignments: Vec::new(), calls: Vec::new() };
        Flow { dataflow, hints: Hints::default() }
    }

    #[track_caller]
    pub fn set(&mut self, destination: Slot, sources: &[Slot]) -> Span {
        self.set_range(destination, sources, 1)
    }

    #[track_caller]
    pub fn set_range(&mut self, destination: Slot, sources: &[Slot], count: u32) -> Span {
        let (span, hints) = (span_of(std::panic::Location::caller().line()), self.hints);
        let sources = sources.into();
        self.dataflow.assignments.push(Assignment { destination, sources, count, hints, span });
        span
    }
}

pub fn ring_allreduce(ranks: u32) -> Dataflow {
    let mut flow = Flow::new(Collective::AllReduce, ranks, ranks);
    for c in 0..ranks {
        let hop = |k| (c + k) % ranks;
        flow.set(output(hop(1), c), &[input(hop(0), c), input(hop(1), c)]);
        for k in 2..ranks {
            flow.set(output(hop(k), c), &[output(hop(k - 1), c), input(hop(k), c)]);
        }
        for k in ranks..2 * ranks - 1 {
            flow.set(output(hop(k), c), &[output(hop(k - 1), c)]);
        }
    }
    flow.dataflow
}

pub fn allpairs_allreduce(ranks: u32) -> Dataflow {
    let mut flow = Flow::new(Collective::AllReduce, ranks, ranks);
    for owner in 0..ranks {
        let terms: Vec<_> = (0..ranks).map(|rank| input(rank, owner)).collect();
        flow.set(output(owner, owner), &terms);
        for rank in 0..ranks {
            flow.set(output(rank, owner), &[output(owner, owner)]);
        }
    }
    flow.dataflow
}

/// Moves each of a segment's `chunks` on its own.
pub fn direct_alltoall(ranks: u32, chunks: u32) -> Dataflow {
    let mut flow = Flow::new(Collective::AllToAll, ranks, chunks);
    for c in 0..chunks {
        for (from, to) in (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks)) {
            flow.set(output(to, from * chunks + c), &[input(from, to * chunks + c)]);
        }
    }
    flow.dataflow
}

pub fn two_step_alltoall(nodes: u32, gpus: u32) -> Dataflow {
    let mut flow = Flow::new(Collective::AllToAll, nodes * gpus, 1);
    let rank = |node, gpu| node * gpus + gpu;
    for (n, m) in (0..nodes * nodes).map(|pair| (pair / nodes, pair % nodes)) {
        for h in 0..gpus {
            for g in 0..gpus {
                flow.set(scratch(rank(n, h), rank(m, g)), &[input(rank(n, g), rank(m, h))]);
            }
            flow.set_range(
                output(rank(m, h), rank(n, 0)),
                &[scratch(rank(n, h), rank(m, 0))],
                gpus,
            );
        }
    }
    flow.dataflow
}

/// Each rank adds what it receives to a copy of its input. msccl-tools gets this wrong out of
/// place: it adds the receiver's chunk at the sender's address.
pub fn reduce_on_receive() -> Dataflow {
    let mut flow = Flow::new(Collective::AllReduce, 3, 1);
    for rank in 0..3 {
        flow.set(output(rank, 0), &[input(rank, 0)]);
        for peer in [(rank + 1) % 3, (rank + 2) % 3] {
            flow.set(output(rank, 0), &[output(rank, 0), input(peer, 0)]);
        }
    }
    flow.dataflow
}

/// Recursive doubling, whose moves grow from one chunk to four. msccl-tools' instances of such
/// moves read chunks that another instance has yet to write.
pub fn growing_moves() -> Dataflow {
    let mut flow = Flow::new(Collective::AllGather, 8, 1);
    for rank in 0..8 {
        flow.set(output(rank, rank), &[input(rank, 0)]);
    }
    for width in [1, 2, 4] {
        for rank in 0..8 {
            let first = rank / width * width;
            flow.set_range(output(rank ^ width, first), &[output(rank, first)], width);
        }
    }
    flow.dataflow
}
