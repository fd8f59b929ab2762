//! Upstream's tokenizer, limits and folding of steps.

use msccl_compiler::xml::Target;
use std::collections::HashMap;

pub struct Algo {
    pub target: Target,
    pub coll: String,
    pub proto: String,
    pub chunks: usize,
    pub in_place: bool,
    pub out_of_place: bool,
    /// Both ends count.
    pub bytes: (u64, u64),
    pub gpus: Vec<Gpu>,
}

pub struct Gpu {
    /// Of `i`, `o` and `s`.
    pub sizes: [usize; 3],
    pub blocks: Vec<Block>,
}

pub struct Block {
    pub send: i64,
    pub recv: i64,
    pub chan: i64,
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    pub kind: String,
    /// As buffer and offset. A merged run of `re` has several.
    pub sources: Vec<(usize, i64)>,
    pub destination: (usize, i64),
    pub count: usize,
    pub waits: Vec<(usize, usize)>,
    pub publishes: bool,
    /// Of its last `step` element.
    pub position: usize,
}

struct Node<'a> {
    attributes: HashMap<&'a str, &'a str>,
    children: Vec<Node<'a>>,
}

impl Node<'_> {
    fn number(&self, name: &str) -> i64 {
        let value = self.attributes[name].parse::<i64>().unwrap();
        assert_eq!(value.to_string(), self.attributes[name], "a plain decimal");
        value
    }

    fn side(&self, buffer: &str, offset: &str) -> (usize, i64) {
        let buffer = ["i", "o", "s"].iter().position(|it| *it == self.attributes[buffer]);
        assert!((-1..=32767).contains(&self.number(offset)));
        (buffer.unwrap(), self.number(offset))
    }
}

/// The elements named `names[0]` up to their parent's closing tag.
fn nodes<'a>(lines: &mut std::str::Lines<'a>, names: &[&str]) -> Vec<Node<'a>> {
    let mut found = Vec::new();
    while let Some(line) = lines.next().map(|line| line.trim_start_matches(' ')) {
        if line.starts_with("</") {
            break;
        }
        let mut rest = line.strip_prefix('<').unwrap().strip_prefix(names[0]).unwrap();
        let mut attributes = HashMap::new();
        while let Some(attribute) = rest.strip_prefix(' ') {
            let (name, tail) = attribute.split_once("=\"").unwrap();
            let (value, tail) = tail.split_once('"').unwrap();
            assert!(!name.contains(' ') && value.len() <= 255 && !value.contains(['&', '<']));
            assert!(attributes.insert(name, value).is_none() && attributes.len() <= 16);
            rest = tail;
        }
        assert!([">", "/>"].contains(&rest), "{line}");
        let children = if rest == ">" { nodes(lines, &names[1..]) } else { Vec::new() };
        found.push(Node { attributes, children });
    }
    assert!(found.len() <= 1024);
    found
}

pub fn parse(text: &str, target: Target) -> Algo {
    assert!(text.is_ascii() && !text.contains('\t'));
    let [algo] = &nodes(&mut text.lines(), &["algo", "gpu", "tb", "step"])[..] else { panic!() };
    let (coll, proto) = (algo.attributes["coll"], algo.attributes["proto"]);
    let (in_place, max) = (algo.number("inplace") != 0, algo.number("maxBytes") as u64);
    let common = ["allreduce", "allgather", "alltoall", "reduce", "broadcast"].contains(&coll);
    let (out_of_place, max) = if target == Target::Msccl {
        assert!(common || ["reduce_scatter", "custom"].contains(&coll), "{coll}");
        assert!(algo.attributes["name"].len() <= 63 && algo.attributes["name"] != "2D");
        assert!(!(in_place && coll == "alltoall"));
        (!in_place, max - 1)
    } else {
        assert!(common || ["reducescatter", "gather", "scatter"].contains(&coll), "{coll}");
        (algo.number("outofplace") != 0, max)
    };
    assert!(["Simple", "LL", "LL128"].contains(&proto));
    assert!(algo.number("nchannels") <= if target == Target::Rccl { 128 } else { 32 });
    assert_eq!(algo.number("ngpus") as usize, algo.children.len());
    let bytes = (algo.number("minBytes") as u64, max);
    assert!(bytes.0 <= max && max > 0);
    let gpus =
        (0..).zip(&algo.children).map(|(rank, node)| gpu(algo, node, rank, target)).collect();
    let (coll, proto, chunks) = (coll.into(), proto.into(), algo.number("nchunksperloop") as usize);
    Algo { target, coll, proto, chunks, in_place, out_of_place, bytes, gpus }
}

fn gpu(algo: &Node<'_>, node: &Node<'_>, rank: i64, target: Target) -> Gpu {
    let (most_blocks, most_steps) = match target {
        Target::Msccl => (216, 256),
        Target::Rccl => (64, 64),
        _ => (1024, 64),
    };
    assert!(node.number("id") == rank && node.children.len() <= most_blocks);
    let own: usize = node.children.iter().map(|block| 1 + block.children.len()).sum();
    assert!(1 + algo.children.len() + own <= 4095);
    let sizes = ["i_chunks", "o_chunks", "s_chunks"].map(|name| node.number(name) as usize);
    let mut peers: HashMap<_, Vec<i64>> = HashMap::new();
    let blocks = (0..).zip(&node.children).map(|(id, block)| {
        let [send, recv, chan] = ["send", "recv", "chan"].map(|name| block.number(name));
        assert!(block.number("id") == id && block.children.len() <= most_steps);
        assert!((0..algo.number("nchannels")).contains(&chan));
        for (end, peer) in [("send", send), ("recv", recv)].into_iter().filter(|it| it.1 != -1) {
            let known = peers.entry((end, chan)).or_default();
            assert!(peer != rank && !known.contains(&peer) && known.len() < 32);
            known.push(peer);
        }
        Block { send, recv, chan, instructions: instructions(block, target) }
    });
    Gpu { sizes, blocks: blocks.collect() }
}

fn instructions(block: &Node<'_>, target: Target) -> Vec<Instruction> {
    let (mut all, mut waits) = (Vec::<Instruction>::new(), Vec::new());
    for (position, step) in block.children.iter().enumerate() {
        let (kind, count) = (step.attributes["type"], step.number("cnt") as usize);
        let (source, destination) = (step.side("srcbuf", "srcoff"), step.side("dstbuf", "dstoff"));
        let (awaited, publishes) = (step.number("depid"), step.number("hasdep") == 1);
        assert!(step.number("s") == position as i64 && awaited <= 127 && count <= 71);
        assert!(target != Target::Rccl || ["s", "r", "cpy", "re", "nop"].contains(&kind), "{kind}");
        assert!(awaited >= 0 || (waits.is_empty() && kind != "nop"));
        if awaited >= 0 {
            waits.push((awaited as usize, step.number("deps") as usize));
        }
        match all.last_mut() {
            _ if kind == "nop" => {}
            Some(run)
                if [kind, &run.kind] == ["re"; 2]
                    && (run.destination, run.sources[0].0) == (destination, source.0)
                    && awaited < 0
                    && !run.publishes =>
            {
                run.sources.push(source);
                (run.count, run.publishes, run.position) = (count, publishes, position);
                assert!(run.sources.len() <= 16);
            }
            _ => {
                let (kind, sources, waits) =
                    (kind.into(), vec![source], std::mem::take(&mut waits));
                all.push(Instruction {
                    kind,
                    sources,
                    destination,
                    count,
                    waits,
                    publishes,
                    position,
                });
            }
        }
    }
    assert!(waits.is_empty());
    all
}
