//! A brute-force model of the hardware. It runs a wired program in random orders, for enough tiles
//! and calls that each slot and each half of the arena is used again, on ranks that differ in
//! placement. Vector clocks say what each block is sure of.

use msccl_compiler::{Buffer, Protocol, Rank, Slot};
use msccl_wiring::wired::{Headers, Operand, Place, Scope, Signal, Wired};
use std::collections::HashMap;

const CALLS: u32 = 3;
/// The fewest that a launch has, with which slots are used again soonest.
const TILES_IN_FLIGHT: u32 = 2;
const TILES: u32 = 2 * TILES_IN_FLIGHT + 1;

/// For each block: how many of its steps are known to have ended, and to have their writes seen.
#[derive(Clone)]
struct Clock {
    ended: Vec<u32>,
    visible: Vec<u32>,
}

impl Clock {
    fn learn(&mut self, other: &Clock, sees: bool) {
        for block in 0..self.ended.len() {
            self.ended[block] = self.ended[block].max(other.ended[block]);
            self.visible[block] =
                self.visible[block].max(if sees { other.visible[block] } else { 0 });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Cell {
    User { chunk: Slot, tile: u32 },
    Slot { rank: Rank, memory: Memory, half: u32, set: u32, slot: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Memory {
    Arena(Protocol),
    Inbox,
    Outbox,
    InboxLines,
    OutboxLines,
}

/// A place in the program, and the round.
type Content = (Place, u32);

/// The latest write and the reads since, each as a block and its time.
#[derive(Default)]
struct History {
    write: Option<(usize, u32, Content)>,
    reads: Vec<(usize, u32)>,
}

#[derive(Clone)]
struct Thread {
    rank: Rank,
    block: usize,
    /// Tiles ended, over all calls.
    round: u32,
    step: usize,
    clock: Clock,
}

/// What a progress word holds: the round and step, the scope and the storer.
type Stored = ((u32, u32), Scope, Thread);

struct Model<'a> {
    wired: &'a Wired,
    /// For each rank, which of the program's placements its calls have.
    placements: Vec<usize>,
    threads: Vec<Thread>,
    /// For each rank, its clock at the start of each call so far.
    starts: Vec<Vec<Clock>>,
    /// By rank, half and word.
    words: HashMap<(Rank, u32, u32), Stored>,
    cells: HashMap<Cell, History>,
}

/// What goes wrong in some run, if anything does.
pub fn hazard(wired: &Wired) -> Option<String> {
    (0..2).find_map(|seed| run(wired, fastrand::Rng::with_seed(seed)).err())
}

fn run(wired: &Wired, mut random: fastrand::Rng) -> Result<(), String> {
    // Each rank has one more thread, which makes the handshake and stands for the user's own kernels.
    let blocks: Vec<_> = (wired.ranks.iter().enumerate())
        .flat_map(|(rank, it)| (0..=it.blocks.len()).map(move |block| (Rank::new(rank), block)))
        .collect();
    let clock = Clock { ended: vec![0; blocks.len()], visible: vec![0; blocks.len()] };
    let thread = |&(rank, block)| Thread { rank, block, round: 0, step: 0, clock: clock.clone() };
    let mut model = Model {
        wired,
        placements: wired
            .ranks
            .iter()
            .map(|_| random.usize(..wired.variant.proofs().len()))
            .collect(),
        threads: blocks.iter().map(thread).collect(),
        starts: vec![Vec::new(); wired.ranks.len()],
        words: HashMap::new(),
        cells: HashMap::new(),
    };
    let mut order: Vec<_> = (0..blocks.len()).collect();
    while model.threads.iter().any(|it| it.round < CALLS * TILES) {
        random.shuffle(&mut order);
        let mut moved = false;
        for &thread in &order {
            // Running as far ahead as the flags allow is what shows a missing one.
            while model.threads[thread].round < CALLS * TILES && model.advance(thread)? {
                moved = true;
            }
        }
        if !moved {
            return Err("a deadlock".into());
        }
    }
    Ok(())
}

impl Model<'_> {
    fn advance(&mut self, id: usize) -> Result<bool, String> {
        let mut it = self.threads[id].clone();
        it.clock.ended[id] += 1;
        it.clock.visible[id] += 1;
        let is_handshake = it.block == self.wired.ranks[it.rank.index()].blocks.len();
        let moved =
            if is_handshake { self.start_call(id, &mut it)? } else { self.step(id, &mut it)? };
        if moved {
            self.threads[id] = it;
        }
        Ok(moved)
    }

    /// A call starts when the one before has ended here, having heard its own peers start it.
    fn start_call(&mut self, id: usize, it: &mut Thread) -> Result<bool, String> {
        let call = (it.round / TILES) as usize;
        let own = || self.threads.iter().filter(|other| other.rank == it.rank);
        let peers = || {
            self.wired.ranks[it.rank.index()].peers.iter().map(|peer| &self.starts[peer.index()])
        };
        if own().any(|other| other.round < it.round) || peers().any(|it| it.len() < call) {
            return Ok(false);
        }
        own().for_each(|other| it.clock.learn(&other.clock, true));
        for heard in peers().filter_map(|it| it.get(call.checked_sub(1)?)) {
            it.clock.learn(heard, true);
        }
        let shape = self.wired.variant.program().shape();
        let buffers = [
            (Buffer::Input, shape.input_chunks(it.rank)),
            (Buffer::Output, shape.output_chunks(it.rank)),
        ];
        for (buffer, chunks) in buffers {
            for (offset, tile) in (0..chunks).flat_map(|it| (0..TILES).map(move |tile| (it, tile)))
            {
                let place = Place::Chunk(Slot { rank: it.rank, buffer, offset });
                self.write(id, &it.clock, self.cell(place, false, tile), (place, it.round))?;
            }
        }
        self.starts[it.rank.index()].push(it.clock.clone());
        it.round += TILES;
        Ok(true)
    }

    fn step(&mut self, id: usize, it: &mut Thread) -> Result<bool, String> {
        let (wired, call, tile) = (self.wired, it.round / TILES, it.round % TILES);
        let body = &wired.ranks[it.rank.index()];
        let block = &body.blocks[it.block];
        let direct = wired.variant.form() == msccl_compiler::Form::Direct;
        let awaited = block.steps.get(it.step).map_or(Headers::None, |step| step.awaits_headers);
        let hears = |peer: Rank| match awaited {
            _ if direct || peer == it.rank => true,
            Headers::None => false,
            Headers::OfArenaPeers => !wired.paths.between(peer, it.rank).uses_inbox(),
            Headers::All => true,
        };
        let heard: Vec<_> =
            body.peers.iter().filter(|&&it| hears(it)).map(|it| it.index()).collect();
        for rank in heard {
            let Some(start) = self.starts[rank].get(call as usize) else { return Ok(false) };
            it.clock.learn(start, true);
        }
        let Some(step) = block.steps.get(it.step) else {
            it.round += TILES;
            return Ok(true);
        };
        let waits = step.waits.iter().map(|wait| (wait.word, (it.round, wait.step)));
        let credits = block.credit_waits.iter().filter(|_| it.step == 0 && tile >= TILES_IN_FLIGHT);
        for (word, target) in
            waits.chain(credits.map(|&word| (word, (it.round - TILES_IN_FLIGHT, 0))))
        {
            let stored = self.words.get(&(it.rank, call % 2, word)).filter(|it| it.0 >= target);
            let Some((_, scope, storer)) = stored else { return Ok(false) };
            let sees =
                *scope == Scope::System || (*scope == Scope::Device && storer.rank == it.rank);
            it.clock.learn(&storer.clock, sees);
        }
        let moves = || body.moves_of(step).iter().map(|it| body.operands_of(it));
        let is_late = |source: &Operand| {
            let cell = self.cell(source.place, false, it.round);
            let arrived = self
                .cells
                .get(&cell)
                .and_then(|it| it.write)
                .is_some_and(|write| write.2.1 == it.round);
            is_flagged(cell) && !arrived
        };
        if moves().flat_map(|it| it.0).any(is_late) {
            return Ok(false);
        }

        for (sources, destinations) in moves() {
            for source in sources {
                let found = self.read(id, &it.clock, self.cell(source.place, false, it.round))?;
                let is_user =
                    matches!(source.place, Place::Chunk(it) if it.buffer != Buffer::Scratch);
                if !is_user && found != (source.place, it.round) {
                    return Err(format!("{found:?} is read for {:?}", source.place));
                }
            }
            for destination in destinations {
                let cell = self.cell(destination.place, true, it.round);
                self.write(id, &it.clock, cell, (destination.place, it.round))?;
            }
        }
        for route in body.line_routes.iter().filter(|route| route.block.index() == it.block) {
            let due = route.batches.iter().filter(|batch| batch.step as usize == it.step);
            for chunk in due.flat_map(|batch| &batch.chunks) {
                let from = slot(it.rank, Memory::OutboxLines, it.round, chunk.outbox_slot);
                let content = self.read(id, &it.clock, from)?;
                if content.1 != it.round {
                    return Err("the proxy awaits lines that are not written".into());
                }
                let to = slot(route.peer, Memory::InboxLines, it.round, chunk.inbox_slot);
                self.write(id, &it.clock, to, content)?;
            }
        }
        for &signal in &step.signals {
            self.signal(id, it, signal, it.step as u32, step.release)?;
        }
        it.step += 1;
        if it.step == block.steps.len() {
            for &credit in block.credits.iter().filter(|_| tile + TILES_IN_FLIGHT < TILES) {
                self.signal(id, it, credit, 0, step.release)?;
            }
            (it.step, it.round) = (0, it.round + 1);
        }
        Ok(true)
    }

    fn signal(
        &mut self,
        id: usize,
        it: &Thread,
        signal: Signal,
        step: u32,
        scope: Scope,
    ) -> Result<(), String> {
        let mut word = signal.word;
        if self.wired.paths.between(it.rank, signal.rank).is_network() {
            let route = &self.wired.ranks[it.rank.index()].routes[word as usize];
            let batch = route.batches.iter().find(|it| it.step == step).ok_or("a lost signal")?;
            for chunk in &batch.chunks {
                if scope != Scope::System {
                    return Err("the proxy may send stale bytes".into());
                }
                let content = self.read(
                    id,
                    &it.clock,
                    slot(it.rank, Memory::Outbox, it.round, chunk.outbox_slot),
                )?;
                self.write(
                    id,
                    &it.clock,
                    slot(route.peer, Memory::Inbox, it.round, chunk.inbox_slot),
                    content,
                )?;
            }
            word = route.word;
        }
        self.words.insert(
            (signal.rank, it.round / TILES % 2, word),
            ((it.round, step), scope, it.clone()),
        );
        Ok(())
    }

    fn cell(&self, place: Place, written: bool, round: u32) -> Cell {
        match place {
            Place::Chunk(it) if it.buffer == Buffer::Scratch => {
                slot(it.rank, Memory::Arena(Protocol::Simple), round, it.offset)
            }
            Place::Chunk(it) => {
                let proof = &self.wired.variant.proofs()[self.placements[it.rank.index()]];
                Cell::User {
                    chunk: proof.program().shape().canonical(proof.placement(), it),
                    tile: round % TILES,
                }
            }
            Place::Message { index, chunk } => {
                let it = self.wired.messages[index as usize];
                let (outbox, inbox) = match it.protocol {
                    Protocol::Simple => (Memory::Outbox, Memory::Inbox),
                    _ => (Memory::OutboxLines, Memory::InboxLines),
                };
                match it.outbox_slot {
                    Some(first) if written => slot(it.from.at.rank, outbox, round, first + chunk),
                    Some(_) => slot(it.to.at.rank, inbox, round, it.slot + chunk),
                    None => slot(it.to.at.rank, Memory::Arena(it.protocol), round, it.slot + chunk),
                }
            }
        }
    }

    fn read(&mut self, id: usize, clock: &Clock, cell: Cell) -> Result<Content, String> {
        let history = self.cells.entry(cell).or_default();
        history.reads.push((id, clock.ended[id]));
        let seen = history
            .write
            .filter(|&(writer, time, _)| is_flagged(cell) || clock.visible[writer] >= time);
        seen.map(|it| it.2).ok_or_else(|| format!("{cell:?} is read before its write can be seen"))
    }

    fn write(
        &mut self,
        id: usize,
        clock: &Clock,
        cell: Cell,
        content: Content,
    ) -> Result<(), String> {
        let history = self.cells.entry(cell).or_default();
        // A write that has been read has landed.
        let landed = !history.reads.is_empty()
            || history.write.is_none_or(|(writer, time, _)| clock.visible[writer] >= time);
        if !landed || history.reads.iter().any(|&(reader, time)| clock.ended[reader] < time) {
            return Err(format!("{cell:?} is overwritten while it is in use"));
        }
        *history = History { write: Some((id, clock.ended[id], content)), reads: Vec::new() };
        Ok(())
    }
}

fn slot(rank: Rank, memory: Memory, round: u32, slot: u32) -> Cell {
    Cell::Slot { rank, memory, half: round / TILES % 2, set: round % TILES % TILES_IN_FLIGHT, slot }
}

fn is_flagged(cell: Cell) -> bool {
    use Memory::*;
    matches!(
        cell,
        Cell::Slot { memory: Arena(Protocol::Ll | Protocol::Ll128) | InboxLines | OutboxLines, .. }
    )
}
