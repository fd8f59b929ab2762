//! Writes a schedule in the schedule language: a table of routes, and the loops that follow it.

use crate::draft::{Draft, Table, Tree};
use msccl_compiler::{Buffer, CollectiveKind, Dataflow, SizeRange, Slot};

const TREES: &str = "\
# Each line is a tree that spans all ranks, and carries one chunk. It is a list of families: a rank and
# then its children. The root's family is first, and each family comes after its parent's.
";

const RELAYS: &str = "\
# Each line has the ways from one rank, by destination and then by chunk. A way lists the ranks that
# pass the chunk on, so an empty one is direct.
";

const ALL_GATHER: &str = "
    for t in 0..ranks * chunks {
        output[t / chunks][t] = input[t / chunks][t % chunks]
        for family in trees[t], child in family[1..] { output[child][t] = output[family[0]][t] }
    }
";

const BROADCAST: &str = "
    output[root] = input[root]
    for t in 0..chunks, family in trees[t], child in family[1..] {
        output[child][t] = output[family[0]][t]
    }
";

const REDUCE_SCATTER: &str = "
    scratch partial[ranks * chunks]
    for t in 0..ranks * chunks {
        for r in 0..ranks { partial[r][t] = input[r][t] }
        for family in reverse(trees[t]) { partial[family[0]][t] = sum(partial[r][t] for r in family) }
        output[t / chunks][t % chunks] = partial[t / chunks][t]
    }
";

const REDUCE: &str = "
    scratch partial[chunks]
    for t in 0..chunks {
        for r in 0..ranks { partial[r][t] = input[r][t] }
        for family in reverse(trees[t]) { partial[family[0]][t] = sum(partial[r][t] for r in family) }
        output[root][t] = partial[root][t]
    }
";

const ALL_REDUCE: &str = "
    # A chunk is summed on its way up its tree, and shared on its way down.
    for t in 0..chunks {
        for r in 0..ranks { output[r][t] = input[r][t] }
        for family in reverse(trees[t]) { output[family[0]][t] = sum(output[r][t] for r in family) }
        for family in trees[t], child in family[1..] { output[child][t] = output[family[0]][t] }
    }
";

const GATHERING_ALL_REDUCE: &str = "
    # Every rank gathers all inputs and sums them in the same order, so all get the same bits.
    scratch inputs[ranks]
    for t in 0..ranks {
        inputs[t][t] = input[t]
        for family in trees[t], child in family[1..] { inputs[child][t] = inputs[family[0]][t] }
    }
    for r in 0..ranks { output[r] = sum(inputs[r][t] for t in 0..ranks) }
";

const ALL_TO_ALL: &str = "
    scratch passing[ranks][ranks * chunks]
    for from in 0..ranks, c in 0..ranks * chunks {
        let way = relays[from][c]
        let held(hop) = input[from][c] if hop == 0 else passing[way[hop - 1]][from][c]
        for hop in 0..len(way) { held(hop + 1) = held(hop) }
        output[c / chunks][from * chunks + c % chunks] = held(len(way))
    }
";

/// A source in parts, which still lacks its name and sizes.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) kind: CollectiveKind,
    /// All that stands before the algorithm, which ends with the comment that describes it.
    pub(crate) preamble: String,
    /// The nodes of the only jobs that it is to be chosen for.
    pub(crate) nodes: Option<usize>,
    /// The algorithm's first statements, and the rest of its body up to the end of the file.
    pub(crate) settings: Vec<String>,
    pub(crate) body: String,
}

impl Source {
    /// With a statement for each assignment.
    pub(crate) fn of(dataflow: &Dataflow, preamble: String) -> Source {
        let shape = &dataflow.header.shape;
        let mut settings =
            vec![format!("ranks {}", shape.ranks), format!("chunks {}", shape.segment_chunks)];
        settings.extend(shape.collective.root().map(|root| format!("root {root}")));
        let scratch = Some(dataflow.scratch_chunks).filter(|&it| it > 0);
        let mut body = scratch.map_or("\n".into(), |it| format!("\n    scratch held[{it}]\n"));
        for it in &dataflow.assignments {
            let terms: Vec<_> = it.sources.iter().map(|source| chunks(source, it.count)).collect();
            body += &format!("    {} = {}\n", chunks(&it.destination, it.count), terms.join(" + "));
        }
        Source {
            kind: shape.collective.kind(),
            preamble,
            nodes: None,
            settings,
            body: body + "}\n",
        }
    }

    /// The text, in the layout of `msccl fmt`. `name` must be a name of the language.
    pub fn text(&self, name: &str, sizes: SizeRange) -> String {
        let Source { kind, preamble, nodes, settings, body } = self;
        let sizes = match sizes {
            SizeRange { min: 0, max: None } => None,
            SizeRange { min, max: None } => Some(format!("sizes {min}..")),
            SizeRange { min, max: Some(max) } => Some(format!("sizes {min}..={max}")),
        };
        let parameters = nodes.map(|it| format!("(job_nodes = {it})")).unwrap_or_default();
        let shape = nodes.map(|it| {
            let plural = if it == 1 { "" } else { "s" };
            format!("require job_nodes == {it}, \"it is for {it} node{plural}, not {{job_nodes}}\"")
        });
        let settings: String =
            shape.iter().chain(settings).chain(&sizes).map(|it| format!("\n    {it}")).collect();
        format!("{preamble}algorithm {name}{parameters}: {kind} {{{settings}{body}")
    }
}

impl Draft {
    /// Its source, with each rank's steps in up to `stages` blocks.
    pub fn source(&self, stages: usize) -> Source {
        let Draft { ranks, chunks, hops, .. } = *self;
        let (kind, root) = (self.kind(), self.collective.root());
        let (table, loops, chunks) = match (&self.table, kind) {
            (Table::Relays(ways), _) => (relays(ways, ranks * chunks), ALL_TO_ALL, chunks),
            (Table::GatheringTrees(it), _) => (trees(it, it.len()), GATHERING_ALL_REDUCE, chunks),
            (Table::Trees(it), CollectiveKind::AllGather) => {
                (trees(it, chunks), ALL_GATHER, chunks)
            }
            (Table::Trees(it), CollectiveKind::Broadcast) => (trees(it, chunks), BROADCAST, chunks),
            (Table::Trees(it), CollectiveKind::Reduce) => (trees(it, chunks), REDUCE, chunks),
            (Table::Trees(it), CollectiveKind::AllReduce) => {
                (trees(it, chunks), ALL_REDUCE, it.len())
            }
            (Table::Trees(it), _) => (trees(it, chunks), REDUCE_SCATTER, chunks),
        };
        let mut settings = vec![format!("ranks {ranks}"), format!("chunks {chunks}")];
        settings.extend(root.map(|root| format!("root {root}")));
        settings.extend((stages > 1).then(|| format!("stages {stages}")));
        let plural = if hops == 1 { "" } else { "s" };
        let preamble = format!(
            "{table}\n# Synthesised for one machine's links. No chunk makes more than {hops} hop{plural}.\n"
        );
        Source { kind, preamble, nodes: None, settings, body: format!("{loops}}}\n") }
    }
}

fn chunks(&Slot { rank, buffer, offset }: &Slot, count: u32) -> String {
    let buffer = match buffer {
        Buffer::Input => "input",
        Buffer::Output => "output",
        Buffer::Scratch => "held",
    };
    let end = if count == 1 { String::new() } else { format!("..{}", offset + count) };
    format!("{buffer}[{rank}][{offset}{end}]")
}

/// Puts a blank line between each `group` of trees, if a group has several.
fn trees(trees: &[Tree], group: usize) -> String {
    let lines =
        |trees: &[Tree]| trees.iter().map(|tree| format!("    {tree:?},\n")).collect::<String>();
    let groups: Vec<_> = trees.chunks(group).map(lines).collect();
    format!("{TREES}let trees = [\n{}]\n", groups.join(if group > 1 { "\n" } else { "" }))
}

fn relays(ways: &[Vec<usize>], per_rank: usize) -> String {
    let lines: String = ways.chunks(per_rank).map(|ways| format!("    {ways:?},\n")).collect();
    format!("{RELAYS}let relays = [\n{lines}]\n")
}
